"""Kills and full disks, while a round is published and while its updates are applied."""

import resource
import signal
from itertools import count
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers

from lightning_unlearn import Store, UnlearnError, weights_hash
from lightning_unlearn.mpu import MPUServer
from tests.mpu.tiny import answer, flat, tiny, unlearn
from tests.requests.kills import assert_survives_kills, exit_code, killed_at, started


def names_in(folder):
    return sorted(path.name for path in Path(folder).iterdir())


@pytest.mark.slow
def test_killed_updates_are_applied_once_by_the_same_call():
    def call():
        return MPUServer(tiny(), "store").apply("updates", purge=True)

    def outcome(result):
        torch.testing.assert_close(flat(result.model), flat(tiny()) * 1.001)
        assert not names_in("store/mpu") and not list(Path().glob("*/copy-*/*.safetensors"))
        return result.weights_after, result.details, names_in("store/objects")

    MPUServer(tiny(), "store").publish("out", subjects=["author-7"], unknown="record")
    answer()
    assert assert_survives_kills(call, outcome) >= 10


@pytest.mark.slow
def test_a_killed_publication_leaves_no_stray_copy_or_secret():
    def publish():
        MPUServer(tiny(), "store").publish("out")

    publish()
    for step in count():
        if (code := exit_code(started(killed_at, step, publish))) == 0:
            break
        assert code == -signal.SIGKILL
        publish()
        assert names_in("out") == ["copy-1", "copy-2"] and len(names_in("store/mpu")) == 1
        assert [request.status for request in Store("store").requests()] == ["pending"]
    assert step >= 10
    answer()
    result = MPUServer(tiny(), "store").apply("updates")
    torch.testing.assert_close(flat(result.model), flat(tiny()) * 1.001)


def test_tidying_up_spares_the_users_files_and_another_models_secret():
    own = [Path("out/.0123abcd.partial/notes.txt"), Path("store/mpu/backup.key")]
    MPUServer(tiny(seed=1), "store", name="other").publish("other")
    for path in own:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("mine")
    MPUServer(tiny(), "store").publish("out")
    assert [path.read_text() for path in own] == ["mine", "mine"]
    answer(copies="other")
    assert MPUServer(tiny(seed=1), "store", name="other").apply("updates").status == "done"


def on_a_full_disk(limit, action):
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(UnlearnError, match=r"could not be written \(File too large\)"):
        action()


@pytest.mark.parametrize(
    ("limit", "words"), [(100, 0), (5_000, 0), (5_000, 1_000)], ids=["json", "tensors", "tokenizer"]
)
def test_a_full_disk_keeps_the_open_round(limit, words):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(n): n for n in range(words)}))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend) if words else None
    server = MPUServer(tiny(), "store", tokenizer=tokenizer)
    server.publish("out")
    assert exit_code(started(on_a_full_disk, limit, lambda: server.publish("out"))) == 0
    assert names_in("out") == ["copy-1", "copy-2"]
    answer()
    assert server.apply("updates").status == "done"


def test_a_client_with_a_full_disk_leaves_nothing():
    MPUServer(tiny(), "store").publish("out")
    assert exit_code(started(on_a_full_disk, 5_000, unlearn)) == 0
    assert not Path("updates").exists()


def test_weights_that_cannot_be_stored_are_taken_back():
    server = MPUServer(tiny(), "store")
    server.publish("out")
    answer()
    Path("store/objects").touch()
    with pytest.raises(UnlearnError, match="could not be written"):
        server.apply("updates")
    assert weights_hash(server.model) == weights_hash(tiny())
    Path("store/objects").unlink()
    torch.testing.assert_close(flat(server.apply("updates").model), flat(tiny()) * 1.001)
