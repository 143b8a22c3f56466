import shutil
from pathlib import Path

import pytest

from lightning_unlearn import LineageCallback, Store
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.ids import hex_tokens
from tests.models import loader, seeded, trainer
from tests.store.building import erase, record_fit


@pytest.fixture
def store(tmp_path):
    store = Store(tmp_path / "project" / "store", create=True)
    record_fit(store, "model", [1, 2, 3])
    return store


def saved(store, name, content, model="model"):
    path = store.path.parent / name
    path.parent.mkdir(exist_ok=True)
    path.write_text(content)
    store.artifacts.add(path, store.lineage.require(model))
    return path


def purge(store):
    result = erase(store, [1], "model", [2, 3], purge=True)
    return result.purged, result.leftovers


@pytest.mark.parametrize("content", ["weights", "weights, optimizer", "WEIGHTS AND OPTIMIZER"])
def test_a_rewritten_checkpoint_stays_listed_until_the_user_deletes_it(store, content):
    path = saved(store, "last.ckpt", "weights and optimizer")
    copy = shutil.copy(path, path.with_name("copy.ckpt"))
    path.write_text(content)
    assert purge(store) == ([copy], [path])
    assert purge(store) == ([], [path])
    assert path.read_text() == content
    path.unlink()
    assert purge(store) == ([], [])


def test_a_checkpoint_that_a_clean_model_replaced_is_not_listed(store):
    record_fit(store, "other", [2])
    saved_over, copied_over = saved(store, "a.ckpt", "tainted"), saved(store, "b.ckpt", "tainted 2")
    saved(store, "a.ckpt", "clean", "other")
    shutil.copy(saved(store, "elsewhere/c.ckpt", "clean 2", "other"), copied_over)
    assert purge(store) == ([], [])
    saved_over.write_text("clean, then pruned")
    assert purge(store) == ([], [])


def test_a_checkpoint_that_another_tainted_one_replaced_is_listed(store):
    path, other = saved(store, "a.ckpt", "tainted"), saved(store, "elsewhere/b.ckpt", "tainted 2")
    shutil.copy(other, path)
    assert purge(store) == ([other], [path])


def test_after_a_purge_only_the_same_bytes_are_listed_again(store):
    saved(store, "last.ckpt", "epoch 1")
    path = saved(store, "last.ckpt", "epoch 2")
    assert purge(store) == ([path], [])
    path.write_text("something new")
    assert purge(store) == ([], [])
    path.write_text("epoch 2")
    assert purge(store) == ([path], [])


def test_a_link_in_a_checkpoints_place_is_listed_and_kept(store, tmp_path):
    path = saved(store, "last.ckpt", "tainted")
    path.symlink_to(path.rename(tmp_path / "cached"))
    assert purge(store) == ([], [path])


def test_a_purge_keeps_bytes_that_the_new_version_saved_too(store):
    frozen, head = saved(store, "part-1", "frozen layers"), saved(store, "part-2", "old head")
    erase(store, [1], "model", [2, 3])
    saved(store, "part-1", "frozen layers")
    assert purge(store) == ([head], [frozen])


def test_a_store_that_moved_alone_still_lists_the_files(store, tmp_path):
    path = saved(store, "last.ckpt", "tainted")
    assert purge(Store(store.path.rename(tmp_path / "moved"))) == ([], [path])


def test_a_remote_checkpoint_keeps_its_url_and_is_left_to_the_user(store):
    url = "s3://bucket//runs/./last.ckpt"
    store.artifacts.add(url, store.lineage.require("model"))
    local = saved(store, "last.ckpt", "tainted")
    assert erase(store, [1], "model", [2, 3]).leftovers == [local, url]
    result = erase(store, [1], "model", [2, 3], purge=True)
    assert (result.purged, result.leftovers) == ([local], [url])
    assert url in str(result) and "delete it yourself" in str(result)
    assert "purge=True" not in str(result)
    assert hex_tokens(store.registry.tokens("path", [url]))[0] in result.receipt.read_text()


def test_a_trainers_urls_are_listed_as_given_and_file_urls_as_paths():
    tracked = trainer(LineageCallback("store"), max_epochs=1)
    tracked.fit(seeded(), loader(batch_size=30))
    local = Path("local.ckpt").resolve()
    for url in ("memory://runs/last.ckpt", f"file://{local}"):
        tracked.save_checkpoint(url)
    assert tracked.unlearn(1, dry_run=True).leftovers == [local, "memory://runs/last.ckpt"]


def test_a_file_that_the_first_release_recorded_by_its_name_alone_is_only_listed(store):
    model, folder = store.lineage.require("model"), store.path.parent
    saves = ["model.safetensors", "model-00001-of-00002.safetensors", "adapter_model.bin", "a.ckpt"]
    strays = ["model_of_a_colleague.safetensors", "model.bin", "pytorch_model.old.bin"]
    for name in (*saves, *strays):
        path = folder / name
        path.write_text(name)
        location = {"path": str(path), "digest": file_digest(path), "size": len(name)}
        store.journal.append(
            "artifact.added",
            id=len(store.records.artifacts) + 1,
            model=model.id,
            run=None,
            location=store.journal.put_private(location),
        )
    shutil.copy(folder / "model.bin", folder / "copy.bin")
    saved(store, "model.fp16.safetensors", "saved by this version")
    purged, listed = ({path.name for path in paths} for paths in purge(store))
    assert (purged, listed) == ({*saves, "model.fp16.safetensors"}, {*strays, "copy.bin"})
    assert all((folder / name).exists() for name in listed)
