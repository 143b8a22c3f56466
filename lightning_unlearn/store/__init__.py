"""The ledger, its journal and the store's files. Nothing here imports torch."""

from lightning_unlearn.store.artifacts import Leftover
from lightning_unlearn.store.erasures import Erased
from lightning_unlearn.store.records import Guarantee, Model, Run
from lightning_unlearn.store.store import Request, Store
from lightning_unlearn.store.tracing import Exposure, Verdict

__all__ = [
    "Erased",
    "Exposure",
    "Guarantee",
    "Leftover",
    "Model",
    "Request",
    "Run",
    "Store",
    "Verdict",
]
