"""Every method on every kind of model ends done and usable, missed and unchanged, or refused."""

import copy
import dataclasses

import pytest

from lightning_unlearn import UnlearnError, weights_hash
from lightning_unlearn.methods import GuidedMethod, ShrinkRepair, built_in_methods
from tests.methods.kinds import KINDS, trained

METHODS = [method for method in built_in_methods() if isinstance(method, GuidedMethod)]
BRIEFLY = {"max_steps": 8, "iterations": 4, "min_steps": 60}


def ending(method, kind):
    model, before = copy.deepcopy(kind.model), weights_hash(kind.model)
    try:
        outcome = method.run(kind.context(model))
    except UnlearnError:
        outcome = None
    if outcome is None or not outcome.met:
        assert weights_hash(model) == before, method
        assert outcome is None or outcome.notes, method
        return "missed" if outcome else "refused"
    assert kind.forget_loss(model) > 1.05 * kind.forget_loss(kind.model), method
    assert kind.on_test(model) >= kind.on_test(kind.model) - 0.15, method
    return "done"


def endings(name, settings):
    def adjusted(method):
        return dataclasses.replace(
            method, **{k: v for k, v in settings.items() if hasattr(method, k)}
        )

    return {method.name: ending(adjusted(method), trained(name)) for method in METHODS}


@pytest.mark.slow
@pytest.mark.parametrize("name", KINDS)
def test_with_few_steps(name):
    ends = endings(name, BRIEFLY)
    assert "done" in ends.values()
    assert "refused" not in [ends[each] for each in ("shrink_repair", "orthograd", "influence")]
    has_classes = name in ("classes", "rare_class", "sparse_and_checkpointed")
    assert {ends[each] == "refused" for each in ("scrub", "gdr_gma", "duck", "scar")} == {
        not has_classes
    }
    assert (ends["npo"] == "refused") == (name != "transformer")


@pytest.mark.parametrize("name", ["embeddings", "rare_class"])
def test_a_repair_that_overfits_a_small_retain_set_is_tried_again_briefly(name):
    assert ending(ShrinkRepair(), trained(name)) == "done"


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", KINDS)
def test_at_the_defaults(name):
    assert endings(name, {})["shrink_repair"] == "done"
