from pathlib import Path

from lightning_unlearn import Store, verify
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests.receipts import read_receipt
from lightning_unlearn.store.numbers import pack_batches, unpack_batches
from tests.audit import independent, operators
from tests.audit.operators import Net, falsified, payloads
from tests.audit.projects import Project, fitted
from tests.store.building import record_fit


class TestFalseTraining:
    @staticmethod
    def keep_old_weights(nudge):
        """Serve a request with a module that puts the old weights back once it has trained."""
        _, old = fitted("store", sisa=False)

        class Lazy(Net):
            def on_train_end(self):
                self.load_state_dict(old.state_dict())
                self.layers[0].bias.data[0] += nudge

        project = Project(Path("store").resolve(), False, (6, 7))
        project.unlearn(project.gone, Lazy())
        return project

    def test_weights_that_were_never_retrained(self):
        detail = self.keep_old_weights(0).failures()["retrained"]
        assert "run 2 were never retrained: they are those that run 1 reached" in detail

    def test_those_weights_nudged_to_get_a_new_hash(self):
        project = self.keep_old_weights(1e-6)
        assert project.failures() == {}
        [problem] = project.replay().problems
        assert (problem.status, problem.detail[:15]) == ("failed", "Replaying run 2")

    def test_those_weights_passed_off_as_a_start(self):
        _, model = fitted("store", sisa=False)
        smuggled = Net()
        smuggled.load_state_dict(
            {k: v + (v.ndim > 0) * 1e-6 for k, v in model.state_dict().items()}
        )
        project = Project(Path("store").resolve(), False, (6, 7))
        project.unlearn(project.gone, smuggled, method=Retrain(start="given"))
        assert "first recorded after training on the samples" in str(verify(project.receipt))
        with falsified(project.receipt) as entries:
            payloads(entries, "request.served")[0]["service"]["settings"]["start"] = "recorded"
        assert "other starting weights" in project.failures()["retrained"]

    def test_a_new_start_excused_by_an_unrelated_parent(self):
        fitted("store", sisa=False)
        unrelated = record_fit(Store("store"), "unrelated", ["photo-50"])
        project = Project(Path("store").resolve(), False, (6, 7))
        project.unlearn(project.gone, method=Retrain(start="given"))
        with falsified(project.receipt) as entries:
            payloads(entries, "request.served")[0]["service"]["settings"]["start"] = "recorded"
            payloads(entries, "model.begun", request=1)[0]["parents"] = [unrelated.id]
        assert "other starting weights" in project.failures()["retrained"]

    @staticmethod
    def forge_batch(project, entries, sample=None):
        """Change the second batch of the first retrained run. Returns all of the run's batches."""
        ledger = Store(project.folder).journal.ledger
        visits = payloads(entries, "run.visited", run=project.stages[0]["run"])
        batches = unpack_batches(ledger.get(visits[0]["blob"]))
        swap = next(n for n in batches[0] if n != batches[1][0])
        batches[1][0] = swap if sample is None else sample
        visits[0]["blob"] = ledger.put(pack_batches(batches))
        return [batch for each in visits for batch in unpack_batches(ledger.get(each["blob"]))]

    def test_a_forged_batch_breaks_the_commitment(self, sharded):
        with falsified(sharded.receipt) as entries:
            self.forge_batch(sharded, entries)
        assert f"run {sharded.stages[0]['run']} (shard" in sharded.failures()["commitment"]

    def test_a_forged_batch_with_a_forged_commitment_fails_the_replay(self, project):
        stage = project.stages[0]
        with falsified(project.receipt) as entries:
            batches = self.forge_batch(project, entries)
            if project.sisa:
                forged = independent.h(pack_batches(batches))
                operators.replace_everywhere(entries, stage["plan"], forged)
        assert project.failures() == {}
        [problem] = project.replay().problems
        assert problem.status == "failed"
        assert problem.detail.startswith(f"Batch 2 of run {stage['run']} ")

    def test_an_erased_sample_in_a_batch_whatever_the_summaries_say(self, project):
        [sample] = Store(project.folder).registry.numbers("sample", [f"photo-{project.gone[0]}"])
        with falsified(project.receipt) as entries:
            self.forge_batch(project, entries, sample)
        detail = verify(project.receipt)["batches"].detail
        assert detail.startswith(f"Batch 2 of run {project.stages[0]['run']}")
        assert detail[-33:-1] in read_receipt(project.receipt)["subject_samples"]
        assert "batches" in independent.failures(project.receipt, project.folder)

    def test_an_erased_sample_that_comes_back_in_a_later_fit(self, plain):
        record_fit(Store(plain.folder), "model", ["photo-50", f"photo-{plain.gone[0]}"])
        assert "Batch 1 of run 3" in plain.failures()["batches"]
