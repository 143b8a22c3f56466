"""Playing a federation's recorded rounds again, without the erased clients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import counted, some
from lightning_unlearn.federated.history import Contribution, History, Played
from lightning_unlearn.federated.rounds import Clients, RoundOutcome, Rounds
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased, Model
from lightning_unlearn.store.roles import stage_role

_OTHER_BITS = "The clients are removed, but the bits may not equal those of a run without them"


@dataclass
class RoundReplay:
    """Each round has the clients that it had, so late arrivals and dropouts repeat too."""

    history: History
    clients: Clients
    rounds: list[Played]
    present: list[str]
    names: dict[int, str]
    """The clients in reach, by their numbers."""
    is_as_recorded: bool = True
    """False once a client has dropped out of a round, or had another number of rows."""

    @classmethod
    def of(
        cls, history: History, clients: Clients, played: list[Played], erased: Erased
    ) -> "RoundReplay":
        rounds = []
        for each in played:
            gone = history.owners(
                (part.client for part in each.parts), erased.tainting(each.run.id)
            )
            rounds.append(replace(each, parts=[p for p in each.parts if p.client not in gone]))
        wanted = {part.client for each in rounds for part in each.parts}
        present = clients.present(lambda names: wanted <= set(history.numbers(names).values()))
        names = {number: name for name, number in history.numbers(present).items()}
        return cls(history, clients, rounds, present, names)

    @property
    def parts(self) -> set[Contribution]:
        return {part for each in self.rounds for part in each.parts}

    @property
    def absent(self) -> int:
        return len({part.client for part in self.parts} - self.names.keys())

    @property
    def visits(self) -> int:
        return round(
            sum(
                part.rows * each.order.epochs
                for each in self.rounds
                for part in each.parts
                if part.client in self.names
            )
        )

    def check(self, findings: Findings, *, compare_setups: bool = True) -> None:
        if self.absent:
            findings.refuse(
                f"Retraining lacks {counted(self.absent, 'client')} that took part and did not "
                "leave, and the model would lose what they taught it. Pass or connect them, or "
                "unlearn them too.",
                check="rows",
            )
        changed: set[str] = set()
        for part in self.parts if compare_setups else ():
            if part.client in self.names:
                then, now = self.history.setup_of(part), self.clients.setup(self.names[part.client])
                # A Flower server knows no setup, so there is nothing to compare.
                keys = then.keys() | now.keys() if then and now else ()
                changed |= {key for key in keys if then.get(key) != now.get(key)}
        if changed:
            findings.refuse(
                f"The module, trainer_options or loaders differ from the recorded rounds' in "
                f"{some(sorted(changed))}. Use the recorded settings.",
                check="settings",
            )

    def play(
        self, state: State, findings: Findings, seed: int | None = None, keep_updates: bool = False
    ) -> Iterator[RoundOutcome]:
        """``seed`` takes the place of the recorded one."""
        rounds = Rounds(self.clients)
        everyone = {self.names[part.client] for part in self.parts if part.client in self.names}
        for each in self.rounds:
            order = each.order if seed is None else replace(each.order, seed=seed)
            rows = {self.names[p.client]: p.rows for p in each.parts if p.client in self.names}
            outcome = rounds.play(order, rows, state, everyone, keep_updates=keep_updates)
            self.is_as_recorded &= outcome.rows == rows
            if outcome.left_out:
                findings.warn(f"{_OTHER_BITS}: a remaining client was left out of a round.")
            if any(rows[name] != count for name, count in outcome.rows.items()):
                findings.warn(f"{_OTHER_BITS}: a remaining client has another number of rows now.")
            state = outcome.state
            yield outcome


def clean_rounds(history: History, model: Model, erased: Erased) -> list[Played]:
    """The longest prefix that no erased client took part in, and whose weights the store has."""
    lineage, clean, count = history.store.lineage, history.fitted(model), 0
    for place, (run, played) in enumerate(zip(lineage.runs(model), clean, strict=False), 1):
        if run.id != played.run.id or len(lineage.held_by_run(run, erased)):
            break
        if stage_role(run.id) in model.files:
            count = place
    return clean[:count]
