"""Everything that relies on what transformers, TRL and datasets do not promise to keep.

``tests/integrations/huggingface/test_internals.py`` names the part that an upgrade has changed.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch.nn.parallel import DistributedDataParallel

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.per_object import Remembered
from lightning_unlearn._runtime.randomness import global_state, isolated, restore_global_state
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn.integrations.huggingface.models import library, model_of

if TYPE_CHECKING:
    from torch import nn
    from transformers import Trainer, TrainerCallback

_MAP_CACHE = r"cache-[0-9a-f]{16}(_\d{5}_of_\d{5})?\.arrow"
_SPLIT_SHARD = r"(-\d{5}-of-\d{5})?\.arrow"
_TOKENISING, _SCORING = "_prepare_dataset", "_precompute_ref_logps"
_LIBRARIES = {
    *("transformers", "trl", "peft", "sentence_transformers", "accelerate", "torch"),
    *("lightning_unlearn", "builtins", "abc", "typing", "collections", "functools"),
}


@dataclass
class Preparation:
    """One call in which a TRL trainer, while it was built, made ``result`` from ``dataset``."""

    method: Callable[..., Any]
    dataset: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    random: dict[str, Any]
    result: Any

    @property
    def reads_weights(self) -> bool:
        """Whether it scores the rows with the reference model."""
        return self.method.__name__ == _SCORING

    def repeat(self, trainer: Trainer, rows: Any, *, one_to_one: bool = False) -> Any:
        """The same call on other rows. ``one_to_one`` neither packs nor shuffles them."""
        change = _unmixed if one_to_one else lambda value: value
        kwargs = {name: change(value) for name, value in self.kwargs.items()}
        names: dict[str, Any] = {}
        if self.reads_weights:
            # TRL names its cache of the scores by the weights that it was built with.
            reference = vars(trainer).get("ref_model") or model_of(trainer)
            names["_precompute_model_hash"] = weights_hash(reference)
        with isolated(), patched(trainer, **names):
            restore_global_state(self.random)
            return self.method(trainer, rows, *map(change, self.args), **kwargs)


_preparations: Remembered[dict[tuple[str, ...], Preparation]] = Remembered()


@cache
def watch_preparations() -> None:
    """Have TRL's trainers note the datasets that they are given. They keep only the results."""

    def watch(kind: type) -> None:
        if any(package_of(base) == "trl" for base in kind.__mro__):
            for name in (_TOKENISING, _SCORING):
                if inspect.isfunction(method := vars(kind).get(name)):
                    setattr(kind, name, _noting(method))

    base = library("transformers").Trainer
    kinds = [base]
    for kind in kinds:
        kinds += [own for own in kind.__subclasses__() if own not in kinds]
        watch(kind)

    def on_subclass(kind: type, **options: Any) -> None:
        super(base, kind).__init_subclass__(**options)
        watch(kind)

    # TRL imports a trainer only when it is first named.
    base.__init_subclass__ = classmethod(on_subclass)


def preparations_of(trainer: Trainer) -> list[Preparation]:
    """In the order in which they ended, so a subclass's comes after the one that it calls."""
    return list((_preparations.get(trainer) or {}).values())


def _noting(method: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(method)
    def noting(trainer: Trainer, *args: Any, **kwargs: Any) -> Any:
        random, result = global_state(), method(trainer, *args, **kwargs)
        dataset = args[0] if args else kwargs.pop("dataset", result)
        names = [value for value in (*args, *kwargs.values()) if isinstance(value, str)]
        if result is not dataset:
            known = _preparations.get(trainer) or _preparations.set(trainer, {})
            # Later calls, as by evaluate, use the same names.
            call = Preparation(method, dataset, args[1:], kwargs, random, result)
            known.setdefault((method.__module__, method.__qualname__, *names), call)
        return result

    return noting


def _unmixed(argument: Any) -> Any:
    """The only flag among the arguments is ``packing``."""
    if getattr(argument, "shuffle_dataset", False):
        argument = copy.copy(argument)
        argument.shuffle_dataset = False
    return False if argument is True else argument


def package_of(value: Any) -> str:
    """Where a class or a function was defined, or the class of anything else."""
    owner = value if inspect.isclass(value) or inspect.isroutine(value) else type(value)
    return (owner.__module__ or "").partition(".")[0]


def is_users(value: Any) -> bool:
    return package_of(value) not in _LIBRARIES


def batch_size_attributes(size: int) -> dict[str, object]:
    """Attributes that make a Trainer use the batch size that ``auto_find_batch_size`` found."""
    return {"_train_batch_size": size}


def drop_wrapper(trainer: Trainer) -> None:
    """Have the next training wrap the model anew.

    After its first step DDP regroups the gradients, which changes the order of their sums.
    """
    for wrapper in trainer.model_wrapped.modules() if trainer.model_wrapped else ():
        if isinstance(wrapper, DistributedDataParallel):
            wrapper._remove_autograd_hooks()
            trainer.model_wrapped = trainer.accelerator.unwrap_model(
                wrapper, keep_fp32_wrapper=False
            )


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


@contextmanager
def without_dataset_cache() -> Iterator[None]:
    """Have ``map`` leave no copy of the rows beside the dataset, and show no bar.

    It then needs no name for one either, which takes seconds: it hashes all that its function
    refers to, and for TRL's functions that is the whole Trainer.
    """
    datasets = library("datasets")
    unnamed = {"update_fingerprint": lambda *_: datasets.fingerprint.generate_random_fingerprint()}
    with ExitStack() as stack, patched(datasets.arrow_dataset, **unnamed):
        if datasets.is_caching_enabled():
            datasets.disable_caching()
            stack.callback(datasets.enable_caching)
        if not datasets.are_progress_bars_disabled():
            datasets.disable_progress_bars()
            stack.callback(datasets.enable_progress_bars)
        yield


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


@contextmanager
def without_tying_views(model: nn.Module) -> Iterator[None]:
    """With ``ensure_weight_tying``, PEFT keeps tensors that it has done with, and cannot copy."""
    with ExitStack() as stack:
        for layer in model.modules():
            if "tied_adapter" in vars(layer).get("kwargs", ()):
                stack.enter_context(patched(layer, kwargs={}))
        yield


def attention_of(config: object) -> str:
    """The kernel that a model's attention runs on, such as ``"sdpa"``."""
    return str(getattr(config, "_attn_implementation", None))


def ignoring_in_uploads(pattern: str) -> AbstractContextManager[None]:
    """A Trainer's pushes to the Hub leave out these files. It has no setting for that."""
    module = import_module("transformers.trainer")
    owner = module if hasattr(module, "upload_folder") else module.hf_api()
    upload = owner.upload_folder

    def without(**options: Any) -> Any:
        ignored = [*(options.get("ignore_patterns") or ()), pattern]
        return upload(**options | {"ignore_patterns": ignored})

    return patched(owner, upload_folder=without)
