"""A Trainer in two CPU processes, which are forked to spare the imports."""

import multiprocessing
import os
import socket
import traceback
from pathlib import Path

import pytest
import torch
from accelerate.state import AcceleratorState

from lightning_unlearn import Recipe, Setup, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.integrations.huggingface import CausalLMTask
from lightning_unlearn.methods import NPO
from lightning_unlearn.recipe.queue import serve_queue
from lightning_unlearn.requests.receipts import read_receipt
from tests.integrations.huggingface.helpdesk import (
    ROWS,
    TOKENIZER,
    adapted,
    encoded,
    kept,
    lineage,
    plain,
    shards,
    trained,
    weights,
    without,
)

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not hasattr(os, "fork"), reason="It forks."),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def on_two_ranks(script):
    def run(rank):
        place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        os.environ.update({name: str(value) for name, value in place.items()})
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
        AcceleratorState._reset_state(reset_partial_state=True)
        try:
            meeting = Path("meeting").resolve().as_uri()
            torch.distributed.init_process_group("gloo", meeting, world_size=2, rank=rank)
            script(rank)
            torch.distributed.barrier()
        except BaseException:
            Path(f"failure-{rank}").write_text(traceback.format_exc())

    ranks = [multiprocessing.get_context("fork").Process(target=run, args=[n]) for n in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(300)
        process.kill()
    assert not (failures := [*map(Path.read_text, Path().glob("failure-*"))]), "\n".join(failures)
    assert [process.exitcode for process in ranks] == [0, 0]


def test_a_whole_model_is_recorded_retrained_and_replayed():
    def script(rank):
        trainer = trained(plain(ROWS, lineage(), save_strategy="epoch"))
        assert trainer.args.world_size == 2
        assert weights_hash(trainer.model) == weights(plain(ROWS))
        result = trainer.unlearn(subjects="ada")
        assert weights_hash(trainer.model) == result.weights_after == weights(plain(without("ada")))
        assert len(result.leftovers) == 2
        assert verify(result, trainer=trainer, require=["replay"]).ok
        with pytest.raises(UnlearnError, match="different rows"):
            plain(ROWS[rank::2], lineage("other")).train()
        with pytest.raises(UnlearnError, match="dispatch_batches"):
            stream = encoded(ROWS).to_iterable_dataset()
            options = {"max_steps": 1, "accelerator_config": {"dispatch_batches": False}}
            plain(stream, lineage("other"), **options).train()

        recipe = Recipe(lambda run: Setup(plain(kept(run), lineage(run.store))), "second")
        recipe.fit()
        result = recipe.unlearn("t1")
        assert (result.isolation, result.weights_after) == (
            "checked",
            weights(plain(without("t1"))),
        )
        method, task = NPO(goal=None, max_steps=1), CausalLMTask(TOKENIZER)
        result = recipe.unlearn("t2", method=method, task=task)
        assert weights_hash(result.model) == result.weights_after != result.weights_before

    on_two_ranks(script)
    [request] = Store("store").requests()
    assert weights_hash(load("store", adapted())) == Store("store").models()[0].weights
    alone = plain(without("ada"), lineage())
    assert "was 2" in repr(verify(request.receipts[0], trainer=alone))
    with pytest.raises(UnlearnError, match="number of processes"):
        alone.unlearn("t1")


def test_a_launched_queue_retrains_one_shard_on_both_ranks(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as free:
        monkeypatch.setenv("MASTER_PORT", str(free.getsockname()[1]))
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")

    def sharded(rows, store):
        callback = shards(store, shards=2, slices=2, subjects=None)
        return plain(rows, callback, per_device_train_batch_size=2)

    def function(run):
        return Setup(sharded(kept(run), run.store))

    def faulty(run):
        raise OSError("no table")

    def script(rank):
        recipe = Recipe(function, "store")
        recipe.fit()
        if rank == 0:
            Store("store").record(ids=["t1"])
        served = serve_queue("store", [faulty, function])
        assert len(served.failures) == len(served.receipts) == (rank == 0)
        assert weights(sharded(without("t1"), "twin")) == weights_hash(load("store", adapted()))
        [receipt] = Store("store").requests()[0].receipts
        assert recipe.verify(receipt, require=["replay"], stages=1).ok

    on_two_ranks(script)
    [service] = read_receipt(Store("store").requests()[0].receipts[0])["models"]
    assert (service["isolation"], len(service["shards"])) == ("checked", 1)
