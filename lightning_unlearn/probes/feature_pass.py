"""One pass over a loader that gives each row its features: reused if unchanged, else encoded."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from lightning.pytorch import Trainer
from numpy.typing import NDArray
from torch.utils.data import DataLoader
from tqdm.auto import tqdm

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.indexed_loader import own_reads
from lightning_unlearn._learners.isolation.rows import ids_of
from lightning_unlearn._lightning.placement import Placement
from lightning_unlearn._runtime.randomness import deterministic_kernels, isolated
from lightning_unlearn._runtime.ranks import Ranks
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.probes.feature_table import Columns, FeatureTable, joined, rows_of
from lightning_unlearn.probes.probe import Probe
from lightning_unlearn.probes.row_encoder import OPAQUE, RowEncoder, SingleRow, as_array
from lightning_unlearn.probes.row_reader import RowReader
from lightning_unlearn.store.feature_files import CHUNK
from lightning_unlearn.store.numbers import Numbers, as_set

_SPOTS = 8
# Features are saved after each round. Rounds double until one reaches either of the limits.
_FIRST_ROUND, _LARGEST_ROUND, _ROUND_SECONDS = 64, 8192, 30


class KnownFeatures:
    """The features that earlier versions stored, for rows that still read the same.

    A hash of the weights does not show that the encoder's code changed, so the first few rows are
    encoded again. If one differs, nothing is reused.
    """

    def __init__(self, tables: list[FeatureTable], encoder: RowEncoder) -> None:
        self._tables, self._encoder = tables, encoder
        self._chunk: int | None = None
        self._rows: dict[tuple[int, int], NDArray[Any]] = {}
        self.checked = 0

    def fill(self, row: SingleRow) -> bool:
        """Give the row its features, if they are known."""
        if row.sample // CHUNK != self._chunk:
            self._load(row.sample // CHUNK)
        features = self._rows.get((row.sample, row.digest))
        if features is None or row.digest == OPAQUE:
            return False
        if self.checked < _SPOTS:
            self._encoder.encode([again := replace(row)])
            if not np.array_equal(again.features, features):  # type: ignore[arg-type]
                self._tables, self._rows = [], {}
                return False
            self.checked += 1
        row.features, row.inputs = features, None
        return True

    def _load(self, chunk: int) -> None:
        self._chunk, self._rows = chunk, {}
        for table in (table for table in self._tables if chunk in table.files):
            # The rows of a damaged file are encoded again.
            with suppress(UnlearnError):
                columns = table.read(chunk)
                keys = zip(columns["samples"].tolist(), columns["digests"].tolist(), strict=True)
                self._rows.update(zip(keys, columns["features"], strict=True))


@dataclass
class FeaturePass:
    """The rows of ``loader`` at ``indices``, which are those of ``samples``."""

    trainer: Trainer
    probe: Probe
    fit_data: FitData
    loader: DataLoader[Any]
    indices: Numbers
    samples: Numbers

    def __post_init__(self) -> None:
        # In the order of their numbers, rows fill one file after another.
        self.samples, firsts = np.unique(self.samples, return_index=True)
        self.indices = self.indices[firsts]
        self._encoder = RowEncoder(self.trainer, self.probe)
        self._reader = RowReader(self.trainer, self.probe, self.fit_data, self.loader)
        self._form: list[Any] | None = None

    def compare(self, table: FeatureTable) -> tuple[dict[int, int], int]:
        """The digests of the samples that ``table`` cannot serve, and how many were encoded."""
        known = KnownFeatures([table], self._encoder)
        with self._running():
            rows = chain.from_iterable(self._blocks(0, 1))
            return {row.sample: row.digest for row in rows if not known.fill(row)}, known.checked

    def write(self, table: FeatureTable, earlier: list[FeatureTable], ranks: Ranks) -> None:
        """Every rank encodes its share, and the first one writes."""
        known, block = KnownFeatures(earlier, self._encoder), self._reader.block
        display = self.trainer.progress_bar_callback
        shown = display and getattr(display, "is_enabled", True) and ranks.is_first
        bar = tqdm(total=len(self.samples), desc="Encoding", unit=" rows", disable=not shown)
        done, count = 0, -(-_FIRST_ROUND // block)
        unwritten: list[Columns] = []
        with self._running(), bar:
            blocks = self._blocks(*((ranks.rank, ranks.size) if ranks.together else (0, 1)))
            while done < len(self.samples):
                began = time.perf_counter()
                own = ranks.each(partial(self._round, islice(blocks, count), known, bar))
                parts, seconds = zip(*ranks.gather((own, time.perf_counter() - began)), strict=True)
                done += sum(len(part["samples"]) for part in parts if part)
                bar.update(done - bar.n)
                unwritten += filter(None, parts)
                ranks.lead(partial(self._save, table, unwritten, done == len(self.samples)))
                if not ranks.is_first:
                    unwritten.clear()
                if max(seconds) < _ROUND_SECONDS and count * block < _LARGEST_ROUND:
                    count *= 2

    @contextmanager
    def _running(self) -> Iterator[None]:
        with (
            Placement(self.trainer, self.probe).active(),
            deterministic_kernels(self.trainer.strategy.root_device),
            isolated(self.loader),
            torch.no_grad(),
            own_reads,
        ):
            self.probe.encoder.eval()
            yield

    def _blocks(self, rank: int, ranks: int) -> Iterator[list[SingleRow]]:
        size = self._reader.block
        spans = [slice(n, n + size) for n in range(rank * size, len(self.samples), ranks * size)]
        read = self._reader.read([self.indices[span] for span in spans])
        for span, pairs in zip(spans, read, strict=True):
            numbered = zip(self.samples[span].tolist(), pairs, strict=True)
            yield [self._encoder.row(sample, *pair) for sample, pair in numbered]

    def _round(
        self, blocks: Iterator[list[SingleRow]], known: KnownFeatures, bar: Any
    ) -> Columns | None:
        rows: list[SingleRow] = []

        def unknown() -> Iterator[SingleRow]:
            for block in blocks:
                rows.extend(block)
                yield from (row for row in block if not known.fill(row))
                bar.update(len(block))

        self._encoder.encode(unknown())
        return self._columns(rows) if rows else None

    def _columns(self, rows: list[SingleRow]) -> Columns:
        features: list[Any] = [row.features for row in rows]
        for row, own in zip(rows, features, strict=True):
            form = [own.shape, own.dtype, row.targets.shape, row.targets.dtype]
            self._form = self._form or form
            if form != self._form or form[2][:1] != (1,):
                raise self._error([row.sample], _other_form(form, self._form))
        columns = {
            "samples": np.array([row.sample for row in rows]),
            "digests": np.array([row.digest for row in rows]),
            "features": np.stack(features),
            "targets": as_array(torch.cat([row.targets for row in rows])),
        }
        if self._fault(columns):
            faults = {row.sample: self._fault(rows_of(columns, [n])) for n, row in enumerate(rows)}
            bad = [sample for sample, fault in faults.items() if fault]
            raise self._error(bad, faults[bad[0]])
        return columns

    def _fault(self, columns: Columns) -> str:
        try:
            self.probe.check_rows(*(torch.from_numpy(columns[n]) for n in ("features", "targets")))
        except UnlearnError as error:
            return str(error)
        return ""

    def _error(self, samples: list[int], fault: str) -> UnlearnError:
        ids = ids_of(self.fit_data, as_set(samples))
        return UnlearnError(f"{f'Rows {some(ids)}' if ids else 'A validation row'}: {fault}")

    @staticmethod
    def _save(table: FeatureTable, unwritten: list[Columns], is_last: bool) -> None:
        """Rows that only begin a new file wait for the next round, so it is written once."""
        columns = joined(unwritten)
        columns = rows_of(columns, np.argsort(columns["samples"]))
        chunks = columns["samples"] // CHUNK
        waits = (chunks == chunks[-1]) & (chunks[0] != chunks[-1] and not is_last)
        table.add(rows_of(columns, ~waits))
        unwritten[:] = [rows_of(columns, waits)]


def _other_form(form: list[Any], first: list[Any]) -> str:
    return (
        f"The features have the shape {form[0]} and the targets {tuple(form[2])} ({form[3]}) in a "
        f"batch of one, and the first row had {first[0]} and {tuple(first[2])} ({first[3]}). Have "
        "the encoder pool to one size, and give every row one target of the same form."
    )
