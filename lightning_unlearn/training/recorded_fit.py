"""Recording one plain fit, whether the user's own or a request's retraining."""

import hashlib
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from lightning_unlearn.errors import warn
from lightning_unlearn.functional.tree import to_bytes
from lightning_unlearn.requests.sweep import START
from lightning_unlearn.store import Erased, Model, Run, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, pack_set, union
from lightning_unlearn.store.records import Use
from lightning_unlearn.training.admission import Admission
from lightning_unlearn.training.census import Census
from lightning_unlearn.training.checkpoints import Training
from lightning_unlearn.training.feed import Feed
from lightning_unlearn.training.opening import UNCHECKED, Opening, describe_set_up
from lightning_unlearn.training.pristine import (
    OwnCallback,
    remember_module,
    snapshot_module,
    users_callbacks,
)
from lightning_unlearn.training.randomness import global_state, owned_generators, states_of
from lightning_unlearn.training.ranks import ranks_of
from lightning_unlearn.training.recorder import RecordingCallback, RunRecorder
from lightning_unlearn.training.stored_weights import (
    Start,
    read_file,
    save_weights,
    sight,
    state_of,
)
from lightning_unlearn.training.tracking import Tracking

RANDOM = "random"
OTHER_RANKS = "other_ranks"
_FROM_THE_FIRST_FIT = ("start", "inherited", "module", "place")


@dataclass
class Retraining:
    """Makes a recorded fit a request's draft, which the request then publishes."""

    request: int
    replaces: Model
    trainer: Any
    """The user's own, whose settings a later request is compared with."""
    parents: list[int]
    inherited: dict[str, Any]
    on_loader: Callable[[Use, Any], None]


class RecordedFit:
    """Made in ``setup``; each later hook calls the method of its name."""

    def __init__(
        self,
        store: Store,
        tracking: Tracking,
        trainer: Any,
        module: Any,
        retraining: Retraining | None = None,
    ) -> None:
        self.store, self._tracking, self._retraining = store, tracking, retraining
        self._random: dict[str, Any] = {"global": global_state(), "train": [], "validate": []}
        self._unsaved_random, self._ranks = True, ranks_of(store)
        self._admission = Admission(quiet=retraining is not None)
        self._feed = Feed(store, tracking.naming, self._admit, self._on_loader)
        self._opening = Opening(store, trainer, module)
        self._module_before = snapshot_module(trainer, module)
        self._exits = ExitStack()
        self._exits.enter_context(self._feed.attached(trainer))
        self._start = Start()
        self._resumed = False
        self.model: Model
        self.recorder: RunRecorder | None = None
        self.weights: str | None = None

    def on_fit_start(self, module: Any) -> None:
        self._opening.take_start(module)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        feed, ranks = self._feed, self._ranks
        owner = self._retraining.trainer if self._retraining else trainer
        recipe = describe_set_up(owner, feed.census, feed.erased, sharded=False)
        late = set().union(*ranks.gather(self._opening.late_parents(module)))
        resumed = ranks.lead(partial(self._resumed_model, trainer))
        self._resumed = resumed is not None
        self._unsaved_random &= not self._resumed
        random = self._unsaved_states()

        def begin() -> tuple[Model, Run]:
            with self.store.journal.transaction():
                if resumed:
                    self._continue(resumed, recipe, late)
                else:
                    self._begin(trainer, recipe, late)
                self._save_random(random)
                return self.model, self._begin_run()

        self.model, run = ranks.lead(begin)
        self._opening.start.forget_values()
        self._start.forget_values()
        self.recorder = RunRecorder(self.store, run, feed.log)
        self._opening.watch.training = Training(self.model, self._start, self._write)

    def teardown(self, module: Any) -> None:
        if recorder := self.recorder:
            self._write()
            self.weights = self._ranks.lead(partial(self._finish, recorder.run, module))
        self.close(module)

    def on_exception(self, module: Any) -> None:
        """The weights in memory may be used again, so their record is completed."""
        try:
            if (recorder := self.recorder) and not recorder.run.finished:
                sight(self.store, self.model, state_of(module), self._start, final=False)
                # Other ranks may be gone, with their batches. Then all rows on offer are suspects.
                if not self._ranks.together:
                    self._write()
                    if recorder.steps <= recorder.log.train_batches:
                        self.store.recording.finish_run(recorder.run)
        finally:
            self.close(module)

    def close(self, module: Any) -> None:
        self._exits.close()
        self._opening.watch.training = None
        self._opening.watch.record_files()
        if self.recorder:
            remember_module(module, self._module_before, resumed=self._resumed)
        self.recorder = None

    def _resumed_model(self, trainer: Any) -> Model | None:
        """The model that this fit carries on, from a checkpoint or in a Trainer used before."""
        opening = self._opening
        if self._retraining or not (opening.watch.loaded or trainer.current_epoch):
            return None
        numbers = [opening.watch.loaded_model] if opening.watch.loaded_model else opening.parents
        models = [self.store.lineage.model(number) for number in sorted(numbers)]
        own = [m for m in models if m.name == self._tracking.name and m.kind == "fit"]
        return own[-1] if own else None

    def _continue(self, earlier: Model, recipe: dict[str, Any], late: set[int]) -> None:
        store = self.store
        holder = store.lineage.latest(earlier)
        same_start = holder.recipe.get("start") == earlier.recipe["start"]
        files = {r: holder.files[r] for r in (START, RANDOM) if same_start and r in holder.files}
        self.model = store.recording.begin_model(
            earlier.name,
            "fit",
            recipe={name: earlier.recipe[name] for name in _FROM_THE_FIRST_FIT} | recipe,
            parents=[*earlier.parents, *late],
            runs=earlier.runs,
            files=files,
            replaces=earlier if earlier.live else None,
            forgotten=store.journal.set(earlier.forgotten) if earlier.forgotten else None,
            gap=earlier.gap,
        )
        self._start = Start.of(store, self.model) if START in files else Start()

    def _begin(self, trainer: Any, recipe: dict[str, Any], late: set[int]) -> None:
        opening, retraining = self._opening, self._retraining
        recipe |= opening.recipe | {"place": place_among_callbacks(trainer)}
        parents, gap = opening.parents | late, None
        if retraining:
            recipe["inherited"] = recipe["inherited"] | retraining.inherited
            parents |= set(retraining.parents)
        if opening.watch.loaded and not opening.watch.loaded_model:
            gap = "it was resumed from a checkpoint whose training this store did not record"
        elif opening.watch.loaded:
            recipe["resumed_from_another"] = True
        self.model = self.store.recording.begin_model(
            retraining.replaces.name if retraining else self._tracking.name,
            "fit",
            recipe=recipe,
            parents=sorted(parents),
            replaces=retraining.replaces if retraining else None,
            request=retraining.request if retraining else None,
            gap=gap,
        )
        self._start = opening.start
        self.store.recording.add_file(self.model, to_bytes(self._start.state), START)

    def _begin_run(self) -> Run:
        census, erased = self._feed.census, self._feed.erased
        members = census.members("train", erased)
        # Shuffles follow from the samples on offer and the random state, so those are the plan.
        plan = pack_set(NO_NUMBERS if members is None else members)
        plan += self.model.files.get(RANDOM, "").encode()
        return self.store.recording.begin_run(
            self.model,
            members=members,
            val_members=census.members("validate", erased),
            plan=hashlib.sha256(plan).hexdigest(),
        )

    def _finish(self, run: Run, module: Any) -> str:
        store = self.store
        with store.journal.transaction():
            weights = save_weights(store, self.model, state_of(module), self._start)
            store.recording.finish_run(run, weights=weights)
            if not self._retraining:
                store.recording.publish(self.model, weights)
        store.journal.collect_garbage()
        if not self._retraining and len(store.lineage.held(self.model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")
        return weights

    def _admit(self, census: Census) -> Erased:
        erased = self._admission(census)
        if self.recorder and self._ranks.is_first:
            # The loaders were rebuilt, or validation starts late.
            lineage, run = self.store.lineage, self.recorder.run
            train, val = census.members("train", erased), census.members("validate", erased)
            self.store.recording.amend_run(
                run,
                members=None
                if train is None or run.members is None
                else union([lineage.members(run), train]),
                val_members=union(
                    [lineage.members(run, "validate"), NO_NUMBERS if val is None else val]
                ),
            )
        return erased

    def _on_loader(self, use: Use, loader: Any) -> None:
        if self._retraining:
            self._retraining.on_loader(use, loader)
        states = states_of(owned_generators(loader))
        self._random[use].append(states)
        self._unsaved_random |= bool(states) and not self._resumed

    def _unsaved_states(self) -> dict[str, Any] | None:
        """Every rank's random state, if any of them has more to record."""
        unsaved, self._unsaved_random = self._ranks.gather(self._unsaved_random), False
        if not any(unsaved):
            return None
        first, *others = self._ranks.gather(self._random)
        return first | {OTHER_RANKS: others}

    def _save_random(self, states: dict[str, Any] | None) -> None:
        if states:
            self._ranks.record(self.store.recording.add_file, self.model, to_bytes(states), RANDOM)

    def _write(self) -> None:
        assert self.recorder is not None
        self.recorder.write()
        is_noted = self._feed.census.validation_is_checked or self.model.recipe.get(UNCHECKED)
        if not is_noted and self._ranks.is_first:
            self.store.recording.amend_model(self.model, recipe={UNCHECKED: True})
        self._save_random(self._unsaved_states())


def recorded_random(store: Store, model: Model) -> dict[str, Any]:
    """This rank's random state at the start of a model's fit."""
    first: dict[str, Any] = read_file(store, model, RANDOM)
    states = [first, *first[OTHER_RANKS]]
    return states[ranks_of(store).rank % len(states)]


def place_among_callbacks(trainer: Any) -> int:
    """How many of the user's callbacks run before ours, and may draw random numbers first."""
    theirs = {id(callback) for callback in users_callbacks(trainer)}
    last = max(i for i, c in enumerate(trainer.callbacks) if isinstance(c, OwnCallback))
    return sum(id(callback) in theirs for callback in trainer.callbacks[:last])


class RecordedFitCallback(RecordingCallback):
    """Passes Lightning's hooks to ``fit``, which a subclass makes in ``setup``."""

    fit: RecordedFit | None = None

    def on_fit_start(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self.fit.on_fit_start(pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self.fit:
            self.fit.on_train_start(trainer, pl_module)
            self.recorder = self.fit.recorder
        super().on_train_start(trainer, pl_module)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        # Later than ``on_fit_end``, where a module may still load its best weights.
        if fit := self.fit:
            fit.teardown(pl_module)
        self.fit = self.recorder = None

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        fit, self.fit, self.recorder = self.fit, None, None
        if fit:
            fit.on_exception(pl_module)
