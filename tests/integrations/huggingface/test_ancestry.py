"""A parent is recognised after merging, casting and quantising, and a sibling is left alone."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from lightning_unlearn import Store, UnlearnError, load
from lightning_unlearn._weights.ancestry import ancestry_of
from lightning_unlearn._weights.stored import Start, state_of
from lightning_unlearn.integrations.huggingface import save_pretrained
from lightning_unlearn.methods import Retrain
from tests.integrations.huggingface.pipelines import (
    adapted,
    bits,
    loaded,
    plain,
    run,
    small,
    verdicts,
)
from tests.integrations.huggingface.tiny import OTHERS, ROWS

FIRST, LATER = ROWS[:9], ROWS[9:]
KEPT = OTHERS[:6]


def rounded(model, levels=127):
    """As int8 or, with 7 levels, as four bits: one scale a row."""
    for weight in (own.data for own in model.parameters() if own.ndim == 2):
        scale = weight.abs().amax(1, keepdim=True).clamp(min=1e-9) / levels
        weight.copy_((weight / scale).round() * scale)
    return model


class Packed(nn.Module):
    """Two four-bit values a byte, in a layout that the library knows nothing of."""

    def __init__(self, linear):
        super().__init__()
        self.in_features, weight = linear.in_features, linear.weight.data
        self.register_buffer("scale", weight.abs().amax(1, keepdim=True) / 7)
        codes = ((weight / self.scale).round() + 8).to(torch.uint8)
        self.register_buffer("codes", codes[:, ::2] * 16 + codes[:, 1::2])

    def forward(self, inputs):
        codes = torch.stack([self.codes // 16, self.codes % 16], -1).flatten(1)
        return inputs @ ((codes.float() - 8) * self.scale).T


def packed(model):
    for layer in model.model.layers.modules():
        for name, child in layer.named_children():
            if isinstance(child, nn.Linear):
                setattr(layer, name, Packed(child))
    return model


def through_files(model, dtype=torch.float32):
    model.save_pretrained("files")
    return loaded("files", dtype=dtype)


def merged(model):
    model = copy.deepcopy(model)
    return model.merge_and_unload() if hasattr(model, "peft_config") else model


def routes(model):
    """How each recorded model reaches these weights, without the cost of a fit."""
    store, found = Store("store"), {}
    for source in ancestry_of(store, Start(state_of(model)), model).values():
        route = source.route if isinstance(source.route, str) else "repeatable"
        found.setdefault(source.model, set()).add(route)
    return found


@pytest.mark.parametrize("build", [small, adapted])
def test_copies_are_told_from_the_base_and_from_strangers(build):
    parent = run(plain(build(), FIRST, "parent", num_train_epochs=3)).model
    handlings = {
        "repeatable": [lambda m: m, nn.Module.bfloat16, lambda m: m.half().float()],
        "altered": [rounded, lambda m: rounded(m, 7), packed],
    }
    for route, kinds in handlings.items():
        for handle in kinds:
            found = routes(handle(merged(parent)))
            assert found.keys() == {1} and ("altered" in found[1]) == (route == "altered")
            assert routes(handle(small())) == routes(handle(small(seed=1))) == {}


def test_one_rounded_layer_is_enough():
    parent, child = run(plain(small(), FIRST, "parent")).model, small(seed=1)
    child.lm_head.weight.data = rounded(parent).lm_head.weight.data
    assert routes(child) == {1: {"altered"}}


def test_a_tracked_sibling_and_an_adapter_that_starts_nonzero_do_not_confuse_it():
    run(plain(adapted(init_lora_weights="pissa"), FIRST, "one"))
    other = run(plain(adapted(), LATER, "other")).model
    assert routes(small().bfloat16()) == {}
    assert routes(rounded(merged(other))).keys() == {2}


@pytest.mark.parametrize(
    ("build", "handle"),
    [
        (adapted, lambda model: through_files(merged(model))),
        (lambda: adapted(small().bfloat16()), lambda model: through_files(merged(model))),
        (small, lambda model: adapted(through_files(merged(model).bfloat16()))),
    ],
    ids=["merged", "merged-in-16-bits", "cast-under-a-new-adapter"],
)
def test_a_child_of_a_converted_parent_is_rebuilt_to_its_twins_bits(build, handle):
    def script(rows, tracked):
        parent = run(plain(build(), rows, tracked and "parent"))
        torch.manual_seed(0)
        return parent, run(plain(handle(parent.model), LATER, tracked and "child"))

    parent, child = script(FIRST, True)
    assert verdicts() == {"parent": "trained", "child": "inherited"}
    old = handle(parent.model)
    with pytest.raises(UnlearnError, match="Unlearn that parent first"):
        child.unlearn(subjects="ada")
    assert parent.unlearn(subjects="ada").outstanding == ["child"]
    assert child.unlearn(subjects="ada").weights_after == bits(script(KEPT, False)[1])
    assert verdicts() == {"parent": "clean", "child": "clean"}
    with pytest.raises(UnlearnError, match="came from the model 'parent' while it was exposed"):
        plain(old, LATER, "again").train()


def test_a_child_of_a_quantised_parent_needs_the_copy_made_again():
    parent = run(plain(small(), FIRST, "parent"))
    old = rounded(merged(parent.model))
    child = run(plain(copy.deepcopy(old), LATER, "child"))
    parent.unlearn(subjects="ada")
    with pytest.raises(UnlearnError, match=r"quantised.*Make that copy again"):
        child.unlearn(subjects="ada")
    afresh = {"subjects": "ada", "method": Retrain(start="given")}
    with pytest.raises(UnlearnError, match="while it was exposed"):
        plain(old, LATER, "child").unlearn(**afresh)
    result = plain(rounded(merged(parent.model)), LATER, "child").unlearn(**afresh)
    assert result.weights_after == bits(run(plain(rounded(merged(parent.model)), LATER)))
    assert (verdicts()["child"], verdicts("bo-pet")["child"]) == ("clean", "inherited")


def test_a_change_that_rounding_hides_is_unknown_unless_a_note_was_saved():
    parent = run(plain(small(), FIRST, "parent", learning_rate=1e-5))
    parent.save_model("noted")
    assert not hasattr(parent.model.config, "lightning_unlearn")
    with pytest.warns(UserWarning, match="may be an altered copy of the model 'parent'"):
        run(plain(rounded(merged(parent.model).bfloat16().float(), 7), LATER, "bare"))
    run(plain(rounded(loaded("noted").bfloat16().float(), 3), LATER, "noted"))
    assert routes(rounded(merged(parent.model), 5))[1] == {"repeatable", "altered"}
    assert verdicts() == {"parent": "trained", "bare": "unknown", "noted": "inherited"}

    parent.unlearn(subjects="ada")
    given, afresh = rounded(small(), 6), {"subjects": "ada", "method": Retrain(start="given")}
    with pytest.raises(UnlearnError, match=r"cannot tell.*waive=\['starting_state'\]"):
        plain(given, LATER, "bare").unlearn(**afresh)


def test_a_note_speaks_only_where_the_weights_do_not():
    parent = run(plain(small(), FIRST, "parent"))
    parent.save_model("noted")
    scrambled = loaded("noted")
    scrambled.load_state_dict(small(seed=1).state_dict())
    assert routes(scrambled) == {1: {"possible"}}
    scrambled.load_state_dict(small().state_dict())
    assert routes(scrambled) == {}
    parent.unlearn(subjects="ada")
    assert routes(load("store", loaded("noted"), name="parent")) == {2: {"repeatable"}}

    config = json.loads(Path("noted/config.json").read_text())
    ours = config["lightning_unlearn"]
    for note in ["text", ours | {"models": [99, None, [1]]}, ours | {"models": 1}, {"models": [1]}]:
        strange = transformers.LlamaForCausalLM(small(lightning_unlearn=note).config)
        assert routes(strange) == {}


def test_an_adapter_that_merges_otherwise_is_never_clean():
    parent = run(plain(adapted(use_dora=True), FIRST, "parent")).model
    assert routes(merged(parent)) == {1: {"possible"}}
    assert routes(small()) == routes(small().bfloat16()) == {}
    save_pretrained(parent, "saved", store="store")
    assert "possible" not in routes(rounded(loaded("saved")))[1]


def test_a_checkpoint_or_a_blend_is_never_clean():
    saving = {"save_strategy": "steps", "save_steps": 1, "num_train_epochs": 4}
    parent, blend = run(plain(small(), FIRST, "parent", **saving)).model, small()
    for own, theirs in zip(blend.parameters(), parent.parameters(), strict=True):
        own.data.lerp_(theirs.data, 0.1)
    early = small()
    early.load_state_dict(loaded("out/checkpoint-1", dtype=torch.bfloat16).state_dict())
    assert routes(early).keys() == routes(blend).keys() == {1}


def test_a_merged_save_belongs_to_the_child_as_well_as_to_its_parent():
    parent = run(plain(small(), FIRST, "parent")).model
    child = run(plain(adapted(parent), LATER, "child"))
    save_pretrained(child.model, "saved", store="store")
    child.unlearn(subjects="flo")
    with pytest.raises(UnlearnError, match="came from the model 'child'"):
        plain(loaded("saved"), FIRST, "next").train()
