"""The work behind the exact methods."""

from lightning_unlearn.methods.exact.fit import FitWork
from lightning_unlearn.methods.exact.shards import ShardWork

__all__ = ["FitWork", "ShardWork"]
