"""A learner in one file, outside the package: class means, kept as sums that a deletion redoes."""

import lightning as L
import pytest
import torch

from lightning_unlearn import LineageCallback, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.learner import Learner
from lightning_unlearn._learners.redo import Cost, Redo, Retrained
from lightning_unlearn._weights.stored import Start, save_weights, state_of
from tests.models import Rows, loader, trainer


class ClassMeans(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.register_buffer("means", torch.zeros(3, 6))

    def training_step(self, batch, index):
        """The learner computes the means, so there is no loss."""

    def configure_optimizers(self):
        return torch.optim.SGD([torch.zeros(1, requires_grad=True)], 0.1)


def record_means(name, module, fit_data, erased, **version):
    """Computes the means of the kept rows, and records them as one run of a new version."""
    store, [data] = fit_data.store, fit_data.train
    kept = fit_data.kept(data, erased)
    rows = [data.dataset[index] for index in kept.nonzero()[0]]
    for label in range(3):
        module.means[label] = torch.stack([row[0] for row in rows if row[1] == label]).mean(0)
    model = store.recording.begin_model(name, MeansLearner.kind, recipe={}, **version)
    samples = fit_data.samples(data)[kept]
    run = store.recording.begin_run(model, members=samples, plan="every row once")
    store.recording.add_visits(run, "train", 0, [samples])
    weights = save_weights(store, model, state_of(module), Start())
    store.recording.finish_run(run, weights=weights)
    return model, weights


class MeansFit(L.Callback):
    def __init__(self, tracker):
        self.tracker = tracker

    def setup(self, trainer, module, stage):
        self.store = self.tracker.begin_fit(trainer, module)

    def on_train_start(self, trainer, module):
        fit_data = FitData(self.store, self.tracker.id_columns, trainer.train_dataloader)
        version = record_means(self.tracker.name, module, fit_data, Admission()(fit_data))
        self.store.recording.publish(*version)


class MeansRedo(Redo):
    def check_set_up(self):
        self.job.fit_data.require_rows(self.job.erased)

    def plan(self):
        return Cost(len(self.job.fit_data.members("train", self.job.erased)))

    def train(self, request):
        job = self.job
        version = {"replaces": job.record, "request": request}
        return Retrained(
            *record_means(job.record.name, job.module, job.fit_data, job.erased, **version)
        )


class MeansLearner(Learner):
    kind = "class-means"

    def trains(self, tracker, module):
        return isinstance(module, ClassMeans)

    def fit_hooks(self, tracker):
        return MeansFit(tracker)

    def redo(self, job, *, afresh, everything):
        return MeansRedo(job, afresh=afresh, everything=everything)


def fitted(store, **rows):
    own = trainer(LineageCallback(store, ids="ids"), max_epochs=1)
    own.fit(ClassMeans(), loader(Rows(**rows)))
    return own


def test_the_library_fits_traces_erases_and_loads_it():
    own = fitted("store")
    assert Store("store").trace([4])[0].verdict == "trained"
    assert own.unlearn([4, 9], dry_run=True).samples_retrained == 58
    result = own.unlearn([4, 9])
    twin = fitted("twin", without=[4, 9]).lightning_module
    assert (result.status, result.guarantee, result.samples_retrained) == ("done", "exact", 58)
    assert weights_hash(result.model) == weights_hash(twin) != result.weights_before
    assert weights_hash(load("store", ClassMeans())) == result.weights_after
    assert Store("store").trace([4])[0].verdict == "clean"
    assert verify(result.receipt).ok


def test_a_method_that_it_does_not_offer_is_refused():
    with pytest.raises(UnlearnError, match="not trained in shards"):
        fitted("store").unlearn([4], method="sisa")
