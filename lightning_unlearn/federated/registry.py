"""The federated methods by name, and the tasks that they may ask of a client."""

from collections.abc import Callable

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.federated.auxiliary_head import FedAU, WrongLabels
from lightning_unlearn.federated.client_task import ClientTask
from lightning_unlearn.federated.finetune import FedFineTune
from lightning_unlearn.federated.memprune import FedMemPrune
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.negation import NoT
from lightning_unlearn.federated.orthogonal_descent import BoundedDescent, FedOSD
from lightning_unlearn.federated.projected_ascent import Ascent, ProjectedAscent
from lightning_unlearn.federated.rapid_retrain import FisherDescent, RapidRetrain
from lightning_unlearn.federated.recovery import FedRecovery
from lightning_unlearn.federated.site import RemovalMethod
from lightning_unlearn.methods import Retrain

METHODS: dict[str, Callable[[], RemovalMethod]] = {
    Retrain.name: Retrain,
    FedMemPrune.name: FedMemPrune,
    FedFineTune.name: FedFineTune,
    ProjectedAscent.name: ProjectedAscent,
    RapidRetrain.name: RapidRetrain,
    FedRecovery.name: FedRecovery,
    FedAU.name: FedAU,
    FedOSD.name: FedOSD,
    NoT.name: NoT,
}
TASKS: tuple[type[ClientTask], ...] = (Ascent, BoundedDescent, FisherDescent, WrongLabels)


def resolve_method(method: object) -> RemovalMethod:
    if isinstance(method, Retrain | FederatedMethod):
        return method
    if method is None or (isinstance(method, str) and method in METHODS):
        return METHODS[method or Retrain.name]()
    raise UnlearnError(
        f"method={method!r} does not serve a federation. Use one of "
        f"{some(METHODS, len(METHODS))}, or an instance such as FedMemPrune() from "
        "lightning_unlearn.federated."
    )
