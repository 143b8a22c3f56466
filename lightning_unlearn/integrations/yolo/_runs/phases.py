"""Training in two phases, so that a request for a withdrawable image redoes only the last."""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.integrations.yolo._datasets.intake import LocatedVersion
from lightning_unlearn.integrations.yolo._datasets.names import Owners, Subjects
from lightning_unlearn.integrations.yolo._datasets.queries import Images
from lightning_unlearn.integrations.yolo._datasets.versions import Version, cut_for_first_phase
from lightning_unlearn.integrations.yolo._runs.recipes import LOCATIONS

Withdrawable = bool | Images | Callable[[Path], object]

SUFFIX = "-first-phase"
"""Ends the name of the first phase's model and of its run's folder."""
_EPOCHS_DIVISOR = 6
_RATE_DIVISOR = 3
"""The rate falls to this part of ``lr0`` in the first phase, and the last phase goes on from it."""


class Phases:
    """Nothing in the first phase may depend on the withdrawable images, not even their number."""

    def __init__(
        self,
        withdrawable: Withdrawable,
        subjects: Subjects | None,
        last: Mapping[str, Any] | None,
    ) -> None:
        self._marks = Owners(_as_subjects(withdrawable, subjects))
        self._by_subjects = withdrawable is True
        if not isinstance(last, Mapping | None):
            raise UnlearnError(
                f"last_phase={last!r} is no mapping. Give one like {{'epochs': 20}}."
            )
        self.last = dict(last or {})
        if fixed := sorted(self.last.keys() & {*LOCATIONS, "pretrained", "task", "mode"}):
            raise UnlearnError(
                f"last_phase= cannot change {some(fixed)}: that phase goes on from the first "
                "one's weights, with the data and the folder that you give to train()."
            )

    def first_version(self, dataset: LocatedVersion) -> Version:
        """The dataset less its withdrawable images, in every split."""
        marks, version = self._marks, dataset.version
        late = {i for path, i in dataset.hashes().items() if marks.of(*os.path.split(path))}
        if marks.unused and not self._by_subjects:
            warn(
                f"withdrawable= names images that the dataset lacks: {some(sorted(marks.unused))}."
            )
        elif not late:
            warn("No image is withdrawable, so every request will redo both phases.")
        kept = {image.split for image in version.images() if image.hash not in late}
        if empty := [split for split in version.splits if split not in kept]:
            raise UnlearnError(
                f"Every image in the {some(empty)} split is withdrawable, which leaves the first "
                "phase none. Add some that will stay, or train without withdrawable=."
            )
        return cut_for_first_phase(version, late)

    def last_arguments(self, first: Mapping[str, Any], classes: int) -> dict[str, Any]:
        """From those that the first phase recorded, with the user's own ``lrf``."""
        if str(first["optimizer"]).lower() == "auto" and "optimizer" not in self.last:
            # "auto" would ignore the lower rate. These are what it picks for a short training.
            first = {**first, "optimizer": "AdamW", "lr0": 0.01 / (4 + classes), "momentum": 0.9}
        changes = {
            "epochs": math.ceil(first["epochs"] / _EPOCHS_DIVISOR),
            "lr0": first["lr0"] / _RATE_DIVISOR,
            # A new optimizer's first steps would undo much of the first phase.
            "warmup_epochs": 1,
            "warmup_bias_lr": 0.0,
            "pretrained": True,
        }
        return {**first, **changes, **self.last}


def require_one_fresh_run(arguments: Mapping[str, Any]) -> None:
    if arguments.get("resume"):
        raise UnlearnError(
            "resume= goes on with one phase, so track that model without withdrawable=. If it is "
            "the first phase, train its best.pt on all of the images afterwards."
        )
    if not isinstance(arguments.get("data"), str | os.PathLike):
        raise UnlearnError(
            f"withdrawable= needs one dataset, and data= is {arguments.get('data')!r}. Give "
            "train() the path of one."
        )


def first_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those of ``train``, with a folder beside theirs and a rate that stays higher."""
    places = {"name": f"{arguments.get('name') or 'train'}{SUFFIX}"}
    if folder := arguments.get("save_dir"):
        places["save_dir"] = f"{Path(folder)}{SUFFIX}"
    return {**arguments, **places, "lrf": 1 / _RATE_DIVISOR}


def _as_subjects(withdrawable: Withdrawable, subjects: Subjects | None) -> Subjects:
    """A ``subjects=`` that gives an owner to the withdrawable images alone."""
    if withdrawable is True:
        if subjects is None:
            raise UnlearnError(
                "withdrawable=True means every image that has a subject, and there is no "
                "subjects=. Give that too, or name the images in withdrawable=."
            )
        return subjects
    if callable(withdrawable):
        return lambda path: "withdrawable" if withdrawable(path) else None
    is_several = isinstance(withdrawable, Iterable) and not isinstance(withdrawable, str | bytes)
    names: list[Any] = list(withdrawable) if is_several else [withdrawable]  # type: ignore[arg-type]
    if strange := [name for name in names if not isinstance(name, str | os.PathLike)]:
        raise UnlearnError(
            f"withdrawable= holds {some(strange)}. Give True, file names or paths, or a function "
            "of an image's path."
        )
    return dict.fromkeys(names, "withdrawable")
