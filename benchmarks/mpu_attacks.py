"""What each side of MPU can work out from the other's message, for a Llama without biases."""

from collections.abc import Mapping
from typing import Any

import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from lightning_unlearn.mpu.reparameterisation import Permutation, Rotation

Weights = Mapping[str, Tensor]

# The tensors that share a change of basis, and the axis that it acts on.
CHANNELS = {"mlp.gate_proj": 0, "mlp.up_proj": 0, "mlp.down_proj": 1}
VALUES = {"self_attn.v_proj": 0, "self_attn.o_proj": 1}
SCORES = {"self_attn.q_proj": 0, "self_attn.k_proj": 0}


def aligned(source: Weights, target: Weights, config: Any) -> dict[str, Tensor]:
    """``source`` in the basis in which it is nearest to ``target``. It uses no secret."""
    moved = dict(source)
    for layer in range(config.num_hidden_layers):
        for family in (CHANNELS, VALUES, SCORES):
            axes = {f"model.layers.{layer}.{name}.weight": axis for name, axis in family.items()}
            pairs = [(target[n].movedim(a, 0), source[n].movedim(a, 0)) for n, a in axes.items()]
            change = (
                _nearest_permutation(pairs)
                if family is CHANNELS
                else _nearest_rotation(pairs, config, by_pairs=family is SCORES)
            )
            moved |= {name: change(source[name], axis) for name, axis in axes.items()}
    return moved


def recovered(first: Weights, second: Weights, base: Weights | None, config: Any) -> Weights:
    """The client's estimate of the server's weights, from a round's two copies.

    Their noises point in opposite directions, so the weights lie on the line between them. The
    noise is independent of the weights, so they lie about where that line is nearest to the base.
    """
    second = aligned(second, first, config)
    base = None if base is None else aligned(base, first, config)
    shares = []
    for name in (name for name in first if ".mlp." in name):
        line = (second[name] - first[name]).double()
        way = -first[name] if base is None else base[name] - first[name]
        shares.append((way * line).sum() / line.square().sum())
    share = float(torch.stack(shares).mean())
    return {name: first[name].lerp(second[name], share) for name in first}


def tokens_found(embedding_update: Tensor, tokens: Tensor) -> float:
    """The share of the client's distinct tokens among as many rows that changed most."""
    tokens = tokens.unique()
    guesses = embedding_update.norm(dim=1).topk(len(tokens)).indices
    return float(torch.isin(tokens, guesses).float().mean())


def _nearest_permutation(pairs: list[tuple[Tensor, Tensor]]) -> Permutation:
    likeness = torch.stack([target @ source.T for target, source in pairs]).sum(0)
    return Permutation(torch.from_numpy(linear_sum_assignment(likeness, maximize=True)[1]))


def _nearest_rotation(pairs: list[tuple[Tensor, Tensor]], config: Any, by_pairs: bool) -> Rotation:
    """Orthogonal Procrustes for each key-value head, if need be within each RoPE pair."""
    groups, size = config.num_key_value_heads, config.head_dim
    likeness = torch.zeros(groups, size, size, dtype=torch.float64)
    for pair in pairs:
        target, source = (t.double().reshape(groups, -1, size, t.shape[1]) for t in pair)
        likeness += (target @ source.mT).sum(1)
    if by_pairs:
        blocks = likeness.view(groups, 2, size // 2, 2, size // 2).diagonal(dim1=2, dim2=4)
        cos = torch.diag_embed(blocks[:, 0, 0] + blocks[:, 1, 1])
        sin = torch.diag_embed(blocks[:, 1, 0] - blocks[:, 0, 1])
        likeness = torch.cat([torch.cat([cos, -sin], 2), torch.cat([sin, cos], 2)], 1)
    left, _, right = torch.linalg.svd(likeness)
    return Rotation(left @ right)
