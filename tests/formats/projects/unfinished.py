"""Fits that the release began and today's code ends."""

from pathlib import Path

import lightning as L
import pytest
import torch

from lightning_unlearn import LineageCallback, SISACallback, Store, UnlearnWarning
from tests.formats.projects.stores import SERVED
from tests.formats.projects.training import (
    ROWS,
    Interruption,
    bits,
    loader,
    naming,
    outcome,
    trainer_with,
)


class StopAfter(L.Callback):
    """Counts over all stages, although each has its own copy of the callbacks."""

    steps_left = 0

    def on_train_batch_start(self, *arguments):
        StopAfter.steps_left -= 1
        if StopAfter.steps_left < 0:
            raise Interruption


class UnfinishedFits:
    def __init__(self, net):
        self.net = net

    def fit_shards(self, steps):
        StopAfter.steps_left = steps
        trainer = trainer_with(SISACallback("shards", shards=2, slices=2, **naming(ROWS)))
        trainer.callbacks.append(StopAfter())
        trainer.fit(module := self.net(), loader())
        return {"steps": steps - StopAfter.steps_left, "bits": bits(module)}

    def fit_plainly(self, epochs, **options):
        trainer = trainer_with(LineageCallback("store", **naming(ROWS)), epochs)
        trainer.fit(self.net(), loader(), **options)
        return trainer

    def make(self):
        torch.manual_seed(1)
        with pytest.raises(Interruption):
            self.fit_shards(steps=8)
        self.fit_plainly(1).save_checkpoint("first.ckpt")

    def resume(self):
        torch.manual_seed(2)
        with pytest.warns(UnlearnWarning, match="Resuming"):
            shards = self.fit_shards(steps=100)
        trainer = self.fit_plainly(2, ckpt_path="first.ckpt")
        resumed = bits(trainer.lightning_module)
        verdicts = [[each.model, each.verdict] for each in Store("store").trace("row-3")]
        result = trainer.unlearn(**SERVED, purge=True)
        assert result.purged == [Path("first.ckpt").resolve()] and not result.purged[0].exists()
        return {"shards": shards, "resumed": [resumed, verdicts], "request": outcome(result)}
