"""FedAvg with a record of who took part, and ways to remove a client that leaves."""

from lightning_unlearn.federated.auxiliary_head import FedAU
from lightning_unlearn.federated.fairness import LocalFairness, evaluate_federation, local_fairness
from lightning_unlearn.federated.federation import Federation
from lightning_unlearn.federated.finetune import FedFineTune
from lightning_unlearn.federated.memprune import FedMemPrune
from lightning_unlearn.federated.negation import NoT
from lightning_unlearn.federated.orthogonal_descent import FedOSD
from lightning_unlearn.federated.projected_ascent import ProjectedAscent
from lightning_unlearn.federated.rapid_retrain import RapidRetrain
from lightning_unlearn.federated.recovery import FedRecovery
from lightning_unlearn.federated.rounds import Round
from lightning_unlearn.federated.splits import split_dirichlet, split_iid

__all__ = [
    "FedAU",
    "FedFineTune",
    "FedMemPrune",
    "FedOSD",
    "FedRecovery",
    "Federation",
    "LocalFairness",
    "NoT",
    "ProjectedAscent",
    "RapidRetrain",
    "Round",
    "evaluate_federation",
    "local_fairness",
    "split_dirichlet",
    "split_iid",
]
