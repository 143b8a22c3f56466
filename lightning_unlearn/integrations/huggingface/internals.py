"""Everything that relies on what transformers and datasets do not promise to keep.

``tests/integrations/huggingface/test_internals.py`` names the part that an upgrade has changed.
"""

from __future__ import annotations

import inspect
import re
from contextlib import AbstractContextManager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from lightning_unlearn.integrations.huggingface.models import library

if TYPE_CHECKING:
    from transformers import Trainer, TrainerCallback

_MAP_CACHE = r"cache-[0-9a-f]{16}(_\d{5}_of_\d{5})?\.arrow"
_SPLIT_SHARD = r"(-\d{5}-of-\d{5})?\.arrow"


def calling_trainer() -> Trainer | None:
    """The Trainer that is running a hook. Hooks are given everything but the Trainer."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if isinstance(owner := frame.f_locals.get("self"), library("transformers").Trainer):
            return owner
    return None


def kept_columns(trainer: Trainer) -> list[str]:
    """The columns that the Trainer has chosen to pass on, if it has chosen yet."""
    return list(trainer._signature_columns or ())


def fresh_loaders() -> dict[str, object]:
    """Attributes that make a Trainer drop the loaders with persistent workers that it keeps."""
    return {"_eval_dataloaders": {}}


def is_logger(callback: TrainerCallback) -> bool:
    """Whether it is one of the callbacks that ``report_to`` adds."""
    return type(callback).__module__.startswith("transformers.integrations")


def no_init_weights() -> AbstractContextManager[None]:
    """Build models without drawing their weights."""
    # transformers 5 moved it.
    home = "initialization" if find_spec("transformers.initialization") else "modeling_utils"
    return library(f"transformers.{home}").no_init_weights()


def is_cache_file(path: Path) -> bool:
    """Whether ``map`` or ``load_dataset`` wrote this Arrow file, and can write it again."""
    folder = path.parent
    if re.fullmatch(_MAP_CACHE, path.name):
        return True
    # save_to_disk writes both of these, and its files may be the only copy.
    if not (folder / "dataset_info.json").exists() or (folder / "state.json").exists():
        return False
    info = library("datasets").DatasetInfo.from_directory(str(folder))
    stems = (f"{info.dataset_name or info.builder_name}-{split}" for split in info.splits or ())
    return any(re.fullmatch(re.escape(stem) + _SPLIT_SHARD, path.name) for stem in stems)
