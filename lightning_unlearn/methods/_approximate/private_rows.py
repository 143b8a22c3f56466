"""Rows of embedding tables that belong to the erased samples alone, such as a user's.

No retained sample would ever correct them, and a gradient step would only disguise them.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn.errors import counted, some
from lightning_unlearn.functional.batches import Batch, count_rows
from lightning_unlearn.functional.one_pass import eagerly
from lightning_unlearn.methods._approximate.context import Context

_FEWEST_USES = 3
_FEWEST_EXPECTED = 5
"""In a part of the retained data, a row's absence counts only if this many uses were likely."""


def private_rows(context: Context) -> dict[str, Tensor]:
    """For each table, by its parameter's name, a flag for each row that is to be reset."""
    tables = _possible_tables(context)
    with isolated():
        if not (tables and _lookups(context, tables, context.forget.read(1))):
            return {}
        uses = {
            name: rows.bincount(minlength=len(context.parameters[name]))
            for name, rows in _lookups(context, tables, context.forget.read()).items()
        }
        private, read = {name: counts > 0 for name, counts in uses.items()}, 0
        others = context.retain if context.has_retain else context.held_out
        for batch in others.read() if others else ():
            read += count_rows(batch)
            for name, rows in _lookups(context, tables, [batch]).items():
                if name in private:
                    private[name][rows] = False
            if not any(rows.any() for rows in private.values()):
                break
        if not context.retains_all:
            least = max(_FEWEST_USES, _FEWEST_EXPECTED * context.forget.size() / max(read, 1e-9))
            _note_doubts(context, {n: rows & (uses[n] < least) for n, rows in private.items()})
            private = {name: rows & (uses[name] >= least) for name, rows in private.items()}
    return {name: rows for name, rows in private.items() if rows.any()}


@torch.no_grad()
def reset_rows(context: Context, private: dict[str, Tensor]) -> None:
    """Give the rows the mean of their table's other rows, which is the guess for a newcomer."""
    for name, rows in private.items():
        table = context.parameters[name]
        others = table[~rows]
        context.reset_rows[table] = (rows, others.mean(0) if len(others) else table.new_zeros(()))
    context.hold_reset_rows()
    counts = {name: int(rows.sum()) for name, rows in private.items()}
    context.outcome.details["reset_rows"] = counts
    context.outcome.notes.append(
        f"Reset {counted(sum(counts.values()), 'row')} of {some(counts)}, which no retained sample "
        "uses."
    )


def _note_doubts(context: Context, doubtful: dict[str, Tensor]) -> None:
    if counts := {name: int(rows.sum()) for name, rows in doubtful.items() if rows.any()}:
        context.outcome.notes.append(
            f"Only the erased samples were seen to use {counted(sum(counts.values()), 'row')} of "
            f"{some(counts)}. Those were not reset, because other training data may use them."
        )


def _possible_tables(context: Context) -> dict[int, str]:
    """A transformer's vocabulary is left out: other text may need a token that no kept row has."""
    vocabularies = {
        parameter
        for part in context.model.modules()
        if hasattr(type(part), "get_input_embeddings")
        for parameter in part.parameters()
    }
    named = context.model.named_parameters()
    return {id(p): name for name, p in named if p.requires_grad and p not in vocabularies}


@torch.no_grad()
def _lookups(
    context: Context, tables: dict[int, str], batches: Iterable[Batch]
) -> dict[str, Tensor]:
    """For each table, the number of the row in each lookup."""
    recorder = _LookupRecorder(tables)
    for batch in map(context.place, batches):
        with eagerly(), recorder:
            context.loss(batch)
    return {name: torch.cat(rows) for name, rows in recorder.rows.items()}


class _LookupRecorder(TorchFunctionMode):
    def __init__(self, tables: dict[int, str]) -> None:
        super().__init__()
        self._tables = tables
        self.rows: dict[str, list[Tensor]] = defaultdict(list)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        table, rows = _table_and_rows(func, args)
        is_number = isinstance(rows, Tensor) and rows.dtype in (torch.int32, torch.int64)
        if is_number and id(table) in self._tables:
            rows = rows.flatten().to(table.device) % len(table)
            if (padding := kwargs.get("padding_idx")) is not None:
                rows = rows[rows != padding % len(table)]
            self.rows[self._tables[id(table)]].append(rows)
        return func(*args, **kwargs)


def _table_and_rows(func: Any, args: tuple[Any, ...]) -> tuple[Any, Any]:
    if func in (F.embedding, F.embedding_bag):
        return args[1], args[0]
    if func is Tensor.__getitem__:
        return args[0], args[1][0] if isinstance(args[1], tuple) and args[1] else args[1]
    if func in (torch.index_select, Tensor.index_select) and len(args) == 3 and args[1] == 0:
        return args[0], args[2]
    return None, None
