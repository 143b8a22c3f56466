"""A Trainer's datasets: which samples they hold, and what is left without the erased ones."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, Subset

from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.catalogue import IdColumns
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn._data.outside_reads import OutsideReads
from lightning_unlearn._data.rows import Rows, parts_of
from lightning_unlearn._data.streams import Gate
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.huggingface.internals import fresh_loaders, kept_columns
from lightning_unlearn.integrations.huggingface.models import library, model_of, without_peft
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows, Split
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.records import Use

_LABELS = ("label", "label_ids")


def loaders_of(rows: SourceRows) -> tuple[DataLoader[Any], list[DataLoader[Any]]]:
    """Over whole source rows, whose ids the Trainer's own loaders have lost. Nothing is packed."""
    trainer = rows.trainer
    args = trainer.args
    wanted = {*inspect.signature(without_peft(model_of(trainer)).forward).parameters, *_LABELS}
    wanted |= {*trainer.label_names, *kept_columns(trainer)}

    def collate(split: Split, batch: list[Any]) -> Any:
        batch = split.each_prepared(batch)
        if args.remove_unused_columns and isinstance(batch[0], Mapping):
            batch = [{name: row[name] for name in row if name in wanted} for row in batch]
        return trainer.data_collator(batch)

    def loader(split: Split, size: int) -> DataLoader[Any]:
        return DataLoader(split.source, size, collate_fn=partial(collate, split))

    validation = [loader(split, args.eval_batch_size) for split in rows.validation]
    return loader(rows.train, args.train_batch_size), validation


def fit_data_of(store: Store, id_columns: IdColumns, rows: SourceRows) -> FitData:
    rows.require_aligned(id_columns.ids)
    args, (train, validation) = rows.trainer.args, loaders_of(rows)
    fit_data = FitData(store, id_columns, train)
    if validation and args.eval_strategy != "no":
        fit_data.add_validation(validation)
    if args.dataloader_num_workers and any(map(is_stream, [train, *fit_data.val])):
        raise UnlearnError(
            "A stream's rows cannot be recorded from a loader's workers. Set "
            "dataloader_num_workers=0, or use a dataset that does not stream."
        )
    return fit_data


def selected(dataset: Any, indices: Any) -> Any:
    """Some rows of a dataset, in a dataset that the Trainer treats as it does the whole."""
    rows = np.asarray(indices).tolist()
    return (
        dataset.select(rows, keep_in_memory=True) if _is_arrow(dataset) else Subset(dataset, rows)
    )


def without_erased(
    rows: SourceRows,
    fit_data: FitData,
    erased: Erased,
    log: BatchLog,
    *,
    other_weights: bool = False,
) -> dict[str, Any]:
    """The Trainer's attributes for one fit. A stream tells ``log`` each row that it yields."""

    def kept(split: Split, loader: Any, use: Use) -> Any:
        if not is_stream(loader):
            source = _kept_rows(split.source, loader.dataset, fit_data.kept(loader, erased))
        elif (gate := fit_data.gate(use, erased)) is None:
            source = split.source
        elif split.steps:
            # TRL goes on to map it, so it has to stay one of datasets' own streams.
            source = split.source.filter(partial(_admits, gate, log, use))
        else:
            source = _RecordedStream(split.source, gate, log, use)
        return split.prepared(source, other_weights=other_weights)

    attributes = {"train_dataset": kept(rows.train, fit_data.train[0], "train")}
    pairs = zip(rows.validation, fit_data.val, strict=False)
    if validation := [kept(split, loader, "validate") for split, loader in pairs]:
        named = rows.trainer.eval_dataset
        attributes["eval_dataset"] = (
            dict(zip(named, validation, strict=True))
            if isinstance(named, Mapping)
            else validation[0]
        )
    return attributes | fresh_loaders()


@contextmanager
def guarding(fit_data: FitData, erased: Erased) -> Iterator[None]:
    """Refuse a callback that reads an erased row from the user's own dataset."""
    reads = OutsideReads()
    with reads.watching([]):
        if any(catalogue.barred(erased).any() for catalogue in fit_data.catalogues):
            reads.follow(fit_data, erased)
        yield


def _kept_rows(source: Any, offered: Any, mask: np.ndarray) -> Any:
    is_whole = offered is source and mask.all()
    return source if is_whole else rows_at(source, offered, np.flatnonzero(mask))


def rows_at(source: Any, offered: Any, indices: np.ndarray) -> Any:
    """``offered`` is ``source``, or a view that puts the recorded rows in the recorded order."""
    if offered is source:
        return selected(source, indices)
    beneath = Rows(parts_of(offered))
    if not (_is_arrow(source) and all(map(_is_arrow, beneath.parts))):
        return Subset(offered, indices.tolist())
    join = library("datasets").concatenate_datasets
    whole = join(beneath.parts) if len(beneath.parts) > 1 else beneath.parts[0]
    return selected(whole, beneath.positions(offered)[indices])


def _is_arrow(dataset: Any) -> bool:
    return isinstance(dataset, library("datasets").Dataset)


def _admits(gate: Gate, log: BatchLog, use: Use, row: Any) -> bool:
    named = gate.read(row)
    if is_kept := not gate.erased_in(named):
        log.add_rows(use, named)
    return is_kept


class _RecordedStream(IterableDataset[Any]):
    def __init__(self, rows: Any, gate: Gate, log: BatchLog, use: Use) -> None:
        self._rows, self._admits = rows, partial(_admits, gate, log, use)

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self._rows, "set_epoch"):
            self._rows.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:
        return filter(self._admits, self._rows)
