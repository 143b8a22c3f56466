"""The YOLO integration as its users see it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo.importing import import_run
from lightning_unlearn.integrations.yolo.intake import Intake
from lightning_unlearn.integrations.yolo.recipes import KIND, Recipe
from lightning_unlearn.integrations.yolo.screening import Subjects
from lightning_unlearn.integrations.yolo.tracing import Trace, trace
from lightning_unlearn.integrations.yolo.unlearning import Unlearning, YOLOResult
from lightning_unlearn.integrations.yolo.versions import Catalog, Version
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.recording import check_name

if TYPE_CHECKING:
    from lightning_unlearn.integrations.yolo.retraining import Callbacks

PathLike = str | os.PathLike[str]
Images = PathLike | Iterable[PathLike]
UltralyticsModel = TypeVar("UltralyticsModel")


@dataclass(frozen=True)
class TrainedModel:
    """A recorded training.

    Attributes:
        name: ``detector``, or ``detector@1`` for an earlier training under that name.
        state: ``current``, ``earlier``, ``unfinished``, ``replaced`` or ``retired``.
        inferred: Why its lineage is not certain, if it is not.
    """

    name: str
    state: str
    task: str
    version: str
    weights: Path
    parents: list[str]
    arguments: dict[str, Any]
    metrics: dict[str, float]
    inferred: str | None


class YOLOProject:
    """Dataset versions and Ultralytics trainings in one store.

    Args:
        store: The store's folder. It also holds the versions.
        roots: Further folders that a dataset's paths and links may lead to.
        link: Hard-link a source's images in place of copying them. That saves their space, but
            an image that is later edited in place then changes in its versions too.
        progress: Show progress bars for hashing.
        create: Start an empty store if there is none.
    """

    def __init__(
        self,
        store: PathLike | Store,
        *,
        roots: PathLike | Iterable[PathLike] = (),
        link: bool = False,
        progress: bool = False,
        create: bool = True,
    ) -> None:
        self.store = Store(store, create=create)
        self._catalog = Catalog(self.store, progress=progress)
        roots = [roots] if isinstance(roots, str | os.PathLike) else roots
        self._intake = Intake(self._catalog, [Path(root).resolve() for root in roots], link)

    def __repr__(self) -> str:
        return f"YOLOProject({str(self.store.path)!r})"

    def track(
        self, model: UltralyticsModel, name: str | None = None, *, subjects: Subjects | None = None
    ) -> UltralyticsModel:
        """Record the model's trainings and exports from now on, and return it.

        Args:
            name: By default, the name of each run's folder.
            subjects: Whose each image is: by file name or path, or as a function of its path.
        """
        from lightning_unlearn.integrations.yolo.tracking import Tracker

        if name is not None:
            check_name(name)
        Tracker(self._intake, name, subjects).attach(model)
        return model

    def version(
        self,
        data: PathLike,
        *,
        task: str | None = None,
        subjects: Subjects | None = None,
        unreadable: Literal["raise", "skip"] = "raise",
        drop_erased: bool = False,
    ) -> Version:
        """The version that ``data`` is now, made if it is new.

        Args:
            data: A ``data.yaml`` or its folder, an NDJSON file, or a classification folder.
            task: Needed only for a classification folder that also holds a YAML file.
            unreadable: Whether a missing or corrupt image is an error, or is left out.
            drop_erased: Leave erased images out, in place of refusing the dataset.
        """
        if unreadable not in ("raise", "skip"):
            raise UnlearnError(f"unreadable={unreadable!r} is no option. Use 'raise' or 'skip'.")
        return self._intake.take(
            os.fspath(data), task, subjects=subjects, unreadable=unreadable, drop_erased=drop_erased
        ).version

    def versions(self) -> list[Version]:
        """Every version, oldest first."""
        return self._catalog.all()

    def get_version(self, name: str | int) -> Version:
        return self._catalog.get(name)

    def models(self, version: Version | str | int | None = None) -> list[TrainedModel]:
        """The models in use or, given a version, all that were ever trained on it."""
        live = self.store.models()
        if version is None:
            return [self._describe(model) for model in live if model.kind == KIND]
        name = self._catalog.get(version).name
        return [
            self._describe(model)
            for model in self.store.records.models.values()
            if model.kind == KIND
            and model.recipe["version"] == name
            and model.state not in ("draft", "dropped")
        ]

    def import_run(
        self,
        run: PathLike,
        name: str | None = None,
        *,
        data: PathLike | None = None,
        start: PathLike | None = None,
        subjects: Subjects | None = None,
    ) -> TrainedModel:
        """Record a run from before tracking, without running any code in its files.

        Args:
            run: Its folder, such as ``runs/detect/train``, or a ``.pt`` file.
            data: Its dataset, if that has moved.
            start: The ``.pt`` file that it started from, or a ``.yaml`` for a run from scratch,
                if the run's own files do not lead to it.
        """
        if name is not None:
            check_name(name)
        data, start = (Path(path) if path else None for path in (data, start))
        return self._describe(import_run(self._intake, Path(run), name, data, start, subjects))

    def trace(self, images: Images = (), *, subjects: Any = (), lookalikes: bool = True) -> Trace:
        """Find images in every version, and get each model's verdict.

        Args:
            images: Paths, file names, content hashes, or copies of the images from anywhere.
            lookalikes: Also search for resized and re-encoded copies. The first search decodes
                every image.
        """
        return trace(self._catalog, images, subjects, similar=lookalikes)

    def unlearn(
        self,
        images: Images = (),
        *,
        subjects: Any = (),
        dry_run: bool = False,
        purge: bool = False,
        unknown: Literal["raise", "record"] = "raise",
        retrain_unknown: bool = False,
        trainer: Any = None,
        callbacks: "Callbacks | None" = None,
        device: str | None = None,
    ) -> YOLOResult:
        """Cut the next version without these images, and retrain every model that they reached.

        After an interruption, the same call goes on with the models that are not yet done.

        Args:
            purge: Delete the leftovers, among them the images in the source dataset.
            unknown: ``"record"`` accepts images that no version holds, and bars them.
            retrain_unknown: Also retrain the models whose verdict is ``unknown``.
            trainer: The trainer class, for models that were trained with one of your own.
            callbacks: Ultralytics callbacks by event, for each retraining.
            device: In place of each model's original device.
        """
        return Unlearning(
            self._intake, dry_run, purge, unknown, retrain_unknown, trainer, callbacks or {}, device
        ).run(images, subjects)

    def _describe(self, model: Model) -> TrainedModel:
        recipe, lineage = Recipe.of(self.store, model), self.store.lineage
        return TrainedModel(
            model.label,
            model.state,
            recipe.task,
            recipe.version,
            recipe.checkpoint(),
            [parent.label for parent in lineage.parents(model)],
            recipe.arguments,
            recipe.metrics,
            lineage.gap(model),
        )
