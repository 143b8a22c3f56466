"""Whether a Trainer's own ``get_train_dataloader`` reads the dataset that it is handed."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightning.fabric.utilities.data import sized_len

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import fresh_loaders, is_users
from lightning_unlearn.integrations.huggingface.trainer.data import selected

if TYPE_CHECKING:
    from transformers import Trainer

_DEPTH = 3


def check_own_loaders(trainer: Trainer) -> list[str]:
    """Refuse a loader that erased rows cannot be kept out of. Returns doubts about the others."""
    uses = ["train"]
    if trainer.args.metric_for_best_model and not isinstance(trainer.eval_dataset, Mapping):
        uses.append("eval")
    doubts = []
    for use in uses:
        hook, attribute = f"get_{use}_dataloader", f"{use}_dataset"
        whole = getattr(trainer, attribute)
        if whole is None or not is_users(getattr(trainer, hook)) or sized_len(whole) == 1:
            continue
        rows = sized_len(whole) if hasattr(whole, "__getitem__") else None
        part = selected(whole, range(rows // 2)) if rows else copy.copy(whole)
        of_whole, of_part = (_read_by(trainer, hook, attribute, own) for own in (whole, part))
        is_other = sized_len(of_whole) != sized_len(of_part) if rows else of_whole is not of_part
        if not (is_other or _refers_to(of_part, part, _DEPTH)):
            raise UnlearnError(
                f"{type(trainer).__name__}.{hook} returns a loader that does not follow "
                f"self.{attribute}, so its rows can be neither recorded nor left out. Build the "
                f"loader from self.{attribute} on each call."
            )
        if rows and (sized_len(of_whole) or 0) > rows:
            doubts.append(f"The Trainer's own {hook} yields more rows than {attribute} has.")
    return doubts


@contextmanager
def attributes_kept(trainer: object) -> Iterator[None]:
    """For a look at what a Trainer would do, which may fill its caches."""
    before = dict(vars(trainer))
    try:
        yield
    finally:
        vars(trainer).clear()
        vars(trainer).update(before)


def _read_by(trainer: Trainer, hook: str, attribute: str, dataset: Any) -> Any:
    with attributes_kept(trainer), isolated():
        vars(trainer).update({attribute: dataset} | fresh_loaders())
        loader = getattr(trainer, hook)()
    return getattr(loader, "dataset", loader)


def _refers_to(value: Any, dataset: Any, depth: int) -> bool:
    inner = value if isinstance(value, list | tuple) else getattr(value, "__dict__", {}).values()
    return value is dataset or (depth > 0 and any(_refers_to(v, dataset, depth - 1) for v in inner))
