"""What makes a recorded fit part of a request."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning.pytorch import Trainer

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.plain.segments import Segment, Striking
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._weights.inheritance import Origin
from lightning_unlearn.store import Model
from lightning_unlearn.store.records import Use


@dataclass
class RequestedFit:
    """Makes a recorded fit a request's draft, which the request then publishes."""

    request: int
    replaces: Model
    trainer: Trainer
    """The user's own, whose settings a later request is compared with."""
    origin: Origin
    describe_version: Callable[[int], dict[str, Any]]
    segment: Segment
    """The recorded one that this fit runs again."""
    on_loader: Callable[[Use, Any], None] = do_nothing
    keeps_settings: bool = False
    """It runs with the segment's settings, and not with those of the user's Trainer."""
    arranged: FitData | None = None
    striking: Striking | None = None
    draft: Model | None = None
    """The version so far, if this fit is not the first of its chain."""
    state: dict[str, Any] | None = None
    """What it takes over from the segment before."""
    checkpoint: dict[str, Any] | None = None
