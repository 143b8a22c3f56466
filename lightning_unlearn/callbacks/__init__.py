"""The callbacks that make a Trainer's models erasable."""

from lightning_unlearn.callbacks.lineage import LineageCallback
from lightning_unlearn.callbacks.sisa import SISACallback

__all__ = ["LineageCallback", "SISACallback"]
