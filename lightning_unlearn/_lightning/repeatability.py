"""Saying so where a retraining's bits depend on the clock, or on kernels that cannot repeat."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._lightning.clock import CLOCK_STOP
from lightning_unlearn._lightning.trainer_flags import flags_of
from lightning_unlearn._runtime.kernels import unrepeatable_kernels
from lightning_unlearn.errors import counted, some
from lightning_unlearn.requests.findings import Findings


def note_timing(
    trainer: Trainer, fit_data: FitData, findings: Findings, *, sharded: bool, steered: bool
) -> None:
    """SISA orders and seeds each batch itself, so there only validation that steers can matter."""
    timed = isinstance(flags_of(trainer)["val_check_interval"], dict)
    # Validation draws from the generators that a plain fit shuffles with.
    if timed and fit_data.val and (steered or not sharded):
        cause = "val_check_interval is a time, so the clock decides when validation runs"
        _cannot_repeat(findings, cause, "Give it as a number of batches")
    loaders = [*([] if sharded else fit_data.train), *(fit_data.val if steered else [])]
    if any(not getattr(each, "in_order", True) and each.num_workers > 1 for each in loaders):
        cause = "a loader has in_order=False, so its workers' speed decides the order of batches"
        _cannot_repeat(findings, cause, "Use in_order=True")


def note_clock_stop(recipe: Mapping[str, Any], findings: Findings) -> None:
    """``recipe`` is that of a finished retraining."""
    if stop := recipe.get(CLOCK_STOP):
        length = counted(stop["count"], "epoch" if stop["interval"] == "epoch" else "step")
        cause = f"max_time or a Timer ended the training, so the clock chose its {length}"
        _cannot_repeat(findings, cause, "Limit it with max_steps or max_epochs")


@contextmanager
def noting_kernels(findings: Findings) -> Iterator[None]:
    """Around a retraining."""
    with unrepeatable_kernels() as names:
        yield
    if names:
        cause = f"torch reported kernels that do not repeat their bits ({some(sorted(names))})"
        mend = "With Trainer(deterministic=True), torch uses one that does or says that it has none"
        _cannot_repeat(findings, cause, mend)


def _cannot_repeat(findings: Findings, cause: str, mend: str) -> None:
    findings.warn(
        f"The samples are removed, but the bits may not equal a fresh run's: {cause}. {mend}."
    )
    findings.doubt(f"The training cannot be repeated to the bit: {cause}.")
