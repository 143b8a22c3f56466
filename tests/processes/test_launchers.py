"""Lightning's ways to start processes all give the weights that the others give."""

import json
from pathlib import Path

import pytest
from lightning.pytorch.strategies import DDPStrategy

from lightning_unlearn import LineageCallback, Store, UnlearnError, weights_hash
from tests.models import Net, Rows, loader, seeded, trainer
from tests.processes import script
from tests.processes.ranks import FORKED, all_succeed, free_port, python
from tests.processes.script import GONE
from tests.sisa.fresh import fresh_hash, sharded


def two_nodes():
    where = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return [
        python("-m", "torch.distributed.run", *where, f"--node-rank={node}", script.__file__, 1, 2)
        for node in range(2)
    ]


@pytest.mark.parametrize("start", [lambda: [python(script.__file__, 2, 1)], two_nodes])
def test_a_script_that_every_rank_runs(start):
    assert all_succeed(*start())
    first, second = (json.loads(Path(f"rank-{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert first["shards"][:2] == [fresh_hash(GONE, shards=3)] * 2
    untracked = seeded()
    trainer(**FORKED).fit(untracked, loader(Rows(without=GONE, augment=True)))
    assert first["plain"][:2] == [weights_hash(untracked)] * 2
    assert first["replay"] == "passed"
    for folder in ("store", "plain"):
        [request] = Store(folder).requests()
        assert (request.status, len(request.receipts)) == ("done", 1)


def test_spawned_ranks_serve_a_model_that_one_process_fitted():
    sharded(shards=3).fit(seeded(), loader(Rows(augment=True)))
    spawning, model = sharded(shards=3, flags=FORKED | {"strategy": "ddp_spawn"}), Net(seed=5)
    remaining = loader(Rows(without=GONE, augment=True))
    result = spawning.unlearn(GONE, model=model, train_dataloaders=remaining)
    assert weights_hash(result.model) == weights_hash(model) == fresh_hash(GONE, shards=3)


class Homemade(DDPStrategy):
    pass


def test_another_strategy_is_refused_by_name():
    own = trainer(LineageCallback("store"), strategy=Homemade(start_method="fork"), devices=1)
    with pytest.raises(UnlearnError, match="strategy Homemade is not supported"):
        own.unlearn([1], model=Net())
    with pytest.raises(Exception, match="strategy Homemade is not supported"):
        own.fit(Net(), loader())
    assert not Path("store").exists()
