"""Short-lived Trainers, such as one for each stage of a shard or each client in each round."""

from functools import cache
from importlib import import_module, metadata
from typing import Any

from lightning.fabric.plugins.environments import LightningEnvironment

from lightning_unlearn.training.patching import do_nothing, patched

_REGISTRIES = [
    import_module(f"{package}.utilities.registry")
    for package in ("lightning.fabric", "lightning_fabric")
]
# Each Trainer searches all installed packages for callbacks, which takes longer than a small fit.
_entry_points = cache(metadata.entry_points)


def quickly_built(kind: Any, **options: Any) -> Any:
    first, second = (patched(registry, entry_points=_entry_points) for registry in _REGISTRIES)
    with first, second:
        return kind(**options)


def lone_trainer(package: Any, options: dict[str, Any]) -> Any:
    """A Trainer that neither writes nor resumes SLURM's checkpoints, which no record knows of."""
    trainer = quickly_built(package.Trainer, **options)
    trainer._checkpoint_connector._select_ckpt_path = do_nothing
    trainer._accelerator_connector.cluster_environment = LightningEnvironment()
    return trainer
