"""Libraries written in Rust report a failed write with errors of their own."""

import pytest
import torch
from safetensors.torch import save_file

from lightning_unlearn import UnlearnError
from lightning_unlearn.store.files import explain_write_errors


def test_a_failed_safetensors_write_is_explained():
    with pytest.raises(UnlearnError, match="No such file"), explain_write_errors("absent"):
        save_file({"weight": torch.ones(2)}, "absent/model.safetensors")


def test_a_failed_tokenizer_write_is_explained():
    tokenizers = pytest.importorskip("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    with pytest.raises(UnlearnError, match="No such file"), explain_write_errors("out"):
        tokenizer.save("absent/tokenizer.json")


def test_other_errors_pass_through():
    with pytest.raises(ValueError, match="contiguous"), explain_write_errors("out"):
        save_file({"weight": torch.ones(2, 3).T}, "model.safetensors")
