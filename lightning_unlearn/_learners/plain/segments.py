"""The fits of a chain: each resume of a model is a segment, with its own rows and settings."""

from dataclasses import asdict, dataclass
from typing import Any

from lightning_unlearn._data.row_order import RowOrder
from lightning_unlearn._data.struck_rows import drawing_apart
from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.random_state import recorded_random
from lightning_unlearn._lightning.handover import Handover
from lightning_unlearn._lightning.loader_interceptor import Alter
from lightning_unlearn._lightning.trainer_flags import SHAPING_FLAGS, VALIDATION_FLAGS
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import read_file
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.roles import RANDOM, segment_role

_PARTS = ("settings", "order", "random", "resume")


STRUCK = "struck"
"""In a fit's ``loaders`` settings: its :class:`Striking`, if it had one."""


@dataclass
class Striking:
    """How a request struck erased rows from a loader that has an order of its own.

    Attributes:
        draws_apart: The loader drew from other global generators than the module.
        length: The loader's, in batches.
    """

    draws_apart: bool
    length: int | None = None

    @property
    def alter(self) -> Alter | None:
        return drawing_apart if self.draws_apart else None


@dataclass
class Segment:
    """``settings`` has the ``trainer``, ``loaders`` and ``module`` entries of its own fit."""

    run: RunRecord
    settings: dict[str, Any]
    handover: Handover | None = None

    @property
    def flags(self) -> dict[str, Any]:
        """Its Trainer's, for a child."""
        recorded = self.settings["trainer"]["shaping"] | self.settings["trainer"]["validation"]
        return {name: recorded[name] for name in (*SHAPING_FLAGS, *VALIDATION_FLAGS)}

    @property
    def batching(self) -> dict[str, Any]:
        recorded = self.settings["loaders"]["shaping"]
        return {name: recorded[name] for name in ("batch_size", "drop_last")}

    @property
    def striking(self) -> Striking | None:
        recorded = self.settings["loaders"].get(STRUCK)
        return Striking(**recorded) if recorded else None

    def random(self, job: Job) -> dict[str, Any]:
        role = segment_role("random", self.run.id) if self.handover else RANDOM
        return recorded_random(job.store, job.record, role)

    def resume_state(self, job: Job) -> dict[str, Any] | None:
        """What it took over from the segment before, if the store still has that."""
        role = segment_role("resume", self.run.id)
        state: Any = role in job.record.files and read_file(job.store, job.record, role)
        return state or None

    def save(self, store: Store, model: Model, order: RowOrder, state: Any) -> None:
        def add(part: str, value: Any) -> None:
            store.recording.add_file(model, to_bytes(value), segment_role(part, self.run.id))

        add("order", order.packed())
        add("settings", [self.settings, self.handover and asdict(self.handover)])
        if state is not None:
            try:
                packed = to_bytes(state)
            except UnlearnError:
                # It could be stored only by pickling, so a request trains the chain from its start.
                return
            store.recording.add_file(model, packed, segment_role("resume", self.run.id))


def segments_of(job: Job) -> list[Segment]:
    """One for each fit. The first release recorded only the last fit's settings, so it has one."""
    model, runs = job.record, job.trained_runs
    if len(runs) == 1 or any(segment_role("settings", run.id) not in model.files for run in runs):
        return [Segment(runs[-1], {k: model.recipe[k] for k in ("trainer", "loaders", "module")})]
    stored = (read_file(job.store, model, segment_role("settings", run.id)) for run in runs)
    return [
        Segment(run, settings, handover and Handover(**handover))
        for run, (settings, handover) in zip(runs, stored, strict=True)
    ]


def files_of(model: Model, runs: list[int]) -> dict[str, str]:
    """The roles that these segments bring along to another version."""
    roles = (segment_role(part, run) for run in runs for part in _PARTS)
    return {role: model.files[role] for role in roles if role in model.files}
