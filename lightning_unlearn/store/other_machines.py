"""Users' files that were saved on another machine than the one that serves a request."""

import os
import socket
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from functools import cache

from lightning_unlearn.errors import counted, some
from lightning_unlearn.store.home import Home
from lightning_unlearn.store.leftovers import Leftover
from lightning_unlearn.store.records import Artifact
from lightning_unlearn.store.remote_copies import Location

COPIED_BY = "copied-by"
"""The file that names the machine from which a store came to its bucket."""


class OnAnotherMachine(Leftover):
    """Its ``path`` is ``host:path``."""


def with_machine(location: Location) -> Location:
    return location | {"host": socket.gethostname(), "stamp": _stamp(location["path"])}


def on_other_machines(
    home: Home, records: Sequence[tuple[Artifact, Location]], due: Collection[int]
) -> Iterator[Leftover]:
    """Machines that are set up alike have the same paths, so a file here says nothing of theirs.

    Only the very file, on a disk that both have mounted, is left to the search on this machine.
    """

    @cache
    def first_host() -> str:
        # A store in a folder does not record the machine.
        return (home.read(COPIED_BY) or b"").decode(errors="replace") if home.url else ""

    last = {
        (at.get("host") or first_host(), at["path"]): (artifact, at.get("stamp"))
        for artifact, at in records
        if "path" in at
    }
    elsewhere = {host for host, _ in last} - {"", socket.gethostname()}
    for (host, path), (artifact, stamp) in last.items():
        is_due = host in elsewhere and artifact.id in due and not artifact.purged
        if is_due and (stamp is None or stamp != _stamp(path)):
            yield OnAnotherMachine(f"{host}:{path}", None, artifact.id)


def notes_on_other_machines(found: Sequence[Leftover]) -> list[str]:
    hosts = [str(left.path).partition(":")[0] for left in found if type(left) is OnAnotherMachine]
    if not hosts:
        return []
    return [
        f"This machine cannot see {counted(len(hosts), 'leftover')} on {some(sorted(set(hosts)))}. "
        "Repeat the request there with purge=True, or make sure that the disk is gone."
    ]


def _stamp(path: str) -> list[int] | None:
    with suppress(OSError):
        status = os.stat(path)
        return [status.st_ino, status.st_mtime_ns]
    return None
