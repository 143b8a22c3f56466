"""Sharded, isolated, sliced and aggregated training (Bourtoule et al., arXiv 1912.03817)."""

from lightning_unlearn._learners.load import load
from lightning_unlearn.sisa.ensemble import ShardEnsemble
from lightning_unlearn.sisa.ridge import RidgeProbe
from lightning_unlearn.sisa.saved_ensembles import recognise_saved_ensembles

__all__ = ["RidgeProbe", "ShardEnsemble", "load"]

recognise_saved_ensembles()
