"""Data without indices, whose batches carry their own ids."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

from lightning_unlearn._data.loaders import altered
from lightning_unlearn._data.packed_rows import owners_of
from lightning_unlearn._data.rows import field_of
from lightning_unlearn._data.wrappers import Forwarding
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.store import Erased, Store
from lightning_unlearn.store.ids import Kind, canonical_ids, hex_tokens, tokens_of


@dataclass(frozen=True)
class NamedRows:
    ids: list[str]
    subjects: list[str]


class Gate:
    """Reads ids from rows and batches, and knows the barred ones. Workers get a copy."""

    def __init__(self, store: Store, erased: Erased, ids: Any, subjects: Any) -> None:
        for what, field in (("ids", ids), ("subjects", subjects or ids)):
            if not isinstance(field, str | int):
                raise UnlearnError(
                    f"A batch cannot be attributed: an IterableDataset, or an iterable that is no "
                    f"DataLoader, has no indices. Put its {what} in each batch and name that "
                    f"field, as in {what}='id' (or {what}=2 for a tuple's third item)."
                )
        self._ids, self._subjects, self._key = ids, subjects, store.journal.key
        known = store.registry.tokens_at("sample", erased.barred)
        tokens = (known, erased.sample_tokens, erased.subject_tokens)
        self.barred = frozenset(token for group in tokens for token in hex_tokens(group))

    def read(self, batch: Any) -> NamedRows:
        ids = self._field(batch, self._ids, "ids")
        subjects = [] if self._subjects is None else self._field(batch, self._subjects, "subjects")
        return NamedRows(ids, owners_of(ids, subjects, "A batch"))

    def erased_in(self, rows: NamedRows) -> list[str]:
        named: tuple[tuple[Kind, list[str]], ...] = (
            ("sample", rows.ids),
            ("subject", rows.subjects),
        )
        return [
            text
            for kind, texts in (named if self.barred else ())
            for text, token in zip(
                texts, hex_tokens(tokens_of(self._key, kind, texts)), strict=True
            )
            if token in self.barred
        ]

    def token_of(self, row: Any) -> str:
        return hex_tokens(tokens_of(self._key, "sample", self.read(row).ids))[0]

    def admits(self, row: Any) -> bool:
        try:
            return not self.erased_in(self.read(row))
        except UnlearnError:
            # The field may appear only in collation; each whole batch is checked again.
            return True

    @staticmethod
    def _field(batch: Any, name: str | int, what: str) -> list[str]:
        try:
            values = _flattened(field_of(batch, name))
        except LookupError:
            values = []
        if not values:
            raise UnlearnError(
                f"A batch cannot be attributed: this {type(batch).__name__} has nothing in the "
                f"field {name!r}. Keep that field in every batch, or correct {what}=."
            )
        return canonical_ids(values, what)


def _flattened(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return [leaf for item in value for leaf in _flattened(item)]
    return [value]


def gated(loader: Any, gate: Gate) -> Any:
    """``loader`` without the barred rows, where it takes its rows one at a time."""
    if not isinstance(loader, DataLoader):
        return loader
    if not gate.barred or loader.batch_size is None:
        return altered(loader)
    kind = _SizedGatedStream if hasattr(loader.dataset, "__len__") else _GatedStream
    return altered(loader, dataset=kind(loader.dataset, gate=gate, length=None))


class StreamProxy(Forwarding, IterableDataset[Any]):
    """It passes for the wrapped stream's class too, which litdata's loader asks for."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return self.wrapped.__class__

    def __reduce_ex__(self, protocol: Any) -> Any:
        return _proxy, (type(self), vars(self))


def _proxy(kind: type[StreamProxy], attributes: dict[str, Any]) -> StreamProxy:
    return kind(**attributes)


class _GatedStream(StreamProxy):
    def __iter__(self) -> Iterator[Any]:
        return filter(self.gate.admits, self.wrapped)


class _SizedGatedStream(_GatedStream):
    def __len__(self) -> int:
        # Lightning ends an epoch by the length, so it must be the true one.
        if self.length is None:
            with isolated(self.wrapped):
                self.length: int = sum(1 for _ in self)
        return self.length


class StreamReader(Forwarding):
    """Tells ``listener`` the ids of each batch that is used.

    ``runs_ahead`` says whether Lightning holds one batch back, which it may never use.
    """

    def __init__(
        self,
        loader: Any,
        gate: Gate,
        listener: Callable[[NamedRows], None],
        runs_ahead: Callable[[], bool],
    ) -> None:
        super().__init__(loader, gate=gate, listener=listener, runs_ahead=runs_ahead, length=None)

    def __len__(self) -> int:
        loader = self.wrapped
        is_gated = isinstance(getattr(loader, "dataset", None), StreamProxy)
        if not is_gated or type(loader).__len__ is DataLoader.__len__:
            return len(loader)
        # A loader that counts for itself still counts the barred rows.
        if self.length is None:
            len(loader)
            with isolated(loader):
                self.length: int = sum(1 for _ in altered(loader))
        return self.length

    def __iter__(self) -> Iterator[Any]:
        return self._read(iter(self.wrapped))

    def _read(self, batches: Iterator[Any]) -> Iterator[Any]:
        for batch in batches:
            rows = self.gate.read(batch)
            if erased := self.gate.erased_in(rows):
                raise UnlearnError(
                    f"A batch holds {some(erased)}, which is erased, and its row cannot be taken "
                    "out of a finished batch. Drop the row at its source, or let a DataLoader "
                    "batch single rows that carry the field."
                )
            held_back = self.runs_ahead()
            if not held_back:
                self.listener(rows)
            yield batch
            if held_back:
                self.listener(rows)
