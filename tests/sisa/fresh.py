"""The reference for exactness: a first fit, in another store, on data that lacks the rows."""

import tempfile

from lightning_unlearn import SISACallback, verify, weights_hash
from tests.models import Net, Rows, loader, seeded, trainer


def sharded(*callbacks, store="store", flags=None, **options):
    options = {"shards": 2, "slices": 2, "ids": "ids"} | options
    return trainer(SISACallback(store, **options), *callbacks, **flags or {})


def fresh_hash(without, *callbacks, make=Net, data=None, **options):
    model = seeded(make)
    data = data or [loader(Rows(without=without, augment=True))]
    sharded(*callbacks, store=tempfile.mkdtemp(dir="."), **options).fit(model, *data)
    return weights_hash(model)


def assert_replays(result, data, make=Net, **options):
    """An auditor's own Trainer, module and data give the bits of every stage."""
    given = {"trainer": sharded(**options), "model": seeded(make), "train_dataloaders": data}
    verification = verify(result, **given, require=["replay"])
    assert verification.ok, verification


def ids_in(store, shard=None, slice=None, ids=range(60)):
    return [
        int(exposure.id)
        for exposure in store.trace(ids)
        if exposure.verdict == "trained"
        and shard in (None, exposure.shard)
        and slice in (None, exposure.slice)
    ]
