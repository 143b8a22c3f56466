import json
import shutil
from pathlib import Path

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from lightning_unlearn import Store, verify
from lightning_unlearn._weights.state_files import from_bytes, to_bytes
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.keys import signing_key
from lightning_unlearn.store.signatures import seal
from tests.audit import independent, operators
from tests.audit.operators import Net, falsified, payloads, rewritten, sql
from tests.audit.projects import FIELDS, statuses


class TestAChangedReceipt:
    @pytest.mark.parametrize("name", FIELDS)
    def test_names_the_field(self, originals, name):
        receipt = read_receipt(originals[True].receipt)
        for changed in ({**receipt, name: "x"}, {k: v for k, v in receipt.items() if k != name}):
            Path("changed.json").write_text(json.dumps(changed))
            verification = verify("changed.json", store=originals[True].folder)
            assert not verification
            assert f"These fields were changed: {name!r}." in verification["signature"].detail

    def test_signed_again_by_the_operator(self, sharded):
        receipt = read_receipt(sharded.receipt)
        del receipt["signature"], receipt["checksums"]
        receipt["models"][0]["samples_retrained"] += 1
        sharded.receipt.write_bytes(seal(receipt, signing_key(sharded.folder)))
        assert "models[0].samples_retrained" in sharded.failures().pop("record")

    def test_by_another_signer(self, sharded):
        receipt = read_receipt(sharded.receipt)
        signer = receipt.pop("signer")
        del receipt["signature"], receipt["checksums"]
        sharded.receipt.write_bytes(seal(receipt, Ed25519PrivateKey.generate()))
        [problem] = verify(sharded.receipt, store=False, public_key=signer).problems
        assert (problem.name, problem.status) == ("signer", "failed")
        assert independent.failures(sharded.receipt, None, signer) == ["signer"]
        assert "does not hold this receipt's hash" in sharded.failures()["record"]

    def test_that_only_names_the_expected_signer(self, sharded):
        receipt = read_receipt(sharded.receipt) | {"signature": "00" * 64}
        sharded.receipt.write_text(json.dumps(receipt))
        verification = verify(sharded.receipt, public_key=receipt["signer"])
        assert statuses(verification, "signature", "signer") == ["failed", "failed"]
        assert "signature" in sharded.failures()

    def test_cannot_print_a_check_of_its_own(self, sharded):
        receipt = read_receipt(sharded.receipt) | {"signer": "x\n  passed  replay\x1b[1A"}
        sharded.receipt.write_text(json.dumps(receipt))
        verification = verify(sharded.receipt)
        assert len(str(verification).splitlines()) == 1 + len(verification.checks)


class TestAChangedJournal:
    @pytest.mark.parametrize(
        ("statement", "place"),
        [
            ("UPDATE journal SET time = '2020' WHERE sequence = 9", "entry 9 was edited"),
            ("DELETE FROM journal WHERE sequence = 9", "entry 9 is missing"),
            ("DELETE FROM journal WHERE sequence > 9", "it ends at entry 9"),
        ],
    )
    def test_names_the_entry(self, sharded, statement, place):
        sql(sharded.folder, statement)
        assert place in sharded.failures()["journal"]

    def test_truncated_with_its_head(self, sharded):
        head = read_receipt(sharded.receipt)["journal"]["sequence"]
        operators.truncate(sharded.folder, head)
        assert f"ends before entry {head + 1}" in sharded.failures()["record"]
        operators.truncate(sharded.folder, 9)
        assert "truncated: it ends at entry 9" in sharded.failures()["journal"]

    def test_truncated_to_hide_a_later_request(self, plain):
        length = Store(plain.folder).records.sequence
        plain.unlearn([50])
        operators.truncate(plain.folder, length)
        assert "request-2-1.json was signed at entry" in plain.failures()["journal"]

    def test_with_its_chain_made_whole(self, sharded):
        with rewritten(sharded.folder) as entries:
            entries[8]["time"] = "2020"
        assert "rewritten at or before entry" in sharded.failures()["journal"]

    def test_of_another_store(self, originals):
        verification = verify(originals[True].receipt, store=originals[False].folder)
        assert "the receipt is from the store" in verification["journal"].detail

    def test_deleted(self, sharded):
        (sharded.folder / "ledger.sqlite").unlink()
        assert "ledger.sqlite is missing" in verify(sharded.receipt)["journal"].detail

    def test_with_a_plan_amended_after_training(self, sharded):
        stage = sharded.stages[0]
        with falsified(sharded.receipt) as entries:
            payloads(entries, "run.amended", run=stage["run"])[-1]["plan"] = stage["plan"]
        assert "rewrites a settled fact" in sharded.failures()["history"]


class TestChangedFiles:
    def test_a_swapped_checkpoint(self, sharded):
        first, last = (
            Store(sharded.folder).journal.objects.path(s["checkpoint"]) for s in sharded.stages
        )
        shutil.copy(last, first)
        stage = sharded.stages[0]
        place = f"the checkpoint of run {stage['run']} (shard {stage['shard']}, slice 0)"
        assert place in sharded.failures()["files"]

    def test_a_swapped_checkpoint_under_a_new_signature(self, sharded):
        stage, objects = sharded.stages[0], Store(sharded.folder).journal.objects
        checkpoint = from_bytes(objects.get(stage["checkpoint"]))
        checkpoint["optimizer_states"][0]["state"][0]["exp_avg"] += 1e-6
        with falsified(sharded.receipt) as entries:
            operators.replace_everywhere(
                entries, stage["checkpoint"], objects.put(to_bytes(checkpoint))
            )
        assert sharded.failures() == {}
        [problem] = sharded.replay().problems
        assert (problem.name, problem.status) == ("replay", "failed")
        assert f"run {stage['run']} (" in problem.detail
        assert "'optimizer_states'" in problem.detail

    def test_other_weights_under_the_right_hash(self, project):
        store = Store(project.folder)
        role, digest = next(
            f for f in store.models()[0].files.items() if f[0].startswith("weights")
        )
        other = store.journal.objects.put(to_bytes(Net().state_dict()))
        with falsified(project.receipt) as entries:
            operators.replace_everywhere(entries, digest, other)
        store.journal.objects.path(digest).unlink()
        assert f"The file {role!r} of 'model'" in project.failures()["weights"]

    def test_an_edited_blob(self, sharded):
        blob = Store(sharded.folder).records.runs[1].members
        sql(sharded.folder, ("UPDATE blobs SET data = ? WHERE digest = ?", [b"L", blob]))
        assert blob[:12] in verify(sharded.receipt)["files"].detail
        assert "files" in independent.failures(sharded.receipt, sharded.folder)

    def test_a_tainted_file_that_was_kept(self, sharded):
        digest = read_receipt(sharded.receipt)["purged"]["store_files"][0]
        (sharded.folder / f"objects/{digest}.safetensors").write_bytes(b"from a backup")
        assert digest in sharded.failures()["purge"]
