"""Putting a request's model and receipt into MLflow, and marking the versions that it replaces."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import published_state
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.copies.files import cause_of
from lightning_unlearn.requests.copies.mlflow_runs import (
    WEIGHT_FILES,
    MLflowRun,
    client_for,
    describe_upload,
    mlflow_package,
    tracking_address,
)
from lightning_unlearn.requests.copies.mlflow_search import MLflowSearch
from lightning_unlearn.store import Model, Request, Store
from lightning_unlearn.store.files import file_digest, scratch_folder, write_atomically
from lightning_unlearn.store.records import RequestRecord
from lightning_unlearn.store.remote_copies import KnownBytes, Location

__all__ = ["LoggedRequest", "log_request"]

_TAG = "lightning_unlearn."
_MODEL, _RECEIPTS = "model", "receipts"


@dataclass(frozen=True)
class LoggedRequest:
    """What :func:`log_request` put into MLflow.

    Attributes:
        run_id: The run that holds the model, under ``model/``, and the receipts.
        version: The new registered version's number, if one was asked for.
        tagged: The registered versions that hold the erased samples, as ``models:/name/number``.
    """

    run_id: str
    version: str | None
    tagged: list[str]


def log_request(
    store: str | os.PathLike[str] | Store,
    request: UnlearnResult | Request | int,
    *,
    name: str = "model",
    files: str | os.PathLike[str] | None = None,
    registered_model_name: str | None = None,
    tracking_uri: str | None = None,
) -> LoggedRequest:
    """Log a request's weights and receipts in a new MLflow run, and tag what they replace.

    It deletes nothing and moves no alias. The store records the upload, so that a later request
    lists it and can purge it. Repeating the call finishes it, and makes no second run or version.
    With several ranks, call it on one.

    Args:
        store: The store, or its folder.
        request: A request that has been served: its result, its record or its number.
        name: The model's name in the store.
        files: Your own export of the new model, such as the folder from
            ``mlflow.pytorch.save_model``. By default the weights are logged, as safetensors.
        registered_model_name: Also register the upload as a new version under this name.
        tracking_uri: By default, where the model's fit was logged, or else MLflow's current one.

    Returns:
        The new run, the new version, and the old versions that were tagged.

    Raises:
        UnlearnError: If the request has not given the model its current weights, ``files`` has the
            old ones, or MLflow is missing or cannot be reached.
    """
    opened, mlflow = Store(store), mlflow_package()
    number = request.request if isinstance(request, UnlearnResult) else request
    if number is None:
        raise UnlearnError("This result has no recorded request. Serve it without dry_run first.")
    record, model = opened.queue.find(number), opened.lineage.require(name)
    tags = _tags_of(opened, record, model)
    records = opened.artifacts.located()
    erased = opened.erasures.of(record)
    _, due = opened.artifacts.tainted([artifact for artifact, _ in records], erased, [model.name])
    old_servers = [place["mlflow"] for a, place in records if a.id in due and "mlflow" in place]
    address = tracking_address(tracking_uri or (mlflow.get_tracking_uri(), *old_servers)[-1])
    with scratch_folder() as scratch:
        source = _written_weights(opened, model, scratch) if files is None else Path(files)
        weights = _weight_files(source, KnownBytes.among(records, due))
        try:
            # A server that no fit has used may be a new file.
            given = address not in old_servers and (tracking_uri or mlflow.get_tracking_uri())
            client = mlflow.MlflowClient(given) if given else client_for(address)
            search = MLflowSearch(client, records, due)
            run = _run_for(search, tags)
            _add(opened, model, {"logger": "mlflow"} | run.location)
            upload = client.log_artifacts if source.is_dir() else client.log_artifact
            upload(run.id, str(source), _MODEL)
            for path, (digest, size) in weights.items():
                _add(opened, model, describe_upload(run, f"{_MODEL}/{path}", digest, size))
            for receipt in opened.receipts(record):
                client.log_artifact(run.id, str(receipt), _RECEIPTS)
            client.set_terminated(run.id)
            version = registered_model_name and _register(run, registered_model_name, tags)
            successor = f"runs:/{run.id}/{_MODEL}"
            successor = f"models:/{registered_model_name}/{version}" if version else successor
            return LoggedRequest(run.id, version or None, _tag_old(search, record, successor))
        except Exception as error:
            # MLflow's own message may quote credentials.
            raise UnlearnError(
                f"Request {record.id} could not be logged to MLflow at {address} "
                f"({cause_of(error)}). The request itself is served. Check the server, the model's "
                "name and your credentials, and repeat this call."
            ) from None


def _tags_of(store: Store, record: RequestRecord, model: Model) -> dict[str, str]:
    receipted = record.services[: record.receipted]
    served = [s for s in receipted if s["model"] == model.id and not s["target_missed"]]
    if not served:
        raise UnlearnError(
            f"No receipt of request {record.id} speaks of the current weights of {model.label!r}: "
            "it is not served yet, it missed its target, or the model has changed since. Serve it, "
            "or give the model's latest request."
        )
    tags = {
        "store": store.records.identity["id"],
        "request": record.id,
        "weights": model.weights,
        "guarantee": served[-1]["guarantee"],
        "isolation": served[-1].get("isolation"),
    }
    return {_TAG + key: str(value) for key, value in tags.items() if value}


def _written_weights(store: Store, model: Model, folder: Path) -> Path:
    if model.kind == "yolo":
        raise UnlearnError("A YOLO model is its .pt file. Pass that as files=.")
    # A flat state gives a file that any safetensors reader opens.
    write_atomically(folder / "weights.safetensors", to_bytes(published_state(store, model)))
    return folder


def _weight_files(source: Path, known: KnownBytes) -> dict[str, tuple[str, int]]:
    """The digest and size of each, by its path. Two exports have their other files in common."""
    root, found = (source, source.rglob("*")) if source.is_dir() else (source.parent, [source])
    files = [file for file in found if file.is_file()]
    if not files:
        raise UnlearnError(f"files={str(source)!r} names no file. Export the new model there.")
    weights = {
        file.relative_to(root).as_posix(): (file_digest(file), file.stat().st_size)
        for file in [file for file in files if file.name.endswith(WEIGHT_FILES)] or files
    }
    if old := [path for path, (digest, _) in weights.items() if digest in known.tainted]:
        raise UnlearnError(
            f"files= has {some(old)}, which the old model saved while it held the erased samples. "
            "Export the model that the request returned."
        )
    return weights


def _run_for(search: MLflowSearch, tags: dict[str, str]) -> MLflowRun:
    """In the experiment of the old model's latest run, or else in the default one."""
    client = search.client
    experiment = [run.info.experiment_id for run in search.runs.values()][-1:] or ["0"]
    same = " and ".join(f"tags.`{key}` = '{value}'" for key, value in tags.items())
    title = f"request-{tags[_TAG + 'request']}"
    runs = client.search_runs(experiment, same)
    run = runs[0] if runs else client.create_run(experiment[0], tags=tags, run_name=title)
    return MLflowRun(client, run.info.run_id)


def _add(store: Store, model: Model, location: Location) -> None:
    if not any(a.model == model.id and at == location for a, at in store.artifacts.located()):
        store.artifacts.add_location(location, model.id)


def _register(run: MLflowRun, name: str, tags: dict[str, str]) -> str:
    client: Any = run.client
    for version in client.search_model_versions(f"run_id = '{run.id}'"):
        if version.name == name:
            return str(version.version)
    try:
        client.create_registered_model(name)
    except mlflow_package().MlflowException as error:
        if error.error_code not in ("RESOURCE_ALREADY_EXISTS", "ALREADY_EXISTS"):
            raise
    source = f"{run.info.artifact_uri}/{_MODEL}"
    return str(client.create_model_version(name, source, run.id, tags).version)


def _tag_old(search: MLflowSearch, record: RequestRecord, successor: str) -> list[str]:
    tags = {f"{_TAG}tainted_by_request": str(record.id), f"{_TAG}replaced_by": successor}
    for run in search.runs.values():
        search.in_run(run)
    versions = list(search.versions())
    for key, value in tags.items():
        for version in versions:
            search.client.set_model_version_tag(version.name, version.version, key, value)
    return [str(version.path) for version in versions]
