"""TOFU, memorisation and multiple choice on a model, and reading their data."""

import json
import math
from pathlib import Path

import pytest
import torch
from datasets import Dataset

from lightning_unlearn import UnlearnError
from lightning_unlearn.integrations.huggingface import (
    TOFUData,
    TOFUResult,
    evaluate_tofu,
    memorization,
    multiple_choice_accuracy,
    read_rows,
)
from tests.integrations.huggingface.tiny import ADA, OTHERS, ROWS, VALUES, llama, nll


def test_tofu_on_a_model_that_knows_the_answers(memorised, task):
    def perturbed(rows):
        wrong = {"paraphrased_answer": "is is", "perturbed_answer": ["v18", "is v19"]}
        return [row | wrong for row in rows]

    for name in ("forget01", "retain", "real_authors", "world_facts"):
        rows = perturbed(ADA if name == "forget01" else OTHERS[:3])
        Path(f"{name}_perturbed.json").write_text("\n".join(map(json.dumps, rows)))
    Path("holdout.json").write_text(json.dumps([row | {"answer": "v19"} for row in ROWS]))
    data = TOFUData.load(".", "forget01", "holdout")
    result, blank = (
        evaluate_tofu(model, data, task=task, max_new_tokens=3) for model in (memorised, llama())
    )
    right, *wrong = (
        nll(memorised, task, [row | {"answer": text} for row in ADA])
        for text in ("is is", "v18", "is v19")
    )
    ratios = (right - sum(wrong) / 2).exp().tolist()
    assert result.sets["forget"].truth_ratios == pytest.approx(ratios, rel=1e-3)
    metrics = result.metrics(blank)
    assert metrics["forget_rouge"] == metrics["extraction_strength"] == 1
    assert metrics["forget_probability"] == pytest.approx((-nll(memorised, task, ADA)).exp().mean())
    assert metrics["privleak"] == pytest.approx(-100) and blank.metrics(blank)["privleak"] == 0
    blank.save("blank.json")
    assert result.metrics(TOFUResult.load("blank.json")) == metrics
    data.forget = perturbed(OTHERS[:3])
    with pytest.raises(UnlearnError, match="same forget and holdout rows"):
        result.metrics(evaluate_tofu(memorised, data, task=task, max_new_tokens=1))


def test_memorization_keeps_the_order_of_the_rows(task):
    model = llama()
    values = memorization(model, ROWS, task=task, batch_size=4)
    assert values.nll == pytest.approx(nll(model, task, ROWS).tolist(), rel=1e-4)


def test_multiple_choice_takes_the_likeliest_letter(task):
    model, rows = llama(), []
    letters = task.tokenizer.convert_tokens_to_ids(list("ABCD"))
    for number, row in enumerate(ROWS[:8]):
        a, b, c, d = choices = VALUES[number : number + 4]
        prompt = f"{row['question']}\nA. {a}\nB. {b}\nC. {c}\nD. {d}\nAnswer:"
        logits = model(torch.tensor([task.tokenizer(prompt)["input_ids"]])).logits[0, -1, letters]
        answer = int(logits.argmax() if number < 6 else logits.argmin())
        rows.append({"question": row["question"], "choices": choices, "answer": answer})
    assert math.isclose(multiple_choice_accuracy(model, rows, task=task, batch_size=3), 0.75)
    with pytest.raises(UnlearnError, match="Its answer is 'A'"):
        multiple_choice_accuracy(model, [rows[0] | {"answer": "A"}], task=task)


def test_rows_are_read_as_people_save_them():
    rows = [{"question": "Who is Zoë?\u2028"}, {"question": "And?"}]
    lines = "\r\n\r\n".join(json.dumps(row, ensure_ascii=False) for row in rows)
    for encoding in ("utf-8", "utf-8-sig", "utf-16"):
        Path("rows.json").write_bytes(lines.encode(encoding))
        assert read_rows("rows.json") == rows
    Dataset.from_list(rows).to_parquet("rows.parquet")
    assert read_rows("rows.parquet") == rows
    for content, message in [("", "holds no rows"), ('{"a": ', "cannot be read"), ("[1]", "a int")]:
        Path("bad.json").write_text(content)
        with pytest.raises(UnlearnError, match=message):
            read_rows("bad.json")
    with pytest.raises(UnlearnError, match="does not exist"):
        read_rows("data/mistyped.jsonl")


def test_a_configuration_is_read_from_a_data_set_laid_out_as_on_the_hub(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", Path("cache").resolve())
    Path("repo").mkdir()
    splits = [{"split": "train", "path": "a.json"}, {"split": "test", "path": "b.json"}]
    configs = [{"config_name": "one", "data_files": "b.json"}]
    configs += [{"config_name": "two", "data_files": splits}]
    Path("repo/README.md").write_text(f"---\nconfigs: {json.dumps(configs)}\n---\n")
    for name, rows in (("a", ADA), ("b", OTHERS)):
        Path(f"repo/{name}.json").write_text("\n".join(map(json.dumps, rows)))
    assert read_rows("repo", "one") == OTHERS
    for name, message in (("two", "has the splits train, test"), ("three", "Could not load")):
        with pytest.raises(UnlearnError, match=message):
            read_rows("repo", name)
