"""What a request did, for programs and for people."""

import html
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning_unlearn.errors import counted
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


@dataclass(repr=False)
class UnlearnResult:
    """What was done, with which guarantee, at what cost, and what remains.

    Attributes:
        model: The model to use from now on.
        shards: The shards that were retrained.
        samples_retrained: Sample visits spent; ``samples_full`` is the cost of a full retrain.
        leftovers: Paths that still hold the data or its influence. A remote one is its URL.
        unpurgeable: Those of them that a purge leaves, such as remote and rewritten files.
        outstanding: Other models that saw the data.
        unknown: Ids and subjects that the store had never seen.
        notes: What could not be checked, and other limits of this result.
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
        number = f" (request {self.request})" if self.request else ""
        return f"{_HEADLINES[self.status]}{number}"

    def rows(self) -> list[tuple[str, list[str]]]:
        """Titles and their lines, for display."""
        rows = [
            ("Samples", [f"{self.samples_erased:,}"] if self.samples_erased else []),
            ("Method", [self.method] if self.method else []),
            ("Guarantee", [self._guarantee()]),
            ("Shards", [", ".join(map(str, self.shards))] if self.shards else []),
            ("Cost", [self._cost()]),
            ("Weights", self._weights()),
            ("Metrics", [f"{name}: {_shown(value)}" for name, value in self.metrics.items()]),
            ("Receipt", [str(self.receipt)] if self.receipt else []),
            ("Purged", _first(self.purged)),
            ("Leftovers", self._leftovers()),
            ("Outstanding", _first(self.outstanding, "These saw it too: unlearn or retire each.")),
            ("Unknown", _first(self.unknown, "Never recorded here; later fits leave them out.")),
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
            *_first(
                [path for path in self.leftovers if path in stays],
                "These may hold it, and a purge leaves them: check each and delete it yourself.",
            ),
        ]

    def _guarantee(self) -> str:
        return "none" if self.status == "target_missed" else _GUARANTEES[self.guarantee]

    def _cost(self) -> str:
        cost = counted(self.samples_retrained, "sample visit")
        if self.samples_full:
            cost += f", {self.samples_retrained / self.samples_full:.1%} of a full retrain"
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
