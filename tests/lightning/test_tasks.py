import lightning.pytorch
import pytest
import pytorch_lightning
import torch
import torch.nn.functional as F
from torch import nn
from torchmetrics import Accuracy

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn._lightning.stand_ins import outside_the_loop
from lightning_unlearn._lightning.tasks import ModuleTask
from lightning_unlearn.functional.per_sample import PerSampleGradients

BATCH = torch.linspace(-1, 1, 24).view(6, 2, 2), torch.tensor([0, 1, 2, 0, 1, 2])


def module(step, *, optimizers=0, package=lightning.pytorch, **members):
    class Module(package.LightningModule):
        training_step = step

        def __init__(self):
            super().__init__()
            self.net = nn.Linear(4, 3)
            self.accuracy = Accuracy("multiclass", num_classes=3)
            self.losses = []
            self.automatic_optimization = not optimizers

        def loss(self, batch=BATCH):
            return F.cross_entropy(self.net(batch[0].flatten(1)), batch[1])

        def configure_optimizers(self):
            made = [torch.optim.AdamW(self.parameters()) for _ in range(optimizers or 1)]
            steps = self.trainer.estimated_stepping_batches
            return made, [torch.optim.lr_scheduler.OneCycleLR(made[0], 0.25, total_steps=steps)]

    return type("Module", (Module,), members)().eval()


def chatty(self, batch, batch_idx):
    loss = self.loss(batch)
    self.accuracy(self.net(batch[0].flatten(1)), batch[1])
    self.log_dict({"accuracy": self.accuracy, "rate": self.optimizers().param_groups[0]["lr"]})
    self.log("rate", self.trainer.optimizers[0].param_groups[0]["lr"])
    self.log("rate", self.lr_schedulers().get_last_lr()[0])
    self.logger.experiment.add_scalar("loss", loss, self.global_step)
    self.losses.append(loss)
    return {"loss": loss}


def manual(self, batch):
    optimizer = self.optimizers()
    with self.toggled_optimizer(optimizer):
        optimizer.zero_grad()
        self.manual_backward(self.loss(batch) / 4)
        self.manual_backward(self.loss(batch) * 3 / 4)
        self.clip_gradients(optimizer, 1.0)
        optimizer.step()
    self.net.weight.data.mul_(0.5)


def with_closure(self, batch):
    self.optimizers().step(closure=lambda: self.loss(batch).backward())


def one_loss_two_optimizers(self, batch):
    first, second = self.optimizers()
    self.manual_backward(self.loss(batch))
    first.step(), second.step(), self.lr_schedulers().step()


def only_in_training_mode(self, batch):
    return self.loss(batch) if self.training and not self.accuracy.training else None


STEPS = {
    chatty: 0,
    manual: 1,
    with_closure: 1,
    one_loss_two_optimizers: 2,
    only_in_training_mode: 0,
    (lambda self, dataloader_iter: self.loss(next(dataloader_iter)[0])): 0,
}


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning])
@pytest.mark.parametrize("step", STEPS)
def test_a_step_gives_its_loss_and_leaves_no_trace(step, package):
    model = module(step, optimizers=STEPS[step], package=package)
    model.net.weight.grad = grad = torch.ones(3, 4)
    before, attributes, task = weights_hash(model), set(vars(model)), ModuleTask()
    torch.testing.assert_close(task.loss(model, BATCH), model.loss())
    with torch.no_grad():
        torch.testing.assert_close(task.loss(model, BATCH), model.loss())
    per_sample = PerSampleGradients(model, task.loss)
    per_sample(BATCH)
    assert per_sample.path == "factored"
    assert (weights_hash(model), set(vars(model))) == (before, attributes)
    assert model.net.weight.grad is grad and grad.eq(1).all() and model.net.bias.grad is None
    assert (model.losses, model.accuracy.update_count, model.accuracy.tp.sum()) == ([], 0, 0)
    assert model._trainer is None and not model.training


def test_a_new_trainer_answers_as_at_the_end_of_training():
    model = module(lambda self, _: self.loss() * (self.current_epoch + 1) / self.trainer.max_epochs)
    with outside_the_loop(model, lightning.pytorch.Trainer(max_epochs=7, logger=False)):
        torch.testing.assert_close(ModuleTask().loss(model, BATCH), model.loss())


@pytest.mark.parametrize("members", [{}, {"forward": lambda self, x: self.net(x)}])
def test_predictions_come_from_the_step_when_forward_cannot_give_them(members):
    model = module(lambda self, batch: self.loss(batch), **members)
    torch.testing.assert_close(ModuleTask().predict(model, BATCH), model.net(BATCH[0].flatten(1)))


def adversarial(self, batch):
    for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
        self.manual_backward(sign * self.loss(batch))
        optimizer.step()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nn.Linear(4, 3), "Linear has no training_step"),
        (lambda: module(lambda self, batch: None), "returned NoneType"),
        (lambda: module(adversarial, optimizers=2), "2 optimisers different losses"),
        (lambda: module(lambda self, batch: self.trainer.callbacks), "self.trainer.callbacks"),
    ],
)
def test_a_step_without_one_loss_is_explained(build, message):
    with pytest.raises(UnlearnError, match=message):
        ModuleTask().loss(build(), BATCH)
