"""One small trained model of each kind, with measures of its own that the library never sees."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from lightning_unlearn.functional.batches import count_rows, pick_rows
from lightning_unlearn.methods import Context

TRAINED, HELD_OUT, ROWS = 400, 1200, 4000
BATCH = 100


def mlp(inputs, outputs):
    return nn.Sequential(nn.Linear(inputs, 48), nn.ReLU(), nn.Linear(48, outputs))


class Module(L.LightningModule):
    def __init__(self, net, loss):
        super().__init__()
        self.net, self.loss = net, loss

    def forward(self, *inputs, **named):
        return self.net(*inputs, **named)

    def training_step(self, batch):
        return self.loss(self, batch)


@dataclass
class Kind:
    """``quality`` is from 0 to 1, and higher is better. The first ``erased`` rows are forgotten."""

    model: Module
    data: object
    quality: Callable
    erased: int = 60
    steps: int = 150
    batch: int = 85
    held_out: int = HELD_OUT - TRAINED

    def batches(self, start, stop, size=BATCH):
        return [self.rows(at, min(at + size, stop)) for at in range(start, stop, size)]

    def rows(self, start, stop):
        return pick_rows(self.data, range(start, stop))

    def context(self, model, **options):
        sets = self.batches(0, self.erased), self.batches(self.erased, TRAINED, self.batch)
        held_out = self.batches(TRAINED, TRAINED + self.held_out, min(400, 5 * self.batch))
        return Context(model, *sets, held_out, **{"retains_all": True} | options)

    @torch.no_grad()
    def on_test(self, model):
        return float(self.quality(model, self.rows(HELD_OUT, count_rows(self.data))))

    @torch.no_grad()
    def forget_loss(self, model):
        return float(model.training_step(self.rows(0, self.erased)))


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def accuracy(model, batch):
    return (model(batch[0]).argmax(1) == batch[1]).float().mean()


def explained(predictions, targets):
    return 1 - F.mse_loss(predictions, targets) / targets.var()


def clusters(classes, spread):
    labels = torch.arange(ROWS) % classes
    return torch.randn(ROWS, 24) + spread * torch.eye(24)[labels], labels


def classes():
    return Kind(Module(mlp(24, 4), cross_entropy), clusters(4, 1.8), accuracy)


def rare_class():
    """A weighted loss, one output, and the target under a name that says nothing."""
    sick = torch.rand(ROWS) < 0.07
    data = {"scan": torch.randn(ROWS, 24) + 0.6 * sick[:, None], "sick": sick.float()}

    def loss(model, batch):
        logits, weight = model(batch["scan"])[:, 0], torch.tensor(3.0)
        return F.binary_cross_entropy_with_logits(logits, batch["sick"], pos_weight=weight)

    def recall(model, batch):
        return (model(batch["scan"][batch["sick"] > 0]) > 0).float().mean()

    return Kind(Module(mlp(24, 1), loss), data, recall, erased=100)


def several_labels():
    x = torch.randn(ROWS, 24)
    y = (x[:, :4] + 0.4 * torch.randn(ROWS, 4) > torch.tensor([0, 0, 0.5, 1.2])).float()

    def loss(model, batch):
        return F.binary_cross_entropy_with_logits(model(batch[0]), batch[1])

    def worst_recall(model, batch):
        return (((model(batch[0]) > 0) * batch[1]).sum(0) / batch[1].sum(0)).min()

    return Kind(Module(mlp(24, 4), loss), (x, y), worst_recall)


def regression():
    """Targets far from zero, in a batch's third item."""
    x = torch.randn(ROWS, 24)
    net = mlp(24, 1)
    nn.init.constant_(net[2].bias, 50)

    def loss(model, batch):
        return F.smooth_l1_loss(model(batch[0])[:, 0], batch[2])

    data = x, torch.arange(ROWS), 50 + x[:, :3].sum(1) + 0.6 * torch.randn(ROWS)
    return Kind(Module(net, loss), data, lambda m, b: explained(m(b[0])[:, 0], b[2]))


def embeddings():
    def loss(model, batch):
        points, labels = F.normalize(model(batch[0])), batch[1]
        distances = (points[:, None] - points).square().sum(-1)
        alike = labels[:, None] == labels
        return torch.where(alike, distances, (2 - distances).relu()).mean()

    def nearest_is_alike(model, batch):
        points, labels = F.normalize(model(batch[0][:1000])), batch[1][:1000]
        nearest = (points @ points.T).fill_diagonal_(-2).argmax(1)
        return (labels[nearest] == labels).float().mean()

    return Kind(
        Module(mlp(24, 6), loss),
        clusters(4, 2.5),
        nearest_is_alike,
        steps=60,
        batch=25,
        held_out=375,
    )


class Factors(nn.Module):
    """One table is a layer, and the other a bare parameter."""

    def __init__(self):
        super().__init__()
        self.users = nn.Parameter(0.1 * torch.randn(12, 2))
        self.items = nn.Embedding.from_pretrained(0.1 * torch.randn(20, 2), freeze=False)

    def forward(self, users, items):
        return 3 + (self.users[users] * self.items(items)).sum(1)


def recommender():
    """The erased rows are all that user 0 rated."""
    users, items = torch.randint(1, 12, (ROWS,)), torch.randint(20, (ROWS,))
    users[:30] = 0
    ratings = 3 + (torch.randn(12, 2) @ torch.randn(2, 20))[users, items] + 0.2 * torch.randn(ROWS)
    model = Module(Factors(), lambda m, b: F.mse_loss(m(b[0], b[1]), b[2]))
    return Kind(model, (users, items, ratings), lambda m, b: explained(m(b[0], b[1]), b[2]), 30)


class Trigrams(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rest = nn.Embedding(24, 12), mlp(24, 24)

    def forward(self, tokens):
        words = self.words(tokens)
        return self.rest(torch.cat([words[:, :-2], words[:, 1:-1]], -1)).transpose(1, 2)


def sentences():
    """Mostly, a token is the one before it plus one."""
    steps = torch.where(torch.rand(ROWS, 4) < 0.7, 1, torch.randint(24, (ROWS, 4)))
    steps[:, 0] = torch.randint(24, (ROWS,))
    return steps.cumsum(1) % 24


def language():
    model = Module(Trigrams(), lambda m, b: F.cross_entropy(m(b[0]), b[0][:, 2:]))
    data = sentences(), torch.arange(ROWS)
    return Kind(
        model,
        data,
        lambda m, b: accuracy(m, (b[0], b[0][:, 2:])),
        erased=12,
        steps=60,
        held_out=100,
    )


def transformer():
    pytest.importorskip("transformers")
    from lightning_unlearn.integrations.huggingface import CausalLMTask
    from tests.integrations.huggingface.tiny import llama, tokenizer

    tokens, task = (
        torch.cat([sentences(), torch.randint(24, (ROWS, 2))], 1),
        CausalLMTask(tokenizer()),
    )
    data = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens), "labels": tokens}
    model = Module(llama(num_hidden_layers=1, hidden_size=16), lambda m, b: task.loss(m.net, b))
    model.unlearning_task = task

    def next_token_accuracy(model, batch):
        tokens = batch["input_ids"][:1000]
        return (model(tokens).logits[:, :3].argmax(2) == tokens[:, 1:4]).float().mean()

    return Kind(model, data, next_token_accuracy, erased=6, steps=25, batch=16, held_out=80)


class CheckpointedBag(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.rest = nn.EmbeddingBag(60, 12, sparse=True), mlp(12, 3)

    def forward(self, tokens):
        words = self.words(tokens)
        if not torch.is_grad_enabled():
            return self.rest(words)
        return checkpoint(self.rest, words, use_reentrant=True)


def sparse_and_checkpointed():
    labels, tokens = torch.arange(ROWS) % 3, torch.randint(60, (ROWS, 6))
    tokens[:, :2] = 10 * labels[:, None] + torch.randint(10, (ROWS, 2))
    return Kind(
        Module(CheckpointedBag(), cross_entropy),
        (tokens, labels),
        accuracy,
        steps=60,
        batch=20,
        held_out=300,
    )


KINDS = {
    make.__name__: make
    for make in (
        classes,
        rare_class,
        several_labels,
        regression,
        embeddings,
        recommender,
        language,
        transformer,
        sparse_and_checkpointed,
    )
}


@cache
def trained(name):
    """Shared between tests, which must copy its model."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        kind = KINDS[name]()
    optimizer = torch.optim.Adam(kind.model.parameters(), 0.03)
    batches = kind.batches(0, TRAINED, 200)
    for step in range(kind.steps):
        optimizer.zero_grad()
        kind.model.training_step(batches[step % len(batches)]).backward()
        for parameter in kind.model.parameters():
            parameter.grad = parameter.grad.to_dense()
        optimizer.step()
    optimizer.zero_grad()
    return kind
