"""Whether a certificate is for the person at hand, and whether a store bears it out."""

from pathlib import Path
from typing import Any

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import open_evidence


def check_person(fields: dict[str, Any], ids: list[str], subjects: list[str]) -> str:
    """It names its person, so this needs no store."""
    if fields["person"] is None:
        raise Finding(
            "The certificate names nobody. Have it issued with the id or the subject.",
            "inconclusive",
        )
    asked = [*({"id": name} for name in ids), *({"subject": name} for name in subjects)]
    for person in (person for person in asked if person != fields["person"]):
        [(word, name)] = person.items()
        raise Finding(f"The certificate is not for the {word} {name!r}.")
    [(word, name)] = fields["person"].items()
    return f"The certificate is for the {word} {name!r}."


def check_issued_from(fields: dict[str, Any], folder: Path | None) -> str:
    if folder is None:
        raise Finding("It needs the store.", "not run")
    evidence = open_evidence(fields, folder)
    return f"The journal in {folder} leads through entry {evidence.head}, where it was issued."


def statements_of(fields: dict[str, Any]) -> list[str]:
    """What a genuine certificate says. That it passes its checks does not mean "erased"."""
    lines = [f"It says: {fields['statement']}"]
    kept = [model for model in fields["models"] if model["treatment"] != "deleted"]
    lines += [f"{model['name']}: {model['statement']}" for model in kept]
    if deleted := len(fields["models"]) - len(kept):
        lines.append(f"Models that were recorded as deleted: {deleted:,}.")
    if files := sum(fields["copies"].values()):
        lines.append(f"Files that held the data and were not confirmed as gone: {files:,}.")
    return lines
