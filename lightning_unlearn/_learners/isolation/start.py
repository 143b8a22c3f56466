"""Whether a newly built module is the start that the recorded script has without the rows."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor

from lightning_unlearn._learners.job import Job
from lightning_unlearn._learners.random_state import recorded_random
from lightning_unlearn._runtime.draws import draws_since_seeding, moved, seed_of
from lightning_unlearn._runtime.randomness import owned_generators, states_of
from lightning_unlearn._weights.hashes import State, digest_of, digests_of
from lightning_unlearn._weights.module_state import changed_constants
from lightning_unlearn._weights.split.internals import unwrapped_name
from lightning_unlearn._weights.split.tensors import SplitTensor, whole
from lightning_unlearn._weights.stored import Start, is_distinctive, read_file, state_of
from lightning_unlearn._weights.taint import sources_of
from lightning_unlearn.store.roles import RANDOM, WEIGHTS

Draws = Literal["equal", "fewer", "other"]

# Cosines. Dropping a few rows barely turns a tensor, and two random draws are near 0.
_RELATED = 0.5
_ALONG_TRAINING = 0.3
# The share of the way to the trained weights from which a module counts as trained. A recipe is
# the script itself, so it is doubted later.
_TRAINED, _TRAINED_IN_A_RECIPE = 0.2, 0.5
# torch fills a normal tensor sixteen numbers at a time.
_ROUNDING = 32


@dataclass
class StartComparison:
    """``repeated``: the script ran again under its seed, so what differs comes from the data."""

    differing: list[str]
    repeated: bool
    is_trained: bool = False


def compare_start(job: Job, start: Start) -> StartComparison:
    given = _as_recorded(state_of(job.module), start.state)
    digests = digests_of(given)
    changed = sorted(
        name
        for name in given.keys() | start.state.keys()
        if name not in given or digests[name] != start.digests.get(name)
    )
    # The first release did not describe the module of a transformers.Trainer.
    described = job.record.recipe.get("module")
    constants = changed_constants(job.store, job.module, described) if described else []
    if not changed:
        return StartComparison(constants, repeated=True)
    learned = _learned(job)
    is_trained = _is_trained(job, given, start.state, changed, learned)
    repeated = not is_trained and _is_repeated(job, given, start.state, changed, learned)
    return StartComparison([*changed, *constants], repeated, is_trained)


def compare_draws(job: Job, generators: Iterable[str]) -> Draws:
    """Where these generators stand, against where the recorded fit found them.

    ``"fewer"``: under the same seed they have drawn less, by about the share of the rows that is
    gone, as after ``randperm(len(rows))``. Any other difference may be the caller's own draws.
    """
    if RANDOM not in job.record.files:
        return "other"
    then, now = recorded_random(job.store, job.record)["global"], job.random["global"]
    if not (differing := [name for name in moved(then, now) if name in generators]):
        return "equal"
    return "fewer" if all(_has_drawn_fewer(job, name, then, now) for name in differing) else "other"


def compare_loader_draws(job: Job) -> Draws:
    """The same for the generators that the training loaders own."""
    outcome: Draws = "equal"
    recorded = recorded_random(job.store, job.record).get("train", ())
    for loader, then in zip(job.fit_data.train, recorded, strict=False):
        now = states_of(owned_generators(loader))
        if len(then) != len(now):
            return "other"
        for (_, old), (_, new) in zip(then, now, strict=True):
            if digest_of(old) != digest_of(new):
                is_torch = isinstance(old, Tensor) and isinstance(new, Tensor)
                if not (
                    is_torch and _has_drawn_fewer(job, "torch", {"torch": old}, {"torch": new})
                ):
                    return "other"
                outcome = "fewer"
    return outcome


def _has_drawn_fewer(job: Job, name: str, then: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    rows = job.record.recipe["rows"]["count"]
    gone = rows - len(job.fit_data.catalogue.rows)
    before = gone > 0 and seed_of(then) == seed_of(now) and draws_since_seeding(name, then)
    if not before or (after := draws_since_seeding(name, now, before)) is None:
        return False
    return bool(gone <= before - after <= 2 * before * gone / rows + _ROUNDING)


def _is_trained(
    job: Job, given: State, recorded: State, changed: list[str], learned: State
) -> bool:
    """Trained weights may be passed only for their architecture, and must not become the start."""
    sources = sources_of(job.store, {name: given[name] for name in changed if name in given})
    if any(job.store.lineage.model(s.model).name == job.record.name for s in sources.values()):
        return True
    if _has_untrained_parameter(job, recorded, changed, learned):
        return False
    names = [
        n for n in _comparable(given, recorded, changed) if _same_shape(learned.get(n), given[n])
    ]
    along, moved_by, trained_by = _products(
        (whole(given[name]) - recorded[name], learned[name] - recorded[name]) for name in names
    )
    share = _TRAINED_IN_A_RECIPE if job.tracker.recipe else _TRAINED
    return along > max(_ALONG_TRAINING * (moved_by * trained_by) ** 0.5, share * trained_by)


def _is_repeated(
    job: Job, given: State, recorded: State, changed: list[str], learned: State
) -> bool:
    if given.keys() != recorded.keys() or sources_of(job.store, {n: given[n] for n in changed}):
        return False
    redrawn = sum(
        given[name].numel()
        for name in _comparable(given, recorded, changed)
        if not _are_related(whole(given[name]), recorded[name])
    )
    if not redrawn and _has_untrained_parameter(job, recorded, changed, learned):
        return True
    if compare_draws(job, ["torch"]) == "other":
        return False
    # A seed that was set after the module was built has not drawn its tensors.
    too_few = draws_since_seeding("torch", job.random["global"], max(redrawn - 1, 0))
    return too_few is None


def _has_untrained_parameter(job: Job, recorded: State, changed: list[str], learned: State) -> bool:
    """A frozen tensor agrees under any seed, so only one that training moves counts."""
    parameters = {unwrapped_name(name) for name, _ in job.module.named_parameters()}
    return any(is_distinctive(recorded.get(n)) for n in (learned.keys() & parameters) - {*changed})


def _learned(job: Job) -> State:
    """The tensors that training changed, in the model or in one of its members."""
    roles = [role for role in job.record.files if role.partition("/")[0] == WEIGHTS]
    learned: State = read_file(job.store, job.record, roles[0]) if roles else {}
    return learned


def _as_recorded(state: State, recorded: Mapping[str, Any]) -> State:
    """A precision plugin converts the weights only when a fit begins."""
    return {
        name: value.to("cpu", recorded[name].dtype)
        if isinstance(value, Tensor | SplitTensor) and isinstance(recorded.get(name), Tensor)
        else value
        for name, value in state.items()
    }


def _same_shape(value: Any, other: Tensor) -> bool:
    return isinstance(value, Tensor | SplitTensor) and value.shape == other.shape


def _comparable(given: State, recorded: State, names: list[str]) -> list[str]:
    return [
        name
        for name in names
        if is_distinctive(recorded.get(name)) and _same_shape(given.get(name), recorded[name])
    ]


def _are_related(one: Tensor, other: Tensor) -> bool:
    between, own, others = _products([(one, other)])
    return bool(between > _RELATED * (own * others) ** 0.5)


def _products(pairs: Iterable[tuple[Tensor, Tensor]]) -> list[float]:
    """For two vectors that are given in parts: their inner product, and each one's square."""
    sums = torch.zeros(3, dtype=torch.float64)
    for pair in pairs:
        one, other = (
            (torch.view_as_real(t) if t.is_complex() else t).double().flatten() for t in pair
        )
        sums += torch.stack([one @ other, one @ one, other @ other]).nan_to_num()
    return sums.tolist()
