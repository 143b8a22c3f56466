"""The modules and rows of the projects. Committed pickles name these classes, so they stay here."""

import hashlib
from contextlib import contextmanager

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

ROWS = range(24)
NUMBERS = torch.tensor(ROWS)
INPUTS = torch.stack([NUMBERS % 2 + 1, NUMBERS % 3 - 1, NUMBERS % 7 - 2], 1) / 4
CLASSES = (NUMBERS % 5 < 2).long()


class Interruption(BaseException):
    """Like Ctrl-C, it is no error that a library may handle."""


class Net(L.LightningModule):
    interrupts = False

    def on_train_batch_start(self, batch, index):
        self.stop_if_asked()

    @staticmethod
    def stop_if_asked():
        if Net.interrupts:
            raise Interruption

    def training_step(self, batch, index):
        return self.loss(*batch)

    def predict_step(self, batch, index):
        return self(batch)


class ExactNet(Net):
    """Its numbers are small multiples of a power of two, so no processor has any to round.

    Its weights still depend on the order of the batches and on the random state of each. A
    federation's mean is no such number, but the errors are cut to sixteenths before a step.
    """

    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        start = {"weight": torch.arange(-2, 4).view(2, 3) / 8, "bias": torch.zeros(2)}
        self.layer.load_state_dict(start)

    def forward(self, inputs):
        # Dropout draws its mask by another algorithm on x86 than on Arm; randint does not.
        return self.layer(inputs * torch.randint(3, inputs.shape) if self.training else inputs)

    def loss(self, inputs, classes):
        outputs = self(inputs)
        errors = outputs.detach() - torch.eye(2)[classes]
        return (outputs * (16 * errors).round() / 16).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1 / 16)


class UsualNet(Net):
    """With dropout, batch statistics, Adam and a schedule. Its bits depend on the processor."""

    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.layers = torch.nn.Sequential(
                torch.nn.Linear(3, 8),
                torch.nn.Unflatten(1, (2, 4)),
                torch.nn.BatchNorm1d(2),
                torch.nn.Flatten(),
                torch.nn.Dropout(0.3),
                torch.nn.Linear(8, 2),
            )

    def forward(self, inputs):
        return self.layers(inputs)

    def loss(self, inputs, classes):
        return torch.nn.functional.cross_entropy(self(inputs), classes)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 0.03)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class Encoder(torch.nn.Module):
    """A ridge head on exact features is solved in float64, and rounds to one float32 anywhere."""

    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs):
        Net.stop_if_asked()
        return torch.cat([inputs, self.net(inputs).abs()], 1)


@contextmanager
def interrupted():
    """What is called inside must be stopped by its first training step."""
    with pytest.MonkeyPatch.context() as patch, pytest.raises(Interruption):
        patch.setattr(Net, "interrupts", True)
        yield


def ids_of(rows):
    return [f"row-{row}" for row in rows]


def naming(rows):
    return {"ids": ids_of(rows), "subjects": [f"owner-{row // 2}" for row in rows]}


def without(*erased):
    return [row for row in ROWS if row not in erased]


def loader(rows=ROWS):
    return DataLoader(TensorDataset(INPUTS[list(rows)], CLASSES[list(rows)]), 4, shuffle=True)


def trainer_with(callback, epochs=2):
    return L.Trainer(max_epochs=epochs, callbacks=[callback], accelerator="cpu", barebones=True)


def bits(module):
    """A digest of the tensors that owes nothing to the library's own."""
    digest = hashlib.sha256()
    for name, tensor in sorted(module.state_dict().items()):
        assert tensor.isfinite().all()
        digest.update(name.encode() + tensor.numpy().tobytes())
    return digest.hexdigest()


def outcome(result):
    """What a request must have in common with the same request under the release."""
    fields = ("status", "guarantee", "method", "request", "samples_erased", "shards")
    described = {name: getattr(result, name) for name in fields}
    hashes = {"before": result.weights_before, "after": result.weights_after}
    return described | hashes | {"bits": bits(result.model)}
