"""A store that ``transformers.Trainer`` wrote."""

import torch
from transformers import Trainer, TrainingArguments

from lightning_unlearn.integrations.huggingface import HFLineageCallback
from tests.formats.projects.stores import Lineage
from tests.formats.projects.training import CLASSES, INPUTS, ROWS, ExactNet, Net, naming

EXACT_STEPS = {
    "optim": "sgd",
    "learning_rate": 1 / 16,
    "lr_scheduler_type": "constant",
    "max_grad_norm": 0,
}
USUAL_STEPS = {"optim": "adamw_torch", "learning_rate": 0.03}


class WithLoss(torch.nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, inputs, labels):
        Net.stop_if_asked()
        return {"loss": self.net.loss(inputs, labels)}


class Transformers(Lineage):
    def module(self):
        return WithLoss(self.net())

    def trainer(self, rows, callback):
        arguments = TrainingArguments(
            "runs",
            num_train_epochs=2,
            per_device_train_batch_size=4,
            save_strategy="no",
            report_to="none",
            use_cpu=True,
            disable_tqdm=True,
            **EXACT_STEPS if self.net is ExactNet else USUAL_STEPS,
        )
        data = [{"inputs": INPUTS[row], "labels": CLASSES[row]} for row in rows]
        return Trainer(self.module(), arguments, train_dataset=data, callbacks=[callback])

    def given(self, rows=ROWS):
        return {"trainer": self.trainer(rows, HFLineageCallback("store", **naming(rows)))}

    def fit(self):
        self.given()["trainer"].train()
