"""Imports every module, then fits, erases, verifies and reports, where no extra is installed."""

import pkgutil
import tempfile
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import lightning_unlearn
from lightning_unlearn import SISACallback, Store, UnlearnError, evaluate, verify

EXTRAS = ("transformers", "peft", "datasets", "ultralytics", "cv2", "flwr", "sklearn")


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(4, 2)

    def forward(self, inputs: Tensor) -> Tensor:
        return self.layer(inputs)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def import_all(name: str) -> None:
    """Only an integration may refuse, and then it must name the extra that it needs."""
    try:
        module = import_module(name)
    except UnlearnError as error:
        assert ".integrations." in name and "extra" in str(error), f"{name}: {error}"
        return
    except ModuleNotFoundError as error:
        # Its inner modules are reached only through its public ones.
        is_inner = ".integrations." in name.rpartition(".")[0]
        assert is_inner and error.name in EXTRAS, f"{name}: {error}"
        return
    for child in pkgutil.iter_modules(getattr(module, "__path__", ()), f"{name}."):
        if not child.name.endswith("__main__"):
            import_all(child.name)


def loader(rows: int) -> DataLoader[tuple[Tensor, ...]]:
    inputs = torch.randn(rows, 4)
    return DataLoader(TensorDataset(inputs, (inputs[:, 0] > 0).long()), batch_size=8)


assert not any(map(find_spec, EXTRAS)), "An extra is installed, so this run would show nothing."
import_all(lightning_unlearn.__name__)

L.seed_everything(0)
with tempfile.TemporaryDirectory() as folder:
    store = Path(folder, "store")
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = L.Trainer(max_epochs=2, callbacks=[SISACallback(store, shards=2)], **quiet)
    trainer.fit(Classifier(), loader(64))
    result = trainer.unlearn([3])
    [seen] = Store(store).trace([3])
    assert (result.status, seen.verdict) == ("done", "clean")
    assert verify(result.receipt).ok
    evaluation = evaluate(result.model, forget=loader(16), retain=loader(16), test=loader(16))
    evaluation.to_html(Path(folder, "report.html"))
