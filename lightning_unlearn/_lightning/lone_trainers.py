"""Short-lived Trainers, such as one for each stage of a shard or each client in each round."""

from typing import Any

from lightning_unlearn._lightning import internals


def lone_trainer(package: Any, options: dict[str, Any]) -> Any:
    """A Trainer that neither writes nor resumes SLURM's checkpoints, which no record knows of."""
    trainer = internals.quickly_built(package.Trainer, **options)
    internals.ignore_cluster(trainer)
    return trainer
