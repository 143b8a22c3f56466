"""Writing models and runs into the journal."""

from collections.abc import Mapping, Sequence
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.numbers import Numbers, as_set, pack_batches, union, within, without
from lightning_unlearn.store.records import INPUTS, Model, RunRecord, Use
from lightning_unlearn.store.sightings import doubt_about_start


def check_name(name: object) -> None:
    if not isinstance(name, str) or not name.strip() or "@" in name:
        raise UnlearnError(
            f"{name!r} cannot name a new model. Give some text without '@', which marks a name's "
            "earlier fits."
        )


class RecordWriter:
    def __init__(self, journal: Journal, lineage: Lineage) -> None:
        self._journal, self._lineage = journal, lineage

    def begin_model(
        self,
        name: str,
        kind: str,
        *,
        recipe: Mapping[str, Any],
        parents: Sequence[int] = (),
        runs: Sequence[int] = (),
        files: Mapping[str, str] | None = None,
        replaces: Model | None = None,
        request: int | None = None,
        forgotten: Numbers | None = None,
        gap: str | None = None,
    ) -> Model:
        """Start a version. ``recipe`` holds whatever is needed to train it again.

        A fit's version is traceable at once. A request's is a draft until it is published.
        """
        check_name(name)
        journal = self._journal
        with journal.transaction():
            models = journal.records.models
            fits = [m.fit for m in models.values() if m.name == name and m.state != "dropped"]
            number = len(models) + 1
            journal.append(
                "model.begun",
                id=number,
                name=name,
                kind=kind,
                fit=replaces.fit if replaces else max(fits, default=0) + 1,
                state="draft" if request else "unfinished",
                recipe=dict(recipe),
                runs=list(runs),
                parents=sorted(set(parents)),
                files=dict(files or {}),
                replaces=replaces.id if replaces else None,
                request=request,
                forgotten=self._put(forgotten) if forgotten is not None else None,
                gap=gap or doubt_about_start(recipe),
            )
        return journal.records.models[number]

    def begin_treated(self, old: Model, request: int, samples: Numbers) -> Model:
        """A draft with all of ``old``'s history, in which a method has also treated ``samples``."""
        return self.begin_model(
            old.name,
            old.kind,
            recipe=old.recipe,
            parents=old.parents,
            runs=old.runs,
            files=old.files,
            replaces=old,
            request=request,
            forgotten=union([self._journal.set(old.forgotten), samples]),
            gap=old.gap,
        )

    def amend_model(self, model: Model, **changes: Any) -> None:
        """Add to its ``recipe`` or ``parents``, or set its ``gap``."""
        self._journal.append("model.amended", model=model.id, **changes)

    def add_file(self, model: Model, data: bytes, *roles: str) -> str:
        with self._journal.transaction():
            digest = self._journal.objects.put(data)
            self.set_files(model, dict.fromkeys(roles, digest))
        return digest

    def set_files(self, model: Model, files: Mapping[str, str | None]) -> None:
        """Point roles at files that the store has. None gives a role up."""
        self._journal.append("files.set", model=model.id, files=dict(files))

    def publish(self, model: Model, weights: str) -> None:
        self._journal.append("model.published", model=model.id, weights=weights)

    def drop(self, model: Model) -> None:
        """Give up a version whose weights were never put to use."""
        self._journal.append("model.ended", model=model.id, state="dropped")

    def begin_run(
        self,
        model: Model,
        *,
        members: Numbers | None,
        val_members: Numbers | None = None,
        shard: int | None = None,
        slice: int | None = None,
        plan: str | None = None,
    ) -> RunRecord:
        """``plan`` commits to the run's batches before it starts."""
        journal = self._journal
        with journal.transaction():
            number = len(journal.records.runs) + 1
            journal.append(
                "run.begun",
                id=number,
                model=model.id,
                shard=shard,
                slice=slice,
                members=self._put(members),
                val_members=self._put(val_members),
                plan=plan,
            )
        return journal.records.runs[number]

    def amend_run(
        self, run: RunRecord, *, members: Numbers | None, val_members: Numbers | None
    ) -> None:
        """Set the samples on offer, where loaders are rebuilt during a run."""
        with self._journal.transaction():
            blobs = {"members": self._put(members), "val_members": self._put(val_members)}
            self._journal.append("run.amended", run=run.id, **blobs)

    def add_visits(self, run: RunRecord, use: Use, epoch: int, batches: Sequence[Numbers]) -> None:
        with self._journal.transaction():
            blob = self._journal.ledger.put(pack_batches(batches))
            count = sum(map(len, batches))
            self._journal.append(
                "run.visited", run=run.id, use=use, epoch=epoch, blob=blob, count=count
            )

    def add_reads(self, run: RunRecord, samples: Numbers) -> None:
        """Record that these samples reached the run outside its batches. It may be finished.

        Where a recipe has said what the model was given, no other sample can have.
        """
        model = self._lineage.model(run.model)
        if INPUTS in model.recipe:
            given = self._lineage.inputs(model)
            samples = within(samples, union([given, self._lineage.members(run)]))
        if len(without(as_set(samples), self._lineage.read(run))):
            with self._journal.transaction():
                self._journal.append("run.read", run=run.id, blob=self._put(samples))

    def mark_steered(self, run: RunRecord) -> None:
        """Validation has a say in this run's weights."""
        if not run.steered:
            self._journal.append("run.amended", run=run.id, steered=True)

    def finish_run(
        self,
        run: RunRecord,
        *,
        weights: str | None = None,
        checkpoint: str | None = None,
        **facts: Any,
    ) -> None:
        """Declare that every batch of the run is recorded."""
        with self._journal.transaction():
            self._journal.append(
                "run.amended",
                run=run.id,
                finished=True,
                trained=self._journal.put_set(self._lineage.used(run)),
                validated=self._journal.put_set(self._lineage.used(run, "validate")),
                weights=weights,
                checkpoint=checkpoint,
                **facts,
            )

    def _put(self, numbers: Numbers | None) -> str | None:
        return None if numbers is None else self._journal.put_set(as_set(numbers))
