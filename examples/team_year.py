"""A year in a team's life: weekly fits, 50 erasure requests, and a certificate for each.

The table of customers grows and loses rows all the time. ``churn`` is fitted on it every Monday,
and ``upsell`` starts from ``churn``. Requests come by ticket, and are served every fourth Friday.
The customers are made up, so it needs no download.
"""

import logging
import tempfile
import warnings
from collections.abc import Iterator
from datetime import date, timedelta
from itertools import count, islice
from pathlib import Path
from random import Random

import lightning as L
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback, Recipe, Run, Setup, Store, load, verify
from lightning_unlearn.recipe import serve_queue
from lightning_unlearn.report import write_overview, write_report

FOLDER = Path(tempfile.mkdtemp(prefix="team-year-"))
STORE = FOLDER / "store"
FIRST_MONDAY = date(2024, 1, 1)

table: list[int] = []
"""The customers' numbers. It stands for a database, which holds today's rows and no others."""


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layer = nn.Linear(6, 2)

    def training_step(self, batch: list[Tensor]) -> Tensor:
        features, labels = batch
        return nn.functional.cross_entropy(self.layer(features), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


def email(customer: int) -> str:
    return f"customer-{customer:04d}@example.com"


def loader(customers: list[int], column: int) -> DataLoader[tuple[Tensor, ...]]:
    """The scaler is computed from every row, so each customer shapes every batch."""
    features = torch.sin(torch.tensor(customers)[:, None] * torch.arange(1.0, 7.0))
    scaled = (features - features.mean(0)) / features.std(0)
    return DataLoader(TensorDataset(scaled, (scaled[:, column] > 0).long()), 64, shuffle=True)


def set_up(run: Run, name: str, column: int, parent: str | None = None) -> Setup:
    L.seed_everything(0, verbose=False)
    kept = run.keeps(table, [email(customer) for customer in table])
    customers = [customer for customer, keep in zip(table, kept, strict=True) if keep]
    model = Classifier()
    if parent:
        load(run.store, model, parent).train()
    emails = [email(customer) for customer in customers]
    callback = LineageCallback(run.store, name=name, ids=customers, subjects=emails)
    trainer = L.Trainer(max_epochs=1, callbacks=[callback], accelerator="cpu", barebones=True)
    return Setup(trainer, model, train_dataloaders=loader(customers, column))


def churn(run: Run) -> Setup:
    return set_up(run, "churn", column=0)


def upsell(run: Run) -> Setup:
    return set_up(run, "upsell", column=1, parent="churn")


RECIPES = [Recipe(churn, STORE, "churn"), Recipe(upsell, STORE, "upsell")]


def live_a_year() -> Iterator[tuple[list[int], dict[int, Path]]]:
    """After each batch: the table of that week's fit, and each customer's certificate."""
    chance, newcomers = Random(0), count()
    table.extend(islice(newcomers, 100))
    asked: dict[int, int] = {}
    for week in range(52):
        fitted_on = table.copy()
        for recipe in RECIPES:
            recipe.fit()
        store = Store(STORE)
        # Last week's models are out of service, and their files are deleted.
        for model in store.models():
            if model.state == "earlier":
                store.retire(model.label)

        table.extend(islice(newcomers, 4))
        table.remove(chance.choice(table))
        if week >= 2:
            customer = chance.choice([c for c in fitted_on if c not in asked.values()])
            wednesday = FIRST_MONDAY + timedelta(weeks=week, days=2)
            request = store.record(
                subjects=email(customer), received=wednesday, ticket=f"DSR-{week}"
            )
            asked[request.id] = customer

        if week % 4 == 3:
            served = serve_queue(store, RECIPES)
            print(f"Week {week + 1}. {served}")
            certificates = {
                asked[number]: store.certificate(
                    number,
                    FOLDER / f"certificates/{number}.json",
                    subject=email(asked[number]),
                    page=FOLDER / f"certificates/{number}.html",
                )
                for number in served.receipts
            }
            yield fitted_on, certificates


def write_pages() -> None:
    print(write_report(FOLDER / "request-50.html", store=STORE, request=50))
    print(write_overview(FOLDER / "requests.html", STORE))


def main() -> None:
    logging.disable(logging.INFO)
    warnings.simplefilter("ignore")
    for _, certificates in live_a_year():
        for customer, path in certificates.items():
            checked = verify(path, public_key=STORE / "signing-key.pub", subjects=email(customer))
            print(f"  {email(customer)}: {checked.outcome if checked.ok else checked.summary()}")
    write_pages()


if __name__ == "__main__":
    main()
