"""Ensembles whose members differ by noise, for tests that need no training."""

import lightning as L
import torch
from torch import nn

from lightning_unlearn._learners.bound_module import bind
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn.sisa import ShardEnsemble

X = torch.sin(torch.arange(54.0)).view(9, 6)


class Calls(L.LightningModule):
    """``forward`` is the given function of the module and the input."""

    def __init__(self, function=None, **layers):
        super().__init__()
        self.function = function
        for name, layer in (layers or {"net": nn.Linear(6, 3)}).items():
            setattr(self, name, layer)

    def forward(self, x):
        return self.function(self, x) if self.function else self.net(x)


def fitted(module, aggregate="mean", count=3):
    torch.manual_seed(0)
    frozen = {name for name, p in module.named_parameters() if not p.requires_grad}
    members = [copy_of(module, sharing=frozen) for _ in range(count)]
    with torch.no_grad():
        for parameter in (p for member in members for p in member.parameters()):
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter))
    bind(module, ShardEnsemble(members, aggregate).eval())
    return module


def mean_of(module, function=lambda member: member(X)):
    return torch.stack([function(member) for member in module.members]).mean(0)


def close(one, other):
    return one.shape == other.shape and torch.allclose(one, other, atol=1e-4, rtol=1e-5)
