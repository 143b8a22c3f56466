"""Where a federation's request is served: this process, or a Flower server."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import nn

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.federated.acceptance import Acceptance
from lightning_unlearn.federated.history import History
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.rounds import Clients, Round
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Model

RemovalMethod = Retrain | FederatedMethod


@dataclass
class Site:
    """What differs between the two.

    Attributes:
        new_module: Builds the architecture, where the server has it.
        given: Starting weights for ``Retrain(start="given")``.
        check: Adds the site's own findings on the model and the method, when there is work to do.
        acceptance: Judges what an approximate method did.
        on_round: Is told of each round, with its weights.
    """

    history: History
    name: str
    clients: Clients
    new_module: Callable[[], nn.Module] | None
    given: State | None
    check: Callable[[Model, RemovalMethod, Findings], None]
    acceptance: Acceptance
    on_round: Callable[[Round, State], object] | None = None
