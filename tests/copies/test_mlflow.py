"""MLflow's artefacts and registered versions, on a real SQLite store."""

import pickle
import secrets
import shutil
import sqlite3
from contextlib import closing
from importlib import metadata
from pathlib import Path

import pytest
import safetensors.torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger

from lightning_unlearn import (
    LineageCallback,
    SISACallback,
    UnlearnError,
    UnlearnWarning,
    weights_hash,
)
from lightning_unlearn.integrations.mlflow import log_request
from tests.models import Net, folder_content, loader, seeded, trainer
from tests.processes.ranks import free_port, python

mlflow = pytest.importorskip("mlflow")
pytestmark = [pytest.mark.xdist_group("copies"), pytest.mark.slow]


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Making its tables takes seconds, so each test gets a copy."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        mlflow.MlflowClient(f"sqlite:///{folder}/mlflow.db").search_registered_models()
    return folder / "mlflow.db"


@pytest.fixture
def uri(database):
    name = f"{secrets.token_hex(4)}.db"
    shutil.copy(database, name)
    yield f"sqlite:///{name}"
    mlflow.set_tracking_uri(None)


def fitted(uri, callback=None, artifacts="art efacts", **saving):
    location = artifacts if ":" in artifacts else Path(artifacts).resolve().as_uri()
    logger = MLFlowLogger(tracking_uri=uri, artifact_location=location, log_model=True)
    saver = ModelCheckpoint("saved", **{"filename": "best"} | saving)
    own = trainer(callback or LineageCallback("store"), saver, logger=logger)
    own.fit(seeded(), loader(batch_size=30))
    return own, logger.experiment, logger.run_id


def register(client, source, run=None, name="churn"):
    if not client.search_registered_models(f"name = '{name}'"):
        client.create_registered_model(name)
    return f"models:/{name}/{client.create_model_version(name, source, run).version}"


def versions(client):
    return sorted(f"models:/{v.name}/{v.version}" for v in client.search_model_versions())


def uploaded(pattern="*.ckpt"):
    return {f"file://{p}": p.read_bytes() for p in Path("art efacts").resolve().rglob(pattern)}


def folder_in_run(url):
    return url.partition("/artifacts/")[2].rpartition("/")[0]


def anew(*ids, **options):
    later = trainer(LineageCallback("store"))
    return later.unlearn(ids, model=Net(), train_dataloaders=loader(batch_size=30), **options)


def test_uploads_and_versions_are_listed_and_only_a_remote_purge_deletes_them(uri, monkeypatch):
    own, client, run = fitted(uri)
    [(url, tainted)] = uploaded().items()
    root, inner = client.get_run(run).info.artifact_uri, folder_in_run(url)
    stranger = client.create_run("0").info.run_id
    doomed = [
        register(client, f"runs:/{run}/{inner}", run),
        register(client, f"{root}/{inner}/best.ckpt"),
        register(client, str(Path("saved/best.ckpt").resolve())),
    ]
    client.copy_model_version(doomed[0], "production")
    doomed.append("models:/production/1")
    # Another client's uploads are not seen as they happen.
    other, export = mlflow.MlflowClient(uri), Path("export.onnx")
    export.write_text("bytes that the store never saw")
    other.log_artifact(run, "saved/best.ckpt", "by-hand")
    other.log_artifact(run, str(export), "export")
    [by_hand], [exported] = uploaded().keys() - {url}, uploaded("*.onnx")
    doubtful = [exported, register(client, f"{root}/export", run)]
    logged_model = client.create_logged_model(own.logger.experiment_id, source_run_id=run)
    doubtful.append(f"models:/{logged_model.model_id}")
    unrelated = register(client, f"runs:/{stranger}/model", stranger)
    pickle.dumps(own.logger)

    result = own.unlearn(3, purge=True)
    assert set(result.leftovers) == {url, by_hand, *doomed, *doubtful}
    assert set(result.remote) == {url, by_hand, *doomed}
    # The retraining's checkpoint has the same name, and must not take the old one's place.
    [clean] = uploaded().keys() - {url, by_hand}
    assert uploaded()[url] == tainted and folder_in_run(clean) == f"request-1/{inner}"
    successor = register(client, f"runs:/{run}/{folder_in_run(clean)}", run)

    here = Path.cwd()
    monkeypatch.chdir(here / "saved")
    later = trainer(LineageCallback(here / "store"))
    result = later.unlearn(3, purge_remote=True)
    monkeypatch.chdir(here)
    assert (set(result.purged), set(result.leftovers)) == ({url, by_hand, *doomed}, {*doubtful})
    assert list(uploaded()) == [clean]
    assert versions(client) == sorted([doubtful[1], unrelated, successor])


def test_a_version_stays_if_its_file_has_other_bytes_and_a_lost_server_is_said(uri):
    _, client, run = fitted(uri)
    [url] = uploaded()
    version = register(client, f"runs:/{run}/{folder_in_run(url)}", run)
    Path(url.removeprefix("file://")).write_text("converted in place")
    with pytest.warns(UnlearnWarning, match="not the recorded ones"):
        result = anew(3, purge=True, purge_remote=True)
    assert (result.leftovers, versions(client)) == ([url, version], [version])

    file = Path(uri.removeprefix("sqlite:///"))
    file.rename("elsewhere.db")
    with pytest.warns(UnlearnWarning, match="could not be searched"):
        assert anew(3).leftovers == [url, f"runs:/{run}"]
    assert not file.exists()


def test_a_run_that_mlflow_has_collected_does_not_hide_the_other_runs_copies(uri):
    _, client, collected = fitted(uri)
    orphan = register(client, "s3://elsewhere/model", collected)
    _, _, run = fitted(uri)
    version = register(client, f"runs:/{run}/best", run)
    with closing(sqlite3.connect(uri.removeprefix("sqlite:///"))) as tables, tables:
        tables.execute("DELETE FROM runs WHERE run_uuid = ?", [collected])
    with pytest.warns(UnlearnWarning, match=f"no longer has the run '{collected}'"):
        result = anew(3)
    assert {orphan, version} <= set(result.leftovers)
    assert set(log_request("store", result).tagged) == {orphan, version}


def test_the_new_model_and_its_receipt_are_logged_and_the_old_version_is_tagged(uri):
    own, client, run = fitted(uri)
    [url] = uploaded()
    old = register(client, f"runs:/{run}/{folder_in_run(url)}", run)
    with pytest.raises(UnlearnError, match="no recorded request"):
        log_request("store", anew(3, dry_run=True))
    result = anew(3)
    with pytest.raises(UnlearnError, match="the old model saved"):
        log_request("store", result, files="saved")

    logged = log_request("store", result, registered_model_name="churn")
    assert logged == log_request("store", 1, registered_model_name="churn")
    assert (logged.tagged, versions(client)) == ([old], [old, "models:/churn/2"])
    assert client.get_model_version("churn", "1").tags == {
        "lightning_unlearn.tainted_by_request": "1",
        "lightning_unlearn.replaced_by": "models:/churn/2",
    }
    assert client.get_run(logged.run_id).info.experiment_id == own.logger.experiment_id
    [(weights, content)] = uploaded("*.safetensors").items()
    assert weights_hash(safetensors.torch.load(content)) == result.weights_after
    assert list(uploaded("request-*.json").values()) == [result.receipt.read_bytes()]

    assert anew(3, purge_remote=True).purged == [url, old]
    assert anew(4, purge_remote=True).purged == [weights, "models:/churn/2"]
    with pytest.raises(UnlearnError, match="has changed since"):
        log_request("store", 1)


@pytest.mark.exhaustive
def test_of_a_sharded_fit_only_the_touched_shards_upload_is_purged(uri):
    own, _, _ = fitted(
        uri, SISACallback("store", shards=2, slices=1), filename="{train_loss}", save_top_k=-1
    )
    tainted = {
        path.read_bytes()
        for path in own.unlearn(3, dry_run=True).leftovers
        if isinstance(path, Path)
    }
    before = uploaded()
    result = own.unlearn(3, purge_remote=True)
    assert set(result.purged) == {url for url, data in before.items() if data in tainted} != set()
    assert set() < before.keys() - result.purged <= uploaded().keys()
    assert [url for url in result.purged if url.endswith("ensemble.ckpt")]
    [new] = [url for url in uploaded() if url.endswith("ensemble.ckpt")]
    assert "request-1" in new and uploaded()[new] == result.best_checkpoint.read_bytes()


@pytest.mark.exhaustive
def test_artefacts_in_a_versioned_bucket(uri, s3, bucket):
    pytest.importorskip("boto3")
    s3.make_bucket_versioned(bucket)
    fitted(uri, artifacts=f"s3://{bucket}")
    [url] = anew(3, purge_remote=True).purged
    listed = s3.call_s3("list_object_versions", Bucket=bucket)["Versions"]
    assert url.startswith(f"s3://{bucket}/")
    assert not any(version["Key"].endswith(".ckpt") for version in listed)


@pytest.mark.exhaustive
def test_artefacts_behind_a_server_whose_uri_has_a_password(uri, monkeypatch):
    if not list(metadata.distributions(name="mlflow")):
        pytest.skip("mlflow-skinny has no server.")
    port = free_port()
    monkeypatch.setenv("MLFLOW_SERVER_ENABLE_JOB_EXECUTION", "false")
    options = ["--backend-store-uri", uri, "--artifacts-destination", "art efacts", "--workers", 1]
    server = python("-m", "mlflow", "server", "--host", "127.0.0.1", "--port", port, *options)
    try:
        remote = f"http://ann:hunter2@127.0.0.1:{port}"
        mlflow.MlflowClient(remote).search_experiments()
        _, client, run = fitted(remote, artifacts="mlflow-artifacts:/churn")
        [file] = uploaded()
        version = register(client, f"runs:/{run}/{folder_in_run(file)}", run)
        with pytest.warns(UnlearnWarning, match="may keep deleted files"):
            result = anew(3, purge_remote=True)
        assert result.purged[0].startswith("mlflow-artifacts:/") and result.purged[1:] == [version]
        assert (uploaded(), versions(client)) == ({}, [])
        assert "hunter2" not in f"{result} {folder_content(Path('store'))}"
    finally:
        server.terminate()
        server.wait()
