"""The driver of every request, its result and its receipt. Nothing here imports torch."""

from lightning_unlearn.requests.driver import Erasure, ModelUpdate, Work, serve
from lightning_unlearn.requests.life_cycle import LifeCycle, Unknown, open_request
from lightning_unlearn.requests.result import Service, UnlearnResult

__all__ = [
    "Erasure",
    "LifeCycle",
    "ModelUpdate",
    "Service",
    "Unknown",
    "UnlearnResult",
    "Work",
    "open_request",
    "serve",
]
