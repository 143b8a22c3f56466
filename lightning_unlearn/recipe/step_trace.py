"""A record of every step of a fit, to find where two fits first part."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning.pytorch import LightningModule, Trainer
from torch import Tensor, nn

from lightning_unlearn._lightning.packages import Callback
from lightning_unlearn._lightning.run_recorder import RecordingCallback
from lightning_unlearn._runtime.internals import tree_map
from lightning_unlearn._weights.hashes import digest_of, digests_of

Place = tuple[int | None, int | None]
"""A shard and a slice."""


@dataclass
class _Step:
    epoch: int
    before: dict[str, str]
    batch: str
    rates: list[float]
    loss: str = ""
    after: dict[str, str] = field(default_factory=dict)


class StepTrace:
    """Training a stage again replaces its steps, so the trace is always the current model's."""

    def __init__(self) -> None:
        self.steps: dict[Place, list[_Step]] = {}

    def __deepcopy__(self, memo: Any) -> "StepTrace":
        """Callbacks are reset for each child Trainer, and this has to outlast that."""
        return self

    def begin(self, place: Place) -> None:
        self._own = self.steps[place] = []

    def before_step(self, module: nn.Module, batch: Any, optimizers: Any, epoch: int) -> None:
        values = tree_map(lambda x: x if isinstance(x, Tensor | int | float | str) else None, batch)
        rates = [float(group.get("lr", 0)) for own in optimizers for group in own.param_groups]
        before = _marks(module)
        if self._own and before == self._own[-1].after:
            before = self._own[-1].after
        self._own.append(_Step(epoch, before, digest_of(values), rates))

    def after_step(self, module: nn.Module, loss: Any) -> None:
        self._own[-1].loss, self._own[-1].after = digest_of(loss), _marks(module)

    def first_parting(self, twin: "StepTrace") -> str:
        return next(
            self._partings(twin),
            "Every step is the same, and the weights differ after the last: a hook at the end of "
            "training uses the other rows.",
        )

    def _partings(self, twin: "StepTrace") -> Iterator[str]:
        for (shard, slice_), theirs in twin.steps.items():
            ours = self.steps.get((shard, slice_), [])
            stage = "" if shard is None else f" of shard {shard}, slice {slice_}"
            for number, (one, other) in enumerate(zip(ours, theirs, strict=False), 1):
                if cause := _cause(one, other):
                    yield f"The runs part at step {number}{stage} (epoch {other.epoch}): {cause}."
            if len(ours) != len(theirs):
                yield f"Training{stage} takes {len(ours)} steps, and {len(theirs)} in the twin."


class TracingCallback(Callback):
    def __init__(self, trace: StepTrace) -> None:
        self.trace = trace

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        callbacks = trainer.callbacks  # type: ignore[attr-defined]
        runs = [
            c.recorder.run for c in callbacks if isinstance(c, RecordingCallback) and c.recorder
        ]
        self.trace.begin((runs[0].shard, runs[0].slice) if runs else (None, None))

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self.trace.before_step(pl_module, batch, trainer.optimizers, trainer.current_epoch)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self.trace.after_step(pl_module, outputs.get("loss") if isinstance(outputs, dict) else None)


def _marks(module: nn.Module) -> dict[str, str]:
    """For buffers one each, so that they can be named; for the trained weights, one in all."""
    trained = [p for p in module.parameters() if p.requires_grad]
    buffers = {f"`{name}`": buffer for name, buffer in module.named_buffers()}
    return digests_of(buffers | {"the weights": trained})


def _cause(one: _Step, other: _Step) -> str | None:
    if changed := [name for name, mark in other.before.items() if one.before.get(name) != mark]:
        return f"before it, a hook or the start has made {changed[0]} differ"
    if one.batch != other.batch:
        return "its batch differs, through the rows, the sampler or the collate function"
    if one.rates != other.rates:
        return "its learning rate differs, through a schedule that follows the data"
    if one.loss != other.loss:
        return "the same weights and batch give another loss, so the step uses something else"
    return "the same loss gives other weights" if one.after != other.after else None
