"""A Trainer's datasets: which samples they hold, and what is left without the erased ones."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._data.streams import Gate
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import fresh_loaders, kept_columns
from lightning_unlearn.integrations.huggingface.models import without_peft
from lightning_unlearn.store import Erased, Store

_LABELS = ("label", "label_ids")


def loaders_of(trainer: Any) -> tuple[DataLoader[Any], list[DataLoader[Any]]]:
    """Over whole rows, whose ids the Trainer's own loaders have lost. Batches are as in a fit."""
    if trainer.train_dataset is None:
        raise UnlearnError(
            "The Trainer has no train_dataset. Give it one, with or without the erased rows."
        )
    args, evaluated = trainer.args, trainer.eval_dataset
    datasets = evaluated.values() if isinstance(evaluated, Mapping) else [evaluated]
    wanted = {*inspect.signature(without_peft(trainer.model).forward).parameters, *_LABELS}
    wanted |= {*trainer.label_names, *kept_columns(trainer)}

    def collate(rows: list[Any]) -> Any:
        if args.remove_unused_columns and isinstance(rows[0], Mapping):
            rows = [{name: row[name] for name in row if name in wanted} for row in rows]
        return trainer.data_collator(rows)

    return DataLoader(trainer.train_dataset, args.train_batch_size, collate_fn=collate), [
        DataLoader(dataset, args.eval_batch_size, collate_fn=collate)
        for dataset in datasets
        if dataset is not None
    ]


def fit_data_of(store: Store, id_columns: IdColumns, trainer: Any) -> FitData:
    train, validation = loaders_of(trainer)
    fit_data = FitData(store, id_columns, train)
    if validation and trainer.args.eval_strategy != "no":
        fit_data.add_validation(validation)
    if trainer.args.dataloader_num_workers and any(map(is_stream, [train, *fit_data.val])):
        raise UnlearnError(
            "A stream's rows cannot be recorded from a loader's workers. Set "
            "dataloader_num_workers=0, or use a dataset that does not stream."
        )
    return fit_data


def without_erased(
    trainer: Any, fit_data: FitData, erased: Erased, log: BatchLog
) -> dict[str, Any]:
    """The Trainer's attributes for one fit. A stream tells ``log`` each row that it yields."""

    def kept(loader: Any, use: Any) -> Any:
        dataset = loader.dataset
        if is_stream(loader):
            gate = fit_data.gate(use, erased)
            return dataset if gate is None else _RecordedStream(dataset, gate, log, use)
        mask = fit_data.kept(loader, erased)
        rows = np.flatnonzero(mask).tolist()
        if mask.all():
            return dataset
        is_arrow = hasattr(dataset, "cache_files")
        return dataset.select(rows, keep_in_memory=True) if is_arrow else Subset(dataset, rows)

    attributes = {"train_dataset": kept(fit_data.train[0], "train")}
    if validation := [kept(loader, "validate") for loader in fit_data.val]:
        named = trainer.eval_dataset
        attributes["eval_dataset"] = (
            dict(zip(named, validation, strict=True))
            if isinstance(named, Mapping)
            else validation[0]
        )
    return attributes | fresh_loaders()


class _RecordedStream(IterableDataset[Any]):
    def __init__(self, rows: Any, gate: Gate, log: BatchLog, use: Any) -> None:
        self._rows, self._gate, self._log, self._use = rows, gate, log, use

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._rows, "set_epoch"):
            self._rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        for row in self._rows:
            named = self._gate.read(row)
            if not self._gate.erased_in(named):
                self._log.add_rows(self._use, named)
                yield row
