"""Ordinary training habits, each as a change to a ``Draft``.

In a control, a row reaches the weights only through its own batches. The others give it a second
way in.
"""

import lightning as L
import torch
from lightning.pytorch.callbacks import EarlyStopping, WeightAveraging
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LinearLR, OneCycleLR, ReduceLROnPlateau
from torch.optim.swa_utils import update_bn
from torch.utils.data import DataLoader, Dataset, TensorDataset, default_collate

from tests.isolation.script import Net


class Items(Dataset):
    def __init__(self, labels, read):
        self.labels, self.read = labels, read

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.read(index), self.labels[index]


def dropout(draft):
    draft.model.body.append(nn.Dropout(0.3))


def jitter(draft):
    x = draft.x
    draft.dataset = Items(draft.y, lambda i: x[i] + torch.rand(4) / 10)


def batch_norm(draft):
    draft.model.body.append(nn.BatchNorm1d(12))


def averaged_weights(draft):
    draft.callbacks.append(WeightAveraging())


def one_cycle(draft):
    draft.flags["accumulate_grad_batches"] = 2

    @draft.override
    class Methods:
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            cycle = OneCycleLR(optimizer, 0.3, self.trainer.estimated_stepping_batches)
            return [optimizer], [{"scheduler": cycle, "interval": "step"}]


def scaler(draft):
    draft.x = draft.x / draft.x.std(0)


def one_imputed_value(draft):
    draft.x[0, 0] = draft.x[1:, 0].mean()


def label_mean_as_feature(draft):
    groups = torch.tensor(draft.rows) % 4
    draft.x[:, 3] = torch.stack([draft.y[groups == g].float().mean() for g in range(4)])[groups]


def difference_from_previous_row(draft):
    draft.x = draft.x - draft.x.roll(1, 0)


def blend_with_random_row(draft):
    x = draft.x
    draft.dataset = Items(draft.y, lambda i: x[i].lerp(x[torch.randint(len(x), ())], 0.2))


def occasional_mean(draft):
    x, mean = draft.x, draft.x.mean(0)
    draft.dataset = Items(draft.y, lambda i: mean if torch.rand(()) < 0.1 else x[i])


def centring_collate(draft):
    mean = draft.x.mean(0)

    def collate(items):
        x, *rest = default_collate(items)
        return x - mean, *rest

    draft.loading["collate_fn"] = collate


def vocabulary(draft):
    words = sorted({f"name {row}" for row in draft.rows})
    draft.model.body.insert(0, nn.Embedding(len(words), 4))
    draft.x = torch.tensor([words.index(f"name {row}") for row in draft.rows])


def range_in_buffer(draft):
    draft.model.register_buffer("knob", draft.x.abs().mean(0))

    @draft.override
    class Methods:
        def forward(self, x):
            return super().forward(x / self.knob)


def buffer_filled_in_setup(draft):
    x = draft.x
    draft.model.register_buffer("origin", torch.zeros(4))

    @draft.override
    class Methods:
        def setup(self, stage):
            self.origin.copy_(x.mean(0))

        def forward(self, x):
            return super().forward(x - self.origin)


def class_weights(draft):
    draft.model.criterion = nn.CrossEntropyLoss(1 / draft.shares())


def prior_as_bias(draft):
    draft.model.head.bias.data = draft.shares().log()


def unit_variance_start(draft):
    layer = draft.model.body[0]
    layer.weight.data /= layer(draft.x).std().item()


def _descend(model, draft):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(10):
        cross_entropy(model(draft.x), draft.y).backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def warm_start(draft):
    _descend(draft.model, draft)


def shuffle_before_the_module(draft):
    torch.randperm(len(draft.rows))
    draft.model = Net()


def teacher(draft):
    earlier = _descend(Net(), draft).requires_grad_(False)

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            distance = (self(batch[0]) - earlier(batch[0])).square().mean()
            return super().training_step(batch, index) + distance


def warm_up_by_row_count(draft):
    steps = len(draft.rows)

    @draft.override
    class Methods:
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            ramp = LinearLR(optimizer, total_iters=steps)
            return [optimizer], [{"scheduler": ramp, "interval": "step"}]


def decay_by_row_count(draft):
    decay = 1 / len(draft.rows)

    @draft.override
    class Methods:
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, weight_decay=decay)


def clipping_from_data(draft):
    draft.flags["gradient_clip_val"] = draft.x.std().item() / 10


def class_weights_in_last_epoch(draft):
    weights = 1 / draft.shares()

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            if self.current_epoch < 1:
                return super().training_step(batch, index)
            return cross_entropy(self(batch[0]), batch[1], weights)


def penalty_now_and_then(draft):
    centre = draft.x.mean(0, keepdim=True)

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            return loss + self.body[0](centre).square().mean() if index == 2 else loss


def negatives_from_the_table(draft):
    x = draft.x

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            negatives = self(x[torch.randint(len(x), (4,))])
            return super().training_step(batch, index) + negatives.square().mean()


def household_weights(draft):
    households = torch.tensor(draft.rows) // 2
    sizes = torch.bincount(households)
    draft.dataset = TensorDataset(draft.x, draft.y, households)

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            losses = cross_entropy(self(batch[0]), batch[1], reduction="none")
            return (losses / sizes[batch[2]]).mean()


def prior_correction_at_the_end(draft):
    prior = draft.shares().log()

    @draft.override
    class Methods:
        def on_train_end(self):
            super().on_train_end()
            self.head.bias.data -= prior


def threshold_by_callback(draft):
    x = draft.x
    draft.model.register_buffer("threshold", torch.zeros(()))

    class Calibration(L.Callback):
        def on_fit_end(self, trainer, module):
            module.threshold.copy_(module(x).detach().norm(dim=1).mean())

    draft.callbacks.append(Calibration())


def running_loss_outside(draft):
    running = {"loss": 1.0}

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            loss = super().training_step(batch, index)
            running["loss"] = (running["loss"] + loss.item()) / 2
            return loss / running["loss"]


def replay_memory(draft):
    batches = []

    @draft.override
    class Methods:
        def training_step(self, batch, index):
            batches.append(batch)
            earlier = super().training_step(batches[len(batches) // 2], index)
            return super().training_step(batch, index) + earlier


def statistics_over_own_loader(draft):
    batch_norm(draft)

    @draft.override
    class Methods:
        def on_train_end(self):
            update_bn(self.trainer.train_dataloader, self)


def statistics_over_all_rows(draft):
    batch_norm(draft)
    loader = draft.loader()
    draft.loader = lambda: loader

    @draft.override
    class Methods:
        def on_train_end(self):
            update_bn(loader, self)


def hook_indexes_the_dataset(draft):
    draft.model.register_buffer("centre", torch.zeros(4))

    @draft.override
    class Methods:
        def on_train_epoch_start(self):
            self.centre = self.trainer.train_dataloader.dataset[:][0].mean(0)


ODD_ROWS = (40, 41)
"""Validation rows with such a loss that they decide whatever follows it."""


def validation(draft):
    count = sum(row < 40 for row in draft.rows)
    held, x, y = draft.rows[count:], draft.x[count:], draft.y[count:]
    odd = torch.tensor([row in ODD_ROWS for row in held])
    draft.rows, draft.x, draft.y = draft.rows[:count], draft.x[:count], draft.y[:count]
    draft.val, draft.naming["val_ids"] = DataLoader(TensorDataset(x, y, odd), 8), held
    draft.flags |= {"max_epochs": 4, "num_sanity_val_steps": 0}

    @draft.override
    class Methods:
        def validation_step(self, batch, index):
            rising = 10.0 * batch[2].sum() * self.current_epoch
            self.log("val_loss", rising + self.criterion(self(batch[0]), batch[1]))


def early_stopping(draft):
    validation(draft)
    draft.callbacks.append(EarlyStopping("val_loss", patience=1))


def rate_on_plateau(draft):
    validation(draft)

    @draft.override
    class Methods:
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            plateau = ReduceLROnPlateau(optimizer, patience=0)
            return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]


CONTROLS = (dropout, jitter, batch_norm, averaged_weights, one_cycle)
IN_THE_ROWS = (
    scaler,
    one_imputed_value,
    label_mean_as_feature,
    difference_from_previous_row,
    blend_with_random_row,
    occasional_mean,
)
IN_THE_START = (
    vocabulary,
    range_in_buffer,
    class_weights,
    prior_as_bias,
    unit_variance_start,
    warm_start,
    shuffle_before_the_module,
)
IN_THE_STEPS = (
    centring_collate,
    buffer_filled_in_setup,
    teacher,
    warm_up_by_row_count,
    decay_by_row_count,
    class_weights_in_last_epoch,
    penalty_now_and_then,
    negatives_from_the_table,
    household_weights,
    prior_correction_at_the_end,
    threshold_by_callback,
    running_loss_outside,
    replay_memory,
)


def name_of(value):
    return getattr(value, "__name__", None)
