"""The ledger, its journal and the store's files. Nothing here imports torch."""

from lightning_unlearn.store.erasures import Erased
from lightning_unlearn.store.exposures import Exposure, Verdict
from lightning_unlearn.store.leftovers import Leftover
from lightning_unlearn.store.records import Guarantee, Model, RunRecord
from lightning_unlearn.store.request_queue import Request
from lightning_unlearn.store.store import Store

Run = RunRecord
"""Its name in the first release."""

__all__ = [
    "Erased",
    "Exposure",
    "Guarantee",
    "Leftover",
    "Model",
    "Request",
    "RunRecord",
    "Store",
    "Verdict",
]
