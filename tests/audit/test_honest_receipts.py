import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from hypothesis import given, settings
from hypothesis import strategies as st
from lightning.pytorch.callbacks import EarlyStopping, StochasticWeightAveraging, Timer

from lightning_unlearn import Store, UnlearnError, verify, weights_hash
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.signatures import canonical, seal
from tests.audit import independent
from tests.audit.operators import Net, loader, trainer
from tests.audit.projects import FIELDS, fitted, statuses
from tests.models import folder_content


class TestAnHonestReceipt:
    def test_passes_every_check_and_changes_nothing(self, project):
        torch.manual_seed(0)
        model, files = Net(), folder_content(project.folder)
        before, random = weights_hash(model), torch.get_rng_state()
        verification = project.replay(model=model, public_key=project.folder / "signing-key.pub")
        assert {check.status for check in verification.checks} == {"passed"}
        assert (verification.guarantee, verification.catch_probability) == ("exact", 1)
        assert (weights_hash(model), folder_content(project.folder)) == (before, files)
        assert torch.equal(random, torch.get_rng_state())
        assert project.failures() == {}

    def test_says_what_was_done_without_naming_anyone(self, sharded):
        raw, store = sharded.receipt.read_bytes(), Store(sharded.folder)
        receipt = json.loads(raw)
        assert raw.decode() == independent.jcs(receipt)
        assert receipt.keys() == {*FIELDS, "checksums", "signature"}
        assert not any(secret in raw for secret in (b"photo-", b"person-", b"/tmp", b"pytest"))
        assert receipt["received"] < receipt["ended"]
        assert (len(receipt["subjects"]), len(receipt["subject_samples"])) == (1, 2)
        [service] = receipt["models"]
        old, new = (model.weights for model in store.records.models.values())
        assert (service["method"], service["weights_before"]) == ("sisa", old)
        assert service["weights_after"] == new != old
        assert [stage["slice"] for stage in service["stages"]] == [0, 1]
        for stage in service["stages"]:
            assert store.journal.objects.intact(stage["checkpoint"])
        assert service["lineage"]["environment"]["torch"] == torch.__version__
        assert len(receipt["purged"]["store_files"]) == 3, "two stages, and the rows' digests"

    def test_alone_shows_only_its_signature(self, sharded):
        text = json.dumps(read_receipt(sharded.receipt), indent=2)
        Path("mailed.json").write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
        for verification in (verify("mailed.json"), verify(sharded.receipt, store=False)):
            assert verification.ok
            assert [c.name for c in verification.checks if c.status != "not run"] == ["signature"]
            assert "The signer is unchecked" in str(verification)
        assert verify("mailed.json", store=sharded.folder)["record"].status == "passed"

    def test_needs_no_secret_until_the_replay(self, sharded):
        for name in ("pseudonym.key", "signing-key.pem"):
            (sharded.folder / name).unlink()
        assert sharded.failures() == {}
        assert sharded.replay()["replay"].status == "inconclusive"

    def test_outlives_its_files(self, project):
        later = project.unlearn([50, 57])
        assert project.failures() == {}
        older = project.replay(loader(without=[*project.gone, 50, 57]))
        assert older.ok
        assert statuses(older, "batches", "weights", "replay") == ["passed", "not run", "not run"]
        assert "1 later version" in older["batches"].detail
        data = loader(without=[*project.gone, 50, 57])
        shutil.copy(later.receipt, "newer.json")
        # Away from its store, the receipt finds it through the callback.
        fit = trainer(project.folder, sisa=project.sisa)
        newer = verify("newer.json", trainer=fit, model=Net(), train_dataloaders=data)
        assert newer["replay"].status == "passed"

    def test_outlives_a_readmission(self, plain):
        Store(plain.folder).readmit(
            subjects=f"person-{plain.gone[0] // 2}@example.com", reason="ok"
        )
        assert plain.replay(loader())["replay"].status == "passed"
        fitted(plain.folder, sisa=False)
        assert plain.failures() == {}
        assert "readmitted since" in str(verify(plain.receipt))

    @pytest.mark.parametrize(
        "callback",
        [
            Timer,
            lambda: EarlyStopping("val_loss", min_delta=10, patience=1),
            lambda: StochasticWeightAveraging(0.01, swa_epoch_start=5, annealing_epochs=1),
        ],
        ids=["a timer in checkpoints", "a plan cut short", "an epoch repeated"],
    )
    def test_with_callbacks(self, callback):
        def make():
            return trainer("store", sisa=True, callbacks=[callback()], max_epochs=6)

        data = loader()
        train, val = (torch.utils.data.Subset(data.dataset, r) for r in (range(48), range(48, 60)))
        train, val = (torch.utils.data.DataLoader(part, batch_size=12) for part in (train, val))
        fit = make()
        fit.fit(Net(), train, val)
        result = fit.unlearn(["photo-3"])
        verification = verify(
            result, trainer=make(), model=Net(), train_dataloaders=train, val_dataloaders=val
        )
        assert verification.summary() == "Passed; not run: signer, start", verification
        assert independent.failures(result.receipt, "store") == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"store": "nowhere"}, "There is no store at"),
        ({"trainer": None}, "needs trainer="),
        ({"trainer": "gpu"}, "Pass a Lightning Trainer"),
        ({"model": None}, "No model was given"),
        ({"stages": 0}, "stages=0"),
        ({"store": False}, "needs the store"),
        ({"require": ["reply"]}, "no check 'reply'"),
        ({"require": "coverage"}, "Give ids or subjects"),
        ({"public_key": "gone.pub"}, "No such file"),
    ],
)
def test_bad_arguments(originals, options, message):
    with pytest.raises(UnlearnError, match=message):
        originals[True].replay(**options)


def test_a_receipt_from_a_newer_version():
    fields = {"format": "lightning-unlearn-receipt", "version": 2}
    Path("new.json").write_bytes(seal(fields, Ed25519PrivateKey.generate()))
    with pytest.raises(UnlearnError, match=r"version 2.*upgrade"):
        verify("new.json")


@settings(max_examples=100)
@given(st.dictionaries(st.text(max_size=3), st.floats(-1e15, 1e15) | st.text(max_size=3)))
def test_both_canonical_forms_agree(value):
    assert independent.jcs(value).encode() == canonical(value)


def test_the_independent_verifier_runs_with_no_package_installed(originals):
    project = originals[True]
    command = [sys.executable, "-E", "-S", "-m", "independent", project.receipt, project.folder]
    done = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    assert done.stdout == "Passed\n"
