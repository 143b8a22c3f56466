"""Models that learn only a head on a frozen encoder, so that a deletion redoes only the head."""

# Importing a learner registers it.
from lightning_unlearn.probes import learner as learner
from lightning_unlearn.probes.pooled_layers import PooledLayers
from lightning_unlearn.probes.ridge import RidgeProbe
from lightning_unlearn.probes.trained import TrainedProbe

__all__ = ["PooledLayers", "RidgeProbe", "TrainedProbe"]
