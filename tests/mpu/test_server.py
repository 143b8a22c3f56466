"""Rounds, their receipts, and restarts."""

import copy
import json
from pathlib import Path

import pytest
import torch

from lightning_unlearn import Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.mpu import MPUServer
from lightning_unlearn.requests import LifeCycle
from tests.mpu.tiny import answer, flat, loaded, tiny


def one_round(server, scale=1e-3, **options):
    server.publish("out")
    answer(scale)
    return server.apply("updates", **options)


def statuses():
    return [request.status for request in Store("store").requests()]


def test_each_round_is_applied_and_gets_a_receipt():
    model = tiny()
    start, hashes = flat(model), [weights_hash(model)]
    server = MPUServer(model, "store", copies=3, noise=0.1, learning_rate=0.5)
    for number in (1, 2, 3):
        assert server.publish("out") == [Path(f"out/copy-{k}") for k in (1, 2, 3)]
        assert statuses() == ["done"] * (number - 1) + ["pending"]
        answer(0.02)
        result = server.apply("updates")
        hashes.append(weights_hash(model))
        # A share of each noisy copy comes to that share of the clean model.
        torch.testing.assert_close(flat(model), start * 1.01**number, rtol=0, atol=1e-6)
        assert (result.status, result.guarantee, result.method) == ("done", "approximate", "mpu")
        assert result.model is model and not result.outstanding
        assert [result.weights_before, result.weights_after] == hashes[-2:]
        verification = verify(result.receipt)
        assert verification.ok and verification["weights"].status == "passed"
    assert statuses() == ["done"] * 3
    assert weights_hash(load("store", tiny(seed=1))) == hashes[-1]
    assert not any(Path("store/mpu").iterdir())
    [service] = json.loads(result.receipt.read_text())["models"]
    sent = json.loads(Path("updates/copy-3/mpu.json").read_text())
    assert service["details"]["updates"][2] == sent["files"]["update.safetensors"]
    assert service["details"]["update_norm"] == pytest.approx(0.02, rel=1e-4)
    assert (service["settings"]["copies"], service["settings"]["noise"]) == (3, 0.1)


def test_a_restarted_server_finishes_the_round_and_never_goes_back():
    MPUServer(tiny(), "store", copies=4, noise=0.05).publish("out")
    answer()
    result = MPUServer(tiny(), "store").apply("updates")
    torch.testing.assert_close(flat(result.model), flat(tiny()) * 1.001)
    assert json.loads(result.receipt.read_text())["models"][0]["settings"]["copies"] == 4
    assert weights_hash(MPUServer(tiny(), "store").model) == result.weights_after
    with pytest.raises(UnlearnError, match="neither its weights nor earlier ones"):
        MPUServer(tiny(seed=1), "store")
    assert one_round(MPUServer(tiny(seed=1), "store", name="other")).status == "done"


@pytest.mark.parametrize("step", ["publish", "finish"])
def test_after_a_crash_the_same_call_finishes_the_request(step, monkeypatch):
    def crash(*args, **kwargs):
        raise KeyboardInterrupt

    server = MPUServer(tiny(), "store")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(LifeCycle, step, crash)
        one_round(server)
    assert statuses() == ["pending"]
    assert weights_hash(server.model) == Store("store").models()[0].weights
    result = MPUServer(tiny(), "store").apply("updates")
    torch.testing.assert_close(flat(result.model), flat(tiny()) * 1.001)
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert result.weights_after == weights_hash(result.model)
    assert statuses() == ["done"] and verify(result).ok


def test_a_new_round_takes_the_open_ones_place_and_folder():
    MPUServer(tiny(), "store", copies=3).publish("out")
    Path("out/notes.txt").write_text("mine")
    MPUServer(tiny(), "store").publish("out")
    assert sorted(path.name for path in Path("out").iterdir()) == ["copy-1", "copy-2", "notes.txt"]
    assert statuses() == ["pending"] and len(list(Path("store/mpu").iterdir())) == 1


def test_a_users_own_files_are_never_overwritten():
    server = MPUServer(tiny(), "store")
    first, _ = server.publish("out")
    tiny(seed=1).save_pretrained(first)
    Path("file").write_text("mine")
    for folder, words in (("out", "is in the way"), ("file", "could not be written")):
        with pytest.raises(UnlearnError, match=words):
            server.publish(folder)
    assert weights_hash(loaded(first)) == weights_hash(tiny(seed=1))


def test_copies_updates_and_the_first_checkpoint_are_leftovers():
    tiny().save_pretrained("checkpoint")
    server = MPUServer(loaded("checkpoint"), "store")
    checkpoint = Path("checkpoint/model.safetensors").resolve()
    server.publish("abandoned")
    result = one_round(server)
    tensors = {path.resolve() for path in Path().glob("*/copy-*/*.safetensors")}
    assert len(tensors) == 6 and set(result.leftovers) == {*tensors, checkpoint}
    result = one_round(server, purge=True)
    assert set(result.purged) == tensors and result.leftovers == [checkpoint]
    assert checkpoint.exists() and not any(path.exists() for path in tensors)
    assert one_round(server).status == "done"


def test_named_subjects_are_barred_and_covered_by_the_receipt():
    server = MPUServer(tiny(), "store")
    with pytest.raises(UnlearnError, match="Unknown subjects"):
        server.publish("out", subjects=["author-7"])
    server.publish("out", subjects=["author-7"], unknown="record")
    answer()
    result = MPUServer(tiny(), "store").apply("updates")
    assert verify(result, subjects=["author-7"]).ok and not verify(result, subjects=["x"]).ok
    assert not any("names no ids" in note for note in result.notes)
    assert any("names no ids" in note for note in one_round(server).notes)


def test_a_tracked_model_keeps_its_lineage():
    import lightning as L

    from lightning_unlearn import LineageCallback

    class Module(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.language_model = tiny().train()

        def training_step(self, tokens, _):
            return self.language_model(tokens, labels=tokens).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(
        max_epochs=1, callbacks=[LineageCallback("store")], enable_checkpointing=False, **quiet
    )
    module = Module()
    trainer.fit(module, torch.utils.data.DataLoader(list(torch.arange(24).view(4, 6)), 2))
    server = MPUServer(module, "store")
    server.publish("out", [2])
    answer()
    result = server.apply("updates")
    assert result.samples_erased == 1 and statuses() == ["done"] and verify(result, ids=[2]).ok
    assert weights_hash(load("store", Module())) == weights_hash(module) == result.weights_after
    exact = trainer.unlearn([2])
    assert (exact.status, exact.guarantee) == ("done", "exact")
    assert Path("out/copy-1/model.safetensors").resolve() in exact.leftovers


def test_a_16_bit_model_is_copied_and_updated_in_32_bits():
    model = tiny().to(torch.bfloat16)
    start = copy.deepcopy(model)
    result = one_round(MPUServer(model, "store"), scale=1e-4)
    assert flat(loaded("out/copy-1")).dtype == torch.float32
    torch.testing.assert_close(flat(model), flat(start).float() * 1.0001, rtol=0, atol=1e-6)
    assert any("float32" in note for note in result.notes)
    assert weights_hash(MPUServer(start, "store").model) == result.weights_after


def test_zero_updates_are_not_called_done():
    result = one_round(MPUServer(tiny(), "store"), scale=0)
    assert result.status == "nothing_to_do" and result.weights_after == result.weights_before


@pytest.mark.parametrize(
    "setting",
    [
        {"copies": 1},
        {"copies": 2.5},
        {"noise": -0.1},
        {"noise": float("nan")},
        {"learning_rate": 0},
        {"max_update_norm": "1"},
        {"utility": 3},
        {"tokenizer": "gpt2"},
        {"base": "gpt2"},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(UnlearnError, match=f"{next(iter(setting))}="):
        MPUServer(tiny(), "store", **setting)
