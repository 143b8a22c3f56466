"""What an approximate method works with, and what it reports."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from lightning_unlearn._lightning.tasks import ModuleTask, Task, task_of
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import Samples, prepared
from lightning_unlearn.evaluation.side_effects import own_randomness
from lightning_unlearn.functional.batches import Batch, copied_batch, count_rows
from lightning_unlearn.functional.checkpointing import without_reentry
from lightning_unlearn.functional.gradients import Vector, evaluating, gradient, trainable
from lightning_unlearn.methods._approximate.adapters import adapters_off
from lightning_unlearn.methods._approximate.overlap import (
    Erasures,
    digests_in,
    leave_out,
    refuse_overlap,
)
from lightning_unlearn.methods._approximate.sets import SampleSet

_Result = TypeVar("_Result")


@dataclass
class Leg:
    """The steps between two checks, so that they can be repeated on a copy of the model.

    Attributes:
        sizes: One for each direction that was computed; 0 if the weights did not move.
        kept: The share of their whole move that stayed; 0 after a rollback.
    """

    sizes: list[float] = field(default_factory=list)
    kept: float = 1.0


@dataclass
class Outcome:
    """How a method ended. Unless ``met``, the weights are as they were.

    Attributes:
        met: Whether the method reached its goal.
        before: Losses and accuracies at the start.
        after: The same at the end. After a miss, those of the nearest safe attempt.
        samples: Sample visits spent on gradients.
        notes: What the user should know, such as the cause of a miss.
        details: Facts for the result and the receipt, such as the steps and their last size.
        legs: The steps that were taken.
    """

    met: bool = False
    before: dict[str, float] = field(default_factory=dict)
    after: dict[str, float] = field(default_factory=dict)
    samples: int = 0
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    legs: list[Leg] = field(default_factory=list)


class Context:
    """One model and its data, for the length of one method's run.

    A method of your own gets one, and takes losses and gradients from it. Build one yourself to run
    a method without a Trainer or a store: ``method.run(Context(model, forget, retain, held_out))``.

    Args:
        model: The model. It is changed in place.
        forget: The samples to forget: a loader, a dataset, batches or a tuple of tensors.
        retain: Training samples that are kept, or samples like them.
        held_out: Samples that the model was never trained on.
        task: How to get a loss and predictions. By default the model's ``unlearning_task``, else
            its ``training_step`` and ``forward``.
        place: Moves a batch to the model's device.
        precision: Opens the context for a forward pass, such as ``torch.autocast``.
        log: Called with some metrics and the number of the step.
        batch_size: For the forget and retain sets. By default, their loaders'.
        retains_all: Whether ``retain`` is all the rest of the training data. Then whatever it
            lacks, such as a class or a user, belongs to the erased samples alone.

    Raises:
        UnlearnError: If a set is of a type that holds no batches.
    """

    def __init__(
        self,
        model: nn.Module,
        forget: Samples,
        retain: Samples | None = None,
        held_out: Samples | None = None,
        *,
        task: Task | None = None,
        place: Callable[[Batch], Batch] | None = None,
        precision: Callable[[], AbstractContextManager[object]] = nullcontext,
        log: Callable[[Mapping[str, float], int], None] = do_nothing,
        batch_size: int | None = None,
        retains_all: bool = False,
    ) -> None:
        self.model, self.retains_all = model, retains_all and retain is not None
        self.reset_rows: dict[Tensor, tuple[Tensor, Tensor]] = {}
        self.task: Task = task or task_of(model) or ModuleTask()
        self.place = place or partial(prepared, model)
        self.precision, self.log = precision, log
        self.forget = SampleSet("forget", forget, self.place, batch_size)
        self._retain = (
            None if retain is None else SampleSet("retain", retain, self.place, batch_size)
        )
        self.held_out = None if held_out is None else SampleSet("held-out", held_out, self.place)
        self.outcome = Outcome()
        self.team: Any = None
        self._start: dict[Tensor, Tensor] = {}
        self._buffers: dict[str, Tensor] = {}
        self._kept_apart = False

    @property
    def has_retain(self) -> bool:
        """Whether there is a retain set."""
        return self._retain is not None

    @property
    def retain(self) -> SampleSet:
        """The samples to keep. Iterating gives shuffled batches on the model's device.

        Raises:
            UnlearnError: If there are none.
        """
        if self._retain is None:
            raise UnlearnError(
                "This method needs samples to keep, and the retain set is missing. Pass retain=, "
                "a loader that may be small or come from similar data, or use 'gradient_ascent'."
            )
        return self._retain

    @property
    def parameters(self) -> Vector:
        """The trainable parameters, by name."""
        return trainable(self.model)

    @cached_property
    def forget_digests(self) -> set[bytes]:
        """A hash of the content of each sample to forget."""
        return digests_in(self.forget)

    def keep_apart(self, *, checked: bool = False, erased: Erasures | None = None) -> None:
        """Keep erased rows out of the retain and held-out sets from now on.

        Args:
            checked: Whether the sets are known not to overlap.
            erased: From rows' hashes to whether an earlier request erased each.

        Raises:
            UnlearnError: If two of the sets overlap.
        """
        if not self._kept_apart:
            others = [data for data in (self._retain, self.held_out) if data]
            if not checked:
                refuse_overlap([self.forget, *others])
            forgotten = self.forget_digests
            for data in others:
                leave_out(data, forgotten, erased)
            self._kept_apart = True

    def loss(self, batch: Batch) -> Tensor:
        """The task's loss.

        Args:
            batch: A batch on the model's device.

        Returns:
            The mean over the batch's samples, with its gradient.
        """
        return self.call(self.task.loss, batch)

    def predict(self, batch: Batch) -> Any:
        """The task's predictions.

        Args:
            batch: A batch on the model's device.

        Returns:
            The model's outputs, a row a sample.
        """
        return self.call(self.task.predict, batch)

    def call(self, function: Callable[[Any, Batch], _Result], batch: Batch) -> _Result:
        """Run a function of the model and a batch at the Trainer's precision.

        Args:
            function: It gets a copy of the batch, which it may change.
            batch: A batch on the model's device.

        Returns:
            What the function returns.
        """
        if torch.is_grad_enabled():
            self.outcome.samples += count_rows(batch)
        with self.precision():
            return function(self.model, copied_batch(batch))

    def gradient(self, loss: Tensor) -> Vector:
        """Differentiate a loss, without touching any ``.grad``.

        Args:
            loss: One number that is attached to its graph.

        Returns:
            The gradient of each trainable parameter, by name.

        Raises:
            UnlearnError: If the loss is not one number, or has no gradient.
        """
        return gradient(loss, self.parameters)

    def gradient_of(self, loss: Callable[..., Tensor], *batches: Batch) -> Vector:
        """Take a loss and differentiate it. With ``all_ranks=True`` the ranks divide the rows.

        Args:
            loss: From the batches to a mean over their rows.
            *batches: On the model's device. One may be None.

        Returns:
            The gradient of each trainable parameter, by name.
        """
        if self.team is None:
            return self.gradient(loss(*batches))
        shared: Vector = self.team.gradient_of(loss, batches)
        return shared

    @contextmanager
    def original(self) -> Iterator[None]:
        """The starting weights, with no gradients: a teacher without a second model."""
        with (
            torch.no_grad(),
            self.wearing({p: self._start.get(p) for p in self.model.parameters()}),
        ):
            # A LoRA adapter that was attached since then has no starting weights to go back to.
            added = {
                p: torch.zeros_like(p) for p in self.parameters.values() if p not in self._start
            }
            with self.wearing(added):
                yield

    @contextmanager
    def base(self) -> Iterator[None]:
        """The model with its PEFT adapters switched off, and no gradients."""
        with torch.no_grad(), adapters_off(self.model):
            yield

    @contextmanager
    def wearing(self, values: Mapping[Any, Tensor | None]) -> Iterator[None]:
        """Point parameters at other values for a while, without copying any.

        Args:
            values: For each parameter, its value meanwhile. With None it keeps its own.
        """
        own = {parameter: parameter.data for parameter in values}
        try:
            for parameter, value in values.items():
                parameter.data = parameter.data if value is None else value
            yield
        finally:
            for parameter, value in own.items():
                parameter.data = value

    @contextmanager
    def attempt(self, seed: int, *, changes: Iterable[Tensor]) -> Iterator[Outcome]:
        """Isolate a run. Unless it ends with ``outcome.met``, the weights are put back.

        Args:
            seed: For all chance during the run. The random state is restored afterwards.
            changes: The parameters that the run might change.

        Yields:
            The outcome, for the run to fill in.
        """
        model, self.outcome = self.model, Outcome()
        flags = {p: (p.requires_grad, p.grad) for p in model.parameters()}
        self._start = {p: p.detach().clone() for p in changes}
        self._buffers = {name: buffer.clone() for name, buffer in model.named_buffers()}
        loaders = [data.loader for data in (self.forget, self._retain, self.held_out) if data]
        try:
            with (
                own_randomness(seed, loaders),
                evaluating(model),
                torch.enable_grad(),
                without_reentry(),
            ):
                for parameter in flags:
                    parameter.grad = None
                yield self.outcome
        except BaseException:
            self.outcome.met = False
            raise
        finally:
            for parameter, (requires_grad, grad) in flags.items():
                parameter.requires_grad, parameter.grad = requires_grad, grad
            self.reset_rows = {}
            if not self.outcome.met:
                self.start_over()
            self._start, self._buffers = {}, {}

    @torch.no_grad()
    def hold_reset_rows(self) -> None:
        """Undo what steps did to embedding rows that were reset, which would encode the samples."""
        for table, (rows, value) in self.reset_rows.items():
            table[rows] = value

    def has_moved(self) -> bool:
        """Whether any weight or buffer has changed since ``attempt`` began."""
        return not all(torch.equal(now, start) for now, start in self._with_starts())

    @torch.no_grad()
    def start_over(self) -> None:
        """Put back the weights and buffers that ``attempt`` began with. Reset rows stay reset."""
        for now, start in self._with_starts():
            now.copy_(start)
        self.hold_reset_rows()

    def _with_starts(self) -> Iterator[tuple[Tensor, Tensor]]:
        yield from self._start.items()
        for name, buffer in self.model.named_buffers():
            if name in self._buffers and buffer.shape == self._buffers[name].shape:
                yield buffer, self._buffers[name]
