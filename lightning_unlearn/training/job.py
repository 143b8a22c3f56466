"""Everything that one request has at hand: the Trainer, the module, the store and the data."""

from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import DataLoader

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.children import Sources
from lightning_unlearn.training.findings import Findings
from lightning_unlearn.training.loaders import is_stream, offered_indices
from lightning_unlearn.training.packages import from_package_of, require_supported_strategy
from lightning_unlearn.training.patching import do_nothing
from lightning_unlearn.training.pristine import was_trained_here
from lightning_unlearn.training.randomness import isolated, restore_global_state
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.recorded_fit import RANDOM, recorded_random
from lightning_unlearn.training.tracking import Tracking


@dataclass
class Job:
    """One call's arguments, resolved when they are first needed.

    Attributes:
        model: The recorded model; None for one that was never tracked.
        own: What this request erases.
        erased: That, with all that was erased before.
        ensemble: What the module answered with when the call began, if it was sharded.
    """

    trainer: Any
    tracking: Tracking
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
    ensemble: Any = None

    def __post_init__(self) -> None:
        require_supported_strategy(self.trainer)
        self.sources = self.given.filled_from(self.tracking.sources)
        self._has_new_datamodule = self.given.filled_from(Sources()).datamodule is not None
        if self.given_module is None:
            self.given_module = self.tracking.module

    @property
    def record(self) -> Model:
        return self.model or self.store.lineage.require(self.tracking.name)

    @property
    def trained_runs(self) -> list[Run]:
        """The runs of the model's training, as against those of approximate methods."""
        return [run for run in self.store.lineage.runs(self.record) if run.plan]

    @cached_property
    def module(self) -> Any:
        """The user's module, set up as for a fit and attached to the Trainer."""
        module, trainer = getattr(self.given_module, "_orig_mod", self.given_module), self.trainer
        if not isinstance(module, from_package_of(trainer, "LightningModule")):
            got = "No model was given" if module is None else f"model= is a {type(module).__name__}"
            raise UnlearnError(
                f"{got}. Pass model=, a LightningModule from the Trainer's own package; a newly "
                "built one will do, since a tracked model's weights come from the store."
            )
        sources, is_new = self.sources, module is not self.tracking.module
        trainer.strategy.connect(module)
        trainer._callback_connector._attach_model_callbacks()
        trainer._data_connector.attach_data(
            module, sources.train, sources.val, datamodule=sources.datamodule
        )
        stage = from_package_of(trainer, "trainer.states.TrainerFn").FITTING
        if datamodule := sources.datamodule:
            overrides = from_package_of(trainer, "utilities.model_helpers.is_overridden")
            if self._has_new_datamodule or overrides("teardown", datamodule):
                self._prepare_data(datamodule)
                datamodule.setup(stage=stage)
        if is_new and not was_trained_here(module):
            with isolated():
                # A split that ``setup`` draws comes out as it did in the recorded fit.
                if self.model and RANDOM in self.model.files:
                    restore_global_state(recorded_random(self.store, self.model)["global"])
                self._prepare_data(module)
                module.setup(stage=stage)
                module.configure_model()
        return module

    @cached_property
    def val_loaders(self) -> Any:
        """As the user gave them, erased rows and all; None without any."""
        return self._ask("val_dataloader")

    @cached_property
    def census(self) -> Census:
        train = self._ask("train_dataloader")
        if train is None:
            raise UnlearnError(
                "There is no training data. Pass train_dataloaders= or datamodule=, with or "
                "without the erased rows."
            )
        census = Census(self.store, self.tracking.naming, train)
        if self.val_loaders is not None and self.trainer.enable_validation:
            census.add_validation(self.val_loaders)
        return census

    def indices_of(self, samples: Numbers) -> list[tuple[DataLoader[Any], Numbers]]:
        """Each map-style training loader, with its dataset's indices of the sorted ``samples``."""
        found = []
        for loader in self.census.train:
            if not is_stream(loader):
                indices = np.unique(offered_indices(loader))
                found.append(
                    (loader, indices[contains(samples, self.census.samples(loader)[indices])])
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
