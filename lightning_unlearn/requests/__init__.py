"""The life cycle of a request, its result and its receipt. Nothing here imports torch."""

from lightning_unlearn.requests.life_cycle import LifeCycle, open_request
from lightning_unlearn.requests.result import Service, UnlearnResult

__all__ = ["LifeCycle", "Service", "UnlearnResult", "open_request"]
