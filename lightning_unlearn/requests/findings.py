"""What the checks before a fit or a request found, reported together."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from lightning_unlearn.errors import UnlearnError, counted, some, warn

WAIVABLE = ("settings", "rows", "starting_state")


@dataclass
class Findings:
    """Refusals mean that the result would be wrong. Notes go into the result and the receipt."""

    waive: Collection[str] = ()
    refusals: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    _warnings: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.waive = [self.waive] if isinstance(self.waive, str) else list(self.waive)
        if strange := [check for check in self.waive if check not in WAIVABLE]:
            raise UnlearnError(f"{some(strange)} cannot be waived. Choose from {some(WAIVABLE)}.")

    def refuse(self, message: str, *, check: str | None = None) -> None:
        """``check`` names one that can raise a false alarm, so that a user may overrule it."""
        if check in self.waive:
            self.note(f"The {check!r} check failed, and the caller waived it.")
            self.doubt(f"The caller waived the {check!r} check.")
        else:
            waiver = f" If you are sure that it is harmless, pass waive=[{check!r}]."
            self.refusals.append(message + waiver if check else message)

    def warn(self, message: str) -> None:
        self._warnings.append(message)
        self.note(message)

    def doubt(self, cause: str) -> None:
        """Say why the result cannot be called checked. ``cause`` is a sentence for the receipt."""
        if cause not in self.doubts:
            self.doubts.append(cause)

    def note(self, message: str) -> None:
        """Receipts carry notes, so they name no id and no path."""
        if message not in self.notes:
            self.notes.append(message)

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Turn an error into a refusal, so that the other checks still run."""
        try:
            yield
        except UnlearnError as error:
            self.refusals.append(str(error))

    @contextmanager
    def set_aside(self) -> Iterator[list[str]]:
        """Gather the refusals of the checks inside in a list of their own, instead of raising."""
        earlier, self.refusals = self.refusals, []
        try:
            with self.collecting():
                yield self.refusals
        finally:
            self.refusals = earlier

    def take_over(self, other: "Findings") -> None:
        self.refusals += other.refusals
        self._warnings += other._warnings
        self.notes += [note for note in other.notes if note not in self.notes]
        self.doubts += [doubt for doubt in other.doubts if doubt not in self.doubts]

    def settle(self) -> None:
        """Raise every refusal in one error, or else give the warnings."""
        refusals = list(dict.fromkeys(self.refusals))
        if len(refusals) == 1:
            raise UnlearnError(refusals[0])
        if refusals:
            listed = "".join(f"\n- {refusal}" for refusal in refusals)
            raise UnlearnError(f"{counted(len(refusals), 'problem')}; nothing was changed:{listed}")
        for message in dict.fromkeys(self._warnings):
            warn(message)
        self._warnings.clear()
