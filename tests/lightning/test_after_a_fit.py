"""What a fit leaves behind still works as Lightning's users expect."""

import lightning as L
import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader

from lightning_unlearn import LineageCallback, SISACallback, UnlearnError
from tests.models import Net, Rows, loader, seeded, trainer


class OnlyForward(Net):
    predict_step = L.LightningModule.predict_step


def test_predict_falls_back_on_the_ensembles_forward():
    fitted, module = trainer(SISACallback("store", shards=2, slices=1)), seeded(OnlyForward)
    fitted.fit(module, loader())
    inputs = torch.stack([Rows()[index][0] for index in range(9)])
    [predicted] = fitted.predict(module, DataLoader(inputs, batch_size=9))
    assert predicted.shape == (9, 3)
    assert torch.allclose(predicted, module.eval()(inputs))


def test_a_refused_loader_leaves_torchs_classes_unpatched():
    class Repeating(Net):
        def train_dataloader(self):
            return loader(Rows([1, 1, 2]))

    before = [dict(vars(kind)) for kind in (DataLoader, BatchSampler)]
    with pytest.raises(UnlearnError, match=r"(?i)duplicate|twice|repeat"):
        trainer(LineageCallback("store", ids="ids")).fit(seeded(Repeating))
    for kind, attributes in zip((DataLoader, BatchSampler), before, strict=True):
        assert kind.__init__ is attributes["__init__"]
        assert not [name for name in vars(kind) if name.startswith("__old")]
