"""Ways in which an operator who holds the signing key could try to get a false pass."""

from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_unlearn import Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn.requests import open_request
from lightning_unlearn.store.numbers import union
from tests.audit.operators import Net, falsified, loader, payloads, trainer
from tests.audit.projects import Project, fitted, statuses


def insert(entries, kind, after, **payload):
    place = next(n for n, entry in enumerate(entries, 1) if entry["kind"] == after)
    entries.insert(place, {"time": entries[-1]["time"], "kind": kind, "payload": payload})


def service(entries):
    return payloads(entries, "request.served")[0]["service"]


class TestTheRequest:
    def test_lifted_before_the_retraining(self, plain):
        with falsified(plain.receipt) as entries:
            [request] = payloads(entries, "request.received")
            lifted = {name: request[name] for name in ("samples", "subjects")}
            lifted |= {"after_request": 1, "after_run": 1, "reason": ""}
            insert(entries, "samples.readmitted", "request.received", **lifted)
        assert "readmitted, before the receipt was signed" in plain.failures()["history"]
        assert plain.replay()["replay"].status == "not run"

    def test_cancelled_before_the_retraining(self, plain):
        with falsified(plain.receipt) as entries:
            insert(entries, "request.cancelled", "request.received", request=1)
        assert "was cancelled" in verify(plain.receipt)["history"].detail

    def test_cancelled_after_it_published(self, plain):
        Store(plain.folder).journal.append("request.cancelled", request=1)
        assert "(request.cancelled) rewrites" in plain.failures()["history"]

    def test_for_a_subject_of_rows_that_were_recorded_without(self, plain):
        with falsified(plain.receipt) as entries:
            entries[:] = [entry for entry in entries if entry["kind"] != "subjects.linked"]
            for model in payloads(entries, "model.begun"):
                model["recipe"]["subjects"] = False
        [problem] = verify(plain.receipt).problems
        assert (problem.name, problem.status) == ("batches", "inconclusive")
        assert "whose rows" in problem.detail

    def test_lifted_for_runs_that_came_before(self, plain):
        store = Store(plain.folder)
        request = store.records.requests[1]
        lifted = {"samples": request.samples, "subjects": request.subjects, "reason": ""}
        store.journal.append("samples.readmitted", after_request=1, after_run=0, **lifted)
        assert "(samples.readmitted) rewrites" in plain.failures()["history"]

    def test_for_a_sample_with_a_second_number(self, plain):
        store = Store(plain.folder)
        blob = store.registry.put_tokens(store.registry.tokens("sample", ["photo-50"]))
        store.journal.append("tokens.added", kind="sample", blob=blob)
        assert "stands twice" in plain.failures()["history"]

    def test_for_somebody_else(self, plain):
        row = plain.gone[0]
        own = {"ids": f"photo-{row}", "subjects": f"person-{row // 2}@example.com"}
        assert verify(plain.receipt, **own)["coverage"].status == "passed"
        for name, other in (("ids", "photo-50"), ("subjects", "person-25@example.com")):
            [problem] = verify(plain.receipt, **own | {name: [own[name], other]}).problems
            assert (problem.name, problem.status) == ("coverage", "failed")
            assert problem.detail.endswith(f": {other!r}.")
        with pytest.raises(UnlearnError, match="only through its store's key"):
            verify(plain.receipt, store=False, **own)
        (plain.folder / "pseudonym.key").unlink()
        assert verify(plain.receipt, **own).summary() == "Inconclusive: coverage"

    def test_for_a_misspelt_id(self, plain):
        with pytest.warns(match="misspelt"):
            result = trainer(plain.folder, sisa=False).unlearn(["Photo-50"], unknown="record")
        assert verify(result)["batches"].status == "not run"
        assert "never recorded 1 of the request's ids" in str(verify(result))
        assert verify(result, ids="photo-50").summary() == "Failed: coverage"
        check = verify(result, ids="Photo-50")["coverage"]
        assert (check.status, "mean 'photo-50'" in check.detail) == ("inconclusive", True)


class TestTheModel:
    def test_called_exact_without_a_version(self, plain):
        with falsified(plain.receipt) as entries:
            service(entries).update(model=None, published=False)
        assert "names no recorded version" in verify(plain.receipt)["batches"].detail
        assert plain.replay()["replay"].status == "failed"

    def test_under_another_name(self, plain):
        with falsified(plain.receipt) as entries:
            service(entries)["name"] = "production"
        assert "'production' is a version of 'model'" in plain.failures()["record"]

    def test_is_not_the_one_that_the_auditor_means(self, plain):
        check = plain.replay(trainer=trainer(plain.folder, sisa=False, name="other"))["replay"]
        assert (check.status, "callback names 'other'" in check.detail) == ("inconclusive", True)

    def test_without_a_weights_hash(self, plain):
        with falsified(plain.receipt) as entries:
            service(entries)["weights_after"] = None
        assert "are not the receipt's" in verify(plain.receipt)["record"].detail

    def test_edited_approximately(self, plain):
        with falsified(plain.receipt) as entries:
            members = payloads(entries, "run.begun")[0]["members"]
            payloads(entries, "model.begun", request=1)[0]["forgotten"] = members
        assert "an approximate method edited it" in plain.failures()["retrained"]

    def test_rolled_back_after_the_receipt(self, plain):
        store = Store(plain.folder)
        old = store.lineage.model(1)
        store.recording.publish(old, old.weights)
        assert "of run 1, behind 'model', holds the erased" in plain.failures()["batches"]

    @pytest.mark.parametrize(("admitted", "check"), [(True, "retrained"), (False, "weights")])
    def test_put_back_as_a_later_version_with_clean_runs(self, admitted, check):
        fit, _ = fitted("store", sisa=False)
        store = Store("store")
        old = store.models()[0]
        tainted = store.journal.objects.get(old.files["weights"])
        fit.unlearn(["photo-6", "photo-7"])
        [new] = store.models()
        later = store.recording.begin_model(
            "model", "fit", recipe=new.recipe, runs=new.runs, files=new.files, replaces=new
        )
        store.recording.add_file(later, tainted, "weights")
        store.recording.publish(later, old.weights if admitted else new.weights)
        assert weights_hash(load("store", Net())) == old.weights
        assert list(Project(store.path, False, (6, 7)).failures()) == [check]

    def test_is_an_earlier_fit_under_the_current_ones_name(self):
        for epochs in (1, 2):
            trainer("store", sisa=False, max_epochs=epochs).fit(Net(), loader())
        earlier = trainer("store", sisa=False, name="model@1", max_epochs=1)
        result = earlier.unlearn(["photo-6"], model=Net(), train_dataloaders=loader())
        assert verify(result).ok
        with falsified(result.receipt) as entries:
            service(entries)["name"] = "model"
        assert "of run 2, behind 'model', holds the erased" in verify(result)["batches"].detail

    def test_with_a_file_swapped_for_one_that_only_a_replay_can_hash(self, plain):
        store = Store(plain.folder)
        swapped = to_bytes({"extra": [np.float32(1)], **Net().state_dict()})
        store.recording.add_file(store.models()[0], swapped, "weights")
        assert "'weights' of 'model' was swapped after" in plain.failures()["weights"]

    def test_without_a_plan(self, project):
        with falsified(project.receipt) as entries:
            payloads(entries, "run.begun")[-1]["plan"] = None
        assert "No plan was recorded before run" in project.failures()["commitment"]

    def test_without_any_batch(self, plain):
        with falsified(plain.receipt) as entries:
            visits = payloads(entries, "run.visited", run=2)
            entries[:] = [entry for entry in entries if entry["payload"] not in visits]
        [problem] = verify(plain.receipt).problems
        assert (problem.status, "no batch is recorded" in problem.detail) == ("inconclusive", True)

    def test_with_a_tainted_checkpoint_never_given_up(self, sharded):
        store = Store(sharded.folder)
        old = next(r for r in store.records.runs.values() if r.id not in store.models()[0].runs)
        files = {f"stage/{old.id}": store.journal.objects.put(b"the old checkpoint")}
        with falsified(sharded.receipt) as entries:
            payloads(entries, "model.begun", request=1)[0]["files"] |= files
        assert f"kept the checkpoint of run {old.id} " in verify(sharded.receipt)["purge"].detail


class TestTheReplay:
    def test_made_to_look_impossible(self, sharded):
        store = Store(sharded.folder)
        run = store.records.runs[sharded.stages[0]["run"]]
        members = union([store.lineage.members(run), store.erasures.all().barred])
        with falsified(sharded.receipt) as entries:
            payloads(entries, "run.begun", id=run.id)[0]["members"] = store.journal.put_set(members)
        check = sharded.replay()["replay"]
        assert (check.status, "rows that this request erased" in check.detail) == ("failed", True)

    def test_blocked_by_a_request_that_is_never_served(self, plain):
        with open_request(Store(plain.folder), ["photo-50"]) as cycle:
            cycle.record()
        assert plain.replay().summary() == "Inconclusive: inputs, start, replay"

    def test_avoided_by_retiring_the_model(self, plain):
        Store(plain.folder).retire("model")
        assert plain.replay()["replay"].status == "not run"
        assert plain.replay(require=["replay"]).summary() == "Inconclusive: replay"

    def test_says_that_it_does_not_cover_a_later_fit(self, plain):
        trainer(plain.folder, sisa=False).fit(Net(), loader(without=plain.gone))
        verification = plain.replay()
        assert "of 'model@1' gave the recorded" in verification["replay"].detail
        assert "The replay does not cover 'model'." in verification.notes

    def test_of_honest_runs_behind_other_weights(self, sharded):
        """A state that is no tensor gets the swapped file past the check that needs no torch."""
        store, role = Store(sharded.folder), f"weights/{sharded.stages[0]['shard']}"
        old = store.models()[0].files[role]
        swapped = to_bytes({"extra": [np.float32(1)], **Net().state_dict()})
        with falsified(sharded.receipt) as entries:
            files = [p["files"] for p in payloads(entries, "files.set") if role in p["files"]][-1]
            assert files[role] == old
            files[role] = store.journal.objects.put(swapped)
        verification = sharded.replay()
        assert statuses(verification, "weights", "replay") == ["not run", "failed"]
        assert f"The file {role!r} is not what run" in verification["replay"].detail

    def test_from_a_start_that_was_changed_after_the_receipt(self, plain):
        store, state = Store(plain.folder), Net().state_dict()
        model = store.models()[0]
        store.recording.add_file(model, to_bytes(state), "start")
        assert "'start' of 'model' was swapped after the signing" in plain.failures()["weights"]
        assert "the start of 'model' are not the receipt's" in plain.replay()["replay"].detail
        store.recording.amend_model(model, recipe={"start": weights_hash(state)})
        assert {"history", "weights"} == plain.failures().keys()

    def test_of_a_new_fit_from_the_old_weights_is_flagged(self):
        """No check can tell these from pretrained weights, so the notes have to."""
        _, old = fitted("store", sisa=False)
        smuggled = Net()
        smuggled.load_state_dict({k: v + (v.ndim > 0) * 1e-6 for k, v in old.state_dict().items()})
        project = Project(Path("store").resolve(), False, (6, 7))
        trainer("store", sisa=False).fit(smuggled, loader(without=project.gone))
        Store("store").retire("model@1")
        project.unlearn(project.gone)
        torch.manual_seed(0)
        verification = project.replay()
        assert verification["replay"].status == "passed"
        assert "first recorded after training on the samples had begun" in str(verification)
        assert verification.summary() == "Passed; not run: signer, start"
        assert project.replay(require="start").summary() == "Inconclusive: start"

    def test_checks_the_start_if_the_auditor_can_build_it(self, project):
        torch.manual_seed(0)
        verification = project.replay()
        assert verification["start"].status == "passed"
        assert verification.notes == []
        assert weights_hash(load(project.folder, Net())) == project.service["weights_after"]
