"""FedMemPrune (arXiv 2605.24545).

Weights that the remaining clients barely update are of little use to them, so those are where a
model keeps what it learnt from the leaving client alone.
"""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from lightning_unlearn._arguments import positive_number
from lightning_unlearn._runtime.internals import INITIALISERS
from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod


@dataclass(kw_only=True)
class FedMemPrune(FederatedMethod):
    """Resets the least updated weights, then fine-tunes. The leaving client's data is not needed.

    Attributes:
        ratio: The share of the weights to reset, ranked over the whole model. Normalisation
            layers and tensors that training never changed are left out.
        rounds: Of fine-tuning, after the one round that ranks the weights.
        select: ``"random"`` resets as many weights, drawn by lot. It is a control.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "fedmemprune"

    ratio: float = 0.7
    rounds: int = 5
    select: Literal["least_updated", "random"] = "least_updated"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.ratio = positive_number("ratio", self.ratio, most=1)
        if self.select not in ("least_updated", "random"):
            raise UnlearnError(
                f"select={self.select!r} is not an option. Use 'least_updated' or 'random'."
            )

    def check(self, departure: Departure) -> None:
        """Refuse if no weight can be reset, and warn of those that have no initialiser."""
        if departure.new_module is None:
            departure.findings.refuse(
                "FedMemPrune resets weights with their layers' initialisers, so the server needs "
                "the module. Pass model=, a newly built one."
            )
            return
        fresh, lacking = _fresh_weights(departure)
        if not round(self.ratio * sum(each.values.numel() for each in fresh)):
            departure.findings.refuse(
                f"FedMemPrune(ratio={self.ratio}) would reset no weight of this module. Raise the "
                "ratio, give the trained layers a reset_parameters() method, or retrain."
            )
        elif lacking:
            departure.findings.warn(
                f"FedMemPrune cannot reset {some(lacking)}: no reset_parameters() sets them."
            )

    def change(self, departure: Departure) -> None:
        """Play one round to rank the weights, and reset those that it moved least."""
        before = departure.state
        departure.train(everyone=True)
        state, (fresh, _) = dict(departure.state), _fresh_weights(departure)
        keys = [each.names[0] for each in fresh]
        scores = torch.cat([(state[key] - before[key]).abs().float().flatten() for key in keys])
        # Ties, such as the weights of dead units, fall by lot and not by their place.
        lots = torch.Generator().manual_seed(departure.seed("lots"))
        ranking = torch.randperm(len(scores), generator=lots)
        if self.select == "least_updated":
            ranking = ranking[scores[ranking].argsort(stable=True)]
        reset = torch.zeros(len(scores), dtype=torch.bool)
        reset[ranking[: round(self.ratio * len(scores))]] = True
        masks = reset.split([each.values.numel() for each in fresh])
        for each, key, mask in zip(fresh, keys, masks, strict=True):
            old = state[key]
            new = torch.where(mask.view(old.shape), each.values.to(old), old)
            state |= dict.fromkeys(each.names, new)
        departure.state = state
        departure.details["weights_ranked"] = len(scores)
        departure.details["weights_reset"] = int(reset.sum())


@dataclass
class _Fresh:
    """New values for one parameter. Tied weights have several names."""

    names: list[str]
    values: Tensor


@torch.no_grad()
def _fresh_weights(departure: Departure) -> tuple[list[_Fresh], list[str]]:
    """New values for the trained parameters, and the names of those that no initialiser sets."""
    assert departure.new_module is not None
    module = departure.new_module().cpu()
    norms = {id(p) for part in module.modules() if _normalises(part) for p in part.parameters()}
    trained: dict[int, _Fresh] = {}
    for name, weight in module.named_parameters(remove_duplicate=False):
        if name not in departure.state or id(weight) in norms:
            continue
        if not torch.equal(departure.state[name], departure.start[name]):
            trained.setdefault(id(weight), _Fresh([], weight)).names.append(name)
    for each in trained.values():
        each.values.fill_(torch.nan)
    with isolated():
        # Not the fit's seed: the starting values are those that the leaving client built on.
        seed_globals(departure.seed("reset"))
        module.apply(_initialise)
    unset = [each for each in trained.values() if each.values.isnan().any()]
    fresh = [each for each in trained.values() if not each.values.isnan().any()]
    return fresh, [each.names[0] for each in unset]


def _normalises(part: nn.Module) -> bool:
    """By name, since libraries have LayerNorms and RMSNorms of their own."""
    is_leaf = next(part.children(), None) is None
    return is_leaf and any("Norm" in base.__name__ for base in type(part).__mro__)


def _initialise(part: nn.Module) -> None:
    for name in INITIALISERS:
        if callable(getattr(part, name, None)):
            getattr(part, name)()
