"""The outcome of verifying a receipt."""

from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.isolation import Isolation, explain
from lightning_unlearn.store.remote.bucket import BucketError

Level = Literal["receipt", "store", "replay"]
Status = Literal["passed", "failed", "not run", "inconclusive"]
REPLAY_CHECKS = ("inputs", "start", "replay")
MALFORMED = (
    *(LookupError, TypeError, ValueError, AttributeError),
    *(ArithmeticError, AssertionError, RecursionError, OSError),
)
"""What reading a falsified record can raise."""


@dataclass(frozen=True)
class Check:
    """The outcome of one check of a receipt.

    Attributes:
        name: The check's name, such as ``"signature"`` or ``"replay"``.
        level: The evidence that it needs: the receipt alone, the store, or a replay.
        status: How it ended. ``"not run"`` shows nothing either way.
        detail: What was shown, what was wrong, or why it could not run.
    """

    name: str
    level: Level
    status: Status
    detail: str


class Finding(Exception):
    """Ends a check with another status than "passed"."""

    def __init__(self, detail: str, status: Status = "failed") -> None:
        super().__init__(detail)
        self.status: Status = status

    @classmethod
    def unless(cls, detail: str, doubt: str) -> "Finding":
        """A failure, unless there is a ``doubt`` that would explain it."""
        if not doubt:
            return cls(detail)
        return cls(f"{detail} That shows nothing either way: {doubt}.", "inconclusive")


def run_check(name: str, level: Level, check: Callable[[], str]) -> Check:
    """Run a check of untrusted records. It passes by returning what it has shown."""
    try:
        return Check(name, level, "passed", check())
    except Finding as finding:
        return Check(name, level, finding.status, str(finding))
    except BucketError as error:
        return Check(name, level, "inconclusive", str(error))
    except UnlearnError as error:
        return Check(name, level, "failed", str(error))
    except MALFORMED as error:
        # In a replay the fault may as well lie in the auditor's own module or data.
        status: Status = "inconclusive" if level == "replay" else "failed"
        return Check(name, level, status, f"It could not be carried out: {error!r}.")


@dataclass(repr=False)
class Verification:
    """What was checked, and how each check ended.

    It is true if it is ``ok``, and ``verification["replay"]`` gives one check by its name.

    Attributes:
        checks: The outcome of every check, including those that were not run.
        receipt: The receipt's absolute path.
        guarantee: What the receipt claims: "exact", "approximate" or "none".
        signer: The key that the receipt names.
        catch_probability: After a replay, the chance that it would have caught one false stage.
        notes: Limits of what the checks show.
        isolation: For an exact receipt, whether its isolation was "checked" or "assumed".
        compared: What the receipt says that the check compared.
        outcome: What a sound certificate says, such as "erased" or "waiting".
    """

    checks: list[Check]
    receipt: str | None = None
    guarantee: str | None = None
    signer: str | None = None
    catch_probability: float | None = None
    notes: list[str] = field(default_factory=list)
    isolation: Isolation | None = None
    compared: dict[str, Any] = field(default_factory=dict)
    outcome: str | None = None

    def __setstate__(self, state: dict[str, Any]) -> None:
        # One that the first release pickled lacks this.
        vars(self).update({"compared": {}} | state)

    @property
    def ok(self) -> bool:
        """No check failed or was inconclusive. Those that were not run show nothing."""
        return not self.problems

    @property
    def problems(self) -> list[Check]:
        """The checks that failed or were inconclusive."""
        return [check for check in self.checks if check.status in ("failed", "inconclusive")]

    def __bool__(self) -> bool:
        return self.ok

    def __getitem__(self, name: str) -> Check:
        return {check.name: check for check in self.checks}[name]

    def to_dict(self) -> dict[str, Any]:
        """Convert it for JSON.

        Returns:
            All attributes as plain values, together with ``ok`` and ``summary``.
        """
        return {"ok": self.ok, "summary": self.summary(), **asdict(self)}

    def summary(self) -> str:
        """Give the verdict in one line.

        Returns:
            ``"Passed every check"``, or a line that names the checks which failed, else those which
            were inconclusive, else those which were not run.
        """
        for status, verdict in (("failed", "Failed"), ("inconclusive", "Inconclusive")):
            if names := [check.name for check in self.checks if check.status == status]:
                return f"{verdict}: {', '.join(names)}"
        skipped = [check.name for check in self.checks if check.status == "not run"]
        return f"Passed; not run: {', '.join(skipped)}" if skipped else "Passed every check"

    def _isolation(self) -> list[str]:
        lines = explain(self.isolation, self.compared) if self.isolation else []
        return [f"Isolation is {line}" for line in lines[:1]] + lines[1:]

    def __repr__(self) -> str:
        width = max(len(check.name) for check in self.checks)
        rows = [f"  {c.status:<12}  {c.name:<{width}}  {c.detail}" for c in self.checks]
        # Receipts come from outside: a line break in one must not pass for another check.
        return "\n".join(
            "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line)
            for line in (self.summary(), *rows, *self._isolation(), *self.notes)
        )
