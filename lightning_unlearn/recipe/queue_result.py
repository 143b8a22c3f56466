"""What serving the queue did, for programs and for people."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from lightning_unlearn.errors import UnlearnError, counted, some
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Request

ModelStatus = Literal["retrained", "unchanged", "retired", "planned", "failed"]


@dataclass
class ModelOutcome:
    """What serving the queue did to one model.

    Attributes:
        name: The model's name; for a recipe whose model is not known, the recipe's.
        status: ``"unchanged"`` if it had none of the rows, and ``"planned"`` for a dry run's
            retraining.
        requests: The numbers of the requests that it was served for.
        samples_retrained: The sample visits that were spent, or that a dry run expects.
        samples_full: The sample visits of a full retraining.
        result: The request's result. For a current model, its ``setup`` holds what the recipe
            computed anew, such as a scaler.
        error: Why it failed.
    """

    name: str
    status: ModelStatus
    requests: list[int] = field(default_factory=list)
    samples_retrained: int = 0
    samples_full: int = 0
    result: UnlearnResult | None = None
    error: Exception | None = None

    @classmethod
    def of(
        cls, name: str, requests: list[int], result: UnlearnResult, *, is_current: bool
    ) -> "ModelOutcome":
        """From the result of ``Recipe.unlearn``."""
        status: ModelStatus = "unchanged"
        if result.samples_retrained or result.weights_after != result.weights_before:
            status = "planned" if result.status == "planned" else "retrained"
        if not is_current:
            # A year of earlier fits would each keep its table in memory.
            result.setup = result.model = None
        return cls(name, status, requests, result.samples_retrained, result.samples_full, result)

    def summary(self) -> str:
        """Say in one line what happened.

        Returns:
            The status, with the cost or the error.
        """
        if self.error is not None:
            return f"failed. {self._error()}"
        if self.status not in ("retrained", "planned"):
            return {"unchanged": "unchanged; it has none of the rows.", "retired": "retired."}[
                self.status
            ]
        cost = counted(self.samples_retrained, "sample visit")
        if self.samples_full:
            cost += f", {self.samples_retrained / self.samples_full:.0%} of a full retrain"
        if self.status == "planned" or self.result is None:
            return f"would be retrained: {cost}."
        return f"retrained, {self.result.isolation}: {cost}, {self.result.seconds:.1f} s."

    def to_dict(self) -> dict[str, Any]:
        """Convert it for JSON.

        Returns:
            Its attributes, with the result's main fields in place of the result.
        """
        own = {name: value for name, value in vars(self).items() if name != "result"}
        names = ("isolation", "weights_before", "weights_after", "weights_best", "best_checkpoint")
        taken = {
            name: getattr(self.result, name, None)
            for name in (*names, "seconds", "notes", "details")
        }
        return own | taken | {"error": self._error()}

    def _error(self) -> str | None:
        if self.error is None:
            return None
        return str(self.error) if isinstance(self.error, UnlearnError) else repr(self.error)


@dataclass(repr=False)
class QueueResult:
    """What ``serve_queue`` did, and what still waits.

    Attributes:
        dry_run: Whether it only made a plan.
        models: What happened to each model, in order.
        requests: Those that waited, as they stand now.
        receipts: The receipt that was written for each request, by its number.
        waiting: For each request that still waits, or would after a real run, why.
        leftovers: The user's files that still hold erased data's influence.
        purged: Those that were deleted.
        notes: Where else the deleted files and their copies may be.
    """

    dry_run: bool
    models: list[ModelOutcome] = field(default_factory=list)
    requests: list[Request] = field(default_factory=list)
    receipts: dict[int, Path] = field(default_factory=dict)
    waiting: dict[int, str] = field(default_factory=dict)
    leftovers: list[Path | str] = field(default_factory=list)
    purged: list[Path | str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def failures(self) -> list[ModelOutcome]:
        """The models and recipes that failed."""
        return [model for model in self.models if model.status == "failed"]

    @property
    def ok(self) -> bool:
        """Whether nothing failed, and nothing is left waiting."""
        return not (self.failures or self.waiting)

    def to_dict(self) -> dict[str, Any]:
        """Convert it for JSON.

        Returns:
            ``ok``, ``dry_run``, ``models``, ``requests``, ``leftovers``, ``purged`` and
            ``notes``.
        """
        requests = [
            request.to_dict()
            | {
                "receipt": self.receipts.get(request.id),
                "waits_because": self.waiting.get(request.id),
            }
            for request in self.requests
        ]
        return {
            "ok": self.ok,
            "dry_run": self.dry_run,
            "models": [model.to_dict() for model in self.models],
            "requests": requests,
            "leftovers": self.leftovers,
            "purged": self.purged,
            "notes": self.notes,
        }

    def __repr__(self) -> str:
        if not self.requests:
            return "No request waits."
        served = counted(len(self.requests) - len(self.waiting), "request")
        lines = [
            f"{'Dry run: would serve' if self.dry_run else 'Served'} {served}; "
            f"{len(self.waiting):,} left waiting.",
        ]
        for model in self.models:
            lines.append(f"  {model.name}: {model.summary()}")
            lines += [f"    {note}" for note in (model.result.notes if model.result else ())]
        by_cause: dict[str, list[int]] = {}
        for number, cause in self.waiting.items():
            by_cause.setdefault(cause, []).append(number)
        lines += [f"  Request {some(ns, 10)} waits: {cause}." for cause, ns in by_cause.items()]
        if unknown := [request.id for request in self.requests if request.unknown]:
            lines.append(
                f"  Unknown names in request {some(unknown, 10)}: there is no record under that "
                "spelling, and rows under another stay."
            )
        if self.receipts:
            folder = next(iter(self.receipts.values())).parent
            lines.append(f"  Wrote {counted(len(self.receipts), 'receipt')} to {folder}.")
        if self.purged:
            lines.append(f"  Purged {counted(len(self.purged), 'file')}.")
        if self.leftovers:
            paths = some([str(path) for path in self.leftovers])
            lines.append(f"  These files still hold erased data's influence: {paths}.")
        return "\n".join([*lines, *(f"  {note}" for note in self.notes)])
