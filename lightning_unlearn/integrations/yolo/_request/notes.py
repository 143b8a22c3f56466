"""What a request could not do or cannot vouch for, in words."""

from collections.abc import Collection, Iterator, Sized
from pathlib import Path

from lightning_unlearn.errors import counted, some, warn
from lightning_unlearn.integrations.yolo._datasets.queries import Found
from lightning_unlearn.integrations.yolo._request.run_leftovers import exports_in
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Model, Store

_NO_SUBJECTS = "some of its images were recorded without subjects=, and may be the subject's too"


def model_notes(
    store: Store, model: Model, events: Collection[str], *, by_subject: bool
) -> Iterator[str]:
    """These go into the receipt. ``events`` are those that the request has callbacks for."""
    recipe, lineage = YOLORecipe.of(store, model), store.lineage
    yield from dict.fromkeys(recipe.notes)
    for role, weights in recipe.weights.items():
        if not weights.parents:
            yield (
                f"Its {role} weights, {weights.name!r} ({weights.digest[:12]}), are "
                "untracked: what they were trained on is not covered."
            )
        elif not weights.whole:
            yield (
                f"Its {role} weights were not a checkpoint as it was saved. A retrained parent is "
                "put in as load() would, and changes by your own code are not repeated."
            )
    for parent in filter(lineage.gap, lineage.parents(model)):
        yield f"What its parent {parent.label!r} saw is not known for certain."
    if by_subject and lineage.lacks_subjects(model):
        warn(f"{model.label}: {_NO_SUBJECTS}.")
        yield f"{_NO_SUBJECTS.capitalize()}."
    if lacking := [event for event in recipe.callbacks if event not in events]:
        note = (
            f"It was trained with your callbacks on {some(lacking)}, which were not given as "
            "callbacks= and are not run."
        )
        warn(f"{model.label}: {note}")
        yield note
    if recipe.arguments.get("fraction", 1) != 1:
        yield "With fraction=, images that it had not used may take the erased places."
    if len(exports_in(Path(recipe.directory))) > len(recipe.exports):
        yield "Exports that no tracked model made are not made again: their settings are unknown."


def request_notes(
    store: Store, result: UnlearnResult, found: Found, lookalikes: Sized
) -> Iterator[str]:
    if lookalikes:
        yield (
            f"{counted(len(lookalikes), 'lookalike')} not erased. Look at each, and name those "
            "that are copies in a request."
        )
    if found.unmatched:
        yield "A name alone cannot be barred from later training. Give the image or its hash."
    listed = {Path(path).resolve() for path in result.leftovers}
    if given := [str(p) for p in found.files.values() if p.exists() and p.resolve() not in listed]:
        yield f"A purge leaves the files that you gave from outside a dataset: {some(given)}."
    for model in filter(None, map(store.lineage.find, result.outstanding)):
        if model.state != "current":
            yield (
                f"{model.label} is an {model.state} training, so it is not retrained. Purge its "
                f"files, then call project.store.retire({model.label!r})."
            )
        elif store.lineage.gap(model):
            yield f"{model.label}: its images are not certain. retrain_unknown=True retrains it."
        elif found.subjects and store.lineage.lacks_subjects(model):
            yield (
                f"{model.label}: {_NO_SUBJECTS}. Call project.version(data, subjects=...), then "
                "repeat the request."
            )
