import hashlib
import uuid

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from lightning_unlearn import UnlearnError
from lightning_unlearn.store.ids import canonical_ids, hex_tokens, tokens_of
from lightning_unlearn.store.numbers import (
    as_set,
    pack_batches,
    pack_set,
    unpack_batches,
    unpack_set,
)


@pytest.mark.parametrize(
    "given_ids",
    [7, "7", np.int64(7), torch.tensor(7), [torch.tensor(7)], np.array(["7"]), {7}, range(7, 8)],
    ids=repr,
)
def test_every_spelling_of_seven_is_one_id(given_ids):
    assert canonical_ids(given_ids) == ["7"]


def test_text_is_normalised_but_zeros_and_case_count():
    assert canonical_ids(["e\u0301", "\u00e9", "007", "A"]) == ["\u00e9", "\u00e9", "007", "A"]


@pytest.mark.parametrize(
    ("bad", "named"),
    [
        (7.0, "float 7.0"),
        (np.array([1.5]), "float 1.5"),
        (torch.tensor([2.0]), "float 2.0"),
        ([True], "True"),
        ([None], "None"),
        ([" "], "blank"),
        ([[1, 2]], "list"),
        (b"7", "bytes"),
        ([uuid.UUID(int=1)], "UUID"),
    ],
)
def test_other_values_are_refused_by_name(bad, named):
    with pytest.raises(UnlearnError, match=named):
        canonical_ids(bad)


def test_tokens_are_keyed_blake2b_even_when_they_end_in_zero_bytes():
    ids = [str(number) for number in range(2000)]
    expected = [
        hashlib.blake2b(text.encode(), key=b"k", person=b"sample", digest_size=16).hexdigest()
        for text in ids
    ]
    assert any(token.endswith("00") for token in expected)
    assert hex_tokens(tokens_of(b"k", "sample", ids)) == expected


@given(st.lists(st.lists(st.integers(0, 60) | st.integers(0, 2**32 - 1), max_size=40), max_size=5))
def test_sets_and_batches_survive_packing(batches):
    arrays = [np.array(batch, np.int64) for batch in batches]
    assert [batch.tolist() for batch in unpack_batches(pack_batches(arrays))] == batches
    for batch in batches:
        assert unpack_set(pack_set(as_set(batch))).tolist() == sorted(set(batch))
