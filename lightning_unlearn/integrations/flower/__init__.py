"""Flower: a strategy and a client app on its Message API. Needs the ``flower`` extra."""

from lightning_unlearn.errors import require

require("flwr", extra="flower", purpose="Unlearning on Flower")

from lightning_unlearn.integrations.flower.client import (  # noqa: E402
    client_app,
    name_clients,
    seed_mod,
)
from lightning_unlearn.integrations.flower.strategy import UnlearningFedAvg  # noqa: E402

__all__ = ["UnlearningFedAvg", "client_app", "name_clients", "seed_mod"]
