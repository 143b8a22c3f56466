"""Modules and Trainers for FSDP2, which Lightning runs on a CPU, and FSDP1, which it does not."""

import lightning as L
import torch
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.utils.data import DataLoader

from tests.models import Rows, Steps, loader, trainer


class Tower(Steps, L.LightningModule):
    """With uneven parts, a tensor too small for every rank, tied weights and a frozen layer."""

    def __init__(self, norm=nn.LayerNorm):
        L.LightningModule.__init__(self)
        self.schedule, self.trained_on, self.validated_on = True, [], []
        self.net = nn.Sequential(
            nn.Sequential(nn.Linear(6, 7), norm(7), nn.ReLU(), nn.Dropout(0.2)),
            nn.Linear(7, 7),
            nn.Linear(7, 7),
            nn.Linear(7, 3),
        )
        self.net[2].weight = self.net[1].weight
        self.net[1].bias.requires_grad = False
        self.scale = nn.Linear(3, 1)
        self.add_constants()

    def add_constants(self):
        self.register_buffer("spread", torch.linspace(0.9, 1.1, 6))
        self.register_buffer("phase", torch.linspace(0.1, 0.3, 6), persistent=False)

    def forward(self, x):
        logits = self.net(x * self.spread + self.phase)
        return logits * self.scale(logits).sigmoid()

    def configure_model(self):
        """As in Lightning's own example, a second call would fail."""
        if self.device_mesh is not None:
            for part in (self.net[0], self):
                fully_shard(part, mesh=self.device_mesh["data_parallel"])


class OnTheProcessor(FSDPStrategy):
    """Lightning admits only GPUs for its own class. torch trains on a CPU that it is told of."""

    def setup_environment(self):
        build = FullyShardedDataParallel.__init__
        if not hasattr(build, "on_the_processor"):

            def on_the_processor(self, *arguments, **keywords):
                build(self, *arguments, **keywords | {"device_id": torch.device("cpu")})

            on_the_processor.on_the_processor = True
            FullyShardedDataParallel.__init__ = on_the_processor
        super().setup_environment()


def first_block(module, recurse, nonwrapped_numel):
    return recurse or (isinstance(module, nn.Sequential) and isinstance(module[-1], nn.Dropout))


class Splitting:
    """Builds Trainers of one kind."""

    def __init__(self, kind, accelerator="cpu", devices=2, **options):
        self.kind, self.options = kind, options
        self.flags = {"accelerator": accelerator, "devices": devices}
        self.flags |= {"deterministic": True} if accelerator == "cuda" else {}

    def but(self, **options):
        return Splitting(self.kind, self.flags["accelerator"], self.flags["devices"], **options)

    def __call__(self, *callbacks, in_parts=True, **flags):
        if self.kind == "fsdp2":
            sizes = {"data_parallel_size": self.flags["devices"], "tensor_parallel_size": 1}
            options = sizes | {"save_distributed_checkpoint": in_parts} | self.options
            strategy = ModelParallelStrategy(**options)
        else:
            kind = OnTheProcessor if self.flags["accelerator"] == "cpu" else FSDPStrategy
            options = {"auto_wrap_policy": first_block} | self.options
            strategy = kind(state_dict_type="sharded" if in_parts else "full", **options)
        return trainer(*callbacks, strategy=strategy, **self.flags | flags)


def data(without=(), **options):
    """Training and validation loaders."""
    rows = Rows(range(32), without=without, augment=True, **options)
    return loader(rows), DataLoader(Rows(range(100, 108)), 4)
