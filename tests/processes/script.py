"""A user's script, which every rank runs from the top: ``script.py DEVICES NODES``."""

import json
import sys
from pathlib import Path

from lightning_unlearn import LineageCallback, verify, weights_hash
from tests.models import Net, Rows, loader, seeded, trainer
from tests.sisa.fresh import sharded

GONE = [3, 17, 40, 41]

if __name__ == "__main__":
    flags = {"strategy": "ddp", "devices": int(sys.argv[1]), "num_nodes": int(sys.argv[2])}
    found = {}
    for kind, own in (
        ("shards", sharded(shards=3, flags=flags)),
        ("plain", trainer(LineageCallback("plain", ids="ids"), **flags)),
    ):
        model = seeded()
        own.fit(model, loader(Rows(augment=True)))
        remaining = loader(Rows(augment=True, forbidden=GONE))
        result = own.unlearn(GONE, train_dataloaders=remaining)
        found[kind] = [weights_hash(model), result.weights_after, str(result.receipt)]
    replay = verify(result.receipt, trainer=own, model=Net(), train_dataloaders=remaining)
    found["replay"] = {check.name: check.status for check in replay.checks}["replay"]
    Path(f"rank-{own.global_rank}.json").write_text(json.dumps(found))
