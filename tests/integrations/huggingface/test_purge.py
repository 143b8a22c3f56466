"""A purge deletes what was written from tainted weights or rows, whatever other files are named."""

import errno
import os
import resource
import shutil
from pathlib import Path

import peft
import pytest
from datasets import Dataset

from lightning_unlearn import LineageCallback, Store, UnlearnError
from lightning_unlearn.integrations.huggingface import save_pretrained, save_without_erased
from tests.integrations.huggingface.test_datasets import cached, holding
from tests.integrations.huggingface.test_trainer import build, trained
from tests.integrations.huggingface.tiny import ROWS, llama, module, trainer

NAMES = ["model_vocab.bin", "model.fp16.safetensors", "pytorch_model.bin", "model-v1.safetensors"]


def put(folder, names=NAMES):
    Path(folder).mkdir(parents=True, exist_ok=True)
    for name in names:
        Path(folder, name).write_text(f"my own {name}")
    return [Path(folder, name) for name in names]


def untouched(paths):
    return all(path.read_text() == f"my own {path.name}" for path in paths)


def relative(paths):
    return {path.relative_to(Path.cwd()).as_posix() for path in paths}


def fit(lora=None):
    tuned, fitted = module(lora), trainer(LineageCallback("store", ids="id", subjects="person"))
    fitted.fit(tuned, tuned.loader(ROWS, 9))
    return fitted, tuned


def test_a_trainer_records_only_what_it_writes():
    own = put("out-store") + put("out-store/checkpoint-3", [*NAMES, "optimizer.pt"])
    tuned = trained(save_strategy="epoch", save_only_model=True)
    tuned.save_model()
    result = tuned.unlearn(subjects="ada", purge=True)
    written = {"out-store/model.safetensors", "out-store/checkpoint-3/model.safetensors"}
    assert (relative(result.purged), result.leftovers) == (written, [])
    assert untouched(own)


@pytest.mark.parametrize(
    ("merge", "names", "written"),
    [
        (True, NAMES, "model.safetensors"),
        (False, ["adapter_model.bin", "adapter_model_v1.bin"], "adapter_model.safetensors"),
    ],
)
def test_save_pretrained_records_only_what_it_writes(merge, names, written):
    own, (fitted, tuned) = put("saved", names), fit(lora=2)
    tuned.save_pretrained("saved", merge=merge)
    result = fitted.unlearn(subjects="ada", purge=True)
    assert (relative(result.purged), result.leftovers) == ({f"saved/{written}"}, [])
    assert untouched(own)


def test_a_file_named_like_a_model_is_no_reason_to_refuse_an_adapter():
    own = put("saved", ["model_vocab.bin"])
    module(lora=2).save_pretrained("saved", merge=True)
    Path("saved/model.safetensors").unlink()
    fit(lora=2)[1].save_pretrained("saved", merge=False)
    assert Path("saved/adapter_model.safetensors").exists() and untouched(own)


def test_a_save_over_the_same_bytes_is_recorded():
    fitted, tuned = fit()
    tuned.model.save_pretrained("saved")
    os.utime("saved/model.safetensors", (0, 0))
    tuned.save_pretrained("saved")
    assert relative(fitted.unlearn(subjects="ada").leftovers) == {"saved/model.safetensors"}


def test_an_adapter_in_a_folder_of_its_own_is_recorded():
    config = peft.LoraConfig(r=2, target_modules=["v_proj"])
    tuned = build(model=peft.get_peft_model(llama(), config, adapter_name="people"))
    tuned.train()
    tuned.save_model("saved")
    result = tuned.unlearn(subjects="ada", purge=True)
    assert relative(result.purged) == {"saved/people/adapter_model.safetensors"}


def test_a_save_that_does_not_fit_is_explained():
    model, limits = llama(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(UnlearnError, match=f"saved could not .*{os.strerror(errno.EFBIG)}"):
            save_pretrained(model, "saved")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_an_arrow_file_is_no_cache_for_its_name_or_its_folder():
    fit()[0].unlearn(subjects="ada")
    rows = cached(ROWS)
    [cache] = holding("cache")
    Dataset.from_list([row | {"note": "only here"} for row in ROWS]).save_to_disk("annotated")
    own = [cache.with_name(name) for name in ("cache-notes.arrow", "json-train-notes.arrow")]
    for path in own:
        shutil.copy(*holding("annotated"), path)
    with pytest.warns(UserWarning, match="only copy"):
        copy = save_without_erased(rows, "clean", Store("store"), purge=True)
    assert (copy.purged, copy.leftovers) == ([cache], own)
    assert holding("cache") == own
