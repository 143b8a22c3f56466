"""Training one module to give the ensemble's outputs.

The loss is the squared difference of the outputs (Ba and Caruana, arXiv 1312.6184), which suits
logits and regression alike. Batches and seeds follow from the ids, as a shard's do.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lightning_unlearn._data.indexed_loader import SeededBatch, capturing
from lightning_unlearn._data.loaders import with_batches
from lightning_unlearn._learners.binding.member_values import combine_inner
from lightning_unlearn._learners.binding.outputs import combine_outputs, map_together
from lightning_unlearn._lightning.internals import supply_loaders
from lightning_unlearn._lightning.packages import from_package_of
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.stand_ins import outside_the_loop
from lightning_unlearn._lightning.tasks import ModuleTask, task_of
from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import copied, put_weights, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.sisa.plan import hashes_of
from lightning_unlearn.sisa.sampling import shuffled
from lightning_unlearn.sisa.shards import Shards
from lightning_unlearn.store.numbers import Numbers, contains

_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_STEPPING = 1 << 30
_ONE_PLAIN_EPOCH: dict[str, Any] = {
    "max_epochs": 1,
    "min_epochs": 1,
    "max_steps": -1,
    "min_steps": None,
    "limit_train_batches": 1.0,
    "limit_val_batches": 0,
    "val_check_interval": 1.0,
    "accumulate_grad_batches": 1,
    "num_sanity_val_steps": 0,
}


def distilled(
    shards: Shards, ensemble: Any, start: State, samples: Numbers, epochs: int, lr: float
) -> State:
    batches, [loader] = list(_batches(shards, samples, epochs)), shards.fit_data.train
    seeds = iter([batch.seed + _STEPPING for batch in batches])
    parent, children = shards.children.parent, shards.aside()
    with isolated(), ranks_of(shards.store).alone():
        seed_globals(batches[0].seed)
        put_weights(student := shards.modules.new(), start)
        kind = _lesson_class(from_package_of(parent, "LightningModule"))
        lesson = kind(student, ensemble, lr, len(batches))
        planned = with_batches(loader, batches, generator=torch.Generator(), in_order=True)
        # Here and not in the step, since the batch transfer hooks run first and may augment.
        seeded = capturing(planned, lambda _: seed_globals(next(seeds)))
        child = children.build([], leave_out=(object,), **_ONE_PLAIN_EPOCH)
        supply_loaders(child, lambda: seeded, None, lambda given: given)
        datamodule = shards.sources.datamodule
        children.fit(child, lesson, Sources(None if datamodule else seeded, None, datamodule))
    return copied(state_of(student))


def outputs_of(module: nn.Module, batch: Any) -> Any:
    """What the step hands to its loss, which has passed through any preparation in the step."""
    if task := task_of(module):
        return task.predict(module, batch)
    try:
        return ModuleTask(from_step=True).predict(module, batch)
    except UnlearnError:
        return ModuleTask().predict(module, batch)


def nothing_to_imitate() -> UnlearnError:
    return UnlearnError(
        "single='distil' finds no output of the module to imitate. Have forward return tensors, "
        "or give the module an unlearning_task with predict(model, batch)."
    )


def _batches(shards: Shards, samples: Numbers, epochs: int) -> Iterator[SeededBatch]:
    rows = np.flatnonzero(contains(samples, shards.samples))
    seed, size = shards.sharding.seed, max(shards.batch_size, 2)
    hashes = shards.hashes("distil", rows)
    for salt in hashes_of(seed, "distil epoch", map(str, range(epochs))):
        order = shards.indices[rows[shuffled(hashes, salt)]]
        # Of even sizes, since BatchNorm cannot train on a last batch of one.
        for number, indices in enumerate(np.array_split(order, max(len(order) // size, 1))):
            batch = SeededBatch(indices.tolist())
            batch.seed = (int(salt) >> 2) + number
            yield batch


def _loss(outputs: Any, targets: Any) -> Tensor:
    terms: list[Tensor] = []

    def add(output: Any, target: Any) -> None:
        if isinstance(output, Tensor) and output.requires_grad and output.ndim:
            terms.append(nn.functional.mse_loss(output.float(), target.float()))

    map_together(add, outputs, targets)
    if not terms:
        raise nothing_to_imitate()
    return torch.stack(terms).sum()


@cache
def _lesson_class(base: Any) -> Any:
    class Lesson(base):
        """Only the student's step runs, for its outputs. Its optimiser and hooks take no part."""

        def __init__(self, student: Any, ensemble: Any, lr: float, steps: int) -> None:
            super().__init__()
            self.student, self._lr, self._steps = student, lr, steps
            # Not as children, which the Trainer would move and convert.
            self._members: Sequence[nn.Module] = list(ensemble.members)
            self._combine = partial(combine_inner, ensemble)
            for hook in _BATCH_HOOKS:
                self._lend(hook)

        def _lend(self, hook: str) -> None:
            def as_in_training(*args: Any) -> Any:
                with outside_the_loop(self.student, self.trainer):
                    return getattr(self.student, hook)(*args)

            if getattr(type(self.student), hook) is not getattr(base, hook):
                setattr(self, hook, as_in_training)

        def training_step(self, batch: Any) -> Tensor:
            # A step that augments must show the student and each member the same inputs.
            seed = int(torch.randint(2**62, ()))

            def run(module: nn.Module) -> Any:
                seed_globals(seed)
                with outside_the_loop(module, self.trainer):
                    return outputs_of(module, map_together(_cloned, batch))

            with torch.no_grad():
                outputs = [run(member.to(self.device)) for member in self._members]
            return _loss(run(self.student), combine_outputs(outputs, self._combine))

        def configure_optimizers(self) -> Any:
            adam = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], self._lr)
            schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, self._steps)
            return [adam], [{"scheduler": schedule, "interval": "step"}]

    return Lesson


def _cloned(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value
