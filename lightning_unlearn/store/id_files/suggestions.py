"""Suggestions for ids that a spreadsheet or a typist respelled.

The store holds keyed hashes, so near misses cannot be searched for. Instead, the spellings that
an id may have had are generated and looked up.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from decimal import Decimal
from itertools import compress, islice, product

from lightning_unlearn.store.id_files.table import Known
from lightning_unlearn.store.ids import Kind, distinct_ids
from lightning_unlearn.store.registry import UNKNOWN
from lightning_unlearn.store.store import Store

_KINDS: tuple[Kind, Kind] = ("sample", "subject")
_WIDEST_NUMBER = 20
_THOROUGH = 100
"""Only this many ids of a list get every spelling tried; the others get the likeliest."""
_MOST_CASINGS = 3**6


def known_in(store: Store, kind: Kind) -> Known:
    """A function that tells which of some ids or subjects the store has recorded."""

    def known(values: Sequence[str]) -> list[str]:
        ids = distinct_ids([value for value in values if value.strip()])
        return list(compress(ids, store.registry.numbers(kind, ids) != UNKNOWN))

    return known


def respellings(store: Store, kind: Kind, unknown: Sequence[str]) -> dict[str, str]:
    """For each unknown id that has one, the spelling that the store holds."""
    return suggest(unknown, known_in(store, kind)) if unknown else {}


def unknown_to(store: Store, kind: Kind, values: Sequence[str]) -> list[str]:
    """Those of some canonical ids that the store has never recorded."""
    return list(compress(values, store.registry.numbers(kind, values) == UNKNOWN))


def did_you_mean(store: Store, ids: Sequence[str], subjects: Sequence[str] = ()) -> str:
    """A question about those of some canonical ids that the store holds in another spelling."""
    pairs: list[tuple[str, str]] = []
    for kind, values in zip(_KINDS, (ids, subjects), strict=True):
        pairs += respellings(store, kind, unknown_to(store, kind, values)).items()
    shown = ", ".join(f"{held!r} for {given!r}" for given, held in pairs[:5])
    more = f", and {len(pairs) - 5:,} more like that" if len(pairs) > 5 else ""
    return f"Did you mean {shown}{more}?" if pairs else ""


def suggest(unknown: Sequence[str], known: Known) -> dict[str, str]:
    """For each unknown id that has one, a spelling that ``known`` accepts."""
    first, rest = unknown[:_THOROUGH], unknown[_THOROUGH:]
    found = _look_up({value: list(_spellings(value)) for value in first}, known)
    # One spreadsheet mangles a whole column alike, so the first ids show which widths to try.
    widths = {len(match) for match in found.values() if match.isdigit()}
    for start in range(0, len(rest), 50_000):
        chunk = rest[start : start + 50_000]
        found |= _look_up({value: _likeliest(value, widths) for value in chunk}, known)
    return found


def _look_up(candidates: dict[str, list[str]], known: Known) -> dict[str, str]:
    others = {value: [s for s in options if s != value] for value, options in candidates.items()}
    matches = set(known(list({s for options in others.values() for s in options})))
    best = {value: next((s for s in opts if s in matches), None) for value, opts in others.items()}
    return {value: match for value, match in best.items() if match is not None}


def _likeliest(value: str, widths: Collection[int]) -> list[str]:
    if digits := _digits(value):
        return [digits, *(digits.zfill(width) for width in widths)]
    return [value.lower(), value.upper()]


def _spellings(value: str) -> Iterator[str]:
    for text in dict.fromkeys([value, *_unwrapped(value)]):
        yield text
        yield from _likeliest(text, range(1, _WIDEST_NUMBER + 1))
        parts = re.split(r"([^\W\d_]+)", text)
        casings = [dict.fromkeys([p.lower(), p.capitalize(), p.upper(), p]) for p in parts[::-1]]
        # Reversed, so that the first words vary soonest: names are capitalised, domains are not.
        yield from ("".join(words[::-1]) for words in islice(product(*casings), _MOST_CASINGS))


def _unwrapped(value: str) -> Iterator[str]:
    """The id without what spreadsheets, word processors and mail programs put around it."""
    yield value.lstrip("=").strip("'\"\u2018\u2019\u201c\u201d[],; ")
    yield re.sub(r"^(mailto:|[-*\u2022] )", "", value)
    yield from re.findall(r"<([^<>]+)>$", value)


def _digits(value: str) -> str | None:
    """The whole number that a spreadsheet wrote as 7, 007, 7.0, 7,0, 1,234 or 1.2E+3."""
    if re.fullmatch(r"[1-9][0-9]{0,2}([,.' \xa0\u202f][0-9]{3})+", value):
        return re.sub(r"\D", "", value)
    if not re.fullmatch(r"[0-9]{1,30}([.,][0-9]{1,30})?([eE]\+?[0-9]{1,2})?", value):
        return None
    number = Decimal(value.replace(",", "."))
    return str(int(number)) if number == int(number) else None
