"""What a request did, for programs and for people."""

import html
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning_unlearn.errors import counted
from lightning_unlearn.requests.isolation import Isolation, explain
from lightning_unlearn.store import Guarantee

Status = Literal["done", "planned", "nothing_to_do", "target_missed"]

_HEADLINES: dict[Status, str] = {
    "done": "Done",
    "planned": "Planned; nothing was changed",
    "nothing_to_do": "Nothing to do; this was already done",
    "target_missed": "Target missed; the weights are unchanged and the request is open",
}
_GUARANTEES: dict[Guarantee, str] = {
    "exact": "exact: the weights of a run that never had these samples",
    "approximate": "approximate: their influence is reduced, not provably removed",
}
_SHOWN = 8


@dataclass
class Service:
    """What a request does, or would do, for one model.

    ``samples_retrained`` and ``samples_full`` count sample visits: this request's, and those of
    training the model from the start. ``details`` is a method's own, and goes into the receipt.
    ``best_checkpoint`` is for the result alone, since a receipt names no path. So is
    ``seconds_left``, the time that planning expects the rest to take.
    """

    name: str
    method: str
    guarantee: Guarantee
    settings: dict[str, Any] = field(default_factory=dict)
    target_missed: bool = False
    shards: list[int] = field(default_factory=list)
    samples_retrained: int = 0
    samples_full: int = 0
    weights_before: str | None = None
    weights_after: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    isolation: Isolation | None = None
    compared: dict[str, Any] = field(default_factory=dict)
    weights_best: str | None = None
    best_checkpoint: Path | str | None = None
    seconds_left: float | None = None

    def __post_init__(self) -> None:
        if self.guarantee == "exact":
            self.isolation = self.isolation or "assumed"


@dataclass(repr=False)
class UnlearnResult:
    """What was done, with which guarantee, at what cost, and what remains.

    Attributes:
        status: ``"done"``; ``"planned"`` after a dry run; ``"nothing_to_do"`` if it was done
            before; or ``"target_missed"`` if an approximate method missed its goal.
        guarantee: ``"exact"`` if the weights are those of a run that never had the samples, and
            ``"approximate"`` if their influence was only reduced. A missed target has neither.
        model: The model to use from now on.
        method: The method's name.
        request: The request's number in the store, if it has been recorded.
        samples_erased: How many recorded samples the request covers.
        shards: The shards that were retrained.
        samples_retrained: The sample visits that were spent, or that a dry run expects.
        samples_full: The sample visits of a full retraining.
        seconds: How long the call took.
        weights_before: The hash of the old weights, as ``weights_hash`` gives it.
        weights_after: The hash of the weights that the call left.
        metrics: What the method measured.
        receipt: The path of the signed receipt. A dry run has none.
        leftovers: Paths that still hold the data or its influence. A remote one is its URL.
        unpurgeable: Those of them that ``purge=True`` leaves, such as remote and rewritten files.
        purged: The user's files that this call deleted.
        outstanding: Other models that saw the data.
        unknown: Ids and subjects that the store had never seen.
        notes: What could not be checked, and other limits of this result.
        details: The method's own account of what it did, such as its number of steps.
        isolation: For an exact result, ``"checked"`` if the set-up, built without the samples,
            reproduced all that was reused, and ``"assumed"`` otherwise. Else None.
        compared: What the check compared and found, or why it could not be made.
        copies: The ids of kept rows that have the same content as an erased one.
        setup: After ``Recipe.unlearn``, the ``Setup`` that produced the weights.
        weights_best: The hash of the weights that a ``ModelCheckpoint`` chose in the retraining.
        best_checkpoint: The file that holds them, or its URL.
        receipts: The receipt that this call wrote for each request, by its number. A retraining
            also serves the other requests whose samples it removes.
        remote: The leftovers that ``purge_remote=True`` deletes, if they have the recorded bytes.
        estimated_seconds: After a dry run of SISA, how long the request is expected to take.
    """

    status: Status
    guarantee: Guarantee
    model: Any = None
    method: str = ""
    request: int | None = None
    samples_erased: int = 0
    shards: list[int] = field(default_factory=list)
    samples_retrained: int = 0
    samples_full: int = 0
    seconds: float = 0.0
    weights_before: str | None = None
    weights_after: str | None = None
    metrics: dict[str, Any] = field(default_factory=dict)
    receipt: Path | None = None
    leftovers: list[Path | str] = field(default_factory=list)
    unpurgeable: list[Path | str] = field(default_factory=list)
    purged: list[Path | str] = field(default_factory=list)
    outstanding: list[str] = field(default_factory=list)
    unknown: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    details: dict[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    isolation: Isolation | None = None
    compared: dict[str, Any] = field(default_factory=dict)
    copies: list[str] = field(default_factory=list)
    setup: Any = None
    weights_best: str | None = None
    best_checkpoint: Path | str | None = None
    receipts: dict[int, Path] = field(default_factory=dict)
    remote: list[str] = field(default_factory=list)
    estimated_seconds: float | None = None

    def __post_init__(self) -> None:
        if self.guarantee == "exact":
            self.isolation = self.isolation or "assumed"

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack these.
        vars(self).update({"compared": {}, "copies": [], "receipts": {}, "remote": []}, **state)
        self.__post_init__()

    def __repr__(self) -> str:
        rows = self.rows()
        width = max(len(title) for title, _ in rows)
        lines = [self.headline()]
        for title, values in rows:
            for place, value in enumerate(values):
                printable = "".join(c if c.isprintable() else repr(c)[1:-1] for c in value)
                lines.append(f"  {'' if place else title:<{width}}  {printable}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        cell = 'style="text-align:left;vertical-align:top"'
        body = "".join(
            f"<tr><th {cell}>{html.escape(title)}</th>"
            f"<td {cell}>{'<br>'.join(map(html.escape, values))}</td></tr>"
            for title, values in self.rows()
        )
        return f"<p><b>{html.escape(self.headline())}</b></p><table>{body}</table>"

    def headline(self) -> str:
        """Say in one line how the call ended.

        Returns:
            The status in words, with the request's number if it has one.
        """
        number = f" (request {self.request})" if self.request else ""
        return f"{_HEADLINES[self.status]}{number}"

    def rows(self) -> list[tuple[str, list[str]]]:
        """Lay the result out for display.

        Returns:
            The title and the lines of each row of the printed table. Empty rows are left out.
        """
        rows = [
            ("Samples", [f"{self.samples_erased:,}"] if self.samples_erased else []),
            ("Method", [self.method] if self.method else []),
            ("Guarantee", [self._guarantee()]),
            ("Isolation", explain(self.isolation, self.compared) if self.isolation else []),
            ("Shards", [", ".join(map(str, self.shards))] if self.shards else []),
            ("Cost", [self._cost()]),
            ("Weights", self._weights()),
            ("Best", [str(best)] if (best := self.best_checkpoint or self.weights_best) else []),
            ("Metrics", [f"{name}: {_shown(value)}" for name, value in self.metrics.items()]),
            ("Receipt", [str(self.receipt)] if self.receipt else []),
            ("Also served", _first([f"request {n}" for n in self.receipts if n != self.request])),
            ("Purged", _first(self.purged)),
            ("Leftovers", self._leftovers()),
            ("Outstanding", _first(self.outstanding, "These saw it too: unlearn or retire each.")),
            ("Unknown", _first(self.unknown, "Never recorded here; later fits leave them out.")),
            ("Copies", _first(self.copies, "These kept rows have an erased row's content.")),
            ("Notes", self.notes),
        ]
        return [(title, values) for title, values in rows if values]

    def _leftovers(self) -> list[str]:
        stays = {*self.unpurgeable, *(path for path in self.leftovers if isinstance(path, str))}
        return [
            *_first(
                [path for path in self.leftovers if path not in stays],
                "These still hold it; purge=True deletes them.",
            ),
            *_first(self.remote, "These remote copies hold it; purge_remote=True deletes them."),
            *_first(
                [path for path in self.leftovers if path in stays and path not in self.remote],
                "These may hold it, and a purge leaves them: check each and delete it yourself.",
            ),
        ]

    def _guarantee(self) -> str:
        return "none" if self.status == "target_missed" else _GUARANTEES[self.guarantee]

    def _cost(self) -> str:
        cost = counted(self.samples_retrained, "sample visit")
        if self.samples_full:
            cost += f", {self.samples_retrained / self.samples_full:.1%} of a full retrain"
        if self.estimated_seconds is not None:
            cost += f", about {self.estimated_seconds:,.1f} s"
        return cost if self.status == "planned" else f"{cost}, {self.seconds:.2f} s"

    def _weights(self) -> list[str]:
        hashes = dict.fromkeys(h[:12] for h in (self.weights_before, self.weights_after) if h)
        return [" -> ".join(hashes)] if hashes else []


def _first(values: list[Any], advice: str | None = None) -> list[str]:
    lines = [str(value) for value in values[:_SHOWN]]
    if len(values) > _SHOWN:
        lines.append(f"and {len(values) - _SHOWN:,} more")
    return [*lines, advice] if lines and advice else lines


def _shown(value: Any) -> str:
    if isinstance(value, dict):
        return ", ".join(f"{name} {_shown(item)}" for name, item in value.items())
    return f"{value:.4g}" if isinstance(value, float) else str(value)
