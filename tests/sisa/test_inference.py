"""Stacked members and shared frozen passes give what the members give one by one."""

import io
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.sisa.by_hand import Calls, X, close, fitted, mean_of

CALLS = Counter()


@pytest.fixture(autouse=True)
def serving():
    CALLS.clear()
    with torch.no_grad():
        yield


def counted(function):
    def forward(module, x):
        CALLS["forward"] += 1
        return function(module, x)

    return forward


def layers():
    inner = (nn.BatchNorm1d(5), nn.GELU(), nn.Dropout(), nn.LayerNorm(5), nn.ReLU(inplace=True))
    net = nn.Sequential(nn.Flatten(), nn.Linear(6, 5), *inner, nn.Linear(5, 3, bias=False))
    return {"net": net, "a": nn.Linear(6, 6), "frozen": nn.Linear(6, 6).requires_grad_(False)}


STACKED = [
    lambda m, x: m.net(x),
    lambda m, x: m.net(x + torch.tanh(m.a(x)) * 2).log_softmax(1),
    lambda m, x: F.softmax(m.frozen(F.relu(m.a(m.frozen(x)))), dim=-1)[:, 0],
    lambda m, x: m.a(x.view(-1, 1, 6)).mean(1).view(len(x), 2, -1).flatten(1).unsqueeze(0),
    lambda m, x: F.normalize(torch.cat([m.net(x), 1 - m.a(x)], 1)).sum(0),
    lambda m, x: m.a(x[0]) - m.a(x[1]).mean(0, keepdim=True),
]
NOT_STACKED = [
    lambda m, x: m.a(x) @ m.a(x).T,
    lambda m, x: m.a(x) if m.a(x).sum() > 0 else x,
    lambda m, x: x @ m.a.weight,
    lambda m, x: m.a(x[0]) + m.a(x[:3]),
    lambda m, x: m.a(x[0]) * x[:3],
    lambda m, x: x.clone().add_(m.a(x)),
    lambda m, x: m.a(x[0]).sum(0).sum(-1),
]


@pytest.mark.parametrize("function", STACKED + NOT_STACKED)
def test_small_members_run_as_one_where_they_can(function):
    model = fitted(Calls(counted(function), **layers()))
    for rows in (X, X[:3]):
        expected = mean_of(model, lambda member, rows=rows: member(rows))
        CALLS.clear()
        assert close(model(rows), expected)
    assert CALLS["forward"] == (1 if function in STACKED else 3)


def test_every_change_to_a_member_is_followed():
    model = fitted(Calls(counted(lambda m, x: m.net(x) * m.gain), **layers(), gain=1.0))
    last = model.members[2]
    changes = [
        lambda: last.net[1].weight.data.mul_(2),
        lambda: last.net[2].running_mean.add_(1),
        lambda: setattr(last.net[1].bias, "data", torch.ones(5)),
        lambda: setattr(last.net[1], "bias", nn.Parameter(torch.zeros(5))),
        lambda: setattr(model, "gain", 3.0),
        lambda: setattr(last, "gain", 2.0),
        lambda: setattr(last, "gain", 3.0),
        lambda: last.net[1].register_forward_hook(lambda layer, args, output: -output),
    ]
    for change in changes:
        before = [model(X), model(X)][-1]
        change()
        after = model(X)
        assert close(after, mean_of(model))
        assert not close(after, before)


def test_a_layer_that_is_reached_through_a_plain_list_is_each_members_own():
    first, second = nn.Linear(6, 6), nn.Linear(6, 3)
    model = fitted(Calls(lambda m, x: m.b(m.both[0](x)), a=first, b=second, both=[first, second]))
    assert close(model(X), mean_of(model))


def test_a_bad_input_raises_as_it_would_for_one_model_and_changes_nothing():
    model = fitted(Calls(counted(lambda m, x: m.net(x))))
    with pytest.raises(RuntimeError, match="mat1 and mat2 shapes"):
        model(X[:, :5])
    CALLS.clear()
    with torch.inference_mode():
        model(X)
    assert CALLS["forward"] == 1
    with torch.enable_grad():
        model(X).sum().backward()
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_a_member_that_is_saved_holds_no_other_members_weights():
    model = fitted(Calls())
    model(X)
    torch.save(model.members[0].state_dict(), file := io.BytesIO())
    own, other = (member.net.weight.numpy().tobytes() for member in model.members[:2])
    assert own in file.getvalue() and other not in file.getvalue()


class Backbone(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(6, 6).requires_grad_(False)

    def forward(self, x):
        CALLS["backbone"] += 1
        return {"features": self.layer(x)}


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = Backbone()

    def features(self, x):
        return self.backbone(x)["features"]


@pytest.mark.parametrize(
    ("function", "passes"),
    [
        (lambda m, x: m.head(m.base.features(x / 2).mul_(3)), 1),
        (lambda m, x: m.head(m.base.features(x) - m.base.features(-x)), 2),
        (lambda m, x: m.base.features(m.head(x)), 3),
    ],
)
@pytest.mark.parametrize("grad", [False, True])
def test_a_frozen_backbone_runs_once_for_each_input(function, passes, grad):
    model = fitted(Calls(function, base=Wrapper(), head=nn.PReLU()))
    expected = mean_of(model)
    CALLS.clear()
    with torch.set_grad_enabled(grad):
        assert close(model(X), expected)
    assert CALLS["backbone"] == passes


def test_a_backbone_whose_statistics_differ_is_not_shared():
    base = nn.BatchNorm1d(6).requires_grad_(False)
    model = fitted(Calls(lambda m, x: m.head(m.base(x)), base=base, head=nn.PReLU()))
    model.members[1].base.running_mean.add_(1)
    assert close(model(X), mean_of(model))
