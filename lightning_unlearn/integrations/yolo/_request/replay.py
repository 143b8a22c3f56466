"""Replaying a receipt: each of its models is trained again, in a temporary folder."""

import secrets
from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from ultralytics.engine.trainer import BaseTrainer
from ultralytics.nn.tasks import BaseModel

from lightning_unlearn.audit.checks import REPLAY_CHECKS, Check, Finding, run_check
from lightning_unlearn.audit.evidence import Evidence, sha256
from lightning_unlearn.errors import counted, some
from lightning_unlearn.integrations.yolo._datasets.layout import copy_out
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog
from lightning_unlearn.integrations.yolo._runs.checkpoints import read_checkpoint
from lightning_unlearn.integrations.yolo._runs.environment import describe_environment, differences
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.origins import has_had, tensors_of, weights_digest
from lightning_unlearn.integrations.yolo._runs.recipes import (
    KIND,
    START,
    YOLORecipe,
    first_phase_of,
)
from lightning_unlearn.integrations.yolo._runs.recorder import images_of
from lightning_unlearn.integrations.yolo._runs.training import kept_weights, trainer_for
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.files import scratch_folder
from lightning_unlearn.store.numbers import as_set, within
from lightning_unlearn.store.records import Use

_MOST_THREADS = 256


@dataclass
class YOLOReplay:
    """What ``verify`` takes in place of a Trainer. ``start`` is the auditor's own base weights."""

    options: RerunOptions
    start: Path | None
    stages: int | None = None
    seed: int | None = None
    catch_probability: float | None = None
    notes: list[str] = field(default_factory=list)

    def unlearning_replay(
        self, stages: int | None, seed: int | None, waive: Collection[str]
    ) -> "YOLOReplay":
        return replace(self, stages=stages, seed=seed)

    def run_on_every_rank(self, evidence: Evidence) -> list[Check]:
        given = weights_digest(read_checkpoint(self.start).tensors) if self.start else None
        try:
            stages = [_Stage(evidence, model, self.options) for model in self._models(evidence)]
            evidence.require_key("to find each image")
        except Finding as finding:
            return [Check(name, "replay", finding.status, str(finding)) for name in REPLAY_CHECKS]
        inputs = run_check("inputs", "replay", partial(_check_inputs, stages))
        start, replay = (
            run_check(name, "replay", check)
            if inputs.status == "passed"
            else Check(name, "replay", "not run", "It needs matching inputs.")
            for name, check in (
                ("start", partial(_check_start, stages, given)),
                ("replay", partial(self._replay, stages)),
            )
        )
        return [inputs, start, replay]

    def _models(self, evidence: Evidence) -> list[Model]:
        """As they were when the receipt was signed. A last phase comes with its first."""
        store = evidence.then
        models: dict[int, Model] = {}
        for _, model in evidence.exact_services():
            if model.kind == KIND:
                models |= {m.id: m for m in (first_phase_of(store, model), model) if m}
        if not models:
            raise Finding("The receipt is for no YOLO model.", "inconclusive")
        related = [parent for model in models.values() for parent in store.lineage.parents(model)]
        related += [*(model for _, model in evidence.exact_services()), *evidence.successors()]
        if others := sorted({model.label for model in related if model.id not in models}):
            self.notes.append(f"The replay does not cover {some(others)}.")
        return list(models.values())

    def _replay(self, stages: list["_Stage"]) -> str:
        seed = secrets.randbits(63) if self.seed is None else self.seed
        by_lot = sorted(stages, key=lambda stage: sha256(f"{seed}\n{stage.signed.id}".encode()))
        drawn = by_lot[: self.stages]
        for stage in drawn:
            stage.require_same_weights()
        self.catch_probability = len(drawn) / len(stages)
        outcome = "gave the recorded weights, bit for bit."
        if len(drawn) == len(stages):
            return f"Training {some([stage.label for stage in stages])} again {outcome}"
        return (
            f"Drawn with the seed {seed}, {len(drawn)} of the {counted(len(stages), 'training')} "
            f"{outcome} The chance of catching one false one was {self.catch_probability:.1%}."
        )


class _Stage:
    """One model's training."""

    def __init__(self, evidence: Evidence, signed: Model, options: RerunOptions) -> None:
        self._evidence, self._store, self._options = evidence, evidence.now, options
        self.signed, self.label = signed, signed.label
        self._model = evidence.now.lineage.model(signed.id)
        if not self._model.live:
            later = evidence.now.lineage.latest(self._model)
            advice = f" Replay the receipt of request {later.request} instead."
            detail = f"The store has given up the files of {self.label!r}."
            raise Finding(detail + (advice if later.live and later.request else ""), "not run")
        self.recipe = YOLORecipe.of(evidence.then, signed)
        self._environment: dict[str, Any] = {}

    def check_inputs(self) -> None:
        store, recipe, lineage = self._store, self.recipe, self._evidence.then.lineage
        obstacle = recipe.obstacle or recipe.names_code() or self._options.lacks_trainer(recipe)
        if recipe.imported or (self.signed.replaces and not self.signed.request):
            obstacle = "it was imported or resumed"
        if obstacle:
            raise Finding(f"{self.label!r} cannot be replayed: {obstacle}.", "inconclusive")
        catalog = Catalog(store)
        self._version, self._pool = catalog.get(recipe.version), catalog.pool()
        if self._version.manifest.digest(self._pool) != self._version.digest:
            raise Finding(f"The manifest of version {recipe.version} was changed.")
        self._run = lineage.runs(self.signed)[0]
        hashes = [image.hash for image in self._version.images()]
        held = as_set(store.registry.numbers("sample", hashes))
        if len(within(held, self._evidence.then.erasures.of(self._evidence.request).barred)):
            raise Finding(f"The dataset of {self.label!r} has images that this request erased.")
        if len(within(held, store.erasures.all().barred)):
            detail = f"It would read images of {self.label!r} that another request has erased."
            raise Finding(f"{detail} Serve that one, and replay its receipt.", "inconclusive")

    def starting_weights(self) -> dict[str, BaseModel]:
        modules = {}
        for role, weights in self.recipe.weights.items():
            modules[role] = kept_weights(self._store, self._model, role, weights.name)
            signed = self.signed.recipe["start"] if role == START else weights.digest
            if weights_digest(tensors_of(modules[role])) != signed:
                raise Finding(f"The stored {role} weights of {self.label!r} are not the signed.")
        return modules

    def unexplained_starts(self) -> list[str]:
        """The digests of those that are no recorded parent's checkpoint."""
        store: Store = self._evidence.then
        parents = store.lineage.parents(self.signed)
        digests = (weights_digest(tensors_of(m)) for m in self.starting_weights().values())
        return [d for d in digests if not any(has_had(store, parent, d) for parent in parents)]

    def require_same_weights(self) -> None:
        if (weights := self._train()) == self.signed.weights:
            return
        detail = (
            f"Replaying {self.label!r} gave the weights {weights[:12]}, not the recorded "
            f"{str(self.signed.weights)[:12]}."
        )
        doubt = differences(self.signed.recipe.get("environment", {}), self._environment)
        if lacking := sorted(set(self.recipe.callbacks) - set(self._options.callbacks)):
            doubt = f"it was trained with callbacks on {some(lacking)}, which were not given"
        if not doubt and self._train() != weights:
            doubt = "two replays differ from each other, so this training is not deterministic"
        raise Finding.unless(detail, doubt)

    def _train(self) -> str:
        modules, threads = self.starting_weights(), torch.get_num_threads()
        with scratch_folder() as scratch:
            data = Path(scratch, "data")
            hashes = copy_out(data, self._version.manifest, self._pool)
            data = data if self._version.manifest.classifies else data / "data.yaml"
            recipe = replace(self.recipe, directory=str(Path(scratch, "run")))
            recipe.arguments = recipe.arguments | {"plots": False}
            try:
                with trainer_for(recipe, data, modules, self._options) as trainer:
                    # The number of threads changes the order of sums, and can be matched.
                    recorded = self.signed.recipe.get("environment", {}).get("threads", threads)
                    torch.set_num_threads(min(max(recorded, 1), _MOST_THREADS))
                    watch: Callable[..., None] = partial(self._require_same_images, hashes)
                    if trainer.world_size <= 1:
                        trainer.add_callback("on_train_start", watch)
                    trainer.train()
            except (RuntimeError, SyntaxError) as error:
                raise Finding(f"Ultralytics could not train: {error}", "inconclusive") from error
            finally:
                torch.set_num_threads(threads)
            return weights_digest(read_checkpoint(recipe.checkpoint()).tensors)

    def _require_same_images(self, hashes: dict[str, str], trainer: BaseTrainer) -> None:
        self._environment = describe_environment(trainer.device, trainer.world_size)
        store = self._store
        loaders: dict[Use, Any] = {"train": trainer.train_loader, "validate": trainer.test_loader}
        for use, loader in loaders.items():
            served = store.registry.numbers("sample", images_of(loader.dataset, hashes).values())
            if as_set(served).tolist() != store.lineage.members(self._run, use).tolist():
                raise Finding(
                    f"The images that {self.label!r} would {use} on are not the recorded."
                )


def _check_inputs(stages: list[_Stage]) -> str:
    for stage in stages:
        stage.check_inputs()
    versions = sorted({stage.recipe.version for stage in stages})
    return f"The dataset, {some(versions)}, matches its manifest and holds no erased image."


def _check_start(stages: list[_Stage], given: str | None) -> str:
    """Tainted weights, slightly changed, replay perfectly when they are passed off as a start."""
    if trusted := [s.label for s in stages if set(s.unexplained_starts()) - {given}]:
        raise Finding(
            f"The starting weights of {some(trusted)} are the store's, taken on trust. To check "
            "them, give your own copy as start=.",
            "not run",
        )
    return "Each training began from its seed, from a recorded model, or from the given weights."
