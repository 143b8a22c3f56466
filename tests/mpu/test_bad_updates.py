"""A bad update is refused with its reason, the model is unchanged, and the round stays open."""

import json
import pickle
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load, save_file

from lightning_unlearn import Store, UnlearnError, weights_hash
from lightning_unlearn.mpu import MPUServer
from tests.mpu.tiny import answer, edit_json, flat, sign_again, tiny

LAST = Path("updates/copy-2")
TENSORS, MANIFEST = LAST / "update.safetensors", LAST / "mpu.json"
HEAD = "lm_head.weight"


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


def written(data):
    TENSORS.write_bytes(data)
    sign_again(LAST)


def edited(change, signed=True):
    tensors = load(TENSORS.read_bytes())
    tensors |= change(tensors)
    save_file({name: t for name, t in tensors.items() if t is not None}, TENSORS)
    if signed:
        sign_again(LAST)


def swapped():
    LAST.rename("updates/aside")
    Path("updates/copy-1").rename(LAST)
    Path("updates/aside").rename("updates/copy-1")


def linked():
    TENSORS.rename("elsewhere")
    TENSORS.symlink_to(Path("elsewhere").resolve())


def everywhere(**fields):
    for path in Path("updates").glob("*/mpu.json"):
        edit_json(path, **fields)


def one_more():
    shutil.copytree(LAST, "updates/copy-3")
    edit_json("updates/copy-3/mpu.json", copy=3)
    everywhere(copies=3)


DAMAGE = {
    "Every update is missing": lambda: shutil.rmtree("updates"),
    "'copy-2' is missing": lambda: shutil.rmtree(LAST),
    "update.safetensors is missing": TENSORS.unlink,
    "mpu.json is missing": MANIFEST.unlink,
    "update.safetensors is truncated": lambda: TENSORS.write_bytes(TENSORS.read_bytes()[:-9]),
    "mpu.json is truncated": lambda: MANIFEST.write_bytes(MANIFEST.read_bytes()[:40]),
    "is not JSON": lambda: MANIFEST.write_text("[" * 100_000),
    "is not safetensors": lambda: written(pickle.dumps(Touches())),
    "changed after it was written": lambda: edited(lambda t: {HEAD: 2 * t[HEAD]}, signed=False),
    r"has the shape \(39, 16\)": lambda: edited(lambda t: {HEAD: t[HEAD][1:]}),
    "lacks the tensors 'lm_head": lambda: edited(lambda t: {HEAD: None}),
    "has no tensors 'more'": lambda: edited(lambda t: {"more": torch.ones(1)}),
    "has the type I64": lambda: edited(lambda t: {HEAD: t[HEAD].long()}),
    "values that are not finite": lambda: edited(lambda t: {HEAD: t[HEAD] * torch.nan}),
    "are not finite": lambda: edited(lambda t: {HEAD: t[HEAD].double() * 1e300}),
    "beyond max_update_norm": lambda: edited(lambda t: {HEAD: t[HEAD] * 1e4}),
    "its norm is inf": lambda: edited(lambda t: {HEAD: t[HEAD] * 1e30}),
    "is zero, while another": lambda: edited(lambda t: {name: 0 * t[name] for name in t}),
    "round away": lambda: answer(1e-15),
    "another round than copy-1": lambda: edit_json(MANIFEST, round="0" * 32),
    "never published": lambda: everywhere(round="0" * 32),
    "the round has 2 copies": one_more,
    "belongs in a folder named": swapped,
    "format version 2": lambda: edit_json(MANIFEST, version=2),
    "its format is": lambda: edit_json(MANIFEST, format="lightning-unlearn-mpu-copy"),
    "makes no sense": lambda: edit_json(MANIFEST, files={TENSORS.name: "", "../../store": ""}),
    "missing or makes no sense": lambda: edit_json(MANIFEST, copy="2"),
    "behind a link": linked,
}


def opened(**settings):
    server = MPUServer(tiny(), "store", **settings)
    server.publish("out")
    answer()
    return server


def assert_refused(server, words):
    before, entries = weights_hash(server.model), Store("store").records.sequence
    with pytest.raises(UnlearnError, match=words):
        server.apply("updates")
    assert weights_hash(server.model) == before
    assert Store("store").records.sequence == entries


def test_damaged_updates_leave_the_round_open():
    server = opened()
    for words, damage in DAMAGE.items():
        damage()
        assert_refused(server, words)
        answer()
    assert not Path("unpickled").exists()
    server.apply("updates")
    torch.testing.assert_close(flat(server.model), flat(tiny()) * 1.001)


def test_updates_count_once_and_for_their_own_round():
    server = opened()
    server.apply("updates")
    assert_refused(server, "replay")
    assert_refused(MPUServer(tiny(), "store"), "replay")
    server.publish("out")
    assert_refused(server, "replay")
    answer()
    server.publish("out")
    assert_refused(server, "another round than the latest")
    answer()
    assert_refused(MPUServer(tiny(), "store", name="other"), "never published for 'other'")
    Store("store").cancel(2)
    assert_refused(server, "was cancelled")
    server.publish("out")
    answer()
    Store("store").retire("model")
    assert_refused(server, "changed or retired")


def test_a_model_that_changed_since_or_a_lost_secret_is_refused():
    server = opened()
    server.model.lm_head.weight.data += 1
    assert_refused(server, "neither its weights")
    [secret] = Path("store/mpu").iterdir()
    secret.write_bytes(bytes(32))
    assert_refused(MPUServer(tiny(), "store"), "missing or damaged")


def test_without_a_bound_outputs_must_still_be_finite():
    server = opened(max_update_norm=None)
    answer(1e30)
    assert_refused(server, "outputs are not finite")


def test_the_utility_check():
    def smallness(model):
        return -flat(model).norm() / size

    size = flat(tiny()).norm()
    assert_refused(opened(utility=smallness, max_utility_drop=5e-4), "from -1 to -1.001")
    assert_refused(MPUServer(tiny(), "store", utility=lambda _: torch.nan), "utility check")
    assert_refused(MPUServer(tiny(), "store", utility=lambda _: False), "returned False")
    result = MPUServer(tiny(), "store", utility=smallness, max_utility_drop=2e-3).apply("updates")
    assert result.metrics["after"]["utility"] == pytest.approx(-1.001)
    assert json.loads(result.receipt.read_text())["models"][0]["metrics"] == result.metrics
