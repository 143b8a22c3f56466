"""Noting the generators' states during a plain fit, at the hooks where ``Rewind`` restores them."""

from typing import Any

from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._runtime.draws import moved
from lightning_unlearn._runtime.randomness import global_state, owned_generators, states_of
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.records import Use


class FitRandom:
    """Made in ``setup``."""

    def __init__(self, store: Store) -> None:
        self._store, self._ranks, self._is_unsaved = store, ranks_of(store), True
        self._states: dict[str, Any] = {"global": global_state(), "train": [], "validate": []}

    def drawn_from(self) -> list[str]:
        """The global generators that have moved since."""
        return moved(self._states["global"], global_state())

    def note_globals(self, moment: str) -> None:
        if self.drawn_from():
            self._states[moment] = global_state()

    def note_loader(self, use: Use, loader: Any) -> None:
        states = states_of(owned_generators(loader))
        self._states[use].append(states)
        self._is_unsaved |= bool(states)

    def unsaved(self) -> dict[str, Any] | None:
        """Every rank's states, if any of them has more to record."""
        unsaved, self._is_unsaved = self._ranks.gather(self._is_unsaved), False
        if not any(unsaved):
            return None
        first, *others = self._ranks.gather(self._states)
        return first | {OTHER_RANKS: others}

    def save(self, states: dict[str, Any] | None, model: Model, role: str) -> None:
        if states:
            self._ranks.record(self._store.recording.add_file, model, to_bytes(states), role)
