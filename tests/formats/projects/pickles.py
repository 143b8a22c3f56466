"""Objects of ours that users keep with ``pickle`` and ``torch.save``. Each must load and work."""

import dataclasses
import pickle
from pathlib import Path

import lightning as L
import pytest
import torch
from torch.utils.data import DataLoader

from lightning_unlearn import (
    LineageCallback,
    SISACallback,
    Store,
    UnlearnError,
    evaluate,
    load,
    methods,
    verify,
)
from lightning_unlearn.federated import FedMemPrune
from lightning_unlearn.integrations.huggingface import HFLineageCallback
from lightning_unlearn.sisa import RidgeProbe, ShardEnsemble
from tests.formats.projects.huggingface import Transformers
from tests.formats.projects.stores import NEXT, SERVED, Federated
from tests.formats.projects.training import (
    CLASSES,
    INPUTS,
    ROWS,
    Encoder,
    ExactNet,
    bits,
    loader,
    naming,
    outcome,
    trainer_with,
)

METHODS = (
    *("DPO", "NPO", "RMU", "SCRUB", "SISA", "SSD", "Distillation", "FineTune", "GradDiff"),
    *("GradientAscent", "InfluenceUpdate", "NegGradPlus", "OrthoGrad", "Retrain", "SalUn"),
    "SimNPO",
)


def dump(name, value):
    Path(f"{name}.pickle").write_bytes(pickle.dumps(value))


def undump(name):
    return pickle.loads(Path(f"{name}.pickle").read_bytes())


def answers(module):
    with torch.no_grad():
        return {"bits": bits(module), "classes": module.eval()(INPUTS).argmax(1).tolist()}


def fitted(callback, module):
    trainer = trainer_with(callback)
    trainer.fit(module, loader())
    return trainer


def unlearn(callback, module, request, **options):
    given = {"model": module, "train_dataloaders": loader()}
    return trainer_with(callback).unlearn(**request, **given, **options)


class Configured(ExactNet):
    """Its checkpoints hold our objects among their hyperparameters."""

    def __init__(self, callback, method, teacher):
        super().__init__()
        self.save_hyperparameters(logger=False)


class Pickles:
    """The callbacks use the default store, since one that is given a path keeps it absolute."""

    def make(self):
        torch.manual_seed(1)
        plain = LineageCallback(name="plain", **naming(ROWS))
        sharded = SISACallback(name="sharded", shards=2, slices=2, **naming(ROWS))
        ridge = SISACallback(name="ridge", shards=2, **naming(ROWS))
        dump("unused", SISACallback(name="new", shards=4, seed=3, aggregate="vote", **naming(ROWS)))
        bound, probe = ExactNet(), RidgeProbe(Encoder(ExactNet()), outputs=2, ridge=0.5)
        dump("unfitted", probe)
        fitted(plain, ExactNet()).unlearn(**SERVED)
        fitted(ridge, probe)
        result = fitted(sharded, bound).unlearn(**SERVED)
        dump("callbacks", [plain, sharded, ridge])
        dump("result", dataclasses.replace(result, receipt=result.receipt.relative_to(Path.cwd())))
        torch.save(bound, "bound.pt")
        torch.save(result.model, "ensemble.pt")
        torch.save(probe, "probe.pt")

        callback = LineageCallback(name="configured", **naming(ROWS))
        module = Configured(callback, methods.Retrain(), result.model)
        trainer = L.Trainer(max_epochs=1, accelerator="cpu", barebones=True)
        trainer.fit(module, loader())
        trainer.save_checkpoint("configured.ckpt")

    def resume(self):
        torch.manual_seed(2)
        return {
            "result": self.result(),
            "ensemble": self.ensemble(),
            "probe": self.probe(),
            "bound": self.bound(),
            "callbacks": self.callbacks(),
            "checkpoint": self.checkpoint(),
        }

    def result(self):
        result = undump("result")
        assert "exact" in repr(result) and "exact" in result._repr_html_()
        assert dataclasses.replace(result, seconds=0).request == result.request
        assert verify(result, **SERVED, require=["coverage", "weights"]).ok
        return outcome(result) | answers(result.model)

    def ensemble(self):
        ensemble = torch.load("ensemble.pt", weights_only=False)
        assert type(ensemble) is ShardEnsemble
        return [answers(module) for module in (ensemble, *ensemble.members)]

    def probe(self):
        probe, unfitted = torch.load("probe.pt", weights_only=False), undump("unfitted")
        assert type(probe) is type(unfitted) is RidgeProbe
        *_, callback = undump("callbacks")
        before = answers(probe)
        fitted(SISACallback(name="new ridge", shards=3, **naming(ROWS)), unfitted)
        return [before, answers(unfitted), outcome(unlearn(callback, probe, SERVED))]

    def bound(self):
        module = torch.load("bound.pt", weights_only=False)
        _, callback, _ = undump("callbacks")
        with pytest.raises(UnlearnError):
            module.layer(INPUTS)
        before = answers(module)
        [predicted] = trainer_with(callback).predict(module, DataLoader(INPUTS, len(INPUTS)))
        assert predicted.argmax(1).tolist() == before["classes"]
        result = unlearn(callback, module, NEXT)
        return [before, outcome(result), answers(module)]

    def callbacks(self):
        plain, *_ = undump("callbacks")
        assert type(plain) is LineageCallback
        served = outcome(unlearn(plain, ExactNet(), NEXT))
        again, new = ExactNet(), ExactNet()
        fitted(plain, again)
        result = fitted(undump("unused"), new).unlearn("row-0")
        return [served, answers(again), outcome(result), answers(new)]

    def checkpoint(self):
        module = Configured.load_from_checkpoint("configured.ckpt", weights_only=False)
        saved, before = module.hparams, answers(module)
        result = fitted(saved.callback, module.train()).unlearn("row-1", method=saved.method)
        return [before, answers(saved.teacher), outcome(result)]


class PickledRecords:
    """The rest of what can be pickled. Some of it holds absolute paths, so it is not committed."""

    def __init__(self, net):
        self.net = net

    def make(self):
        torch.manual_seed(1)
        callback = LineageCallback("store", **naming(ROWS))
        trainer = fitted(callback, self.net())
        original = load("store", self.net())
        result, store = trainer.unlearn(**SERVED), Store("store")
        places = {"forget": [3, 8, 9], "retain": range(10, 17), "test": range(17, 24)}
        sets = {name: (INPUTS[list(rows)], CLASSES[list(rows)]) for name, rows in places.items()}
        dump("evaluation", evaluate(result.model, original=original, **sets))
        dump("records", [store, store.requests(), store.trace("row-0"), verify(result), result])
        dump("callback", callback)
        dump("methods", [getattr(methods, name)() for name in METHODS])
        dump("ascent", methods.GradientAscent(goal=None, max_steps=2, max_utility_drop=None))
        dump("prune", FedMemPrune(ratio=0.5, rounds=1))

    def resume(self):
        torch.manual_seed(2)
        return {"records": self.records(), "methods": self.methods(), "requests": self.requests()}

    def records(self):
        store, [request], [exposure], verification, result = undump("records")
        evaluation = undump("evaluation")
        assert all(map(repr, (request, exposure, verification, result, evaluation)))
        assert store.requests() == [request] and store.trace("row-0") == [exposure]
        evaluation.to_html("report.html", result=result, verification=verification)
        assert Path("report.html").stat().st_size
        metrics = [evaluation.metrics[name] for name in ("forget_loss", "test_accuracy", "mia_auc")]
        return [verification.ok, verification["weights"].status, outcome(result), metrics]

    def methods(self):
        kept = undump("methods")
        for method in kept:
            assert type(method) is getattr(methods, type(method).__name__)
            assert repr(method) and dataclasses.replace(method).name == method.name
        return [[method.name, method.guarantee] for method in kept]

    def requests(self):
        callback = undump("callback")
        exact = outcome(unlearn(callback, self.net(), NEXT))
        approximate = unlearn(callback, self.net(), {"ids": "row-0"}, method=undump("ascent"))
        federation = Federated(self.net).federation(self.net(), "ab", "federation")
        federation.fit(2)
        pruned = federation.unlearn("a", method=undump("prune"))
        return [exact, *([r.status, r.method, r.guarantee] for r in (approximate, pruned))]


class PickledTransformers(Transformers):
    def make(self):
        dump("callback", HFLineageCallback("store", **naming(ROWS)))

    def resume(self):
        trainer = self.trainer(ROWS, undump("callback"))
        trainer.train()
        return outcome(trainer.unlearn(**SERVED))
