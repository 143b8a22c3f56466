"""Dividing the gradients of an approximate method among the ranks of a DDP Trainer.

Every rank runs the whole method, with the same seed, and so takes the same decisions. Only the
rows of a step are divided. The first rank's weights and measurements are the ones published.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed
from torch import Tensor

from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.batches import Batch, count_rows, map_tensors, pick_rows
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.methods._approximate.context import Context


class Team:
    def __init__(self, context: Context, seed: int) -> None:
        self._context, self._seed = context, seed
        self._rank, self._size = torch.distributed.get_rank(), torch.distributed.get_world_size()
        self._steps, self._has_parted = 0, False

    @contextmanager
    def working(self) -> Iterator[None]:
        """For one run of the method. A rank that fails or ends early leaves no other waiting."""
        model = self._context.model
        self._agree("the start")
        _take_first_ranks([*model.parameters(), *model.buffers()])
        self._context.team = self
        try:
            yield
        except Exception as error:
            if not self._has_parted:
                self._exchange(f"{error!r}", 0)
            raise
        finally:
            self._context.team = None
        self._agree("the end")

    def gradient_of(self, loss: Callable[..., Tensor], batches: Sequence[Batch]) -> Vector:
        """The mean of the ranks' gradients, each on its own rows."""
        context, outcome = self._context, self._context.outcome
        self._steps, before = self._steps + 1, outcome.samples
        # Dropout would move the ranks' generators apart, and those choose the next batch.
        with isolated():
            seed_globals((self._seed + self._steps * self._size + self._rank) % 2**63)
            gradient = context.gradient(loss(*map(self._own_rows, batches)))
        moment = f"step {self._steps}, on the rows {_mark_of(batches)}"
        outcome.samples = before + self._agree(moment, outcome.samples - before)
        gradient = {name: part.contiguous() / self._size for name, part in gradient.items()}
        for work in [torch.distributed.all_reduce(p, async_op=True) for p in gradient.values()]:
            work.wait()
        if context.model.training:
            _take_first_ranks(context.model.buffers())
        return gradient

    def _own_rows(self, batch: Batch) -> Batch:
        """All of a batch that is too small to divide. BatchNorm cannot train on one row."""
        fewest = 2 if self._context.model.training else 1
        if batch is None or (rows := count_rows(batch)) < fewest * self._size:
            return batch
        return pick_rows(batch, range(self._rank, rows, self._size))

    def _agree(self, moment: str, samples: int = 0) -> int:
        """Returns the sum of ``samples``. Other rows on another rank would go unrecorded."""
        moments, counts = zip(*self._exchange(moment, samples), strict=True)
        if len(set(moments)) > 1:
            self._has_parted = True
            where = "; ".join(f"rank {rank} is at {own}" for rank, own in enumerate(moments))
            raise UnlearnError(
                f"The ranks have parted, so nothing was published: {where}. Give every rank the "
                "same data, with no DistributedSampler of your own, or repeat the call without "
                "all_ranks=True."
            )
        return sum(counts)

    def _exchange(self, moment: str, samples: int) -> list[Any]:
        everyones: list[Any] = [None] * self._size
        torch.distributed.all_gather_object(everyones, (moment, samples))
        return everyones


def _mark_of(batches: Sequence[Batch]) -> str:
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    map_tensors(list(batches), note)
    return digest_of(tensors)[:8]


@torch.no_grad()
def _take_first_ranks(tensors: Iterable[Tensor]) -> None:
    for tensor in tensors:
        if tensor.layout == torch.strided:
            torch.distributed.broadcast(shared := tensor.detach().contiguous(), src=0)
            tensor.copy_(shared)
