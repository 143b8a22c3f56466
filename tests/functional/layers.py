"""Models with every kind of layer, and OrthoGrad's direction from one sample at a time."""

import copy

import torch
import torch.nn.functional as F
from torch import nn

from lightning_unlearn.functional import orthograd_direction
from lightning_unlearn.functional.per_sample import PerSampleGradients


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def flat(parts):
    return torch.cat([part.flatten() for part in parts]).double()


def gradients_alone(model, loss, batch):
    """One backward pass a sample, in float64."""
    model = copy.deepcopy(model).double().eval()
    batch = [field.double() if field.is_floating_point() else field for field in batch]
    parameters = [p for p in model.parameters() if p.requires_grad]
    losses = (loss(model, [field[i : i + 1] for field in batch]) for i in range(len(batch[0])))
    grads = (torch.autograd.grad(one, parameters, materialize_grads=True) for one in losses)
    return torch.stack([flat(part.to_dense() for part in parts) for parts in grads])


def reference(model, loss, forget, retain, alpha):
    """The paper's formula, with an SVD in place of QR so that duplicates do no harm."""
    ascent, matrix = (
        gradients_alone(model, loss, forget).mean(0),
        gradients_alone(model, loss, retain),
    )
    _, values, basis = torch.linalg.svd(F.normalize(matrix, eps=1e-200), full_matrices=False)
    basis = basis[values > 1e-9]
    return alpha * matrix.mean(0) - (1 - alpha) * (ascent - basis.T @ (basis @ ascent))


def assert_matches(model, loss, forget, retain, tolerance=2e-4, alpha=0.3):
    found = flat(orthograd_direction(model, loss, forget, retain, alpha).values())
    expected = reference(model, loss, forget, retain, alpha)
    assert (found - expected).norm() <= tolerance * expected.norm()


def path_of(model, loss, batch, **options):
    per_sample = PerSampleGradients(model.eval(), loss, **options)
    per_sample(batch)
    return per_sample.path, per_sample.reasons


class Custom(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            setattr(self, name, part)

    def forward(self, x):
        return self.function(self, x)


def headed(*layers):
    return nn.Sequential(*layers, nn.Tanh(), nn.Flatten(), nn.LazyLinear(3))


def weights(*shape):
    return nn.Parameter(torch.randn(*shape))


def tied():
    model = Custom(
        lambda m, x: m.head(m.embed(x).tanh()).mean(1),
        embed=nn.Embedding(40, 24),
        head=nn.Linear(24, 40),
    )
    model.head.weight = model.embed.weight
    return model


def twice(layer):
    return headed(layer, nn.Tanh(), layer)


def token_first(m, x):
    token = m.token.expand(len(x), -1, -1)
    return torch.cat([token, x * m.gain.to(x.dtype) + m.position], 1)


TOKENS = "tokens"
FACTORED = {
    "mlp": (lambda: headed(nn.Linear(9, 8), nn.ReLU(inplace=True), nn.Linear(8, 8)), (9,)),
    "short sequence": (lambda: headed(nn.Linear(20, 30), nn.ReLU(inplace=True)), (2, 20)),
    "middling sequence": (lambda: headed(nn.Linear(20, 30)), (7, 20)),
    "long sequence": (lambda: headed(nn.Linear(4, 5)), (11, 4)),
    "time first": (
        lambda: headed(Custom(lambda m, x: m.f(x.transpose(0, 1)).sum(0), f=nn.Linear(4, 5))),
        (7, 4),
    ),
    "conv1d": (lambda: headed(nn.Conv1d(2, 4, 4, padding="same", dilation=3)), (2, 12)),
    "conv2d": (lambda: headed(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0))), (2, 8, 7)),
    "conv2d, few positions": (lambda: headed(nn.Conv2d(8, 32, 3, 2, 1)), (8, 3, 3)),
    "grouped": (lambda: headed(nn.Conv2d(4, 8, 3, 1, 1, 2, 2, True, "reflect")), (4, 6, 6)),
    "conv3d": (lambda: headed(nn.Conv3d(1, 2, 2, padding="valid")), (1, 3, 4, 3)),
    "transposed": (lambda: headed(nn.ConvTranspose2d(4, 6, 3, 2, 1, 1, groups=2)), (4, 3, 3)),
    "frames": (
        lambda: headed(
            Custom(lambda m, x: m.f(x.flatten(0, 1)).view(len(x), -1), f=nn.Conv2d(1, 2, 2))
        ),
        (3, 1, 4, 4),
    ),
    "norms": (
        lambda: headed(
            nn.BatchNorm1d(4),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm1d(4, affine=True),
            nn.LayerNorm([4, 6]),
            nn.RMSNorm(6),
            nn.Dropout(),
        ),
        (4, 6),
    ),
    "embedding": (lambda: headed(nn.Embedding(40, 6, padding_idx=1)), TOKENS),
    "sparse embedding": (lambda: headed(nn.Embedding(8, 2, sparse=True)), TOKENS),
    "tied embedding": (tied, TOKENS),
    "tied by transpose": (
        lambda: Custom(lambda m, x: m.e(x).tanh().mean(1) @ m.e.weight.T, e=nn.Embedding(8, 3)),
        TOKENS,
    ),
    "layer used twice": (lambda: twice(nn.Linear(16, 16)), (16,)),
    "convolution used twice": (lambda: twice(nn.Conv1d(2, 2, 3)), (2, 9)),
    "bare parameters": (
        lambda: headed(
            Custom(token_first, token=weights(1, 1, 4), gain=weights(4), position=weights(1, 3, 4))
        ),
        (3, 4),
    ),
    "unused and frozen": (
        lambda: headed(
            Custom(lambda m, x: x, idle=nn.Linear(2, 2)), nn.Linear(5, 5).requires_grad_(False)
        ),
        (5,),
    ),
}


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(context, x, scale):
        context.save_for_backward(x, scale)
        return x * scale

    @staticmethod
    def backward(context, grad):
        x, scale = context.saved_tensors
        return grad * scale, (grad * x).sum(0)


FALLING_BACK = {
    "prelu": (lambda: headed(nn.Linear(5, 5), nn.PReLU()), (5,), "vmap"),
    "weight norm": (
        lambda: headed(nn.utils.parametrizations.weight_norm(nn.Linear(5, 5))),
        (5,),
        "vmap",
    ),
    "time first, as long as the batch": (
        lambda: headed(Custom(lambda m, x: m.f(x.transpose(0, 1)).sum(0), f=nn.Linear(4, 5))),
        (6, 4),
        "vmap",
    ),
    "samples interact": (
        lambda: headed(nn.Linear(5, 5), Custom(lambda m, x: x + 0.3 * x.mean(0))),
        (5,),
        "vmap",
    ),
    "own autograd function": (
        lambda: headed(Custom(lambda m, x: Scale.apply(x, m.scale), scale=weights(5))),
        (5,),
        "loop",
    ),
    "recurrent": (
        lambda: headed(Custom(lambda m, x: m.f(x)[0], f=nn.GRU(4, 3, batch_first=True))),
        (3, 4),
        "loop",
    ),
}


def case(build, shape, count=6):
    torch.manual_seed(0)
    model = build()

    def batch(size):
        inputs = torch.randint(8, (size, 3)) if shape == TOKENS else torch.randn(size, *shape)
        return inputs, torch.randint(3, (size,))

    forget, retain = batch(1), batch(count)
    model(retain[0])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter), alpha=0.1)
    return model, forget, retain
