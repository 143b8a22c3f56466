"""A Trainer that Accelerate runs in several processes, each with the whole model."""

from __future__ import annotations

from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from lightning_unlearn._runtime.ranks import open_on_every_rank
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Store

if TYPE_CHECKING:
    from transformers import Trainer


def open_store(trainer: Trainer, folder: Path) -> Store:
    """For a fit, on all of the Trainer's processes at once. Only the first one writes."""
    require_supported_processes(trainer)
    ranks: Any = SimpleNamespace(**place_of(trainer), loggers=())
    return open_on_every_rank(ranks, folder, create=True)


def place_of(trainer: Trainer) -> dict[str, int]:
    """This process among the others, under Lightning's names."""
    args = trainer.args
    return {
        "global_rank": args.process_index,
        "local_rank": args.local_process_index,
        "world_size": args.world_size,
    }


def require_supported_processes(trainer: Trainer) -> None:
    args, kind = trainer.args, trainer.accelerator.distributed_type.value
    is_whole = kind == "NO" or kind.startswith("MULTI_")
    if not is_whole or trainer.get_tp_size() > 1:
        raise UnlearnError(
            f"This Trainer runs under {'tensor parallelism' if is_whole else kind}, where no "
            "process holds the whole model, so its weights cannot be recorded. Use one process, or "
            "data parallelism: accelerate launch or torchrun, without fsdp= and deepspeed=."
        )
    is_dispatched = trainer.accelerator.dispatch_batches is not False
    streams = isinstance(trainer.train_dataset, IterableDataset)
    if args.world_size > 1 and streams and not is_dispatched:
        raise UnlearnError(
            "With dispatch_batches=False each process reads the stream by itself, and only the "
            "first one's rows would be recorded. Leave that out of accelerator_config."
        )
