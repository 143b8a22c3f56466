"""FedAvg with a record of who took part, and ways to remove a client that leaves."""

from lightning_unlearn.federated.fairness import LocalFairness, evaluate_federation, local_fairness
from lightning_unlearn.federated.federation import Federation
from lightning_unlearn.federated.memprune import FedMemPrune
from lightning_unlearn.federated.methods import FedFineTune, ProjectedAscent
from lightning_unlearn.federated.rounds import Round
from lightning_unlearn.federated.splits import split_dirichlet, split_iid

__all__ = [
    "FedFineTune",
    "FedMemPrune",
    "Federation",
    "LocalFairness",
    "ProjectedAscent",
    "Round",
    "evaluate_federation",
    "local_fairness",
    "split_dirichlet",
    "split_iid",
]
