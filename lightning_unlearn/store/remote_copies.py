"""What the record says of copies at URLs. Nothing here contacts them."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

from lightning_unlearn.store.leftovers import Leftover
from lightning_unlearn.store.records import Artifact

Location = dict[str, Any]
"""Where an artifact is. One of three keys says what it is.

``path``, a local file, and ``remote``, a URL, come with the ``digest`` and ``size`` of the bytes if
those could be read. ``logger`` names a class that was given the model. Whatever lies in MLflow also
has the tracking URI as ``mlflow``, and the ``run``.
"""


@dataclass(frozen=True)
class KnownBytes:
    """The SHA-256 of what a purge may delete, and of what is known to be no part of the request."""

    tainted: frozenset[str]
    spared: frozenset[str]
    sizes: frozenset[int]

    @classmethod
    def among(
        cls, records: Iterable[tuple[Artifact, Location]], due: Collection[int]
    ) -> "KnownBytes":
        read = [
            (artifact.id in due, place)
            for artifact, place in records
            if place.get("digest") and place.get("certain", "remote" in place)
        ]
        ours = frozenset(place["digest"] for is_due, place in read if is_due)
        others = frozenset(place["digest"] for is_due, place in read if not is_due)
        # Bytes that are both, such as frozen layers, are neither deleted nor called clean.
        return cls(ours - others, others - ours, frozenset(place["size"] for _, place in read))


@dataclass(frozen=True, kw_only=True)
class RemoteCopy(Leftover):
    """A file at a URL. It has no ``digest``, so only a remote purge acts on it.

    Attributes:
        records: The tainted artifacts that were saved at this URL.
    """

    known: KnownBytes = field(compare=False)
    location: Location = field(compare=False)
    records: tuple[int, ...] = ()


def remote_copies(
    records: list[tuple[Artifact, Location]], due: Collection[int]
) -> Iterator[Leftover]:
    """One for each URL that may still have the bytes of a ``due`` artifact.

    One whose bytes were never read is only listed.
    """
    known, by_url = KnownBytes.among(records, due), defaultdict(list)
    for artifact, location in records:
        if "remote" in location:
            by_url[location["remote"]].append((artifact, location))
    for url, saves in by_url.items():
        ours = [(a.id, location) for a, location in saves if a.id in due and not a.purged]
        versioned = any(location.get("versioned") for _, location in saves)
        is_replaced = saves[-1][1].get("digest") in known.spared and not versioned
        if not ours or is_replaced:
            continue
        if not (read := [save for save in ours if "digest" in save[1]]):
            yield Leftover(url, None, ours[-1][0])
        else:
            number, location = read[-1]
            yield RemoteCopy(
                url,
                None,
                number,
                known=known,
                location=location | {"versioned": versioned},
                records=tuple(number for number, _ in ours),
            )
