"""What FedRecovery needs from the fit: by how much each client has moved the mean of the others.

The paper keeps every update of every round. Its correction is a weighted sum over the rounds, so
one running sum for each client gives the same result.
"""

from dataclasses import dataclass

from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import read_file
from lightning_unlearn.federated.rounds import RoundOutcome
from lightning_unlearn.federated.state_vectors import change
from lightning_unlearn.functional.gradients import Vector, blend, inner
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import SUMS

KEEPS_RESIDUALS = "residuals"
"""In the ``recipe`` of a model whose fit keeps them."""


def residual_role(client: int) -> str:
    return f"{SUMS}/{client}"


@dataclass
class Residuals:
    store: Store
    model: Model

    @property
    def are_kept(self) -> bool:
        return bool(self.model.recipe.get(KEEPS_RESIDUALS))

    def add(self, before: State, outcome: RoundOutcome, numbers: dict[str, int]) -> None:
        """Add a round of the fit, weighted by the squared length of its whole move."""
        whole, rows = change(before, outcome.state), sum(outcome.rows.values())
        weight = inner(whole, whole)
        for name, update in outcome.updates.items():
            share = update.rows / rows
            if len(outcome.updates) == 1:
                residual = whole
            else:
                factor = share / (1 - share)
                residual = blend(factor, change(before, update.state), -factor, whole)
            role = residual_role(numbers[name])
            total = {key: weight * part for key, part in residual.items()}
            if role in self.model.files:
                total = blend(1, total, 1, read_file(self.store, self.model, role))
            self.store.recording.add_file(self.model, to_bytes(total), role)
        self.store.recording.add_file(self.model, to_bytes(self._total() + weight), SUMS)

    def cover(self, client: int) -> bool:
        return residual_role(client) in self.model.files

    def of(self, client: int) -> Vector:
        """The weighted mean of the client's residuals over all rounds."""
        total = self._total() or 1.0
        sums = read_file(self.store, self.model, residual_role(client))
        return {name: part / total for name, part in sums.items()}

    def _total(self) -> float:
        """The sum of all rounds' weights."""
        return read_file(self.store, self.model, SUMS) if SUMS in self.model.files else 0.0
