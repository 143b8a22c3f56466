"""TRL's own trainers: ids name source rows, and a request gives the bits of the twin."""

import copy
from pathlib import Path

import peft
import pytest
from datasets import Dataset, load_from_disk

from lightning_unlearn import UnlearnError, verify
from lightning_unlearn.methods import NPO
from tests.integrations.huggingface.pipelines import (
    adapted,
    bits,
    dpo,
    loaded,
    plain,
    run,
    sft,
    small,
    table,
    texts,
    verdicts,
)
from tests.integrations.huggingface.tiny import OTHERS, ROWS

PACKED = {"packing": True, "max_length": 16, "per_device_train_batch_size": 2}


def chats(rows):
    def turns(row):
        said = [("user", row["question"]), ("assistant", row["answer"])]
        return {"messages": [{"role": role, "content": text} for role, text in said]}

    return table(rows, turns)


def documents(rows):
    """Each person's text, cut into chunks that all have the document's id."""
    return texts([row | {"id": f"about-{row['person']}"} for row in rows])


@pytest.mark.parametrize(
    ("data", "settings"),
    [
        (texts, PACKED),
        (chats, PACKED | {"packing_strategy": "wrapped", "shuffle_dataset": True}),
        (documents, PACKED),
    ],
    ids=["packed", "chats-cut-across-rows", "chunks"],
)
def test_a_request_equals_a_fresh_run_without_the_source_rows(data, settings):
    fitted, twin = run(sft(data(ROWS), "sft", **settings)), run(sft(data(OTHERS), **settings))
    assert len(fitted.train_dataset) < len(ROWS)
    ids = sorted({row["id"] for row in data(ROWS) if row["person"] == "ada"})
    assert verdicts(ids[0]) == {"sft": "trained"}
    result = sft(data(OTHERS), "sft", **settings).unlearn(ids)
    assert (result.weights_after, result.isolation) == (bits(twin), "checked")
    assert verdicts(ids[0]) == {"sft": "clean"}
    auditor = sft(data(OTHERS), "sft", **settings)
    assert verify(result, trainer=auditor, require=["start", "replay"]).ok
    with pytest.warns(UserWarning, match="erased"):
        assert bits(run(sft(data(ROWS), "next", **settings))) == bits(twin)


def test_the_fitted_trainer_packs_again_and_leaves_no_new_copy_of_the_rows():
    texts(ROWS).save_to_disk("data")
    fitted = run(sft(load_from_disk("data"), "sft", **PACKED))
    files = set(Path("data").iterdir())
    forgotten = fitted.unlearn(subjects="ada", method=NPO(goal=None, max_steps=1))
    assert forgotten.guarantee == "approximate" and set(Path("data").iterdir()) == files
    result = fitted.unlearn(subjects="ada")
    assert result.weights_after == bits(run(sft(texts(OTHERS), **PACKED)))
    assert result.isolation == "assumed" and "save_without_erased" in " ".join(result.notes)


def test_a_list_of_ids_follows_the_users_order_and_not_the_shuffled_one():
    def script(rows, name=None):
        columns = {"ids": [row["id"] for row in rows], "subjects": None}
        data = Dataset.from_dict({"text": texts(rows)["text"][:]})
        return sft(data, name, columns=columns, shuffle_dataset=True)

    result = run(script(ROWS, "sft")).unlearn("ada-home")
    assert result.weights_after == bits(run(script(ROWS[1:])))


def test_packed_rows_whose_source_is_lost_are_refused_before_training():
    trainer = sft(texts(ROWS), "sft", **PACKED)
    trainer.train_dataset = trainer.train_dataset.select([1, 0])
    with pytest.raises(UnlearnError, match=r"packing=True.*Pass the final dataset"):
        trainer.train()


def test_a_packed_stream_drops_source_rows():
    def script(rows, name=None):
        return run(sft(texts(rows).to_iterable_dataset(), name, max_steps=2, **PACKED))

    assert script(ROWS, "sft").unlearn(subjects="ada").weights_after == bits(script(OTHERS))


def test_sft_is_merged_and_dpo_follows_it_to_the_twins_bits():
    def first(rows, name=None):
        lora = peft.LoraConfig(r=4, target_modules="all-linear")
        return sft(texts(rows), name, lora=lora, **PACKED)

    def second(parent, rows, name=None):
        copy.deepcopy(parent.model).merge_and_unload().save_pretrained("merged")
        # TRL loads the reference from the same folder.
        return dpo(loaded("merged"), rows, name)

    run(second(run(first(ROWS, "sft")), ROWS, "dpo"))
    parent = first(OTHERS, "sft")
    assert parent.unlearn(subjects="ada").outstanding == ["dpo"]
    result = second(parent, OTHERS, "dpo").unlearn(subjects="ada")
    assert (result.isolation, result.outstanding) == ("checked", [])
    twin = run(first(OTHERS))
    assert (bits(parent), result.weights_after) == (bits(twin), bits(run(second(twin, OTHERS))))
    assert verify(result, trainer=second(twin, OTHERS, "dpo"), require=["start", "replay"]).ok


@pytest.mark.parametrize("precomputed", [False, True])
def test_a_reference_that_saw_the_rows_is_a_parent(precomputed):
    def script(rows, tracked):
        teacher = run(plain(small(), rows, tracked and "teacher"))
        options = {"reference": copy.deepcopy(teacher.model).bfloat16().float()}
        options["precompute_ref_log_probs"] = precomputed
        return teacher, run(dpo(small(seed=1), OTHERS, tracked and "dpo", **options))

    teacher, student = script(ROWS, True)
    assert verdicts() == {"teacher": "trained", "dpo": "inherited"}
    with pytest.raises(UnlearnError, match=r"reference 'ref_model'.*Unlearn that parent first"):
        student.unlearn(subjects="ada")
    old = copy.deepcopy(teacher.model)
    teacher.unlearn(subjects="ada")
    assert student.unlearn(subjects="ada").weights_after == bits(script(OTHERS, False)[1])
    with pytest.raises(UnlearnError, match="reference 'ref_model' came from the model 'teacher'"):
        dpo(small(), OTHERS, "next", reference=old).train()


def test_dpo_that_goes_on_with_an_adapter_renews_and_lists_its_reference_copy():
    def script(rows, tracked):
        parent = run(plain(adapted(), rows, tracked and "sft"))
        return parent, run(dpo(copy.deepcopy(parent.model), OTHERS, tracked and "dpo"))

    parent, child = script(ROWS, True)
    child.save_model("saved")
    parent.unlearn(subjects="ada")
    result = child.unlearn(subjects="ada")
    assert result.weights_after == bits(script(OTHERS, False)[1])
    assert result.leftovers == sorted(Path("saved").resolve().rglob("*.safetensors"))
    assert len(result.leftovers) == 2


def test_changed_settings_are_refused_by_name():
    run(dpo(small(), ROWS, "dpo", reference=small()))
    changed = dpo(small(), ROWS, "dpo", reference=small(), beta=0.9, max_length=4)
    with pytest.raises(UnlearnError, match=r"(?=.*beta is 0\.9)(?=.*max_length is 4)"):
        changed.unlearn(subjects="ada")
