"""What SISA cannot honour, since it orders the batches and divides the epochs itself."""

from collections.abc import Callable
from typing import Any

from lightning.pytorch import Trainer
from torch import nn

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn._data.rows import ELSEWHERE
from lightning_unlearn._lightning.internals import has_time_limit
from lightning_unlearn._lightning.module_copies import built_by, require_copyable
from lightning_unlearn._lightning.packages import callbacks_of, classes
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import some
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.own_sampler import sampling_of
from lightning_unlearn.sisa.plan import Sharding
from lightning_unlearn.store.numbers import as_set

_OR_LINEAGE = "or use LineageCallback and 'retrain'"
_MUST_STAY = {
    "min_steps": None,
    "limit_train_batches": 1.0,
    "overfit_batches": 0.0,
    "reload_dataloaders_every_n_epochs": 0,
}
_UNFIT_CALLBACKS = classes("callbacks.LearningRateFinder", "callbacks.BatchSizeFinder")


def check_trainer(trainer: Trainer, sharding: Sharding, findings: Findings) -> None:
    flags = flags_of(trainer)
    for name, default in _MUST_STAY.items():
        if flags[name] != default or (name == "limit_train_batches" and type(flags[name]) is int):
            findings.refuse(
                f"SISA cannot honour {name}={flags[name]!r}: it plans every batch from max_epochs "
                f"or max_steps. Remove that setting (and fast_dev_run), {_OR_LINEAGE}."
            )
    if flags["max_steps"] == 0 or flags["max_steps"] == flags["max_epochs"] == -1:
        findings.refuse(
            f"SISA cannot honour max_epochs={flags['max_epochs']} with max_steps="
            f"{flags['max_steps']}: it divides the length of training among the slices. Give "
            "max_epochs or max_steps as a number from 1 up."
        )
    elif -1 < flags["max_epochs"] < sharding.slices:
        findings.refuse(
            f"SISA cannot honour slices={sharding.slices} with max_epochs={flags['max_epochs']}: "
            "each slice needs an epoch. Use fewer slices or more epochs."
        )
    for callback in callbacks_of(trainer):
        if isinstance(callback, _UNFIT_CALLBACKS):
            findings.refuse(
                f"SISA cannot honour {type(callback).__name__}: it would carry every shard's data "
                "into the others. Tune beforehand, and pass the values that it found."
            )
        elif isinstance(callback, classes("callbacks.Timer")) and has_time_limit(callback):
            findings.refuse(
                f"SISA cannot honour max_time: it would cut shards short. Remove it, {_OR_LINEAGE}."
            )


def check_loaders(fit_data: FitData, findings: Findings) -> None:
    if len(fit_data.train) != 1:
        findings.refuse(
            f"SISA cannot honour {len(fit_data.train)} training loaders. Join their datasets with "
            f"ConcatDataset, {_OR_LINEAGE}."
        )
    for loader in fit_data.train:
        if is_stream(loader):
            kind = type(getattr(loader, "dataset", loader)).__name__
            findings.refuse(
                f"SISA cannot honour the iterable {kind}, whose batches come ready-made: it forms "
                "each shard's batches itself. Have an IterableDataset yield single rows, and give "
                f"it to a plain DataLoader with a batch_size, {_OR_LINEAGE}."
            )
            continue
        rows = len(loader.dataset)
        if loader.batch_sampler is None:
            findings.refuse(
                f"SISA cannot honour batch_size=None. Give a batch size, {_OR_LINEAGE}."
            )
        elif rows:
            with findings.collecting():
                sampling_of(loader).check(offered_indices(loader))
        if not rows:
            findings.refuse("The training dataset is empty. Give it some rows.")
        elif _repeats_rows(fit_data, loader):
            findings.refuse(
                "SISA cannot honour a dataset that repeats rows, which makes duplicate ids. Keep "
                f"each row once and weight the loss instead, {_OR_LINEAGE}."
            )


def _repeats_rows(fit_data: FitData, loader: Any) -> bool:
    positions = fit_data.catalogue.rows.positions(loader.dataset)
    own = positions[positions != ELSEWHERE]
    return len(as_set(own)) != len(own)


def check_module(module: nn.Module, factory: Callable[[], Any] | None, findings: Findings) -> None:
    if lazy := [name for name, value in module.state_dict().items() if nn.parameter.is_lazy(value)]:
        findings.refuse(
            f"The lazy parameters {some(lazy)} have no starting weights to share among shards. "
            "Run the module once on a dummy input before the fit."
        )
        return
    with findings.collecting(), isolated():
        if factory:
            built_by(factory, module)
        else:
            require_copyable(module)
