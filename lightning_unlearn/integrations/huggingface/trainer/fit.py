"""Recording one call of ``Trainer.train``. Every row on offer counts as trained on."""

import hashlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._data.batch_log import BatchLog
from lightning_unlearn._data.spot_check import describe_rows
from lightning_unlearn._learners.fit_start import UNCHECKED
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._learners.tracker import Tracker
from lightning_unlearn._lightning.settings import describe_machine
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._runtime.randomness import global_state, restore_global_state
from lightning_unlearn._weights.inheritance import describe_inheritance
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, copied, save_weights, sight, state_of
from lightning_unlearn._weights.taint import refuse_tainted, sources_of
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.huggingface.internals import is_logger
from lightning_unlearn.integrations.huggingface.models import library
from lightning_unlearn.integrations.huggingface.trainer.data import fit_data_of, without_erased
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model, RunRecord, Store
from lightning_unlearn.store.numbers import NO_NUMBERS, pack_set
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.roles import RANDOM, START

KIND = "transformers"
_UNKNOWN_CHECKPOINT = "it was resumed from a checkpoint whose training this store did not record"
_DISPLAYS = {"ProgressCallback", "NotebookProgressCallback", "PrinterCallback"}
_INCIDENTAL = ("dataloader_num_workers", "eval_on_start", "gradient_checkpointing", "torch_compile")
_SHAPING = (
    *("num_train_epochs", "max_steps", "train_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("seed", "data_seed", "dataloader_drop_last", "train_sampling_strategy"),
    *("eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model"),
)


def describe_arguments(trainer: Any) -> dict[str, Any]:
    """Those that decide the weights."""
    trained = sum(p.numel() for p in trainer.model.parameters() if p.requires_grad)
    arguments = {name: getattr(trainer.args, name, None) for name in _SHAPING}
    return plain(arguments | {"trainable parameters": trained})


def describe_environment(trainer: Any) -> dict[str, Any]:
    """What else can move the bits, so that a replay that differs in it shows nothing."""
    callbacks = {type(c).__name__ for c in trainer.callback_handler.callbacks if not is_logger(c)}
    return describe_machine(trainer.args.device) | {
        "transformers": library("transformers").__version__,
        **{name: getattr(trainer.args, name) for name in _INCIDENTAL},
        "callbacks": sorted(callbacks - _DISPLAYS),
    }


@dataclass
class RequestedTraining:
    """Makes a fit a request's draft, which the request then publishes."""

    request: int
    replaces: Model
    parents: list[int]
    inherited: dict[str, Any]
    random: dict[str, Any] | None


class TrainerFit:
    def __init__(
        self, store: Store, tracker: Tracker, trainer: Any, redo: RequestedTraining | None = None
    ) -> None:
        if trainer.args.world_size > 1:
            raise UnlearnError(
                f"This Trainer runs in {trainer.args.world_size} processes, and HFLineageCallback "
                "records only one. Train in one process, or with HFModule under Lightning."
            )
        self.store, self._trainer, self._redo = store, trainer, redo
        self._name = redo.replaces.name if redo else tracker.name
        check_name(self._name)
        self._fit_data = fit_data_of(store, tracker.id_columns, trainer)
        self._erased = Admission(quiet=redo is not None)(self._fit_data)
        self._log, self._start = BatchLog(), Start()
        self._run: RunRecord | None = None
        self.model: Model
        self.weights: str

    def run(self, train: Callable[[], Any]) -> Any:
        trainer, store = self._trainer, self.store
        # The sampler takes its seed before training begins.
        self._rewind()
        try:
            with patched(
                trainer, **without_erased(trainer, self._fit_data, self._erased, self._log)
            ):
                output = train()
        except BaseException:
            # The weights in memory may be used again, so they must be recognisable.
            if self._run:
                with store.journal.transaction():
                    self.note_progress()
                    self._finish(self._run, None)
            raise
        if self._run is None:
            raise UnlearnError(
                "HFLineageCallback was taken off the Trainer, so this fit was not recorded. Keep "
                "it among the callbacks, and train again."
            )
        with store.journal.transaction():
            self.weights = save_weights(store, self.model, state_of(trainer.model), self._start)
            self._finish(self._run, self.weights)
            if not self._redo:
                store.recording.publish(self.model, self.weights)
        store.journal.collect_garbage()
        if not self._redo and len(store.lineage.held(self.model, store.erasures.all())):
            warn("Samples were erased while this fit used them. Repeat those requests.")
        return output

    def begin(self) -> None:
        """Once the model is built, and any checkpoint is loaded."""
        store, fit_data, erased = self.store, self._fit_data, self._erased
        if self._run:
            # The Trainer starts again by itself, as after finding a batch size.
            return
        self._rewind()
        members = fit_data.members("train", erased)
        offered = pack_set(NO_NUMBERS if members is None else members)
        with store.journal.transaction():
            self._begin_model()
            self._run = store.recording.begin_run(
                self.model,
                members=members,
                val_members=fit_data.members("validate", erased),
                plan=hashlib.sha256(offered).hexdigest(),
            )
            if fit_data.val and self._trainer.args.metric_for_best_model:
                store.recording.mark_steered(self._run)
        self._start.forget_values()

    def note_progress(self) -> None:
        """Before a checkpoint is written: a crash must not leave one that cannot be explained."""
        if self._run:
            with self.store.journal.transaction():
                self._log.write(self.store, self._run)
                state = state_of(self._trainer.model)
                sight(self.store, self.model, state, self._start, final=False)

    def _rewind(self) -> None:
        if self._redo and self._redo.random:
            restore_global_state(self._redo.random)

    def _begin_model(self) -> None:
        store, fit_data, redo = self.store, self._fit_data, self._redo
        random = to_bytes({"global": global_state(), OTHER_RANKS: []})
        start = Start(copied(state_of(self._trainer.model)))
        sources = sources_of(store, start.state)
        parents = {source.model for source in sources.values()}
        refuse_tainted(store, parents, "The starting weights")
        recipe = {
            "arguments": describe_arguments(self._trainer),
            "environment": describe_environment(self._trainer),
            "rows": describe_rows(store, fit_data.catalogue, self._erased),
            "subjects": fit_data.id_columns.subjects is not None,
            UNCHECKED: not fit_data.validation_is_checked,
        }
        resumed = self._trainer.state.global_step > 0
        models = [store.lineage.model(number) for number in sorted(parents)]
        if resumed and (own := [m for m in models if (m.name, m.kind) == (self._name, KIND)]):
            self._continue(own[-1], recipe)
            return
        inherited = describe_inheritance(start.state, sources) | (redo.inherited if redo else {})
        self.model = store.recording.begin_model(
            self._name,
            KIND,
            recipe=recipe | {"start": start.hash, "inherited": inherited},
            parents=[*parents, *(redo.parents if redo else ())],
            replaces=redo.replaces if redo else None,
            request=redo.request if redo else None,
            gap=_UNKNOWN_CHECKPOINT if resumed and not parents else None,
        )
        self._start = start
        store.recording.add_file(self.model, to_bytes(start.state), START)
        store.recording.add_file(self.model, random, RANDOM)

    def _continue(self, earlier: Model, recipe: dict[str, Any]) -> None:
        store = self.store
        holder = store.lineage.latest(earlier)
        same_start = holder.recipe.get("start") == earlier.recipe["start"]
        files = {r: holder.files[r] for r in (START, RANDOM) if same_start and r in holder.files}
        if START not in files:
            raise UnlearnError(
                f"The store no longer has the starting weights of {earlier.label!r}, so its fit "
                "cannot be resumed. Load the checkpoint as a model, and train that."
            )
        self.model = store.recording.begin_model(
            earlier.name,
            KIND,
            recipe=earlier.recipe | recipe,
            parents=earlier.parents,
            runs=earlier.runs,
            files=files,
            replaces=earlier if earlier.live else None,
            forgotten=store.journal.set(earlier.forgotten) if earlier.forgotten else None,
            gap=earlier.gap,
        )
        self._start = Start.of(store, self.model)

    def _finish(self, run: RunRecord, weights: str | None) -> None:
        lineage, recording = self.store.lineage, self.store.recording
        self._log.write(self.store, run)
        if len(members := lineage.members(run)):
            for epoch in range(max(math.ceil(self._trainer.state.epoch or 0), 1)):
                recording.add_visits(run, "train", epoch, [members])
        if len(members := lineage.members(run, "validate")):
            recording.add_visits(run, "validate", 0, [members])
        recording.finish_run(run, weights=weights)
