"""HFSISACallback in the real transformers.Trainer and TRL's."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset
from safetensors.torch import load_file

from lightning_unlearn import Recipe, Setup, Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn._weights.stored import copied
from lightning_unlearn.integrations.huggingface import (
    CausalLMTask,
    HFSISACallback,
    load_ensemble,
)
from lightning_unlearn.integrations.huggingface.sisa.merging import merged
from lightning_unlearn.integrations.huggingface.sisa.redo import AdapterRedo
from lightning_unlearn.methods import NPO
from lightning_unlearn.sisa import step_check
from tests.integrations.huggingface.helpdesk import (
    ROWS,
    SETTINGS,
    TOKENIZER,
    adapted,
    base,
    encoded,
    kept,
    lineage,
    plain,
    sft,
    shards,
    trained,
    weights,
    without,
)
from tests.integrations.huggingface.test_recipes import weighted

pytestmark = pytest.mark.filterwarnings("ignore:Leaving . erased")
PROMPT = torch.tensor([[3, 4, 5]])


def by_id(store="store", **options):
    return shards(store, subjects=None, **options)


class Watch(transformers.TrainerCallback):
    """On the class, since a callback's attributes are reset for each stage."""

    rates, adapters = [], []

    def __init__(self):
        Watch.rates.clear()
        Watch.adapters.clear()

    def on_step_begin(self, args, state, control, lr_scheduler, **kwargs):
        Watch.rates.append(lr_scheduler.get_last_lr()[0])

    def on_train_end(self, args, state, control, model, **kwargs):
        own = peft.get_peft_model_state_dict(model)
        Watch.adapters.append({name: value.clone() for name, value in own.items()})


def test_a_packed_request_gives_the_twin_as_one_stock_adapter_and_replays():
    options = {"packing": True, "num_train_epochs": 2}
    trainer = trained(sft(ROWS, shards(slices=2), **options))
    trainer.save_model("before")
    result = trainer.unlearn(subjects="ada")
    twin = trained(sft(without("ada")[::-1], shards("twin", slices=2), **options))
    assert (result.method, result.guarantee, len(result.shards)) == ("sisa", "exact", 1)
    assert 0 < result.samples_retrained < result.samples_full / 2
    assert result.weights_after == weights_hash(trainer.model) == weights_hash(twin.model)
    assert Path("before/adapter_model.safetensors").resolve() in result.leftovers
    assert {e.verdict for e in Store("store").trace(["t0", "t6"])} == {"clean"}
    assert verify(result, trainer=trainer, require=["replay", "commitment", "weights"]).ok

    trainer.save_model("after")
    served = peft.PeftModel.from_pretrained(base(), "after")
    assert weights_hash(served) == weights_hash(load("store", adapted())) == result.weights_after
    assert served.generate(PROMPT, max_new_tokens=2, min_new_tokens=2).shape == (1, 5)
    with pytest.raises(UnlearnError, match="exposed to 4 erased"):
        old = peft.PeftModel.from_pretrained(base(), "before", is_trainable=True)
        plain(ROWS, shards(name="next"), model=old).train()


def test_the_adapter_is_nearest_to_the_mean_of_members_that_each_read_only_their_own_rows():
    model, read = adapted(), []
    embedding = model.get_input_embeddings()
    hook = embedding.register_forward_pre_hook(
        lambda _, given: read.extend((len(Watch.adapters), row[2]) for row in given[0].tolist())
    )
    trainer = plain(ROWS, shards(), Watch(), model=model, logging_steps=1)
    with pytest.warns(UserWarning, match="Training changed"):
        output = trainer.train()
    hook.remove()
    assert len(read) == len(ROWS) and len(set(read)) == 6, "Each person is in one shard."
    trainer.save_model("adapter")
    saved = load_file("adapter/adapter_model.safetensors")
    for down, up in ((n, n.replace("_A", "_B")) for n in saved if "lora_A" in n):
        u, s, v = torch.linalg.svd(torch.stack([a[up] @ a[down] for a in Watch.adapters]).mean(0))
        torch.testing.assert_close(saved[up] @ saved[down], u[:, :2] * s[:2] @ v[:2])
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    assert output.global_step == len(losses) == len(Watch.rates)
    assert output.training_loss == pytest.approx(sum(losses) / len(losses), rel=1e-3)

    ensemble = load_ensemble("store", adapted())
    for member, own in zip(ensemble.members, Watch.adapters, strict=True):
        torch.testing.assert_close(peft.get_peft_model_state_dict(member), own)
    assert len({id(m.get_input_embeddings().weight) for m in ensemble.members}) == 1
    assert ensemble.generate(PROMPT, max_new_tokens=1).shape == (1, 4)


@pytest.mark.filterwarnings("ignore:Training changed")
@pytest.mark.parametrize(
    ("settings", "steps"), [({"num_train_epochs": 1}, 24), ({"max_steps": 12}, 12)]
)
def test_one_schedule_and_one_optimiser_run_through_a_shards_slices(settings, steps):
    class Moments(transformers.TrainerCallback):
        def on_train_end(self, args, state, control, optimizer, **kwargs):
            counts.append(int(next(iter(optimizer.state.values()))["step"]))

    counts, risk = [], [n / 24 for n in range(24)]
    callback = by_id(shards=1, slices=2, erasure_risk=risk)
    trained(plain(ROWS, callback, Watch(), Moments(), per_device_train_batch_size=1, **settings))
    assert Watch.rates == pytest.approx([0.02 * (1 - n / steps) for n in range(steps)])
    assert counts[-1] == steps


def test_later_requests_with_new_objects_are_checked_and_may_empty_a_slice():
    def build(store, *erased):
        rows = [row | {"risk": float(row["id"] == "t1")} for row in without(*erased)]
        return plain(rows, by_id(store, shards=2, slices=2, erasure_risk="risk"))

    trained(build("store"))
    first = build("store", "t1").unlearn("t1")
    assert (first.isolation, first.samples_retrained) == ("checked", 0)
    second = build("store", "t1", "t2").unlearn("t2")
    assert (second.isolation, len(second.shards)) == ("checked", 1)
    assert second.weights_after == weights(build("twin", "t1", "t2"))
    assert verify(second, trainer=build("store", "t1", "t2"), require=["replay", "start"]).ok
    edited = [row | {"text": "no idea", "risk": 0} for row in without("t1", "t2")]
    other = plain(edited, by_id(shards=2, slices=2, erasure_risk="risk"))
    assert not verify(second, trainer=other).ok


def test_a_statistic_of_all_rows_is_found_and_every_shard_is_trained_again():
    def function(run):
        rows = kept(run)
        return Setup(plain(rows, shards(run.store), kind=weighted(rows)))

    recipe = Recipe(function, "store")
    with pytest.warns(UserWarning, match="Every request will then train all shards"):
        recipe.fit()
    result, rows = recipe.unlearn("t1"), without("t1")
    assert result.weights_after == weights(plain(rows, shards("twin"), kind=weighted(rows)))
    assert (result.isolation, result.samples_retrained) == ("checked", len(rows))
    assert "of shard" in " ".join(recipe.check().findings)


def test_a_long_shard_is_checked_by_its_first_steps(monkeypatch):
    def build(rows):
        kind = weighted(rows if leaks else ROWS[:2])
        return plain(rows, by_id(shards=2), kind=kind, per_device_train_batch_size=2)

    monkeypatch.setattr(step_check, "_SHORT_SHARD", 0)
    # Such a value may also be out of sight, as in a file.
    monkeypatch.setattr(AdapterRedo, "changed_outside", lambda self: [])
    leaks = False
    trained(build(ROWS))
    plan = build(without("t1")).unlearn("t1", dry_run=True)
    assert (plan.isolation, len(plan.shards), plan.compared["steps"]) == ("checked", 1, 4)
    leaks = True
    assert len(build(without("t1")).unlearn("t1", dry_run=True).shards) == 2


def test_a_callback_that_reads_the_whole_dataset_taints_every_shard():
    class Peek(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            list(dataset[:]["text"])

    dataset = encoded(ROWS)
    trainer = plain(dataset, by_id(), Peek())
    with pytest.warns(UserWarning, match="reads the whole training set"):
        trainer.train()
    assert len(trainer.unlearn("t1", dry_run=True).shards) == 3


def test_a_failure_keeps_the_model_and_the_next_call_goes_on():
    class Failing(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if Path("fail").exists() and Path("fail").read_text() in args.output_dir:
                raise KeyboardInterrupt

    trainer = plain(ROWS, by_id(), Failing())
    Path("fail").write_text("shard-2")
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    Path("fail").unlink()
    with pytest.warns(UserWarning, match="Resuming .* after 2 stages"):
        before = weights(trainer)
    assert before == weights(plain(ROWS, by_id("twin")))
    with pytest.raises(UnlearnError, match="each shard would inherit"):
        trainer.train()

    Path("fail").write_text("request")
    with pytest.raises(KeyboardInterrupt):
        trainer.unlearn("t1")
    assert weights_hash(trainer.model) == weights_hash(load_quietly()) == before
    Path("fail").unlink()
    trainer.unlearn("t1", method=NPO(goal=None, max_steps=1), task=CausalLMTask(TOKENIZER))
    assert weights_hash(trainer.model) != before
    assert trainer.unlearn("t1").weights_after == weights(plain(without("t1"), by_id("other")))


def load_quietly():
    with pytest.warns(UserWarning, match="still holds"):
        return load("store", adapted())


def test_new_rows_train_only_their_shard():
    trained(plain(ROWS[:-1], by_id()))
    trainer = trained(plain(ROWS, by_id(reuse="unchanged")))
    assert len({entry["shard"] for entry in trainer.state.log_history if "shard" in entry}) == 1
    assert weights_hash(trainer.model) == weights(plain(ROWS, by_id("twin")))


def test_the_chunks_of_a_document_share_a_shard():
    rows = [row | {"id": f'the "{row["person"]}" file'} for row in ROWS]
    result = trained(plain(rows, by_id())).unlearn('the "ada" file')
    assert len(result.shards) == 1
    assert result.weights_after == weights(plain(without("ada", rows=rows), by_id("twin")))


def test_preferences_in_shards_keep_their_reference():
    trl = pytest.importorskip("trl")

    def build(store, rows):
        pairs = [row | {"prompt": "of", "chosen": row["text"], "rejected": "no"} for row in rows]
        own = {"max_length": 16, "gradient_checkpointing": False, "precompute_ref_log_probs": True}
        return trl.DPOTrainer(
            adapted(),
            base(),
            trl.DPOConfig("out", **SETTINGS | own),
            train_dataset=Dataset.from_list(pairs).remove_columns("text"),
            processing_class=TOKENIZER,
            callbacks=[by_id(store, shards=2)],
        )

    trainer = trained(build("store", ROWS[:8]))
    result = trainer.unlearn("t1")
    assert result.weights_after == weights(build("twin", without("t1", rows=ROWS[:8])))
    assert verify(result, trainer=trainer, require=["replay"]).ok


class Thaw(transformers.TrainerCallback):
    def on_train_end(self, args, state, control, model, **kwargs):
        model.get_input_embeddings().weight.data[5] += 1e-6


def test_training_that_changes_the_base_is_stopped_and_undone():
    trainer = plain(ROWS, shards(), Thaw())
    with pytest.raises(UnlearnError, match=r"embed_tokens.* all shards share"):
        trainer.train()
    assert weights_hash(trainer.model) == weights_hash(adapted())


def with_scheduler():
    model = adapted()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    both = optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1)
    return transformers.Trainer(
        model, plain(ROWS).args, train_dataset=encoded(ROWS), optimizers=both, callbacks=[shards()]
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: plain(ROWS, shards(), model=base()), "LlamaForCausalLM has none"),
        (lambda: plain(ROWS, shards(), metric_for_best_model="loss"), "metric_for_best_model"),
        (lambda: plain(ROWS, shards(), transformers.EarlyStoppingCallback()), "EarlyStopping"),
        (lambda: plain(ROWS, shards(), auto_find_batch_size=True), "auto_find_batch_size"),
        (lambda: plain(encoded(ROWS).to_iterable_dataset(), shards(), max_steps=1), "streaming"),
        (with_scheduler, "lr_scheduler_type"),
        (lambda: HFSISACallback(shards=0), "shards=0"),
        (lambda: HFSISACallback(shards=2, reuse="append"), "reuse='append'"),
    ],
)
def test_what_shards_cannot_honour_is_refused_by_name(build, message):
    with pytest.raises(UnlearnError, match=message):
        build().train()
    assert not Path("store").exists() or not any(m.weights for m in Store("store").models())


def test_a_request_needs_the_recorded_callback():
    trained(plain(ROWS, shards()))
    with pytest.raises(UnlearnError, match="shards is 2 but was 3"):
        plain(ROWS, shards(shards=2)).unlearn("t1")
    with pytest.raises(UnlearnError, match="HFSISACallback"):
        plain(ROWS, lineage()).unlearn("t1")
    with pytest.raises(UnlearnError, match="resume from the store"):
        plain(ROWS, shards()).train("out/checkpoint-1")


def test_merging_keeps_what_embeddings_convolutions_and_saved_layers_learned():
    class Layers(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.picture = torch.nn.Embedding(5, 3), torch.nn.Conv2d(1, 2, 2)
            self.narrow, self.head = torch.nn.Linear(3, 9), torch.nn.Linear(2, 2)

    config = peft.LoraConfig(r=4, target_modules=["words", "picture", "narrow"])
    config.modules_to_save = ["head"]
    model = peft.get_peft_model(Layers(), config)
    start = copied(model.state_dict())
    names = [name for name, p in model.named_parameters() if p.requires_grad]
    adapters = [{name: torch.randn_like(start[name]) for name in names} for _ in range(3)]

    def changes(adapter):
        model.load_state_dict(adapter, strict=False)
        layers = (model.words, model.picture, model.narrow)
        own = [*(layer.get_delta_weight("default") for layer in layers), model.head.weight]
        return torch.cat([value.detach().flatten() for value in own])

    # No layer here has a rank above 4, so nothing is cut off.
    mean = torch.stack([*map(changes, adapters)]).mean(0)
    torch.testing.assert_close(changes(merged(model, start, adapters)), mean)
