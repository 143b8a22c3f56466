"""Whether an exact result was checked or assumed, as results and receipts say it."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, Literal

from lightning_unlearn.errors import counted, some

Isolation = Literal["checked", "assumed"]

_ASSUMED = (
    "assumed: the erased rows were left out of training, and nothing shows that they had no other "
    "way into the weights, such as a scaler. To have that checked, use a recipe, or pass a module "
    "and data that are built anew, under the fit's seed, without the rows."
)
NOT_COVERED = (
    "What the set-up loads ready-made, such as a saved scaler or features computed beforehand, or "
    "computes before it drops the rows, is not covered."
)
_STARTS = {
    "equal": "the starting weights are the recorded ones",
    "given": "the starting weights differ, so training began from the given ones",
    "asked": "training began from the given starting weights, as the caller asked",
}


def isolation_of(services: Iterable[Mapping[str, Any]]) -> Isolation:
    """For exact services together. Those of the first release say nothing, and were assumed."""
    levels = {service.get("isolation") for service in services}
    return "checked" if levels == {"checked"} else "assumed"


def explain(isolation: Isolation, compared: Mapping[str, Any]) -> list[str]:
    """A line on what it means, and then the grounds."""
    if isolation == "assumed":
        return [_ASSUMED, *compared.get("doubts", ())]
    grounds = [_STARTS[compared["start"]]] if compared.get("start") in _STARTS else []
    if compared.get("rows"):
        grounds.append(f"{counted(compared['rows'], 'row')} compared")
    if compared.get("steps"):
        grounds.append(f"{counted(compared['steps'], 'step')} of kept training replayed")
    lines = [
        "checked: the set-up, built without the erased rows, reproduces all that was reused"
        + (f" ({'; '.join(grounds)})." if grounds else "."),
        NOT_COVERED,
    ]
    if files := compared.get("files"):
        lines.append(f"The recipe opened {some(files, len(files))}.")
    return lines


def stated_isolation(receipt: dict[str, Any]) -> tuple[Isolation | None, dict[str, Any]]:
    """What an exact receipt says of its isolation, and the grounds for its last model."""
    with suppress(LookupError, TypeError, ValueError, AttributeError):
        if receipt["guarantee"] == "exact":
            isolation, compared = (
                isolation_of(receipt["models"]),
                receipt["models"][-1].get("compared"),
            )
            # Whatever cannot be put into words is left out.
            explain(isolation, compared or {})
            return isolation, compared or {}
    return None, {}
