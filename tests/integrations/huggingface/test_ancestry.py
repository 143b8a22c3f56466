"""A parent is recognised after merging, casting and quantising, and a sibling is left alone."""

import copy
import json
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn

from lightning_unlearn import LineageCallback, SISACallback, Store, UnlearnError, load, weights_hash
from lightning_unlearn._weights.ancestry import ancestry_of
from lightning_unlearn._weights.sketches import unpack_changes
from lightning_unlearn._weights.stored import Start, state_of
from lightning_unlearn.integrations.huggingface import save_pretrained
from lightning_unlearn.methods import Retrain
from tests.integrations.huggingface import tiny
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


def test_an_adapter_on_a_quantised_base_is_found_in_a_merge_with_the_unquantised_one():
    model = adapted()
    for layer in [own for own in model.modules() if hasattr(own, "base_layer")]:
        layer.base_layer = Packed(layer.base_layer)
    run(plain(model, FIRST, "parent", num_train_epochs=6))
    served = adapted()
    served.load_state_dict(model.state_dict(), strict=False)
    assert (routes(merged(served)), routes(small())) == ({1: {"altered"}}, {})


def test_a_quantised_layer_that_cannot_run_is_unknown(monkeypatch):
    run(plain(adapted(), FIRST, "parent"))
    monkeypatch.delattr(Packed, "forward")
    assert routes(packed(small())) == {1: {"possible"}}


def test_one_rounded_layer_is_enough():
    parent, child = run(plain(small(), FIRST, "parent")).model, small(seed=1)
    child.lm_head.weight.data = rounded(parent).lm_head.weight.data
    assert routes(child) == {1: {"altered"}}


def test_embeddings_that_gained_tokens_cannot_be_renewed():
    parent = run(plain(small(), FIRST, "parent"))
    grown = copy.deepcopy(parent.model)
    grown.resize_token_embeddings(len(tiny.WORDS) + 2, mean_resizing=False)
    child = run(plain(grown, LATER, "child"))
    parent.unlearn(subjects="ada")
    with pytest.raises(UnlearnError, match=r"embed_tokens.*Make that copy again"):
        child.unlearn(subjects="ada")


def test_a_merge_that_16_bits_mostly_round_away_is_still_found():
    def base():
        return small(hidden_size=128, num_hidden_layers=4).bfloat16()

    parent = run(plain(adapted(base()), FIRST, "parent", learning_rate=2e-5)).model
    kept = [a == b for a, b in zip(merged(parent).parameters(), base().parameters(), strict=True)]
    assert 0.9 < torch.cat([own.flatten() for own in kept]).float().mean() < 1
    assert (routes(merged(parent)), routes(base().half())) == ({1: {"repeatable"}}, {})


def test_a_start_that_other_data_moved_is_no_copy():
    run(plain(small(), FIRST, "parent", learning_rate=1e-4))
    moved = small()
    moved.lm_head.weight.data += 0.01 * torch.randn_like(moved.lm_head.weight)
    assert routes(moved) == {}


def test_a_sketch_holds_little_of_a_tensor():
    run(plain(small(), FIRST, "parent"))
    store, state = Store("store"), small().state_dict()
    changes = unpack_changes(store.journal.ledger.get(store.records.sightings[-1].sketches))
    assert {own.name for own in changes} == {n for n in state if state[n].numel() >= 64}
    assert all(len(own.after) <= min(state[own.name].numel() / 8, 64) for own in changes)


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


@pytest.mark.parametrize("shards", [None, 2])
def test_lightning_recognises_a_merged_model_or_member(shards):
    def fit(tuned, rows, callback):
        tiny.trainer(callback).fit(tuned, tuned.loader(rows, 3))
        return tuned

    own = {"name": "parent", "ids": "id"}
    callback = SISACallback("store", shards=2, **own) if shards else LineageCallback("store", **own)
    fit(tiny.module(4, small()), FIRST, callback)
    parent = load("store", tiny.module(4, small()), name="parent")
    start = merged((parent.members[0] if shards else parent).model).half().float()
    fit(tiny.module(2, start), LATER, LineageCallback("store", name="child", ids="id"))
    assert verdicts() == {"parent": "trained", "child": "inherited"}


def test_lightning_rebuilds_the_child_of_a_cast_parent_to_its_twins_bits():
    def fit(model, rows, name):
        tuned = tiny.module(model=model)
        fitted = tiny.trainer(*[LineageCallback("store", name=name, ids="id")] if name else [])
        fitted.fit(tuned, tuned.loader(rows, 3))
        return fitted, tuned

    def script(rows, tracked):
        parent, tuned = fit(small(), rows, tracked and "parent")
        return parent, *fit(merged(tuned.model).bfloat16().float(), LATER, tracked and "child")

    parent, child, _ = script(FIRST, True)
    parent.unlearn("ada-home")
    assert child.unlearn("ada-home").weights_after == weights_hash(script(FIRST[1:], False)[2])
