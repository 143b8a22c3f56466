"""How far a request's rounds have come, so that a repeated call goes on at the next one."""

import hashlib
import json
from typing import Any

from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import read_file
from lightning_unlearn.requests import Service
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import PROGRESS


class Progress:
    """It is a file of the request's draft, which is not dropped while it has that file.

    Args:
        plan: All that decides the rounds, as JSON. A call with another plan starts again.
    """

    def __init__(self, store: Store, service: Service, plan: Any) -> None:
        self._store, self._service = store, service
        described = [service.method, service.settings, service.weights_before, plan]
        self._plan = hashlib.sha256(json.dumps(described, sort_keys=True).encode()).hexdigest()

    def resume(self, old: Model) -> tuple[Model | None, int]:
        """The draft of an interrupted call, if there is one, and the rounds that it played."""
        service = self._service
        service.samples_retrained = service.details["updates_left_out"] = 0
        for draft in self._store.records.models.values():
            if draft.replaces == old.id and PROGRESS in draft.files:
                saved = read_file(self._store, draft, PROGRESS)
                if saved["plan"] == self._plan:
                    played = sum(run.model == draft.id for run in self._store.lineage.runs(draft))
                    service.samples_retrained = saved["visits"]
                    service.details |= saved["details"] | {"rounds_resumed": played}
                    return draft, played
        return None, 0

    def save(self, draft: Model) -> None:
        """Call it in the transaction that records a round."""
        service = self._service
        saved = {"plan": self._plan, "visits": service.samples_retrained}
        file = to_bytes(saved | {"details": service.details})
        self._store.recording.add_file(draft, file, PROGRESS)

    def discard(self, draft: Model) -> None:
        if PROGRESS in draft.files:
            self._store.recording.set_files(draft, {PROGRESS: None})
