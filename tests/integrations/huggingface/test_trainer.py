"""HFLineageCallback in the real transformers.Trainer."""

from pathlib import Path

import peft
import pytest
import torch
import transformers
from datasets import Dataset

from lightning_unlearn import Store, UnlearnError, load, verify, weights_hash
from lightning_unlearn.integrations.huggingface import CausalLMTask, HFLineageCallback
from lightning_unlearn.methods import NPO, Retrain
from tests.integrations.huggingface.tiny import ADA, OTHERS, ROWS, llama, nll, tokenizer
from tests.models import folder_content
from tests.requests.kills import assert_survives_kills

pytestmark = pytest.mark.filterwarnings("ignore:Leaving . erased", "ignore:Erased rows are left")
TASK = CausalLMTask(tokenizer())


def data(rows=ROWS):
    return Dataset.from_list(TASK.encode(rows))


def build(rows=None, *, store="store", model=None, val=None, own_optimizer=False, **arguments):
    model = model or llama(attention_dropout=0.1)
    settings = {"num_train_epochs": 1, "learning_rate": 0.01, "save_strategy": "no"} | arguments
    callback = HFLineageCallback(store, ids="id", subjects="person", val_ids="id")
    return transformers.Trainer(
        model,
        transformers.TrainingArguments(
            f"out-{store}", use_cpu=True, report_to="none", disable_tqdm=True, **settings
        ),
        train_dataset=data() if rows is None else rows,
        eval_dataset=val,
        data_collator=transformers.DataCollatorForSeq2Seq(TASK.tokenizer),
        callbacks=[callback] if store else [],
        optimizers=(torch.optim.Adam(model.parameters(), 0.01) if own_optimizer else None, None),
    )


def trained(*args, **kwargs):
    trainer = build(*args, **kwargs)
    trainer.train()
    return trainer


def verdict(name="ada-home"):
    [exposure] = Store("store").trace(name)
    return exposure.verdict


@pytest.mark.parametrize("own_optimizer", [False, True])
def test_recording_changes_nothing_and_retraining_equals_a_fresh_run(own_optimizer):
    options = {"own_optimizer": own_optimizer}
    trainer = trained(save_strategy="epoch", save_total_limit=1, **options)
    trainer.save_model("final")
    assert weights_hash(trainer.model) == weights_hash(trained(store=None, **options).model)
    assert verdict() == "trained"
    assert trainer.unlearn(subjects="ada", dry_run=True).status == "planned"

    result = trainer.unlearn(subjects="ada")
    fresh = weights_hash(trained(data(OTHERS), store=None, **options).model)
    assert (result.status, result.guarantee, verdict()) == ("done", "exact", "clean")
    assert result.model is trainer.model and verify(result.receipt).ok
    assert weights_hash(trainer.model) == weights_hash(load("store", llama())) == fresh
    old = ["final/model.safetensors", "out-store/checkpoint-3/model.safetensors"]
    old += ["out-store/checkpoint-3/optimizer.pt"]
    assert result.leftovers == [Path(name).resolve() for name in old]
    assert all(path.exists() for path in result.leftovers)
    assert trainer.unlearn(subjects="ada").status == "nothing_to_do"


def test_a_later_request_needs_no_erased_row_and_nothing_comes_back():
    def adapted():
        return peft.get_peft_model(llama(), peft.LoraConfig(r=2, target_modules=["v_proj"]))

    trained(model=adapted(), save_strategy="epoch")
    with pytest.raises(UnlearnError, match="differs from the recorded one in 1 row"):
        build(data(OTHERS[1:]), model=adapted()).unlearn(subjects="ada")
    with pytest.raises(UnlearnError, match=r"learning_rate is 0\.5"):
        build(model=adapted(), learning_rate=0.5).unlearn(subjects="ada")
    result = build(data(OTHERS), model=adapted()).unlearn(subjects="ada")
    assert "outside the guarantee" in result.receipt.read_text()
    with pytest.warns(UserWarning, match="Leaving 3 erased rows"):
        assert weights_hash(trained(model=adapted()).model) == result.weights_after
    with pytest.raises(UnlearnError, match="exposed to 3 erased samples"):
        build(model=adapted()).train(resume_from_checkpoint=True)


def test_an_approximate_request_and_then_an_exact_one():
    trainer = trained()
    before = nll(trainer.model.eval(), TASK, ADA).mean()
    result = trainer.unlearn(subjects="ada", method=NPO(goal=None, max_steps=3))
    assert (result.status, result.guarantee) == ("done", "approximate")
    assert nll(trainer.model, TASK, ADA).mean() > before and trainer.optimizer is None
    assert weights_hash(load("store", llama())) == weights_hash(trainer.model)
    exact = trainer.unlearn(subjects="ada")
    assert exact.weights_after == weights_hash(trained(data(OTHERS), store=None).model)


def test_an_interrupted_fit_is_traced_resumed_and_retrained_from_its_start():
    class Interrupt(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 2:
                raise KeyboardInterrupt

    trainer = build(save_strategy="steps", save_steps=1)
    trainer.add_callback(Interrupt())
    with pytest.raises(KeyboardInterrupt):
        trainer.train()
    assert verdict() == "trained"
    resumed = build()
    resumed.train(resume_from_checkpoint=True)
    result = resumed.unlearn(subjects="ada", purge=True)
    assert (len(result.purged), result.leftovers, result.outstanding) == (4, [], [])
    assert result.weights_after == weights_hash(trained(data(OTHERS), store=None).model)


def test_validation_that_picks_the_best_weights_counts():
    best = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer = trained(data(OTHERS), val=data(ADA), **best)
    assert verdict() == "validated"
    assert trainer.unlearn("ada-home").status == "done"
    assert (verdict(), verdict("ada-pet")) == ("clean", "validated")


def test_a_stream_is_recorded_as_it_is_read():
    trainer = trained(data().to_iterable_dataset(), max_steps=3)
    assert verdict() == "trained"
    result = trainer.unlearn(subjects="ada", method=Retrain())
    fresh = trained(data(OTHERS).to_iterable_dataset(), store=None, max_steps=3)
    assert (result.weights_after, verdict()) == (weights_hash(fresh.model), "clean")


def test_what_cannot_be_recorded_is_refused():
    late = build(store=None)
    late.add_callback(HFLineageCallback("store"))
    for trainer, message in [
        (late, "added after the Trainer was built"),
        (build(data().remove_columns("person")), "subjects='person' is not a column"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            trainer.train()


class TestReplay:
    @pytest.fixture
    def receipt(self):
        return trained(save_strategy="epoch").unlearn(subjects="ada").receipt

    def test_an_auditor_gets_the_same_bits_and_changes_nothing(self, receipt):
        auditor = build(data(OTHERS), save_strategy="epoch")
        files, weights = folder_content(Path()), weights_hash(auditor.model)
        verification = verify(receipt, trainer=auditor, require=["inputs", "start", "replay"])
        assert verification.ok and verification.catch_probability == 1
        assert (folder_content(Path()), weights_hash(auditor.model)) == (files, weights)
        assert not auditor.model.training
        assert verify(receipt, trainer=build(), require="replay").ok

    def test_other_training_fails_unless_the_setting_explains_it(self, receipt):
        class Other(transformers.TrainerCallback):
            pass

        def status(trainer, check="replay"):
            return verify(receipt, trainer=trainer)[check].status

        def with_other_loss():
            trainer = build()
            trainer.compute_loss = lambda model, batch, **_: model(**batch).loss.square()
            return trainer

        assert status(with_other_loss()) == "failed"
        assert status(build(learning_rate=0.5), "inputs") == "failed"
        assert status(build(data(OTHERS[1:])), "inputs") == "failed"
        explained = with_other_loss()
        explained.add_callback(Other())
        assert status(explained) == "inconclusive"
        with pytest.raises(UnlearnError, match="neither model= nor data"):
            verify(receipt, trainer=build(), model=llama())
        with pytest.raises(UnlearnError, match="built with HFLineageCallback"):
            verify(receipt, trainer=build(store=None))

    def test_a_stream_and_a_choice_by_validation_replay(self):
        best = {"eval_strategy": "steps", "save_strategy": "steps", "load_best_model_at_end": True}
        options = best | {"max_steps": 2, "eval_steps": 1, "save_steps": 1, "val": data(ADA)}
        trainer = trained(data(OTHERS).to_iterable_dataset(), **options)
        result = trainer.unlearn(["ada-pet", "bo-pet"])
        assert verify(result, trainer=trainer, require="replay").ok
        assert weights_hash(trainer.model) == result.weights_after


def test_a_request_killed_at_any_step_is_finished_by_the_same_call():
    trained().save_model("final")
    fresh = weights_hash(trained(data(OTHERS), store=None).model)

    def outcome(result):
        assert weights_hash(result.model) == fresh
        return Path("final/model.safetensors").exists()

    kills = assert_survives_kills(lambda: build().unlearn(subjects="ada", purge=True), outcome)
    assert kills >= 10 and not Path("final/model.safetensors").exists()
