"""``trace``: which models saw some ids or subjects."""

from typing import Annotated, Any

import typer

from lightning_unlearn.cli.id_options import NOTHING_TO_DO, IdOptions, IdsArgument
from lightning_unlearn.cli.option_groups import with_option_groups
from lightning_unlearn.cli.output import (
    CHECK_FAILED,
    DEFAULT_STORE,
    JsonOption,
    StoreOption,
    print_json,
    print_table,
    print_text,
)
from lightning_unlearn.errors import counted
from lightning_unlearn.store import Exposure, Store
from lightning_unlearn.store.id_files import respellings, unknown_to
from lightning_unlearn.store.ids import Kind

app = typer.Typer()
_SHOWN = 20


@app.command()
@with_option_groups
def trace(
    ids: IdsArgument = None,
    *,
    listed: IdOptions,
    store: StoreOption = DEFAULT_STORE,
    check: Annotated[
        bool, typer.Option("--check", help="Exit with 1 unless every verdict is clean.")
    ] = False,
    as_json: JsonOption = False,
) -> None:
    """Show which models saw these ids or subjects, descendants included.

    \b
    trained    it was in a training batch
    inherited  the model started from weights that saw it
    validated  it was used for validation only
    clean      the model's recorded training never had it
    unknown    the store never saw the id, or the lineage has a gap

    \b
    Example: lightning-unlearn trace --store unlearn --ids-file list.xlsx --column id
    """
    opened = Store(store)
    chosen = listed.read(ids, opened)
    exposures = opened.trace(chosen.ids, chosen.subjects)
    unknown = [
        *_unknown(opened, "sample", "id", chosen.ids),
        *_unknown(opened, "subject", "subject", chosen.subjects),
    ]
    if as_json:
        print_json({"exposures": [vars(exposure) for exposure in exposures], "unknown": unknown})
    elif not (chosen.ids or chosen.subjects):
        print_text(NOTHING_TO_DO)
    else:
        _print_exposures(exposures)
        _print_unknown(unknown)
    if check and (unknown or any(exposure.verdict != "clean" for exposure in exposures)):
        raise typer.Exit(CHECK_FAILED)


def _unknown(store: Store, kind: Kind, noun: str, values: list[str]) -> list[dict[str, Any]]:
    missing = unknown_to(store, kind, values)
    suggestions = respellings(store, kind, missing)
    return [{noun: value, "suggestion": suggestions.get(value)} for value in missing]


def _print_exposures(exposures: list[Exposure]) -> None:
    if not exposures:
        print_text("The store has no models.")
        return
    print_table(
        ["ID OR SUBJECT", "MODEL", "VERDICT", "SHARD", "SLICE", "NOTE"],
        ([e.id or e.subject, e.model, e.verdict, e.shard, e.slice, _note(e)] for e in exposures),
    )


def _note(exposure: Exposure) -> str:
    parts = [
        exposure.subject and f"a subject with {counted(exposure.samples, 'sample')}",
        "treated by an approximate method" if exposure.forgotten else None,
        exposure.reason,
    ]
    return "; ".join(filter(None, parts))


def _print_unknown(unknown: list[dict[str, Any]]) -> None:
    if not unknown:
        return
    print_text(f"\nUnknown to the store: {len(unknown):,}")
    for entry in sorted(unknown, key=lambda entry: entry["suggestion"] is None)[:_SHOWN]:
        hint = f": did you mean {entry['suggestion']!r}?" if entry["suggestion"] else ""
        print_text(f"  {entry.get('id') or entry['subject']!r}{hint}")
    if len(unknown) > _SHOWN:
        print_text(f"  and {len(unknown) - _SHOWN:,} more; --json lists them all")
