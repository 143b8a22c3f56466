"""Showing a run as it goes, and summing up the members' outcomes."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean

from lightning.pytorch import Trainer
from tqdm.auto import tqdm

from lightning_unlearn.methods._approximate.context import Context, Outcome
from lightning_unlearn.requests import Service


@contextmanager
def reporting(trainer: Trainer, context: Context, title: str, shard: int | None) -> Iterator[None]:
    """Send the context's metrics to the Trainer's loggers, and to a bar if the Trainer has one."""
    prefix = "unlearn/" if shard is None else f"unlearn/shard-{shard}/"
    shown = getattr(trainer.progress_bar_callback, "is_enabled", False)
    title = title if shard is None else f"{title}, shard {shard}"
    # No total: a run ends when its goal is met.
    with tqdm(desc=title, unit=" steps", disable=not shown) as bar:

        def log(metrics: Mapping[str, float], step: int = 0) -> None:
            numbers = {name: float(value) for name, value in metrics.items()}
            for logger in trainer.loggers:
                logger.log_metrics({prefix + name: value for name, value in numbers.items()}, step)
            bar.set_postfix(numbers, refresh=False)
            bar.update(step - bar.n)

        context.log = log
        yield


def summarise(service: Service, outcomes: Mapping[int | None, Outcome]) -> None:
    """An ensemble's metrics are the means over the members that ran, each on its own samples."""
    service.target_missed = not all(outcome.met for outcome in outcomes.values())
    service.samples_retrained = sum(outcome.samples for outcome in outcomes.values())
    moments = {"before": "before", "after": "attempted" if service.target_missed else "after"}
    for moment, title in moments.items():
        measured = [getattr(outcome, moment) for outcome in outcomes.values()]
        names = [name for name in measured[0] if all(name in metrics for metrics in measured)]
        service.metrics[title] = {name: fmean(m[name] for m in measured) for name in names}
    for shard, outcome in outcomes.items():
        service.notes.extend(n if shard is None else f"Shard {shard}: {n}" for n in outcome.notes)
    if None in outcomes:
        service.details = outcomes[None].details
    else:
        service.details = {
            "steps": sum(outcome.details["steps"] for outcome in outcomes.values()),
            "members": {f"{shard}": outcome.details for shard, outcome in outcomes.items()},
        }
        if paths := {o.details["path"] for o in outcomes.values() if "path" in o.details}:
            service.details["path"] = ", ".join(sorted(paths))
