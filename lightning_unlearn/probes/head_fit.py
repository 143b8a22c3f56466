"""How one kind of probe gets its head from stored features."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, ClassVar

from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.job import Job
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State, combine_digests, digests_of
from lightning_unlearn._weights.module_state import describe_modes
from lightning_unlearn._weights.stored import (
    Start,
    copied,
    put_weights,
    sight,
    state_of,
    weights_file,
)
from lightning_unlearn.probes.feature_table import TRAIN
from lightning_unlearn.probes.offered_rows import obstacle_in
from lightning_unlearn.probes.probe import Probe
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import Numbers
from lightning_unlearn.store.roles import START, WEIGHTS

PROBE = "probe"
"""In a model's ``recipe``: its kind of head, the head's settings, and how its rows were encoded."""
HEAD_START = f"{START}/head"
"""The start without the encoder, which is far quicker to read."""
_ENCODER = "encoder."

TableRows = dict[str, Numbers]
"""The samples of each table, in the order of their loader."""


@dataclass
class ProbeVersion:
    """A begun model whose features are stored, and which now needs its head.

    Attributes:
        rows: What its new runs are to hold.
        label: As for ``Children``.
        earlier: A version whose features came from the same encoder.
        data: The data and what is erased from it, if a hook may read that.
    """

    store: Store
    model: Model
    start: Start
    rows: TableRows
    label: str | None
    earlier: Model | None = None
    data: tuple[FitData, Erased] | None = None

    def save_weights(self, probe: Probe) -> str:
        """The encoder is as it was at the start, so it is not hashed again."""
        state = state_of(probe)
        digests = encoder_part(self.start.digests) | digests_of(head_part(state))
        with self.store.journal.transaction():
            file = weights_file(state, self.start, digests)
            self.store.recording.add_file(self.model, file, WEIGHTS)
            return sight(self.store, self.model, state, self.start, digests, final=True)


@dataclass
class HeadFit(ABC):
    """The part of a probe's learner that knows its head.

    Attributes:
        name: Marks its models in the store.
        is_solved: Whether the rows alone decide the head, whatever their order and the Trainer.
    """

    name: ClassVar[str]
    is_solved: ClassVar[bool]
    trainer: Trainer
    probe: Any

    def obstacles(self, loaders: list[Any]) -> list[str]:
        """Why it cannot learn from these training loaders, each with the mend."""
        if len(loaders) != 1:
            return [f"it has {len(loaders)} training loaders. Join them with a ConcatDataset"]
        return list(filter(None, [obstacle_in(loaders[0])]))

    def loaders(self, fit_data: FitData) -> dict[str, DataLoader[Any]]:
        """Those whose rows are encoded, by the name of their table."""
        return {TRAIN: fit_data.train[0]}

    def clear(self) -> None:  # noqa: B027
        """Before a fit takes its start."""

    def after_fit(self, fit_data: FitData, erased: Erased) -> None:  # noqa: B027
        """After a fit has published its model."""

    def settings(self) -> dict[str, Any]:
        """Those of the probe that a request must share with the fit."""
        return {}

    def describe_batches(self, fit_data: FitData) -> dict[str, Any]:
        return {}

    @abstractmethod
    def files_needed(self, job: Job, gone: Numbers) -> list[str]:
        """The digests of the feature files that it reads to erase the samples ``gone``."""

    @abstractmethod
    def cost(self, job: Job, gone: Numbers) -> int:
        """The sample visits of that."""

    @abstractmethod
    def remaining(self, job: Job, gone: Numbers) -> tuple[list[RunRecord], TableRows]:
        """The recorded runs that stay, and the rows for new ones."""

    @abstractmethod
    def fit(self, version: ProbeVersion) -> tuple[str, int]:
        """Give the probe its head, and record it. Returns the weights hash and the visits."""

    @contextmanager
    def rolled_back(self, *, always: bool = False, encoder: bool = False) -> Iterator[None]:
        """Put the modes back, and after a failure the head too."""
        probe, failed = self.probe, True
        state = copied(state_of(probe) if encoder else head_part(state_of(probe)))
        in_eval = set(describe_modes(probe)["eval"])
        try:
            yield
            failed = False
        finally:
            if failed or always:
                put_weights(probe, state)
            for name, part in probe.named_modules():
                part.training = name not in in_eval


def fit_on_first_rank(head: HeadFit, version: ProbeVersion) -> tuple[str, int]:
    """So the head does not depend on the number of ranks. Afterwards all of them have it."""
    ranks = ranks_of(version.store)

    def fit() -> tuple[str, int]:
        with ranks.alone():
            return head.fit(version)

    outcome = ranks.lead(fit)
    if ranks.together:
        put_weights(head.probe, ranks.lead(lambda: copied(head_part(state_of(head.probe)))))
    return outcome


def encoder_part(state: State) -> State:
    return {name: value for name, value in state.items() if name.startswith(_ENCODER)}


def head_part(state: State) -> State:
    return {name: value for name, value in state.items() if not name.startswith(_ENCODER)}


def encoder_hash(digests: dict[str, str]) -> str:
    """What ``weights_hash(probe.encoder)`` gives, from the digests of the whole probe."""
    return combine_digests({k.removeprefix(_ENCODER): v for k, v in encoder_part(digests).items()})
