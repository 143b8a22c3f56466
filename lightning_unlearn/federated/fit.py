"""Rounds of training. Each is published in one step, so an interrupted fit loses at most one."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Size, Tensor

from lightning_unlearn._arguments import whole_number
from lightning_unlearn._weights.hashes import State, weights_hash
from lightning_unlearn._weights.inheritance import describe_inheritance
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, read_weights
from lightning_unlearn._weights.taint import refuse_tainted, sources_of
from lightning_unlearn.errors import UnlearnError, counted, some, warn
from lightning_unlearn.federated.history import KIND, History, RoundRecorder
from lightning_unlearn.federated.residuals import KEEPS_RESIDUALS
from lightning_unlearn.federated.rounds import Clients, Order, Round, RoundOutcome, Rounds
from lightning_unlearn.store import Model
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.roles import START


class Fit:
    """One call's rounds.

    It goes on from the store's model if ``given`` are its weights, or if its last call was
    interrupted. Otherwise ``given`` start a new fit of that name.

    Attributes:
        model: The version that the next round builds on; None before a new fit's first.
        state: Its weights.
        done: The number of its last round.
        until: The number of this call's last round.
    """

    def __init__(self, history: History, name: str, given: State, rounds: int) -> None:
        check_name(name)
        self._history, self._store, self._name = history, history.store, name
        self._rounds = whole_number("rounds", rounds, least=1)
        self._is_own = False
        self._told: set[str] = set()
        self._followed: str | None = None
        self.model: Model | None = None
        self.state, self._start, self.done = given, Start(given), 0
        self.until = self._rounds
        self._store.journal.refresh()
        model = history.find(name)
        call = model.recipe["call"] if model else {}
        interrupted = model is not None and len(history.fitted(model)) < call["until"]
        if model and (interrupted or weights_hash(given) == model.weights):
            self._follow(model)
            _require_same_tensors(given, self.state, name)
            same_call = interrupted and call["rounds"] == self._rounds
            self.until = call["until"] if same_call else self.done + self._rounds
        else:
            self._sources = sources_of(self._store, given)
        self._refuse_tainted()
        self._warn_of_other_models(model)

    def run(
        self, clients: Clients, order_for: Callable[[int], Order], recipe: dict[str, Any]
    ) -> Iterator[Round]:
        """Yield each round once it is published. ``recipe`` describes a new fit."""
        if recipe.get(KEEPS_RESIDUALS) and self.model and KEEPS_RESIDUALS not in self.model.recipe:
            warn("keep_updates=True has no effect, since this fit began without it.")
        store, history, rounds = self._store, self._history, Rounds(clients)
        recorder = RoundRecorder(history, clients, self._start, history.played(self.model))
        while self.done < self.until:
            if self._catch_up():
                recorder = RoundRecorder(history, clients, self._start, history.played(self.model))
                continue
            names, order = self.admitted(clients), order_for(self.done + 1)
            chosen = list(filter(order.chooses, names))
            keeps = (self.model.recipe if self.model else recipe).get(KEEPS_RESIDUALS, False)
            outcome = rounds.play(order, chosen, self.state, names, keep_updates=keeps)
            with store.serving():
                # A request may have come in while the clients trained. Then the round is void.
                if self._is_replaced() or self._refused(list(outcome.rows)):
                    continue
                self._refuse_tainted()
                recorder.enrol(outcome)
                self._publish(recorder, outcome, recipe)
                store.journal.collect_garbage()
            yield outcome.round

    def admitted(self, clients: Clients) -> list[str]:
        present = clients.present()
        refused = self._refused(present)
        if untold := sorted(refused - self._told):
            warn(f"Leaving {counted(len(untold), 'erased client')} out of the fit: {some(untold)}.")
            self._told |= refused
        names = [name for name in present if name not in refused]
        if not names:
            raise UnlearnError(
                f"No client can train: {'each one is erased' if present else 'none is in reach'}. "
                "Add or connect another client, then repeat the call."
            )
        for name in names:
            self._history.enrol(name, clients.rows(name))
        return names

    def _publish(
        self, recorder: RoundRecorder, outcome: RoundOutcome, recipe: dict[str, Any]
    ) -> None:
        with self._store.journal.transaction():
            model = self.model if self.model and self._is_own else self._begin(recipe)
            final = outcome.order.number == self.until
            weights = recorder.add(model, self.state, outcome, final=final)
            while (model.state, model.weights) != ("current", weights):
                self._store.recording.publish(model, weights)
        self.model, self.state, self.done = model, outcome.state, outcome.order.number
        self._is_own, self._followed = True, weights

    def _begin(self, recipe: dict[str, Any]) -> Model:
        """A version of its own for each call, since a receipt may name the one before."""
        store, old = self._store, self.model
        call = {"call": {"rounds": self._rounds, "until": self.until}}
        if old is not None:
            return store.recording.begin_model(
                old.name,
                KIND,
                recipe=old.recipe | call,
                parents=old.parents,
                runs=old.runs,
                files=old.files,
                replaces=old,
                forgotten=store.journal.set(old.forgotten) if old.forgotten else None,
                gap=old.gap,
            )
        start = {
            "start": self._start.hash,
            "inherited": describe_inheritance(self._start.state, self._sources),
        }
        model = store.recording.begin_model(
            self._name, KIND, recipe=recipe | start | call, parents=self._parents()
        )
        store.recording.add_file(model, to_bytes(self._start.state), START)
        return model

    def _follow(self, model: Model) -> None:
        self._start = Start.of(self._store, model)
        self.state = read_weights(self._store, model, self._start)
        self.model, self.done = model, len(self._history.fitted(model))
        self._is_own, self._followed = False, model.weights

    def _is_replaced(self) -> bool:
        model = self.model and self._store.lineage.model(self.model.id)
        return model is not None and (model.state, model.weights) != ("current", self._followed)

    def _catch_up(self) -> bool:
        """Go on from the weights that a request has published meanwhile, if one has."""
        store = self._store
        store.journal.refresh()
        if self.model is None or not self._is_replaced():
            return False
        with store.serving():
            latest = store.lineage.latest(store.lineage.model(self.model.id))
            if latest.state != "current":
                raise UnlearnError(
                    f"{self._name!r} was retired, or replaced by another fit, during this one. "
                    "Give each federation a name= of its own."
                )
            self._follow(latest)
        return True

    def _refused(self, names: list[str]) -> set[str]:
        return self._history.refused(names, self._store.erasures.all(), self.model)

    def _parents(self) -> list[int]:
        return sorted({source.model for source in self._sources.values()})

    def _refuse_tainted(self) -> None:
        store = self._store
        if self.model is None:
            refuse_tainted(store, self._parents(), "The starting weights")
        elif held := len(store.lineage.held(self.model, store.erasures.all())):
            raise UnlearnError(
                f"{self._name!r} still holds {counted(held, 'erased sample')}, so it is not sent "
                "to any client. Call unlearn for the clients that left; Store.requests() lists "
                "what is pending or open."
            )

    def _warn_of_other_models(self, current: Model | None) -> None:
        if current and self.model is None:
            warn(
                f"These are not the weights of the store's {self._name!r}, so a new fit starts. "
                "To go on with that model, load its weights first."
            )
        if others := [m.label for m in self._store.lineage.live() if m.kind != KIND]:
            warn(
                f"The store also has {some(others)}. It knows a client's rows only by the client's "
                "name, so a trace or a request by row id does not cover the federation."
            )


def _require_same_tensors(given: State, stored: State, name: str) -> None:
    def shapes(state: State) -> set[tuple[str, Size]]:
        return {(key, value.shape) for key, value in state.items() if isinstance(value, Tensor)}

    if different := sorted({key for key, _ in shapes(given) ^ shapes(stored)}):
        raise UnlearnError(
            f"The interrupted fit of {name!r} has another architecture: {some(different)} differ. "
            f"Pass that architecture to go on, or give the fit up with Store.retire({name!r})."
        )
