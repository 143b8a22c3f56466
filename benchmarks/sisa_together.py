"""Would training five members as one stacked model keep their bits, and save time?

python benchmarks/sisa_together.py
"""

from collections.abc import Callable
from functools import partial

import torch
from sharded_models import CNN, MLP, Classifier
from sisa_serving import MEMBERS, Tabular, microseconds
from torch import Tensor, nn
from torch.func import functional_call, stack_module_state

BATCH = 128
Step = Callable[[], list[Tensor]]


def steps(kind: type[Classifier], shape: tuple[int, ...]) -> tuple[Step, Step]:
    """A step of Adam for each member in turn, and for all at once. Each gives the gradients."""
    members = [kind().layers for _ in range(MEMBERS)]
    rows, labels = torch.randn(MEMBERS, BATCH, *shape), torch.randint(10, (MEMBERS, BATCH))
    stacked = stack_module_state(members)[0]
    *own, shared = (
        torch.optim.Adam(weights)
        for weights in (*(member.parameters() for member in members), stacked.values())
    )

    def in_turn() -> list[Tensor]:
        for member, optimizer, x, y in zip(members, own, rows, labels, strict=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(member(x), y).backward()
            optimizer.step()
        return [weight.grad for weight in members[0].parameters()]

    def at_once() -> list[Tensor]:
        shared.zero_grad()
        outputs = torch.vmap(partial(functional_call, members[0]))(stacked, rows)
        torch.vmap(nn.functional.cross_entropy)(outputs, labels).sum().backward()
        shared.step()
        return [weight.grad[0] for weight in stacked.values()]

    return in_turn, at_once


if __name__ == "__main__":
    torch.set_num_threads(1)
    for kind, shape in ((Tabular, (32,)), (MLP, (1, 28, 28)), (CNN, (1, 28, 28))):
        in_turn, at_once = steps(kind, shape)
        same = all(map(torch.equal, in_turn(), at_once()))
        apart, together = microseconds(in_turn, at_once)
        print(f"{kind.__name__}: same bits {same}; stacked is {apart / together:.2f}x as fast")
