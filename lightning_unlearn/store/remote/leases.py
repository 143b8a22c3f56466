"""Locks between machines, which run out when their holder stops renewing them.

A lease only makes writers take turns. What keeps a store right is the log's conditional write.
"""

import hashlib
import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import Any

from filelock import FileLock

from lightning_unlearn.store.files import explain_write_errors
from lightning_unlearn.store.remote.bucket import Bucket, BucketError, pause

SECONDS = 30.0
_RENEWALS = 6
_LONGEST_PAUSE = 1.0
_log = logging.getLogger("lightning_unlearn")

_held: dict[tuple[int, Path, str], "Lease"] = {}
_enforcing: set[Path] = set()


def leases_held(folder: Path) -> "dict[str, Lease]":
    """This process's leases on a store, through whichever ``Store`` it took them."""
    return {key[2]: lease for key, lease in list(_held.items()) if key[:2] == (os.getpid(), folder)}


def taken_over(bucket: Bucket) -> BucketError:
    return BucketError(
        f"Another machine took over the store at {bucket.url}, because this one was silent for "
        f"over {SECONDS:g} s. This step was not published. The store is whole, so repeat the call."
    )


class Lease:
    """The key ``locks/<name>``.

    Attributes:
        was_taken_over: Whether it was taken from a holder that may yet wake up.
    """

    def __init__(self, bucket: Bucket, folder: Path, name: str) -> None:
        self._bucket, self._folder, self._name, self._key = bucket, folder, name, f"locks/{name}"
        self._holder, self._machine = secrets.token_hex(8), ""
        self._etag: str | None = None
        self._renewed, self._ended = 0.0, threading.Event()
        self.was_taken_over = False

    @contextmanager
    def held(self) -> Iterator[None]:
        """Wait for as long as its holder lives."""
        own = (os.getpid(), self._folder, self._name)
        with explain_write_errors(self._folder):
            # This machine's processes queue here, and not by asking the bucket.
            local = FileLock(self._folder / f"{self._name}.lock").acquire()
        with local:
            self._machine = _machine(self._folder)
            self._acquire()
            renewing = threading.Thread(target=self._renew, daemon=True)
            renewing.start()
            _held[own] = self
            try:
                self._require_conditions()
                yield
            finally:
                del _held[own]
                self._ended.set()
                renewing.join()
                # It runs out by itself.
                with suppress(BucketError):
                    self._release()

    def confirm(self) -> None:
        if not self._is_own(self._bucket.head(self._key)):
            raise taken_over(self._bucket)

    def _acquire(self) -> None:
        began, wait, has_told = time.monotonic(), 0.02, False
        seen, since = None, began
        while not self._write(None):
            while (other := self._bucket.head(self._key)) is not None:
                if self._is_own(other):
                    self._etag = other["ETag"]
                    return
                if other["ETag"] != seen:
                    seen, since = other["ETag"], time.monotonic()
                if self._has_run_out(other, time.monotonic() - since):
                    self.was_taken_over = True
                    if self._write(other["ETag"]):
                        return
                if not has_told and (has_told := time.monotonic() - began > 2):
                    _log.warning(
                        "Waiting for another machine on the store at %s.", self._bucket.url
                    )
                pause(wait := min(2 * wait, _LONGEST_PAUSE))

    def _has_run_out(self, other: dict[str, Any], watched: float) -> bool:
        """No machine's clock is compared with another's."""
        facts = _facts(other)
        if facts.get("machine") == self._machine:
            # Its holder would have the local lock, if it lived.
            return True
        if now := other["ResponseMetadata"]["HTTPHeaders"].get("date"):
            # Both times are the service's, in whole seconds. A proxy may repeat the header.
            answered = parsedate_to_datetime(now[: now.find("GMT") + 3])
            watched = max(watched, (answered - other["LastModified"]).total_seconds() - 1)
        return watched > float(facts.get("seconds", SECONDS))

    def _write(self, over: str | None) -> bool:
        began = time.monotonic()
        facts = {"holder": self._holder, "machine": self._machine, "seconds": str(SECONDS)}
        # New content gives a new ETag, by which the others see that the holder lives.
        if etag := self._bucket.write_if(self._key, secrets.token_bytes(8), over, **facts):
            self._etag, self._renewed = etag, began
        return bool(etag)

    def _renew(self) -> None:
        while not self._ended.wait(SECONDS / _RENEWALS):
            with suppress(BucketError):
                if not self._write(self._etag):
                    now = self._bucket.head(self._key)
                    if now is None or not self._is_own(now):
                        return
                    self._etag = now["ETag"]

    def _release(self) -> None:
        bucket, is_fresh = self._bucket, time.monotonic() - self._renewed < SECONDS / 2
        if not (is_fresh or self._is_own(bucket.head(self._key))):
            return
        if bucket.is_versioned and (versions := bucket.versions(self._key)):
            bucket.destroy([version for version in versions if version.key == self._key])
        else:
            bucket.delete(self._key)

    def _require_conditions(self) -> None:
        """A service may accept the conditions and ignore them, so try two that must fail."""
        if self._folder not in _enforcing:
            if self._write(None) or self._write(f'"{"0" * 32}"'):
                raise self._bucket.unconditional()
            _enforcing.add(self._folder)

    def _is_own(self, head: dict[str, Any] | None) -> bool:
        return head is not None and _facts(head).get("holder") == self._holder


def _facts(head: dict[str, Any]) -> dict[str, str]:
    return {name.lower(): value for name, value in head["Metadata"].items()}


def _machine(folder: Path) -> str:
    """The same for the processes that share the local locks, and not for a copy of the disk."""
    mark = folder / "machine"
    with explain_write_errors(mark):
        with suppress(FileExistsError), mark.open("x") as file:
            file.write(secrets.token_hex(16))
        facts = f"{socket.gethostname()} {mark.read_text()} {mark.stat().st_ctime_ns}"
    return hashlib.sha256(facts.encode()).hexdigest()[:16]
