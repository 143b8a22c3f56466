"""How a recipe works the Trainer in a set-up: Lightning's here, and others by a subclass."""

from pathlib import Path
from typing import Any

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.tracker import Tracker, tracker_of
from lightning_unlearn._lightning.internals import set_max_epochs, spawns
from lightning_unlearn._lightning.outside_state import OutsideState
from lightning_unlearn._lightning.packages import classes, require_one_process, splits_weights
from lightning_unlearn._lightning.prefixed_logger import SilentLogger
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._runtime.internals import uncompiled
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.stored import put_weights, state_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.loop import UnlearnLoop
from lightning_unlearn.recipe.run import Setup
from lightning_unlearn.recipe.step_trace import StepTrace, TracingCallback
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.store import Erased, Model, Store

_LEFT_OUT = classes(
    "callbacks.ProgressBar",
    "callbacks.ModelSummary",
    "callbacks.OnExceptionCheckpoint",
    "cli.SaveConfigCallback",
)


class Handle:
    """Another library's Trainer gives its own, as ``trainer.unlearning_handle(setup)``."""

    def __init__(self, setup: Setup) -> None:
        self.setup = setup

    def check(self, title: str) -> None:
        """Raise unless the set-up is whole. ``title`` names the recipe."""
        trainer, module = self.setup.trainer, uncompiled(self.setup.model)
        if not isinstance(trainer, classes("Trainer")):
            raise UnlearnError(
                f"{title} gave a {type(trainer).__name__} as the Setup's trainer. Give a "
                "Lightning Trainer, or one of transformers that was built with "
                "HFLineageCallback(run.store, ids=...) or HFSISACallback(run.store, ...)."
            )
        if not isinstance(module, classes("LightningModule")):
            raise UnlearnError(
                f"{title} gave a {type(self.setup.model).__name__} as the Setup's model. "
                "Give a LightningModule."
            )
        if tracker_of(self.setup.trainer) is None:
            raise UnlearnError(
                f"{title} has a Trainer that records nothing. Give it "
                "LineageCallback(run.store, ids=...) or SISACallback(run.store, ...)."
            )

    @property
    def tracker(self) -> Tracker:
        """A module's ``configure_callbacks`` may make a new callback each time: none is sought."""
        tracker = tracker_of(self.setup.trainer)
        assert tracker is not None
        return tracker

    @property
    def store(self) -> Path:
        return self.tracker.path(self.setup.trainer)

    @property
    def processes(self) -> int:
        return int(self.setup.trainer.world_size)

    @property
    def starts_its_processes(self) -> bool:
        """Whether it needs no launcher, and runs no part of the caller's program again."""
        return self.processes == 1 or spawns(self.setup.trainer)

    def as_lightning(self) -> Setup:
        """For reading its weights and rows."""
        return self.setup

    def job(self, store: Store, *, as_fitted: bool = False) -> Job:
        """With nothing erased. ``as_fitted`` sets no DataModule up a second time."""
        setup, nothing = self.as_lightning(), Erased.combined([])
        given = setup.train_dataloaders, setup.val_dataloaders, setup.datamodule
        sources = Sources() if as_fitted else Sources(*given)
        return Job(setup.trainer, self.tracker, store, None, nothing, nothing, setup.model, sources)

    def start_from(self, state: State) -> None:
        module = uncompiled(self.setup.model)
        # Splitting the layers has to wait for the fit, which connects the ranks.
        if not (splits_weights(self.setup.trainer) and state_of(module).keys() >= state.keys()):
            module.configure_model()
        put_weights(module, state)

    def fit(self) -> None:
        self.setup.trainer.fit(**self.setup.arguments())

    def unlearn(self, ids: Any, **options: Any) -> UnlearnResult:
        return UnlearnLoop(self.setup.trainer).run(ids, **self.setup.arguments(), **options)

    def replay_arguments(self) -> dict[str, Any]:
        """Keywords for ``verify``."""
        return {"trainer": self.setup.trainer, **self.setup.arguments()}

    # For the twin test

    def prepare_trial(self, trace: StepTrace, output: Path, max_epochs: int | None) -> None:
        """Have the fit trace its steps, write its files to ``output``, and end early."""
        trainer: Any = self.setup.trainer
        self.send_output_to(output)
        trainer.callbacks.insert(0, TracingCallback(trace))
        if max_epochs is not None:
            set_max_epochs(trainer, max_epochs)

    def send_output_to(self, output: Path) -> None:
        """For a fit in a scratch store, which logs nothing and leaves the user's files alone."""
        trainer: Any = self.setup.trainer
        require_one_process(trainer)
        trainer.loggers = [SilentLogger(str(output)) for _ in trainer.loggers]
        trainer.callbacks = [c for c in trainer.callbacks if not isinstance(c, _LEFT_OUT)]
        for place, callback in enumerate(trainer.checkpoint_callbacks):
            callback.dirpath = str(output / str(place))

    def outside_state(self) -> OutsideState:
        return OutsideState(self.setup.trainer, self.setup.model, ())

    def recorded_settings(self, model: Model) -> list[dict[str, Any]]:
        """Those that decide its weights, in groups."""
        return [model.recipe[part]["shaping"] for part in ("trainer", "loaders")]


def handle_of(setup: Setup) -> Handle:
    handle: Handle = getattr(setup.trainer, "unlearning_handle", Handle)(setup)
    return handle
