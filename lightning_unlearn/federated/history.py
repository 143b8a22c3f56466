"""A federation in the store: a client is a subject, and a round is a run.

The server never sees a client's rows, so they are recorded by their count alone, as one batch an
epoch. A ``federation.round`` entry adds what it takes to play the round again.
"""

import json
import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from typing import Any

from lightning_unlearn._weights.hashes import State, digests_of
from lightning_unlearn._weights.state_files import from_bytes, to_bytes
from lightning_unlearn._weights.stored import Start, sight, weights_file
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.federated.residuals import Residuals
from lightning_unlearn.federated.rounds import Clients, Order, Purpose, Round, RoundOutcome
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.ids import distinct_ids, hex_tokens
from lightning_unlearn.store.numbers import Numbers, as_set, contains, union
from lightning_unlearn.store.roles import WEIGHTS, stage_role

KIND = "federation"
_ENTRY, _FORMAT = "federation.round", 1
# Erasure is by client, so listing more rows would only let a client fill the ledger.
_MOST_ROWS = 1_000_000


@dataclass(frozen=True)
class Contribution:
    """One client in one round. ``setup`` names a blob."""

    client: int
    rows: float
    setup: str


@dataclass(frozen=True)
class Played:
    run: RunRecord
    purpose: Purpose
    order: Order
    parts: list[Contribution]
    left_out: dict[int, str]


class History:
    def __init__(self, store: Store) -> None:
        self.store = store
        self._enrolled: dict[tuple[str, int], Numbers] = {}

    def find(self, name: str) -> Model | None:
        model = self.store.lineage.find(name)
        if model is not None and model.kind != KIND:
            raise UnlearnError(
                f"The model {name!r} in the store at {self.store.location} is no federation; "
                f"its kind is {model.kind!r}. Give the federation a name= or a store= of its own."
            )
        return model

    def require(self, name: str) -> Model:
        return self.find(name) or self.store.lineage.require(name)

    def enrol(self, name: str, rows: float | None) -> Numbers:
        """The samples of a client with that many rows. Call it outside any transaction."""
        count = min(max(math.ceil(rows or 1), 1), _MOST_ROWS)
        if (name, count) not in self._enrolled:
            registry = self.store.registry
            with self.store.journal.transaction():
                samples = registry.register("sample", (f"client:{name}/{n}" for n in range(count)))
                registry.link(registry.register("subject", [name]).repeat(count), samples)
            self._enrolled[name, count] = as_set(samples)
        return self._enrolled[name, count]

    def numbers(self, names: Iterable[str]) -> dict[str, int]:
        names = list(names)
        return dict(zip(names, self.store.registry.numbers("subject", names).tolist(), strict=True))

    def owners(self, clients: Iterable[int], samples: Numbers) -> set[int]:
        """Those of ``clients`` that own one of ``samples``."""
        subjects = as_set(list(clients) if len(samples) else [])
        owned, places = self.store.registry.samples_of(subjects)
        return set(subjects[places[contains(samples, owned)]].tolist())

    def refused(self, names: Collection[str], erased: Erased, model: Model | None) -> set[str]:
        """The clients that may not train ``model``.

        A readmitted client stays out of a model that forgot it only approximately. The record
        would go on calling its rows forgotten, and a second request would find nothing to do.
        """
        numbers = self.numbers(names)
        forgotten = self.store.journal.set(model.forgotten if model else None)
        owners = self.owners(numbers.values(), union([erased.barred, forgotten]))
        barred = contains(erased.subject_tokens, self.store.registry.tokens("subject", numbers))
        return {n for n, flag in zip(numbers, barred, strict=True) if flag or numbers[n] in owners}

    def played(self, model: Model | None) -> list[Played]:
        entries = {
            e.payload["run"]: e.payload for e in self.store.records.others if e.kind == _ENTRY
        }
        runs = self.store.lineage.runs(model) if model else []
        return [self._read(run, entries[run.id]) for run in runs if run.id in entries]

    def fitted(self, model: Model | None) -> list[Played]:
        return [played for played in self.played(model) if played.purpose == "fit"]

    def rounds(self, model: Model, names: object) -> list[Round]:
        """The store holds no names, so a client outside ``names`` appears as its keyed hash."""
        numbers = self.numbers(distinct_ids(names, "names"))
        known = {number: name for name, number in numbers.items()}

        def name_of(client: int) -> str:
            if client not in known:
                [token] = hex_tokens(self.store.registry.tokens_at("subject", as_set([client])))
                known[client] = f"#{token[:12]}"
            return known[client]

        return [
            Round(
                played.order.number,
                [name_of(part.client) for part in played.parts],
                {name_of(client): cause for client, cause in played.left_out.items()},
                played.purpose,
            )
            for played in self.played(model)
        ]

    def setup_of(self, part: Contribution) -> dict[str, Any]:
        setup: dict[str, Any] = json.loads(self.store.journal.ledger.get(part.setup))
        return setup

    def _read(self, run: RunRecord, entry: dict[str, Any]) -> Played:
        if entry["format"] > _FORMAT:
            raise UnlearnError(
                f"The rounds in the store at {self.store.location} have format {entry['format']}; "
                f"this lightning-unlearn reads format {_FORMAT}. Upgrade it."
            )
        config = from_bytes(self.store.journal.ledger.get(entry["config"]))
        order = Order(**entry["order"], config=config)
        parts = [Contribution(*part) for part in entry["clients"]]
        return Played(run, entry["purpose"], order, parts, dict(entry["left_out"]))


class RoundRecorder:
    """Adds rounds to a version whose earlier rounds are ``played``."""

    def __init__(
        self, history: History, clients: Clients, start: Start, played: list[Played]
    ) -> None:
        self._history, self._clients, self._start = history, clients, start
        self._seen = {part.client for each in played for part in each.parts}

    def enrol(self, outcome: RoundOutcome) -> None:
        for name in (*outcome.rows, *outcome.left_out):
            self._history.enrol(name, outcome.rows.get(name))

    def add(self, model: Model, before: State, outcome: RoundOutcome, *, final: bool) -> str:
        """Record an enrolled round that began with ``before``, and return its weights' hash."""
        store, order = self._history.store, outcome.order
        recording, ledger = store.recording, store.journal.ledger
        numbers = self._history.numbers([*outcome.rows, *outcome.left_out])
        samples = [self._history.enrol(name, rows) for name, rows in outcome.rows.items()]
        digests = digests_of(outcome.state)
        with store.journal.transaction():
            if newcomers := {numbers[name] for name in outcome.rows} - self._seen:
                self._keep_last_round(model)
            run = recording.begin_run(model, members=union(samples))
            for own in samples:
                recording.add_visits(run, "train", order.number, [own] * order.epochs)
            store.journal.append(
                _ENTRY,
                format=_FORMAT,
                run=run.id,
                purpose=outcome.purpose,
                order={name: value for name, value in vars(order).items() if name != "config"},
                config=ledger.put(to_bytes(dict(order.config))),
                clients=[
                    [
                        numbers[name],
                        rows,
                        ledger.put(json.dumps(self._clients.setup(name)).encode()),
                    ]
                    for name, rows in outcome.rows.items()
                ],
                left_out=[[numbers[name], cause] for name, cause in outcome.left_out.items()],
            )
            residuals = Residuals(store, model)
            if residuals.are_kept and outcome.purpose == "fit":
                residuals.add(before, outcome, numbers)
            file = weights_file(outcome.state, self._start, digests)
            checkpoint = recording.add_file(model, file, WEIGHTS)
            weights = sight(store, model, outcome.state, self._start, digests, final=final)
            recording.finish_run(run, weights=weights, checkpoint=checkpoint)
        self._seen |= newcomers
        return weights

    def _keep_last_round(self, model: Model) -> None:
        """Retraining only ever restarts just before a client's first round."""
        if model.runs and not model.forgotten:
            role = stage_role(model.runs[-1])
            self._history.store.recording.set_files(model, {role: model.files[WEIGHTS]})
