"""A store that has served one honest request."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import lightning as L

from lightning_unlearn import Store, verify
from lightning_unlearn.requests.receipts import read_receipt
from tests.audit import independent, operators
from tests.audit.operators import Net, loader, trainer

FIELDS = [
    "format",
    "version",
    "store",
    "request",
    "number",
    "received",
    "ended",
    "samples",
    "subjects",
    "subject_samples",
    "guarantee",
    "isolation",
    "models",
    "purged",
    "leftovers",
    "outstanding",
    "environment",
    "journal",
    "signer",
]


@dataclass
class Project:
    """A store after one request, for the subject who owns the rows ``gone``."""

    folder: Path
    sisa: bool
    gone: tuple[int, int]

    @property
    def receipt(self):
        return self.folder / "receipts/request-1-1.json"

    @property
    def service(self):
        return read_receipt(self.receipt)["models"][0]

    @property
    def stages(self):
        return self.service["stages"]

    def copy(self):
        return Project(shutil.copytree(self.folder, Path("store").resolve()), self.sisa, self.gone)

    def unlearn(self, rows, model=None, **options):
        return trainer(self.folder, sisa=self.sisa).unlearn(
            [f"photo-{row}" for row in rows],
            model=model or Net(),
            train_dataloaders=loader(without=[*self.gone, *rows]),
            **options,
        )

    def replay(self, data=None, **options):
        defaults = {"trainer": trainer(self.folder, sisa=self.sisa)}
        if "model" not in options:
            defaults["model"] = Net()
        data = data or loader(without=self.gone)
        return verify(self.receipt, train_dataloaders=data, **defaults | options)

    def failures(self):
        """Each failed check with its detail. The independent verifier must name the same."""
        verification = verify(self.receipt)
        found = {check.name: check.detail for check in verification.problems}
        assert verification.ok == (not found)
        assert independent.failures(self.receipt, self.folder) == list(found), found
        return found


def fitted(folder, *, sisa):
    L.seed_everything(0, verbose=False)
    fit, model = trainer(folder, sisa=sisa), Net()
    fit.fit(model, loader())
    return fit, model


def served(folder, *, sisa):
    fit, _ = fitted(folder, sisa=sisa)
    exposures = Store(folder).trace(operators.ids(loader().dataset))
    row = next(row for row, exposure in enumerate(exposures) if not exposure.slice) // 2 * 2
    fit.unlearn(subjects=[f"person-{row // 2}@example.com"])
    return Project(folder, sisa, (row, row + 1))


def statuses(verification, *names):
    return [verification[name].status for name in names]
