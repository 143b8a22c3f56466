"""The YOLO integration as its users see it."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lightning_unlearn.errors import UnlearnError, require
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.queries import Images, PathLike
from lightning_unlearn.integrations.yolo._datasets.screen import Subjects
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog, Version
from lightning_unlearn.integrations.yolo._request.options import Callbacks, RerunOptions
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.trace import Trace, trace
from lightning_unlearn.integrations.yolo._request.work import unlearn_images
from lightning_unlearn.integrations.yolo._runs.imported_runs import import_run
from lightning_unlearn.integrations.yolo._runs.recipes import KIND, YOLORecipe
from lightning_unlearn.requests.driver import Erasure
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.record_writer import check_name

if TYPE_CHECKING:
    from ultralytics.engine.model import Model as UltralyticsModel
    from ultralytics.engine.trainer import BaseTrainer

Tracked = TypeVar("Tracked", bound="UltralyticsModel")


@dataclass(frozen=True)
class TrainedModel:
    """A recorded training.

    Attributes:
        name: ``detector``, or ``detector@1`` for an earlier training under that name.
        state: ``current``, ``earlier``, ``unfinished``, ``replaced`` or ``retired``.
        task: Ultralytics' task, such as ``detect`` or ``classify``.
        version: The name of the dataset version that it was trained on.
        weights: Its best checkpoint, or else its last.
        parents: The recorded models whose weights it started or learnt from.
        arguments: The arguments of its training, less those that are paths.
        metrics: The scores of its final validation. An imported run has none.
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

    Attributes:
        store: The store, with its requests and receipts.

    Raises:
        UnlearnError: If the store is damaged, or is missing and ``create`` is false.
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
        self, model: Tracked, name: str | None = None, *, subjects: Subjects | None = None
    ) -> Tracked:
        """Record the model's trainings, validations and exports from now on.

        Args:
            model: An Ultralytics model, such as ``YOLO("yolo26n.pt")``.
            name: The model's name in the store. By default, the name of each run's folder.
            subjects: Whose each image is: by file name or path, or as a function of its path.

        Returns:
            The same model. Its ``train`` now refuses erased images and weights that saw them.

        Raises:
            UnlearnError: If Ultralytics is not installed, ``model`` is not one of its models, or
                the name is not allowed.
        """
        require("ultralytics", extra="yolo", purpose="Training a YOLO model")
        from lightning_unlearn.integrations.yolo._runs.tracker import YOLOTracker

        if name is not None:
            check_name(name)
        YOLOTracker(self._intake, name, subjects).attach(model)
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
        """Record a dataset as it is now, unless a version has that content already.

        Args:
            data: A ``data.yaml`` or its folder, an NDJSON file, or a classification folder.
            task: Needed only for a classification folder that also holds a YAML file.
            subjects: Whose each image is: by file name or path, or as a function of its path.
            unreadable: Whether a missing or corrupt image is an error, or is left out.
            drop_erased: Leave erased images out, in place of refusing the dataset.

        Returns:
            The new version, or the earlier one with the same content.

        Raises:
            UnlearnError: If the dataset is malformed, leads outside its folder or holds an erased
                or unreadable image, or if the store cannot be written.
        """
        if unreadable not in ("raise", "skip"):
            raise UnlearnError(f"unreadable={unreadable!r} is no option. Use 'raise' or 'skip'.")
        return self._intake.take(
            os.fspath(data), task, subjects=subjects, unreadable=unreadable, drop_erased=drop_erased
        ).version

    def versions(self) -> list[Version]:
        """List the dataset versions.

        Returns:
            Every version, oldest first.
        """
        return self._catalog.all()

    def get_version(self, name: str | int) -> Version:
        """Look up a dataset version.

        Args:
            name: Its name or number, such as ``"v2"`` or ``2``.

        Returns:
            That version.

        Raises:
            UnlearnError: If the store has no such version.
        """
        return self._catalog.get(name)

    def models(self, version: Version | str | int | None = None) -> list[TrainedModel]:
        """List the recorded trainings.

        Args:
            version: A dataset version, or its name or number.

        Returns:
            The models in use or, given a version, all that were ever trained on it.

        Raises:
            UnlearnError: If the store has no such version.
        """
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
            name: The model's name in the store. By default, the name of the run's folder.
            data: Its dataset, if that has moved.
            start: The ``.pt`` file that it started from, or a ``.yaml`` for a run from scratch,
                if the run's own files do not lead to it.
            subjects: Whose each image is: by file name or path, or as a function of its path.

        Returns:
            The recorded training. Its images are inferred from the dataset as it is now.

        Raises:
            UnlearnError: If ``run`` is not a readable run, or its dataset or ``start`` is missing.
        """
        if name is not None:
            check_name(name)
        data, start = (Path(path) if path else None for path in (data, start))
        return self._describe(import_run(self._intake, Path(run), name, data, start, subjects))

    def trace(self, images: Images = (), *, subjects: Any = (), lookalikes: bool = True) -> Trace:
        """Find images in every version, and get each model's verdict.

        Args:
            images: Paths, file names, content hashes, or copies of the images from anywhere.
            subjects: People or other owners, each standing for all of their images.
            lookalikes: Also search for resized and re-encoded copies. The first search decodes
                every image.

        Returns:
            A verdict from each model for each image and subject, and where the images lie.

        Raises:
            UnlearnError: If nothing is named, or a name fits several different images.
        """
        return trace(self._catalog, images, subjects, similar=lookalikes)

    def unlearn(
        self,
        images: Images = (),
        *,
        subjects: Any = (),
        dry_run: bool = False,
        purge: bool = False,
        purge_remote: bool = False,
        unknown: Literal["raise", "record"] = "raise",
        retrain_unknown: bool = False,
        trainer: "type[BaseTrainer] | None" = None,
        callbacks: Callbacks | None = None,
        device: str | None = None,
    ) -> YOLOResult:
        """Cut the next version without these images, and retrain every model that they reached.

        After an interruption, the same call goes on with the models that are not yet done.

        Args:
            images: Paths, file names, content hashes, or copies of the images from anywhere.
            subjects: People or other owners, each standing for all of their images.
            dry_run: Report what would be done, and change nothing.
            purge: Delete the leftovers, among them the images in the source dataset.
            purge_remote: Delete the recorded copies at URLs and in MLflow.
            unknown: ``"record"`` accepts images that no version holds, and bars them.
            retrain_unknown: Also retrain the models whose verdict is ``unknown``.
            trainer: The trainer class, for models that were trained with one of your own.
            callbacks: Ultralytics callbacks by event, for each retraining.
            device: In place of each model's original device.

        Returns:
            The new version and weights, the files that still hold the images, and the receipt.

        Raises:
            UnlearnError: Before anything is changed, if an image is unknown or ambiguous, a model
                cannot be rebuilt, or a split would be left empty. Later, if the disk is full;
                the request then stays pending.
        """
        erasure = Erasure(
            images,
            subjects,
            unknown=unknown,
            dry_run=dry_run,
            purge=purge,
            purge_remote=purge_remote,
        )
        options = RerunOptions(retrain_unknown, trainer, callbacks or {}, device)
        return unlearn_images(self._intake, erasure, options)

    def _describe(self, model: Model) -> TrainedModel:
        recipe, lineage = YOLORecipe.of(self.store, model), self.store.lineage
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
