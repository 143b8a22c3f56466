import torch
from torch.utils.data import DataLoader

from lightning_unlearn import Store, verify
from lightning_unlearn._lightning import settings as training_settings
from tests.audit import independent, operators
from tests.audit.operators import Net, loader


class TestOtherInputs:
    @staticmethod
    def rows_by_spot_check(project):
        store = Store(project.folder)
        spots = {number for number, _ in store.models()[0].recipe["rows"]["spots"]}
        numbers = store.registry.numbers("sample", operators.ids(loader().dataset))
        rows = [row for row in range(operators.ROWS) if row not in project.gone]
        return [next(row for row in rows if (numbers[row] in spots) == kind) for kind in (1, 0)]

    def test_one_changed_label(self, project):
        spotted, unspotted = self.rows_by_spot_check(project)
        [problem] = project.replay(loader(project.gone, flipped=[spotted])).problems
        assert (problem.name, problem.status) == ("inputs", "failed")
        assert f"'photo-{spotted}'" in problem.detail

        [problem] = project.replay(loader(project.gone, flipped=[unspotted])).problems
        [exposure] = Store(project.folder).trace(f"photo-{unspotted}")
        place = f"(shard {exposure.shard}, slice {exposure.slice})" if project.sisa else "run 2"
        assert (problem.name, problem.status) == ("replay", "failed")
        assert place in problem.detail

    def test_a_missing_row(self, sharded):
        [problem] = sharded.replay(loader([*sharded.gone, 50])).problems
        assert "1 recorded row missing" in problem.detail

    def test_other_hardware_is_inconclusive_and_never_passes(self, sharded, monkeypatch):
        monkeypatch.setattr(training_settings, "_processor", lambda: "another processor")
        assert sharded.replay()["replay"].status == "passed"
        verification = sharded.replay(model=Net(lr=0.01 * (1 + 1e-6)), waive="starting_state")
        assert (verification.ok, verification["replay"].status) == (False, "inconclusive")
        assert "processor is 'another processor'" in verification["replay"].detail

    def test_a_mismatch_without_the_recorded_validation_accuses_nobody(self):
        fit, data = operators.trainer("store", sisa=False), loader()
        fit.fit(Net(), data, DataLoader(data.dataset, 20))
        result = fit.unlearn(["photo-6"])
        again = {"trainer": operators.trainer("store", sisa=False), "model": Net()}
        check = verify(result, train_dataloaders=loader(), **again)["replay"]
        assert (check.status, "validation rows is 0" in check.detail) == ("inconclusive", True)

    def test_training_that_does_not_repeat_is_inconclusive(self, plain):
        noise = torch.Generator().manual_seed(0)

        class Noisy(Net):
            def forward(self, inputs):
                return super().forward(inputs + torch.rand(1, generator=noise))

        check = plain.replay(model=Noisy())["replay"]
        assert (check.status, "not deterministic" in check.detail) == ("inconclusive", True)

    def test_drawn_stages_catch_a_false_one_as_often_as_they_say(self, sharded):
        _, row = self.rows_by_spot_check(sharded)
        [exposure] = Store(sharded.folder).trace(f"photo-{row}")
        store = Store(sharded.folder)
        runs = store.lineage.runs(store.models()[0])
        false = {r.id for r in runs if r.shard == exposure.shard and r.slice >= exposure.slice}
        # A seed that draws each stage, by the rule in the documentation.
        seeds = {min(runs, key=lambda r: independent.h(f"{s}\n{r.id}")).id: s for s in range(40)}
        assert len(seeds) == 4
        for run, seed in seeds.items():
            verification = sharded.replay(loader(sharded.gone, [row]), stages=1, seed=seed)
            assert verification.ok == (run not in false)
            if verification.ok:
                assert verification.catch_probability == 0.25
                assert f"the seed {seed}," in verification["replay"].detail
