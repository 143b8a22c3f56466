"""What each shard holds, and how the shards make one model."""

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, ClassVar

from torch import nn

from lightning_unlearn._learners.bound_module import bind
from lightning_unlearn._learners.learner import Builder
from lightning_unlearn._lightning.module_copies import built_by, copy_of
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._runtime.randomness import isolated
from lightning_unlearn._runtime.ranks import ranks_of
from lightning_unlearn._weights.hashes import combine_digests, digests_of
from lightning_unlearn._weights.state_files import to_bytes
from lightning_unlearn._weights.stored import (
    Start,
    as_ensemble,
    put_weights,
    read_file,
    shards_of,
    sight,
    state_of,
    weights_file,
)
from lightning_unlearn._weights.taint import STATE_KEYS
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.sisa.ensemble import Aggregate, ShardEnsemble
from lightning_unlearn.sisa.plan import Sharding
from lightning_unlearn.sisa.restarts import stages_by_shard
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.roles import member_role


@dataclass
class ShardContents:
    """Each shard is a model of its own, and together they are an ensemble.

    Attributes:
        one_pass: A shard reads each row once, and is never validated.
        template: The user's module, unbound. It is copied and never trained.
    """

    one_pass: ClassVar[bool] = False

    template: Any
    start: Start
    aggregate: Aggregate
    factory: Builder | None

    @staticmethod
    def check(sharding: Sharding, findings: Findings) -> None:
        """Refuse the settings that these shards cannot honour."""

    @staticmethod
    def clear(template: Any) -> None:
        """Rid the template of what an earlier fit left in it."""

    def shared_parameters(self) -> Collection[str]:
        """Those that a stage need not copy. Any module might unfreeze one as it trains."""
        return ()

    def for_stage(self, module: Any) -> Any:
        return module

    def stage_options(self, *, is_last: bool) -> dict[str, Any]:
        """For the child Trainer of a stage."""
        # Stopping early can cut short only the last stage, or later slices would go untrained.
        return {"leave_out": () if is_last else classes("callbacks.EarlyStopping")}

    def stage_result(self, module: Any, checkpoint: dict[str, Any] | None) -> tuple[bytes, str]:
        """The file of a stage, and the hash of its weights. A last stage has no checkpoint."""
        if checkpoint is None:
            state = state_of(module)
            digests = digests_of(state)
            return weights_file(state, self.start, digests), combine_digests(digests)
        by_key = {key: digests_of(checkpoint[key]) for key in STATE_KEYS if key in checkpoint}
        changes = {key: self.start.changed(checkpoint[key], by_key[key]) for key in by_key}
        return to_bytes(checkpoint | changes), combine_digests(by_key["state_dict"])

    def stored(
        self, store: Store, model: Model, left_out: Collection[int] = ()
    ) -> Iterable[tuple[int, Any]]:
        """Each shard with what its training changed."""
        shards = (shard for shard in shards_of(model) if shard not in left_out)
        return ((shard, read_file(store, model, member_role(shard))) for shard in shards)

    def apart(self) -> "ShardContents":
        """Contents whose ``assemble`` leaves the user's module without the result."""
        return self

    def assemble(self, parts: Iterable[tuple[int, Any]]) -> nn.Module:
        """The whole model. A part may also be a finished member."""
        put_weights(self.template, self.start.state)
        members = {
            shard: part if isinstance(part, nn.Module) else self._member(part)
            for shard, part in parts
        }
        shards = sorted(members)
        return ShardEnsemble([members[shard] for shard in shards], self.aggregate, shards).eval()

    def answer_with(self, whole: nn.Module) -> nn.Module:
        """Make the user's module answer as ``whole``, and return that."""
        bind(self.template, whole)
        return whole

    def record(self, store: Store, model: Model, previous: Any = None) -> tuple[nn.Module, str]:
        """The model that the stored shards make, and its weights hash, now recognisable.

        Members of the ensemble ``previous`` are taken over where they have the recorded weights.
        """
        ranks, by_shard = ranks_of(store), stages_by_shard(store, model)
        at_hand, known = {}, {}
        pairs = zip(previous.shards, previous.members, strict=True) if previous else ()
        for shard, member in pairs:
            own = digests_of(member.state_dict())
            if shard in by_shard and combine_digests(own) == by_shard[shard][-1].weights:
                at_hand[shard], known[shard] = member, own
        whole = ranks.each(
            lambda: self.assemble(chain(at_hand.items(), self.stored(store, model, at_hand)))
        )
        return whole, ranks.lead(lambda: self._sight(store, model, whole, known))

    def _member(self, changed: Mapping[str, Any]) -> nn.Module:
        member: nn.Module
        if self.factory:
            with isolated():
                member = built_by(self.factory, self.template)
            put_weights(member, self.start.state)
        else:
            # Frozen parameters are held once.
            frozen = [n for n, p in self.template.named_parameters() if not p.requires_grad]
            member = copy_of(self.template, sharing=set(frozen) - changed.keys())
        put_weights(member, changed)
        return member

    def _sight(
        self, store: Store, model: Model, ensemble: Any, known: Mapping[int, dict[str, str]]
    ) -> str:
        states: list[dict[str, Any]] = [member.state_dict() for member in ensemble.members]
        digests = [
            known.get(shard) or digests_of(state)
            for shard, state in zip(ensemble.shards, states, strict=True)
        ]
        each_start = Start()
        each_start.digests = as_ensemble([self.start.digests] * len(states))
        return sight(
            store, model, as_ensemble(states), each_start, as_ensemble(digests), final=True
        )
