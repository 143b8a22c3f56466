"""Rounds in the store: their public facts in the journal, each one's secret in a file of its own.

So a store can go to an auditor without the secret of an open round.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.mpu.messages import MessagePart
from lightning_unlearn.mpu.secret import Secret
from lightning_unlearn.store import Leftover, Store
from lightning_unlearn.store.files import (
    explain_write_errors,
    file_digest,
    remove_half_written,
    write_atomically,
)
from lightning_unlearn.store.shared_folders import MPU_SECRETS

_PUBLISHED, _APPLIED = "mpu.published", "mpu.applied"
_VERSION = 1
_SECRET_FILES = f"{'[0-9a-f]' * 32}.key"


@dataclass
class CopyRound:
    """``model`` is the version that was copied. ``locations`` name private blobs of file paths."""

    id: str
    request: int
    model: int
    settings: dict[str, Any]
    copies: list[str]
    secret_check: str
    locations: list[str]
    updates: list[str] | None = None


class CopyRounds:
    """The rounds of one name. Only the latest can be open."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name = store, name
        self._secrets = store.journal.home.shared(MPU_SECRETS)

    def all(self) -> list[CopyRound]:
        rounds: dict[str, CopyRound] = {}
        for entry in self._store.records.others:
            fields = dict(entry.payload)
            if entry.kind not in (_PUBLISHED, _APPLIED) or fields.pop("name") != self._name:
                continue
            if fields.pop("version") != _VERSION:
                raise UnlearnError(
                    f"The store at {self._store.location} has MPU rounds in a later format. "
                    "Upgrade lightning-unlearn."
                )
            location = fields.pop("location")
            if entry.kind == _PUBLISHED:
                rounds[fields["id"]] = CopyRound(**fields, locations=[location])
            else:
                rounds[fields["id"]].updates = fields["updates"]
                rounds[fields["id"]].locations.append(location)
        return list(rounds.values())

    def open(
        self,
        parts: Sequence[MessagePart],
        secret: Secret,
        *,
        request: int,
        model: int,
        settings: dict[str, Any],
    ) -> None:
        self._secrets.fetch()
        write_atomically(self._secret_path(parts[0].round), secret.key, mode=0o600)
        self._secrets.publish()
        facts = {"request": request, "model": model, "settings": settings}
        digests = [part.digest for part in parts]
        self._append(_PUBLISHED, parts, copies=digests, secret_check=_check(secret), **facts)

    def close(self, parts: Sequence[MessagePart]) -> None:
        self._append(_APPLIED, parts, updates=[part.digest for part in parts])

    def answered_by(self, parts: Sequence[MessagePart]) -> CopyRound:
        """The open round of these updates, or the one that a crash left without a receipt."""
        rounds, first = self.all(), parts[0]
        round = next((round for round in rounds if round.id == first.round), None)
        start = f"The updates in {first.folder.parent} are refused:"
        if round is None:
            raise UnlearnError(
                f"{start} they are from another round, {first.round}, which the store at "
                f"{self._store.location} never published for {self._name!r}. Check store= and "
                "name=."
            )
        request = self._store.records.requests[round.request]
        if round.updates is not None:
            unfinished = request.pending and round is rounds[-1]
            if unfinished and round.updates == [part.digest for part in parts]:
                return round
            cause = "their round was applied already, so this is a replay"
        elif request.cancelled:
            cause = f"their round's request, {request.id}, was cancelled"
        elif round is not rounds[-1]:
            cause = "they are from another round than the latest, which took that one's place"
        elif self._store.lineage.model(round.model).state != "current":
            cause = f"{self._name!r} was changed or retired after their round was published"
        elif len(parts) != len(round.copies):
            cause = f"there are {len(parts)}, and the round has {len(round.copies)} copies"
        else:
            return round
        raise UnlearnError(f"{start} {cause}. Have the client work on newly published copies.")

    def secret(self, round: CopyRound) -> Secret:
        self._secrets.fetch()
        path = self._secret_path(round.id)
        secret = Secret(path.read_bytes() if path.is_file() else b"")
        if _check(secret) != round.secret_check:
            raise UnlearnError(
                f"The round's secret, {path}, is missing or damaged, and its updates mean nothing "
                "without it. Restore that file, or publish a new round."
            )
        return secret

    def forget_spent_secrets(self) -> None:
        """Keep only the open round's of each name. A crash may have left one without a round."""
        open_rounds = {
            entry.payload["name"]: entry.payload["id"] if entry.kind == _PUBLISHED else None
            for entry in self._store.records.others
            if entry.kind in (_PUBLISHED, _APPLIED)
        }
        self._secrets.fetch()
        remove_half_written(self._secrets.path, _SECRET_FILES)
        for path in self._secrets.path.glob(_SECRET_FILES):
            if path.stem not in open_rounds.values():
                with explain_write_errors(path):
                    path.unlink()
        self._secrets.publish()

    def leftovers(self) -> list[Leftover]:
        """Copies are working models that know the data, and updates are made from it."""
        written: dict[Path, set[str]] = {}
        for round in self.all():
            for location, digests in zip(
                round.locations, (round.copies, round.updates), strict=False
            ):
                paths = self._store.journal.private(location)
                for path, digest in zip(paths, digests or (), strict=True):
                    written.setdefault(Path(path), set()).add(digest)
        found = {path: file_digest(path) for path in written if path.is_file()}
        return [Leftover(path, now) for path, now in found.items() if now in written[path]]

    def _append(self, kind: str, parts: Sequence[MessagePart], **facts: Any) -> None:
        journal = self._store.journal
        name = parts[0].kind.tensors
        with journal.transaction():
            location = journal.put_private([str(part.folder.resolve() / name) for part in parts])
            identity = {"version": _VERSION, "name": self._name, "id": parts[0].round}
            journal.append(kind, **identity, location=location, **facts)

    def _secret_path(self, round: str) -> Path:
        return self._secrets.path / f"{round}.key"


def _check(secret: Secret) -> str:
    return hashlib.sha256(secret.part("check").key).hexdigest()
