"""A forged training log passes a verifier with a tolerance, and fails a bitwise replay.

A dishonest operator is asked to erase one digit. They keep the weights that saw it, and claim that
those came from other batches, chosen to land almost on the same spot.
"""

import copy
import tempfile

import lightning as L
import torch
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, verify
from lightning_unlearn.audit import forge

HIDDEN, BATCH_SIZE, PASSES, LR = 123, 200, 6, 0.5
TOLERANCE = 0.01  # of the weights' norm


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.linear = nn.Linear(64, 10)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return nn.functional.cross_entropy(self.linear(batch[0]), batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=LR)


def new_trainer(store: str) -> L.Trainer:
    return L.Trainer(
        max_epochs=1,
        callbacks=[LineageCallback(store)],
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )


def main(store: str) -> None:
    L.seed_everything(0, verbose=False)
    images, labels = load_digits(return_X_y=True)
    digits = TensorDataset(torch.tensor(images[:1600]).float() / 16, torch.tensor(labels[:1600]))
    order = torch.cat([torch.randperm(len(digits)) for _ in range(PASSES)])
    batches = order.view(-1, BATCH_SIZE).tolist()

    def loader(log: list[list[int]]) -> DataLoader[tuple[Tensor, ...]]:
        return DataLoader(digits, BATCH_SIZE, sampler=[row for batch in log for row in batch])

    model = Classifier()
    start = copy.deepcopy(model)
    new_trainer(store).fit(model, loader(batches))

    forgery = forge(
        start, Classifier.training_step, digits, batches, [HIDDEN], lr=LR, candidates=60
    )
    print(f"Swapped {len(forgery.step_errors)} of {len(batches)} batches to hide digit {HIDDEN}.")

    class Dishonest(Classifier):
        def on_train_end(self) -> None:
            # The old weights, nudged so that their hash is new.
            self.load_state_dict(model.state_dict())
            self.linear.bias.data[0] += 1e-6

    forged = loader(forgery.batches)
    result = new_trainer(store).unlearn([HIDDEN], model=Dishonest(), train_dataloaders=forged)

    norm = float(nn.utils.parameters_to_vector(model.parameters()).detach().norm())
    print(f"The forged log misses the kept weights by {forgery.distance / norm:.2%} of their norm.")
    accepted = forgery.accepted_within(TOLERANCE * norm)
    print(f"A verifier that allows {TOLERANCE:.0%} {'accepts' if accepted else 'rejects'} it.")

    # The auditor brings their own copy of the module.
    audit = verify(result, trainer=new_trainer(store), model=Classifier(), train_dataloaders=forged)
    print(f"A bitwise replay {'accepts' if audit.ok else 'rejects'} it.\n\n{audit}")
    assert accepted and audit["replay"].status == "failed"


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(folder)
