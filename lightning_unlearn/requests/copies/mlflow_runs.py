"""A run in MLflow: reaching it from the record, and the files in it."""

import os
import posixpath
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.copies.files import (
    CURRENT,
    S3_SCHEMES,
    RemoteFile,
    describe_url,
    fsspec_file,
)
from lightning_unlearn.store.files import file_digest, scratch_folder
from lightning_unlearn.store.remote_copies import Location
from lightning_unlearn.store.urls import with_credentials, without_credentials

WEIGHT_FILES = (".bin", ".ckpt", ".distcp", ".onnx", ".pkl", ".pt", ".pt2", ".pth", ".safetensors")
_SQLITE = "sqlite:///"


def mlflow_package() -> Any:
    try:
        import mlflow
    except ImportError as error:
        raise UnlearnError("MLflow is not installed: pip install mlflow.") from error
    return mlflow


def tracking_address(uri: str) -> str:
    """A tracking URI for the record: without credentials, and valid in any working directory."""
    uri = without_credentials(uri)
    if uri.startswith(_SQLITE):
        return _SQLITE + os.path.abspath(uri.removeprefix(_SQLITE))
    # A bare word, such as "databricks", may name a service.
    return as_url(uri) if uri.startswith("file:") or os.path.isdir(uri) else uri


def as_url(uri: str) -> str:
    """One form for a local path and a quoted ``file:`` URI, since MLflow uses both."""
    if uri.startswith("file:"):
        from urllib.request import url2pathname

        uri = url2pathname(urlparse(uri).path)
    elif len(urlparse(uri).scheme) > 1:
        return without_credentials(uri).rstrip("/")
    return f"file://{Path(uri).resolve().as_posix()}"


def client_for(address: str) -> Any:
    """With the credentials of a logger in this process, or those of ``MLFLOW_TRACKING_URI``."""
    mlflow = mlflow_package()
    for prefix in (_SQLITE, "file://"):
        # MLflow would start an empty store there.
        if address.startswith(prefix) and not os.path.exists(address.removeprefix(prefix)):
            raise UnlearnError("it is no longer at that path")
    without_credentials(os.environ.get("MLFLOW_TRACKING_URI", ""))
    return mlflow.MlflowClient(with_credentials(address))


class MLflowRun:
    def __init__(self, client: Any, run: str) -> None:
        self.client, self.id = client, run
        self.address = tracking_address(client.tracking_uri)

    @classmethod
    def at(cls, location: Location) -> "MLflowRun":
        return cls(client_for(location["mlflow"]), location["run"])

    @cached_property
    def info(self) -> Any:
        return self.client.get_run(self.id).info

    def exists(self) -> bool:
        """``mlflow gc`` deletes runs for good."""
        try:
            return self.info is not None
        except mlflow_package().MlflowException as error:
            if error.error_code != "RESOURCE_DOES_NOT_EXIST":
                raise
            return False

    @property
    def location(self) -> Location:
        return {"mlflow": self.address, "run": self.id}

    def url_of(self, path: str) -> str:
        return f"{as_url(self.info.artifact_uri)}/{path}".rstrip("/")

    def location_of(self, path: str) -> Location:
        return self.location | {"remote": self.url_of(path), "in_run": path}

    def files(self, folder: str | None = None) -> Iterator[tuple[str, int]]:
        """The path and the size of each of its artefacts."""
        for entry in self.client.list_artifacts(self.id, folder):
            yield from self.files(entry.path) if entry.is_dir else [(entry.path, entry.file_size)]


class MLflowFile(RemoteFile):
    """An artefact that only MLflow can reach, such as one behind its server."""

    def __init__(self, location: Location) -> None:
        self._run, self._path = MLflowRun.at(location), location["in_run"]

    def sizes(self) -> dict[str, int]:
        sizes = [entry.file_size for entry in self._siblings() if entry.path == self._path]
        return {CURRENT: sizes[0]} if sizes else {}

    def digest(self, version: str) -> str:
        with scratch_folder() as folder:
            run = self._run
            return file_digest(Path(run.client.download_artifacts(run.id, self._path, str(folder))))

    def delete(self, version: str) -> None:
        from mlflow.store.artifact.artifact_repository_registry import get_artifact_repository

        if sum(entry.path.startswith(self._path) for entry in self._siblings()) > 1:
            raise UnlearnError("MLflow may delete by prefix, and another file's name begins alike")
        run = self._run
        repository = get_artifact_repository(run.info.artifact_uri, run.client.tracking_uri)
        repository.delete_artifacts(self._path)

    def _siblings(self) -> list[Any]:
        return list(self._run.client.list_artifacts(self._run.id, posixpath.dirname(self._path)))


def describe_upload(run: MLflowRun, path: str, digest: str, size: int) -> Location:
    location = run.location_of(path) | {"digest": digest, "size": size}
    # MLflow uploads with its own libraries, so s3fs may be missing. A purge then says so.
    with suppress(Exception):
        return describe_url(location) if _is_direct(location) else location
    return location


def _is_direct(location: Location) -> bool:
    """Whether fsspec reaches the file. It is preferred, since it sees a bucket's old versions."""
    return "mlflow" not in location or urlparse(location["remote"]).scheme in ("file", *S3_SCHEMES)


def remote_file(location: Location) -> RemoteFile:
    return fsspec_file(location) if _is_direct(location) else MLflowFile(location)
