"""Everything that one request has at hand: the Trainer, the module, the store and the data."""

import copy
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from lightning.pytorch import Trainer
from torch.utils.data import DataLoader

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream, offered_indices
from lightning_unlearn._learners.layers import build_layers
from lightning_unlearn._learners.random_state import BUILT, recorded_random
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.internals import attach
from lightning_unlearn._lightning.packages import (
    from_package_of,
    require_supported_strategy,
    splits_weights,
)
from lightning_unlearn._lightning.pre_fit_state import was_trained_here
from lightning_unlearn._lightning.settings import unwrapped_module
from lightning_unlearn._lightning.sources import Sources
from lightning_unlearn._lightning.split_fits import require_fitting_strategy, split_as_for_a_fit
from lightning_unlearn._runtime.draws import moved
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._runtime.randomness import global_state, isolated, restore_global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.split.files import map_files_of
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Erased, Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, Numbers, contains
from lightning_unlearn.store.roles import RANDOM


@dataclass
class Job:
    """One call's arguments, resolved when they are first needed.

    Attributes:
        model: The recorded model; None for one that was never tracked.
        own: What this request erases.
        erased: That, with all that was erased before.
        check: Whether to compare objects that were built anew with the record.
        max_missing: The share of the recorded rows that may have vanished without a request.
        ensemble: What the module answered with when the call began, if it was sharded.
        all_ranks: Whether the ranks share an approximate method's gradients.
    """

    trainer: Trainer
    tracker: Tracker
    store: Store
    model: Model | None
    own: Erased
    erased: Erased
    given_module: Any = None
    given: Sources = field(default_factory=Sources)
    findings: Findings = field(default_factory=Findings)
    task: Any = None
    forget: Any = None
    retain: Any = None
    check: bool = True
    max_missing: float = 0.1
    ensemble: Any = None
    all_ranks: bool = False

    def __post_init__(self) -> None:
        require_supported_strategy(self.trainer)
        if splits_weights(self.trainer):
            map_files_of(self.store)
        self.sources = self.given.filled_from(self.tracker.sources)
        self._has_new_datamodule = self.given.filled_from(Sources()).datamodule is not None
        self.random: dict[str, Any] = {}
        """The generators as a fit of the given objects would find them, by the hook."""
        self.vanished = NO_NUMBERS
        """Recorded samples that the data lacks, and that are left out as if they were erased."""
        self.rebuilt_first: list[int] = []
        """The earlier fits of this model that the same call trains again before it."""
        self.is_earlier_fit = False
        self.follows_record = False
        """A replay could not draw the recorded batches, and took them from the record."""
        if self.given_module is None:
            self.given_module = self.tracker.module

    @property
    def record(self) -> Model:
        return self.model or self.store.lineage.require(self.tracker.name)

    @property
    def trained_runs(self) -> list[RunRecord]:
        """The runs of the model's training, as against those of approximate methods."""
        return [run for run in self.store.lineage.runs(self.record) if run.plan]

    @property
    def has_old_data(self) -> bool:
        """Whether the data is the very objects that the callback's last fit or request had."""
        last = vars(self.tracker.sources)
        given = [(source, last[name]) for name, source in vars(self.sources).items()]
        if all(source is None for source, _ in given):
            return self.module is self.tracker.module
        return any(source is not None and source is old for source, old in given)

    @property
    def keeps_settings(self) -> bool:
        """Whether the given Trainer was built for another fit of the chain than the last."""
        is_resumed = len({run.shard for run in self.trained_runs}) < len(self.trained_runs)
        is_recipe = self.tracker.recipe is not None and self.tracker.sharding is None
        return self.is_earlier_fit or (is_recipe and is_resumed)

    @property
    def visits(self) -> int:
        """What training the model took, in sample visits."""
        return sum(run.samples_trained for run in self.trained_runs)

    @cached_property
    def module(self) -> Any:
        """The user's module, set up as for a fit and attached to the Trainer."""
        module, trainer = unwrapped_module(self.given_module, self.model), self.trainer
        if not isinstance(module, from_package_of(trainer, "LightningModule")):
            got = "No model was given" if module is None else f"model= is a {type(module).__name__}"
            raise UnlearnError(
                f"{got}. Pass model=, a LightningModule from the Trainer's own package; a newly "
                "built one will do, since a tracked model's weights come from the store."
            )
        require_fitting_strategy(trainer, module)
        sources, is_new = self.sources, module is not self.tracker.module
        attach(trainer, module, sources.train, sources.val, sources.datamodule)
        stage = from_package_of(trainer, "trainer.states.TrainerFn").FITTING
        if datamodule := sources.datamodule:
            overrides = from_package_of(trainer, "utilities.model_helpers.is_overridden")
            if self._has_new_datamodule or overrides("teardown", datamodule):
                with self.tracker.recipe.explained() if self.tracker.recipe else nullcontext():
                    self._prepare_data(datamodule)
                    datamodule.setup(stage=stage)
        self.random["global"] = global_state()
        if is_new and not was_trained_here(module):
            with isolated():
                # A split that ``setup`` draws comes out as it did in the recorded fit.
                if self.model and RANDOM in self.model.files and not self.tracker.recipe:
                    restore_global_state(recorded_random(self.store, self.model)["global"])
                before = global_state()
                self._prepare_data(module)
                module.setup(stage=stage)
                self._build(module)
                if moved(before, after := global_state()):
                    self.random[BUILT] = after
        elif splits_weights(trainer):
            with isolated():
                self._build(module)
        return module

    def _build(self, module: Any) -> None:
        if splits_weights(self.trainer):
            # Without a record the job only reads the data, and no ranks are connected.
            if self.model:
                split_as_for_a_fit(self.trainer, module)
        elif self.model:
            build_layers(self.store, self.model, module)
        else:
            module.configure_model()

    @cached_property
    def val_loaders(self) -> Any:
        """As the user gave them, erased rows and all; None without any."""
        return self._ask("val_dataloader")

    def for_earlier_fit(self, model: Model) -> "Job":
        """The same call, on a fit that this one was started from. That has its own settings."""
        self.given_data  # noqa: B018
        job = copy.copy(self)
        job.model, job.is_earlier_fit, job.fit_data = model, True, self.given_data
        return job

    @cached_property
    def fit_data(self) -> FitData:
        """The given data, until a check puts it in the recorded order."""
        return self.given_data

    @cached_property
    def given_data(self) -> FitData:
        train = self._ask("train_dataloader")
        if train is None:
            raise UnlearnError(
                "There is no training data. Pass train_dataloaders= or datamodule=, with or "
                "without the erased rows."
            )
        fit_data = FitData(self.store, self.tracker.id_columns, train)
        if self.val_loaders is not None and self.trainer.enable_validation:
            fit_data.add_validation(self.val_loaders)
        return fit_data

    def indices_of(self, samples: Numbers) -> list[tuple[DataLoader[Any], Numbers]]:
        """Each map-style training loader, with its dataset's indices of the sorted ``samples``."""
        found = []
        for loader in self.fit_data.train:
            if not is_stream(loader):
                indices = np.unique(offered_indices(loader))
                found.append(
                    (loader, indices[contains(samples, self.fit_data.samples(loader)[indices])])
                )
        return found

    def _prepare_data(self, owner: Any) -> None:
        """Once a node or once in all, as Lightning does, while the other ranks wait."""
        trainer = self.trainer
        rank = trainer.local_rank if owner.prepare_data_per_node else trainer.global_rank
        ranks_of(self.store).each(do_nothing if rank else owner.prepare_data)

    def _ask(self, hook: str) -> Any:
        module, sources = self.module, self.sources
        direct = sources.train if hook == "train_dataloader" else sources.val
        if direct is not None:
            return direct
        owner = sources.datamodule or module
        overrides = from_package_of(self.trainer, "utilities.model_helpers.is_overridden")
        return getattr(owner, hook)() if overrides(hook, owner) else None
