"""Programs that use what format 2 added, with the public API alone. They may not change.

``python -m tests.formats.projects.second_release NAME...`` writes those projects' fixtures. Do that
only for a new project: a fixture that fails shows a break, and is not to be written again.
"""

import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import lightning as L
import peft
import pytest
import torch
from datasets import Dataset
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from transformers import Trainer, TrainingArguments
from ultralytics import YOLO

from lightning_unlearn import LineageCallback, SISACallback, Store, load, probes
from lightning_unlearn.federated import Federation, FedRecovery
from lightning_unlearn.integrations.huggingface import HFSISACallback
from lightning_unlearn.integrations.yolo import YOLOProject
from tests.formats.projects import COMMITTED, yolo
from tests.formats.projects.huggingface import EXACT_STEPS, Transformers, WithLoss
from tests.formats.projects.stores import Federated, Lineage
from tests.formats.projects.training import (
    CLASSES,
    INPUTS,
    ROWS,
    ExactNet,
    Interruption,
    bits,
    loader,
    naming,
    outcome,
    trainer_with,
)
from tests.formats.recorder import NOT_COMMITTED, record
from tests.store.s3_server import S3

FIXTURES = Path(__file__).parents[1] / "2/projects"
BUCKET = Path(__file__).parents[1] / "2/bucket"


def without_bits(found):
    """For a project whose new weights depend on the processor. The stored ones do not."""
    unsure = ("before", "after", "bits")
    return {
        step: facts if step == "opened" else {k: v for k, v in facts.items() if k not in unsure}
        for step, facts in found.items()
    }


class Appended(Lineage):
    callback = partial(SISACallback, shards=2, slices=2, reuse="append", single="average")

    def fit(self):
        for rows in (ROWS[:18], ROWS):
            given = self.given(rows)
            given.pop("trainer").fit(**given)
        Store("store").retire("model@1")

    def resume(self):
        return self.serve() | {"single": bits(load("store", self.module(), single=True))}


class Sampled(Lineage):
    def given(self, rows=ROWS):
        callback = SISACallback("store", shards=2, slices=2, **naming(rows))
        trainer = L.Trainer(max_steps=16, callbacks=[callback], accelerator="cpu", barebones=True)
        sampler = WeightedRandomSampler(1.0 + CLASSES[list(rows)], len(rows))
        data = DataLoader(loader(rows).dataset, 4, sampler=sampler)
        return {"trainer": trainer, "model": self.module(), "train_dataloaders": data}


class Encoder(torch.nn.Module):
    def forward(self, inputs):
        return inputs.flip(1) / 2


class TrainedHead(Lineage):
    def module(self):
        return probes.TrainedProbe(Encoder(), self.net())

    def resume(self):
        return self.serve()


class RidgeHead(TrainedHead):
    """It takes no step that could be interrupted, so its second request is only recorded."""

    callback = LineageCallback

    def module(self):
        return probes.RidgeProbe(Encoder(), outputs=2, ridge=0.5, features=4)

    def make(self):
        self.fit()
        self.unlearn({"ids": ["row-3"], "subjects": ["owner-4"]})
        Store("store").record(["row-14"])

    def resume(self):
        return without_bits(self.serve())


class AdapterShards(Transformers):
    def module(self):
        torch.manual_seed(0)
        return peft.get_peft_model(
            WithLoss(self.net()), peft.LoraConfig(r=1, target_modules=["layer"])
        )

    def given(self, rows=ROWS):
        arguments = TrainingArguments(
            "runs",
            num_train_epochs=2,
            per_device_train_batch_size=4,
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            **EXACT_STEPS,
        )
        data = Dataset.from_dict({"inputs": INPUTS[list(rows)], "labels": CLASSES[list(rows)]})
        callback = HFSISACallback("store", shards=2, slices=2, **naming(rows))
        return {"trainer": Trainer(self.module(), arguments, None, data, callbacks=[callback])}

    def resume(self):
        return without_bits(self.serve())


class KeptUpdates(Federated):
    def federation(self, module, clients, store="store"):
        loaders = {name: loader(ROWS["abcdef".index(name) :: 3]) for name in clients}
        options = {"keep_updates": True, "trainer_options": {"accelerator": "cpu"}}
        return Federation(module, loaders, store, **options)

    def resume(self):
        federation, recovery = self.federation(self.net(), "cde"), FedRecovery(noise=0)
        recovered = federation.unlearn("b", recovery, max_utility_drop=None)
        weights = [round(float(value), 3) for value in recovered.model.layer.weight.flatten()]
        return {"opened": weights} | without_bits({"exact": outcome(federation.unlearn("b"))})


class ManyRows:
    """So many that their digests are split over several files."""

    def given(self, without=()):
        rows = torch.tensor([row for row in range(8200) if row not in without])
        callback = SISACallback("store", shards=2, ids=rows)
        data = TensorDataset(INPUTS[rows % 24] / 64, CLASSES[rows % 24])
        given = {"model": ExactNet(), "train_dataloaders": DataLoader(data, 4200)}
        return trainer_with(callback, epochs=1), given

    def make(self):
        trainer, given = self.given()
        trainer.fit(**given)

    def resume(self):
        trainer, given = self.given(without=[8199])
        result = trainer.unlearn(8199, **given)
        return [result.isolation, result.compared["rows"], result.shards]


class YOLOPhases:
    """The dataset and Ultralytics' runs are outside the store, and are not kept."""

    def make(self):
        yolo.draw_dataset()
        Path("tiny.yaml").write_text(yolo.ARCHITECTURE)
        project, model = YOLOProject("store"), YOLO("tiny.yaml", task="detect")
        project.track(model, name="detector", withdrawable=["photo0.jpg", "photo1.jpg"])
        with tempfile.TemporaryDirectory() as runs:
            model.train(data="street/data.yaml", project=runs, **yolo.QUICK, **yolo.PLAIN)
            project.unlearn("photo0.jpg")
            with pytest.raises(Interruption):
                project.unlearn("photo1.jpg", callbacks={"on_train_batch_start": yolo.interrupt})
        shutil.rmtree("street")
        for cache in Path("store").rglob("*.cache"):
            cache.unlink()

    def resume(self):
        project = YOLOProject("store", create=False)
        return {
            "opened": yolo.verdicts(project),
            "versions": [[v.name, v.first_phase, v.splits, v.check()] for v in project.versions()],
        }


PROJECTS = {
    **{name: COMMITTED[name] for name in ("lineage", "sisa", "transformers", "federation")},
    "appended": Appended(ExactNet),
    "sampled": Sampled(ExactNet),
    "trained_head": TrainedHead(ExactNet),
    "ridge_head": RidgeHead(ExactNet),
    "adapter_shards": AdapterShards(ExactNet),
    "kept_updates": KeptUpdates(ExactNet),
    "many_rows": ManyRows(),
    "yolo_phases": YOLOPhases(),
}


def record_bucket():
    """The objects of the project "sisa" on S3, each in a file that is named by its key."""
    server = S3()
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as work:
        for name, value in (server.environment | {"LIGHTNING_UNLEARN_CACHE": work}).items():
            patch.setenv(name, value)
        server.new_bucket("bucket")
        Store(shutil.copytree(FIXTURES / "sisa/store", Path(work, "store"))).copy_to(
            "s3://bucket/x"
        )
        for key, versions in server.contents("bucket").items():
            (path := BUCKET / key.removeprefix("x/")).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(versions[-1])
    server.stop()


if __name__ == "__main__":
    for name in sys.argv[1:]:
        if name == "bucket":
            record_bucket()
            continue
        with tempfile.TemporaryDirectory() as work:
            record(PROJECTS[name], FIXTURES / name, Path(work, "work"), NOT_COMMITTED)
