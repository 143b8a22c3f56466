"""Retrained models to judge an erasure against."""

from collections.abc import Collection
from typing import Any

from torch import nn

from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn.audit.rehearsal import Builder, independent_seeds, rehearsing
from lightning_unlearn.errors import UnlearnError, warn


def retrain_references(
    trainer: Any,
    ids: Any = (),
    *,
    subjects: Any = (),
    count: int = 3,
    seed: int = 0,
    start: Builder | None = None,
    model: nn.Module | None = None,
    train_dataloaders: Any = None,
    val_dataloaders: Any = None,
    datamodule: Any = None,
    waive: Collection[str] = (),
) -> list[nn.Module]:
    """Train the recorded model again without the erased samples, each time with another seed.

    The results are for ``evaluate(..., retrained=...)``. Nothing is published or recorded, and the
    Trainer's module keeps its weights.

    Args:
        trainer: A Trainer with the callback and the settings of the recorded fit.
        ids: Samples to leave out besides all that was erased. Use it before a request.
        subjects: People or sources whose samples are left out, likewise.
        count: How many to train. Each costs a full training.
        seed: Chooses the seeds, which decide shuffles, augmentation and dropout.
        start: Builds the module anew, so that the seeds decide the starting weights too. By
            default all references share the recorded ones.
        model: The architecture. By default, the module of the Trainer's last fit.
        train_dataloaders: The training data. By default, that of the Trainer's last fit.
        val_dataloaders: The validation data, likewise.
        datamodule: The data as a ``LightningDataModule``, in place of loaders.
        waive: Checks of the inputs to overrule, as for ``trainer.unlearn``.

    Returns:
        The retrained models. If two seeds give the same weights, it warns and stops early.

    Raises:
        UnlearnError: If nothing is erased or left out, ``count`` is below 1, or the Trainer, the
            module or the data is not that of the recorded fit.
    """
    if not isinstance(count, int) or count < 1:
        raise UnlearnError(f"count={count!r} must be a whole number of at least 1.")
    seeds = independent_seeds(seed, count)
    sources = Sources(train_dataloaders, val_dataloaders, datamodule)
    references: dict[str, nn.Module] = {}
    with rehearsing(
        trainer, ids, subjects, model=model, sources=sources, start=start, waive=waive
    ) as rehearsal:
        erased = rehearsal.job.erased
        if not len(erased.barred):
            raise UnlearnError(
                "Nothing is erased in this store, so the references would see every sample. "
                "Pass the ids or subjects= to leave out, or make the request first."
            )
        for own in seeds:
            reference = rehearsal.train(erased, own)
            if references.setdefault(weights_hash(reference), reference) is not reference:
                warn(
                    "Another seed gave the same weights, so there is only one reference: nothing "
                    "in this training is random. Pass start=, a function that builds the module, "
                    "to vary the starting weights."
                )
                break
    return list(references.values())
