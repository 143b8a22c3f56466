"""Recognising recorded weights, whole or in part, wherever they turn up again."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.records import Model

_FINGERPRINT_BYTES = 16
REFERENCES = "references"
"""In a model's ``recipe``: what each other module of its training inherited, by its name."""
ALTERED = "altered"
"""The route of a tensor that came from a model in a way that cannot be repeated."""
POSSIBLE = "possible"
"""The route of a tensor that may have come from a model."""


@dataclass(frozen=True)
class Source:
    """Where a tensor came from. ``final`` is false for a checkpoint from the middle of a fit.

    ``route`` is None for the very bits. Else it describes a conversion, or is one of the above.
    """

    model: int
    name: str
    final: bool
    route: Any = None

    def entry(self) -> list[Any]:
        """For ``inherited`` in a model's ``recipe``. ``Source(*entry)`` reads it."""
        return [self.model, self.name, self.final, *[self.route] * (self.route is not None)]


def doubt_about_start(recipe: Mapping[str, Any]) -> str | None:
    """The gap in the lineage of a model whose starting weights could not be placed."""
    inherited = [recipe.get("inherited", {}), *recipe.get(REFERENCES, {}).values()]
    if any(Source(*entry).route == POSSIBLE for own in inherited for entry in own.values()):
        return "its starting weights may be an altered copy of a recorded model's"
    return None


class Sightings:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def add(
        self,
        model: Model,
        weights: str,
        digests: Mapping[str, str],
        *,
        final: bool,
        sketches: bytes | None = None,
    ) -> None:
        """Record the hex digests, by name, of the tensors that ``model``'s training changed."""
        ledger = self._journal.ledger
        with self._journal.transaction():
            self._journal.append(
                "weights.sighted",
                model=model.id,
                weights=weights,
                fingerprints=ledger.put(b"".join(map(_fingerprint, digests.values()))),
                names=ledger.put(json.dumps(list(digests)).encode()),
                final=final,
                **({"sketches": ledger.put(sketches)} if sketches else {}),
            )

    def sources(self, digests: Mapping[str, str]) -> dict[str, Source]:
        """The model that each tensor came from, for those that came from one.

        Where several versions share a tensor, the latest published one answers for it: bits that a
        clean version also has owe nothing to the erased samples.
        """
        records, ledger = self._journal.records, self._journal.ledger
        wanted: dict[bytes, list[str]] = {}
        for name, digest in digests.items():
            wanted.setdefault(_fingerprint(digest), []).append(name)
        sources: dict[str, Source] = {}
        by_standing = sorted(
            records.sightings,
            key=lambda seen: (records.models[seen.model].weights is not None, seen.model),
        )
        for sighting in reversed(by_standing):
            if not wanted:
                break
            packed = ledger.get(sighting.fingerprints)
            starts = range(0, len(packed), _FINGERPRINT_BYTES)
            theirs = [packed[start : start + _FINGERPRINT_BYTES] for start in starts]
            if wanted.keys().isdisjoint(theirs):
                continue
            for their_name, mark in zip(
                json.loads(ledger.get(sighting.names)), theirs, strict=True
            ):
                for name in wanted.pop(mark, []):
                    sources[name] = Source(sighting.model, their_name, sighting.final)
        return sources


def _fingerprint(digest: str) -> bytes:
    return bytes.fromhex(digest)[:_FINGERPRINT_BYTES]
