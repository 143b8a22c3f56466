"""A ridge request for one id, as the number of rows grows."""

import resource
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import torch
from probes_baselines import Figures, timed
from probes_heads import timed_request
from sharded_models import megabytes, new_folder, trainer
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lightning_unlearn import LineageCallback
from lightning_unlearn.probes import RidgeProbe

INPUTS, RANDOM_FEATURES = 64, 1024


def at_scale(rows: int) -> Figures:
    """In a process of its own, so that its peak memory is that of this fit."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_measured, rows).result()


def _measured(rows: int) -> Figures:
    torch.manual_seed(0)
    data = DataLoader(TensorDataset(torch.randn(rows, INPUTS), torch.randint(10, (rows,))), 256)
    store, model = new_folder(), RidgeProbe(nn.Identity(), 10, "auto", features=RANDOM_FEATURES)
    fit = timed(trainer(LineageCallback(store)).fit, model, data)[0]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3
    request = timed_request(store, model, [7], 1, repeats=5)
    return {"fit": fit, "request": request, "peak MB": peak, "MB": megabytes(store)}
