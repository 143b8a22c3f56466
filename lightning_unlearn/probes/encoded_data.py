"""A probe's data on its way into a version: describing it, and storing its features."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._learners.fit_start import UNCHECKED, describe_set_up
from lightning_unlearn._lightning.settings import describe_machine
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import combine_digests, digest_of, weights_hash
from lightning_unlearn._weights.module_state import constant_digests, keyed
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.probes.feature_pass import FeaturePass
from lightning_unlearn.probes.feature_table import FeatureTable
from lightning_unlearn.probes.head_fit import (
    HEAD_START,
    PROBE,
    HeadFit,
    TableRows,
    encoder_hash,
    head_part,
)
from lightning_unlearn.probes.offered_rows import kept_rows
from lightning_unlearn.probes.row_encoder import batch_size_for
from lightning_unlearn.store import Erased, Model, Store
from lightning_unlearn.store.numbers import Numbers, contains
from lightning_unlearn.store.roles import MERGED, START


@dataclass
class EncodedData:
    head: HeadFit
    fit_data: FitData
    erased: Erased

    def require_usable(self) -> None:
        for obstacle in self.head.obstacles(self.fit_data.train):
            raise UnlearnError(
                f"A {type(self.head.probe).__name__} encodes each row once and keeps it, but "
                f"{obstacle}."
            )
        self.head.describe_batches(self.fit_data)

    def describe(self, start: Start, seed: int) -> dict[str, Any]:
        """For the version's ``recipe``."""
        head, fit_data = self.head, self.fit_data
        recipe = describe_set_up(head.trainer, fit_data, self.erased, sharded=True)
        own = {"head": head.name, "settings": head.settings(), "seed": seed % 2**32}
        own |= {"batches": head.describe_batches(fit_data), "encoding": self.encoding(start)}
        is_unchecked = recipe[UNCHECKED] and len(head.loaders(fit_data)) > 1
        return recipe | {PROBE: own, MERGED: head.is_solved, UNCHECKED: is_unchecked}

    def encoding(self, start: Start) -> dict[str, Any]:
        """All that is known to decide the bits of a row's features."""
        trainer, probe = self.head.trainer, self.head.probe
        machine = describe_machine(trainer.strategy.root_device)
        constants = {"constants": combine_digests(constant_digests(probe.encoder))}
        return keyed(self.fit_data.store, constants) | {
            "encoder": encoder_hash(start.digests),
            "batch": batch_size_for(trainer, probe),
            "precision": trainer.precision,
            "threads": machine["threads"],
            "machine": digest_of(machine | {"lightning_unlearn": None})[:12],
        }

    def rows(self) -> TableRows:
        loaders = self.head.loaders(self.fit_data).items()
        return {name: kept_rows(self.fit_data, own, self.erased)[1] for name, own in loaders}

    def passes(self, only: Numbers | None = None) -> dict[str, FeaturePass]:
        head, passes = self.head, {}
        for name, loader in head.loaders(self.fit_data).items():
            indices, samples = kept_rows(self.fit_data, loader, self.erased)
            wanted = np.ones(len(samples), bool) if only is None else contains(only, samples)
            passes[name] = FeaturePass(
                head.trainer, head.probe, self.fit_data, loader, indices[wanted], samples[wanted]
            )
        return passes

    def store_features(
        self, store: Store, model: Model, earlier: list[Model], only: Numbers | None = None
    ) -> None:
        """Give ``model`` its tables. Unchanged rows take their features from ``earlier`` ones."""
        for name, own in self.passes(only).items():
            known = [FeatureTable(self.fit_data.store, other, name) for other in earlier]
            own.write(FeatureTable(store, model, name), known, ranks_of(store))
        if weights_hash(self.head.probe.encoder) != model.recipe[PROBE]["encoding"]["encoder"]:
            raise UnlearnError(
                "The encoder's weights or buffers changed while it encoded, so one row could shape "
                "the features of another. Have it keep no state in evaluation mode."
            )


def encoded_alike(store: Store, model: Model) -> list[Model]:
    """The latest other versions of its name whose features it can reuse, oldest first."""
    own = model.recipe[PROBE]["encoding"]
    return [
        other
        for other in store.lineage.live()
        if other.name == model.name
        and other is not model
        and other.recipe.get(PROBE, {}).get("encoding") == own
    ][-3:]


def save_start(store: Store, model: Model, start: Start) -> None:
    store.recording.add_file(model, to_bytes(start.state), START)
    store.recording.add_file(model, to_bytes(head_part(start.state)), HEAD_START)
