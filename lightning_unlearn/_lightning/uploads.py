"""Recording the loggers that hold copies of a model, and each checkpoint that MLflow is sent."""

import os
import posixpath
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.prefixed_logger import PrefixedLogger
from lightning_unlearn._lightning.saved_files import add_locations
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn.requests.copies.mlflow_runs import MLflowRun, describe_upload
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.files import file_digest
from lightning_unlearn.store.remote_copies import Location

_MLFLOW_LOGGERS = classes("loggers.MLFlowLogger")


def record_loggers(store: Store, model: Model, loggers: list[Any]) -> None:
    """A request asks MLflow what became of such a run, and notes any other logger that uploads."""
    if not ranks_of(store).is_first:
        return
    locations: list[Location] = []
    for logger in map(_users_own, loggers):
        name = {"logger": type(logger).__name__}
        if isinstance(logger, _MLFLOW_LOGGERS):
            locations.append(name | _run_of(logger).location)
        elif internals.uploads_checkpoints(logger):
            locations.append(name)
    # As ``mlflow.autolog`` and ``mlflow.start_run`` leave it.
    if (mlflow := sys.modules.get("mlflow")) and (active := mlflow.active_run()):
        run = MLflowRun(mlflow.MlflowClient(), active.info.run_id)
        locations.append({"logger": "mlflow"} | run.location)
    if locations:
        known = [
            place for artifact, place in store.artifacts.located() if artifact.model == model.id
        ]
        add_locations(
            store, [place for place in locations if place not in known], [(model.id, None)]
        )


def upload_watches(loggers: list[Any]) -> Iterator["UploadWatch"]:
    """One for each ``MLFlowLogger``. It stays on, since a logger uploads after the last hook."""
    for logger in map(_users_own, loggers):
        if isinstance(logger, _MLFLOW_LOGGERS):
            client = internals.mlflow_client(logger)
            watch = getattr(client.log_artifact, "__self__", None)
            yield watch if isinstance(watch, UploadWatch) else UploadWatch(client)


class UploadWatch:
    """Stands in for a client's two ways to upload files.

    Attributes:
        store: Records each upload that has the bytes of a file that it knows.
        folder: Where in the run the uploads go, so that a request overwrites none of the fit's.
        wait_for: Returns once a local file is written and recorded.
    """

    store: Store | None = None
    folder = ""
    wait_for: Callable[[str], None] = staticmethod(do_nothing)

    def __init__(self, client: Any) -> None:
        self._client = client
        vars(client).update(log_artifact=self.log_artifact, log_artifacts=self.log_artifacts)

    def __getstate__(self) -> dict[str, Any]:
        return {"_client": self._client}

    def log_artifact(self, run_id: str, local_path: Any, artifact_path: str | None = None) -> None:
        client, target = self._client, self._moved(artifact_path)
        self.wait_for(os.fspath(local_path))
        type(client).log_artifact(client, run_id, local_path, target)
        self._record(run_id, Path(local_path), Path(local_path).name, target)

    def log_artifacts(self, run_id: str, local_dir: Any, artifact_path: str | None = None) -> None:
        client, target = self._client, self._moved(artifact_path)
        type(client).log_artifacts(client, run_id, local_dir, target)
        for file in sorted(Path(local_dir).rglob("*")):
            self._record(run_id, file, file.relative_to(local_dir).as_posix(), target)

    def _moved(self, path: str | None) -> str | None:
        return "/".join(filter(None, (self.folder, path))) or None

    def _record(self, run: str, file: Path, name: str, target: str | None) -> None:
        if (store := self.store) is None or not (file.is_file() and ranks_of(store).is_first):
            return
        size = file.stat().st_size
        alike = [record for record in store.artifacts.located() if record[1].get("size") == size]
        digest = file_digest(file) if alike else ""
        owners = {(a.model, a.run) for a, location in alike if location["digest"] == digest}
        if owners:
            path = posixpath.join(target or "", name)
            location = describe_upload(MLflowRun(self._client, run), path, digest, size)
            add_locations(store, [location], sorted(owners, key=repr))


def _run_of(logger: Any) -> MLflowRun:
    return MLflowRun(internals.mlflow_client(logger), logger.run_id)


def _users_own(logger: Any) -> Any:
    return logger.original if isinstance(logger, PrefixedLogger) else logger
