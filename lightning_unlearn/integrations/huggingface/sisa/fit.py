"""A first fit in shards, run in place of ``Trainer.train``."""

from __future__ import annotations

import inspect
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any, ClassVar

from lightning_unlearn._data.admission import Admission
from lightning_unlearn._learners.random_state import OTHER_RANKS
from lightning_unlearn._runtime.randomness import global_state
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn._weights.inheritance import REFERENCES, Origin, reference_role
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start, check_architecture, put_weights
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.integrations.huggingface.internals import is_users
from lightning_unlearn.integrations.huggingface.models import model_of
from lightning_unlearn.integrations.huggingface.sisa.adapters import KIND, swap_in
from lightning_unlearn.integrations.huggingface.sisa.checks import check_rows
from lightning_unlearn.integrations.huggingface.sisa.shards import TrainerShards
from lightning_unlearn.integrations.huggingface.trainer.data import fit_data_of
from lightning_unlearn.integrations.huggingface.trainer.own_loaders import check_own_loaders
from lightning_unlearn.integrations.huggingface.trainer.pristine import stateful_objects
from lightning_unlearn.integrations.huggingface.trainer.processes import open_store
from lightning_unlearn.integrations.huggingface.trainer.references import (
    MODEL,
    origin_of,
    weights_of,
)
from lightning_unlearn.integrations.huggingface.trainer.settings import SETTINGS, describe_set_up
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SourceRows
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.sisa.fit import begin_fit, publish_fit
from lightning_unlearn.sisa.fit_marks import marking
from lightning_unlearn.sisa.layout import Layout, placement
from lightning_unlearn.sisa.length import LENGTH
from lightning_unlearn.sisa.restarts import Restart
from lightning_unlearn.sisa.reuse import CODE, Reuse, earlier_fit
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.numbers import as_set, union, within
from lightning_unlearn.store.record_writer import check_name
from lightning_unlearn.store.roles import MERGED

if TYPE_CHECKING:
    from transformers import Trainer

    from lightning_unlearn.integrations.huggingface.sisa.attached import ShardedAttached

REFERENCE_STARTS = "reference_starts"
"""In a model's ``recipe``: the hash of each reference's weights."""


class ShardedTrainerFit:
    """``resumes`` carries on from the recorded start, whatever the model was built with."""

    def __init__(self, attached: ShardedAttached, *, resumes: bool) -> None:
        self._attached, self._trainer, self._name = (
            attached,
            attached.trainer,
            attached.tracker.name,
        )
        self._sharding, findings = attached.sharding, Findings()
        check_name(self._name)
        attached.check(findings)
        findings.settle()
        self._store = store = open_store(self._trainer, attached.folder)
        self._ranks, self._rows = ranks_of(store), SourceRows(self._trainer)
        self._fit_data = fit_data_of(store, attached.tracker.id_columns, self._rows)
        check_rows(self._fit_data, findings)
        findings.settle()
        check_own_loaders(self._trainer)
        self._places = placement(self._fit_data, self._sharding)
        reuse = (
            "interrupted" if resumes and self._sharding.reuse == "nothing" else self._sharding.reuse
        )
        self._earlier = earlier_fit(store, self._name, reuse, KIND)
        asked = {"resume_from_checkpoint=True": resumes, "reuse='unchanged'": reuse == "unchanged"}
        self._asked_by = next((name for name, is_asked in asked.items() if is_asked), None)

    def run(self) -> Any:
        store, fit_data, attached = self._store, self._fit_data, self._attached
        erased, random = Admission()(fit_data), {"global": global_state(), OTHER_RANKS: []}
        origins = self._origins()
        origin = origins.pop(MODEL)
        shards = TrainerShards(
            attached,
            origin.start,
            {name: own.start.state for name, own in origins.items()},
            sharding=self._sharding,
            fit_data=fit_data,
            erased=erased,
            label="",
        )
        parents = {number for own in (origin, *origins.values()) for number in own.parents}
        self._check_parents(parents, shards)
        recipe = describe_set_up(self._rows, fit_data, erased) | {CODE: _code_of(self._trainer)}
        recipe |= describe_shards(shards, origins)
        recipe |= {"start": origin.start.hash, "inherited": origin.inherited}
        restarts, earlier = self._plan(shards, recipe)

        def begin() -> Model:
            model = begin_fit(
                shards,
                attached.tracker,
                KIND,
                recipe=recipe,
                parents=parents,
                random=random,
                restarts=restarts,
                earlier=earlier,
            )
            add_references(store, model, origins)
            return model

        if self._trainer.args.eval_strategy != "no" and self._ranks.is_first:
            warn("Shards are not evaluated. Call trainer.evaluate() for the merged adapter.")
        model = shards.begin(restarts, begin)
        attached.tracker.has_fitted = True
        with marking(shards, model, earlier if any(r.kept for r in restarts) else None):
            shards.train(model, restarts, "Shards")
        whole, weights = shards.contents.record(store, model)
        self._ranks.lead(partial(publish_fit, store, model, weights))
        shards.contents.answer_with(whole)
        return shards.progress.finish()

    def _origins(self) -> dict[str, Origin]:
        store, model, earlier = self._store, model_of(self._trainer), self._earlier
        if earlier and self._asked_by:
            recorded = Start.of(store, earlier).state
            check_architecture(model, recorded, earlier.label)
            swap_in(model, recorded)
        if self._ranks.together:
            # An adapter is often drawn before anything has set a seed.
            own = {n: p.detach().cpu() for n, p in model.named_parameters() if p.requires_grad}
            put_weights(model, self._ranks.lead(lambda: own))
        weights = weights_of(self._trainer)
        return self._ranks.each(lambda: {n: origin_of(store, n, w) for n, w in weights.items()})

    def _check_parents(self, parents: set[int], shards: TrainerShards) -> None:
        lineage = self._store.lineage
        for parent in map(lineage.model, sorted(parents)):
            seen = union(map(lineage.members, lineage.runs(parent)))
            if not len(within(as_set(shards.samples), seen)):
                continue
            if parent.name == self._name:
                raise UnlearnError(
                    f"The model holds trained weights of {parent.label!r}, so each shard would "
                    "inherit the rows of all the others. Build the model anew, or pass "
                    "reuse='unchanged' to take in new rows."
                )
            warn(
                f"Training starts from {parent.label!r}, which has seen some of these rows. A "
                "request for one of them has to rebuild that model, and then all of these shards."
            )

    def _plan(
        self, shards: TrainerShards, recipe: dict[str, Any]
    ) -> tuple[list[Restart], Model | None]:
        """What to train, and the fit that it builds on."""
        plans, lead = Layout.placed(shards, *self._places).plans(), self._ranks.lead
        reuse = self._earlier and _Reuse(shards, self._earlier, self._asked_by)
        if not (reuse and lead(partial(reuse.matches, recipe))):
            return [Restart(plan) for plan in plans], None
        kept = lead(lambda: [restart.kept for restart in reuse.restarts(plans)])
        return [Restart(plan, runs) for plan, runs in zip(plans, kept, strict=True)], self._earlier


class _Reuse(Reuse):
    must_match: ClassVar[dict[str, str]] = {
        "start": "the starting weights",
        REFERENCE_STARTS: "the reference's weights",
        "arguments": "the training arguments",
        SETTINGS: "the Trainer's other settings",
        "sisa": "the sharding",
    }


def describe_shards(shards: TrainerShards, references: dict[str, Origin]) -> dict[str, Any]:
    return {
        "sisa": plain(shards.sharding.shaping),
        MERGED: True,
        LENGTH: asdict(shards.length),
        REFERENCES: {name: own.inherited for name, own in references.items()},
        REFERENCE_STARTS: {name: own.start.hash for name, own in references.items()},
    }


def add_references(store: Store, model: Model, references: dict[str, Origin]) -> None:
    for name, reference in references.items():
        store.recording.add_file(model, to_bytes(reference.start.state), reference_role(name))


def _code_of(trainer: Trainer) -> str:
    """A script is often edited after it was interrupted, and its old stages must then go."""
    parts = [trainer, *stateful_objects(trainer), *model_of(trainer).modules()]
    kinds = dict.fromkeys(kind for part in parts for kind in type(part).__mro__ if is_users(kind))
    functions = [*parts, *(value for kind in kinds for value in vars(kind).values())]
    sources = []
    for function in filter(inspect.isfunction, functions):
        with suppress(OSError):
            sources.append(inspect.getsource(function))
    return digest_of(sources)
