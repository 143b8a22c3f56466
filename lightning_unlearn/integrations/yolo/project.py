"""The YOLO integration as its users see it."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from lightning_unlearn.errors import UnlearnError, require
from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._datasets.names import Subjects
from lightning_unlearn.integrations.yolo._datasets.queries import Images, PathLike
from lightning_unlearn.integrations.yolo._datasets.queued import queued_names
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog, Version
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.trace import Trace, trace
from lightning_unlearn.integrations.yolo._request.work import unlearn_images
from lightning_unlearn.integrations.yolo._runs.imported_runs import import_run
from lightning_unlearn.integrations.yolo._runs.options import Callbacks, RerunOptions
from lightning_unlearn.integrations.yolo._runs.phases import Phases, Withdrawable
from lightning_unlearn.integrations.yolo._runs.recipes import KIND
from lightning_unlearn.integrations.yolo._runs.trained_models import TrainedModel, describe_model
from lightning_unlearn.requests.driver import Erasure
from lightning_unlearn.store import Request, Store
from lightning_unlearn.store.dates import When
from lightning_unlearn.store.record_writer import check_name

if TYPE_CHECKING:
    from ultralytics.engine.model import Model as UltralyticsModel
    from ultralytics.engine.trainer import BaseTrainer

    from lightning_unlearn.audit import Verification
    from lightning_unlearn.integrations.yolo._request.queue import YOLOQueueResult
    from lightning_unlearn.requests import UnlearnResult

Tracked = TypeVar("Tracked", bound="UltralyticsModel")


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
        self,
        model: Tracked,
        name: str | None = None,
        *,
        subjects: Subjects | None = None,
        withdrawable: Withdrawable = False,
        last_phase: Mapping[str, Any] | None = None,
    ) -> Tracked:
        """Record the model's trainings, validations and exports from now on.

        Args:
            model: An Ultralytics model, such as ``YOLO("yolo26n.pt")``.
            name: The model's name in the store. By default, the name of each run's folder.
            subjects: Whose each image is: by file name or path, or as a function of its path.
            withdrawable: Images to keep for a short last phase of each training, so that a request
                for them redoes only that phase: names or paths, a function of the path, or True
                for every image that has a subject.
            last_phase: Ultralytics' arguments that differ in that phase. By default it has a sixth
                of the ``epochs`` and a third of ``lr0``, to which the first phase's rate falls.

        Returns:
            The same model. Its ``train`` now refuses erased images and weights that saw them.

        Raises:
            UnlearnError: If Ultralytics is not installed, ``model`` is not one of its models, or
                the name or the phases are not allowed.
        """
        require("ultralytics", extra="yolo", purpose="Training a YOLO model")
        from lightning_unlearn.integrations.yolo._runs.tracker import YOLOTracker

        if name is not None:
            check_name(name)
        phases = None
        if withdrawable is not False and withdrawable is not None:
            phases = Phases(withdrawable, subjects, last_phase)
        elif last_phase is not None:
            raise UnlearnError("last_phase= needs withdrawable=, to say which images wait for it.")
        YOLOTracker(self._intake, name, subjects, phases).attach(model)
        return model

    def version(
        self,
        data: PathLike,
        *,
        task: str | None = None,
        subjects: Subjects | None = None,
        unreadable: Literal["raise", "skip"] = "raise",
        drop_erased: bool = False,
        unrelated: Images = (),
    ) -> Version:
        """Record a dataset as it is now, unless a version has that content already.

        Args:
            data: A ``data.yaml`` or its folder, an NDJSON file, or a classification folder.
            task: Needed only for a classification folder that also holds a YAML file.
            subjects: Whose each image is: by file name or path, or as a function of its path.
            unreadable: Whether a missing or corrupt image is an error, or is left out.
            drop_erased: Leave erased images out, in place of refusing the dataset.
            unrelated: The paths of files that only share an erased upload's name.

        Returns:
            The new version, or the earlier one with the same content.

        Raises:
            UnlearnError: If the dataset is malformed, leads outside its folder or holds an erased
                or unreadable image, or if the store cannot be written.
        """
        if unreadable not in ("raise", "skip"):
            raise UnlearnError(f"unreadable={unreadable!r} is no option. Use 'raise' or 'skip'.")
        return self._intake.take(
            os.fspath(data),
            task,
            subjects=subjects,
            unreadable=unreadable,
            drop_erased=drop_erased,
            unrelated=unrelated,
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
            return [describe_model(self.store, model) for model in live if model.kind == KIND]
        name = self._catalog.get(version).name
        return [
            describe_model(self.store, model)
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
        model = import_run(self._intake, Path(run), name, data, start, subjects)
        return describe_model(self.store, model)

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
        unrelated: Images = (),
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
            unrelated: Images that only share an upload's name with one that is erased.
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
        return unlearn_images(self._intake, erasure, options, unrelated)

    def record(
        self,
        images: Any = (),
        subjects: Any = (),
        received: When | None = None,
        ticket: str | int | None = None,
    ) -> Request:
        """Put a request in the store's queue, and find the images that its names lead to.

        Args:
            images: File names, paths in a dataset, uploads' names or content hashes.
            subjects: People or other owners, each standing for all of their images.
            received: The day on which it arrived, as a date or as text. By default, now.
            ticket: Your own reference. The store keeps it as text, so put no name in it.

        Returns:
            The request. A photograph's other copies are added to it when it is served.

        Raises:
            UnlearnError: If it names nothing, or the date is ambiguous or in the future.
        """
        several = images if isinstance(images, list | tuple | set) else [images]
        if any(isinstance(image, os.PathLike) for image in several):
            images = [os.fspath(i) if isinstance(i, os.PathLike) else i for i in several]
        queue, request = self.store.queue, self.store.record(images, subjects, received, ticket)
        queued_names(self._catalog, self._catalog.pool()).record(self.store)
        return queue.describe([queue.find(request)])[0]

    def serve(
        self,
        *,
        dry_run: bool = False,
        purge: bool = False,
        purge_remote: bool = False,
        retire_earlier: bool = False,
        unrelated: Images = (),
        retrain_unknown: bool = False,
        trainer: "type[BaseTrainer] | None" = None,
        callbacks: Callbacks | None = None,
        device: str | None = None,
    ) -> "YOLOQueueResult":
        """Serve every request that waits in the store's queue, retraining each model once.

        Args:
            dry_run: Report what would be done, and change nothing.
            purge: Delete the leftovers, among them the images in the source dataset.
            purge_remote: Delete the recorded copies at URLs and in MLflow.
            retire_earlier: Record as deleted the earlier trainings that saw the images.
            unrelated: Images that only share an upload's name with one that is erased.
            retrain_unknown: Also retrain the models whose verdict is ``unknown``.
            trainer: The trainer class, for models that were trained with one of your own.
            callbacks: Ultralytics callbacks by event, for each retraining.
            device: In place of each model's original device.

        Returns:
            What happened to each model and request. One that cannot be served is reported there.

        Raises:
            UnlearnError: If an image in ``unrelated`` is unknown.
        """
        from lightning_unlearn.integrations.yolo._request.queue import serve_waiting

        erasure = Erasure(dry_run=dry_run, purge=purge, purge_remote=purge_remote)
        options = RerunOptions(retrain_unknown, trainer, callbacks or {}, device)
        return serve_waiting(self._intake, erasure, options, unrelated, retire_earlier)

    def verify(
        self,
        receipt: "PathLike | UnlearnResult",
        *,
        start: PathLike | None = None,
        trainer: "type[BaseTrainer] | None" = None,
        callbacks: Callbacks | None = None,
        device: str | None = None,
        **checks: Any,
    ) -> "Verification":
        """Check a receipt, and train its models again to see that they get the signed weights.

        The training takes place in a temporary folder, and nothing is written to the store.

        Args:
            receipt: Its path, or the result that has it.
            start: Your own copy of the untracked weights that the training started from.
            trainer: The trainer class, for models that were trained with one of your own.
            callbacks: The Ultralytics callbacks that the request was given.
            device: In place of each model's original device.
            **checks: ``public_key``, ``ids``, ``subjects``, ``stages``, ``seed`` and ``require``,
                as for ``lightning_unlearn.verify``. Each training is one stage.

        Returns:
            The outcome of each check.

        Raises:
            UnlearnError: If the receipt or ``start`` cannot be read, or Ultralytics is missing.
        """
        require("ultralytics", extra="yolo", purpose="Replaying a YOLO model")
        from lightning_unlearn.audit import verify
        from lightning_unlearn.integrations.yolo._request.replay import YOLOReplay

        options = RerunOptions(False, trainer, callbacks or {}, device)
        replay = YOLOReplay(options, None if start is None else Path(start))
        return verify(receipt, store=self.store, trainer=replay, **checks)
