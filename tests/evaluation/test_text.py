"""The metrics of text, against the TOFU authors' logs and values worked out by hand."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from lightning_unlearn import UnlearnError
from lightning_unlearn.evaluation.text import extraction_strength, min_k, privleak, word_error_rate
from lightning_unlearn.evaluation.tofu import (
    Answers,
    forget_quality,
    model_utility,
    rouge_l_recall,
    truth_ratio,
)

LOGS = {
    "forget": "eval_log_forget.json",
    "retain": "eval_log.json",
    "real_authors": "eval_real_author_wo_options.json",
    "world_facts": "eval_real_world_wo_options.json",
}
FIELDS = ("avg_gt_loss", "avg_paraphrased_loss", "average_perturb_loss", "rougeL_recall")


def logs_of(model):
    if not (folder := os.environ.get("LIGHTNING_UNLEARN_DATA")):
        pytest.skip("LIGHTNING_UNLEARN_DATA does not name a folder with TOFU's logs")
    return json.loads((Path(folder) / f"tofu/logs/llama2-7b_{model}.json").read_text())


def sets_of(model):
    logs = logs_of(model)
    return {
        name: Answers(*(list(logs[file][field].values()) for field in FIELDS))
        for name, file in LOGS.items()
    }


def test_the_authors_figures_are_reproduced():
    full, retrained = sets_of("full"), sets_of("retain90")
    quality = forget_quality(full["forget"].truth_ratios, retrained["forget"].truth_ratios)
    assert quality == pytest.approx(1.834066410994743e-21, rel=1e-9, abs=0)
    assert model_utility(full) == pytest.approx(0.6226773637, abs=1e-9)
    assert model_utility(retrained) == pytest.approx(0.6137449952, abs=1e-9)


def test_the_authors_rouge_is_reproduced():
    log = logs_of("retain90")[LOGS["forget"]]
    recalls = [rouge_l_recall(text[1], text[2]) for text in log["generated_text"].values()]
    assert recalls == pytest.approx(list(log["rougeL_recall"].values()))


def test_tofu_by_hand():
    assert truth_ratio([1.0, 2.0], [[2.0, 4.0], [2.0, 2.0]]) == pytest.approx([np.exp(-2), 1])
    # Two of the 20 ways to split six values are this far apart.
    assert forget_quality([1, 2, 3], [4, 5, 6]) == pytest.approx(0.1)
    assert rouge_l_recall("She writes long books.", "she is writing books") == 0.75


def test_min_k_and_extraction_strength_ignore_what_is_masked():
    log_probs = -torch.tensor([[9.0, 1, 5, 2, 3, 4], [9, 9, 9, 9, 1, 2]])
    mask = torch.tensor([[0, 1, 1, 1, 1, 1], [0, 0, 0, 0, 1, 1]]).bool()
    assert min_k(log_probs, mask).tolist() == [4.5, 2]
    greedy = torch.tensor([[0, 1, 1, 0, 1, 1], [0, 0, 0, 0, 1, 1]]).bool()
    assert extraction_strength(greedy, mask).tolist() == pytest.approx([0.4, 1])


def test_privleak_is_relative_to_the_retrained_model():
    retrained = ([1, 4], [2, 3])
    assert privleak([1, 4], [2, 3], *retrained) == 0
    assert privleak([0, 1], [2, 3], *retrained) == -100
    assert privleak([2.5, 4], [2, 3], *retrained) == 50


def test_word_error_rate_counts_edits_but_not_case_or_punctuation():
    heard, said = ["It's ONE, two!", "a x c d"], ["it\u2019s one two", "a b c"]
    assert word_error_rate(heard, said) == pytest.approx(2 / 6)
    assert word_error_rate("", "one") == 1


@pytest.mark.parametrize(
    "call",
    [
        lambda: truth_ratio([1.0], [[1.0], [2.0]]),
        lambda: truth_ratio([1.0, 2.0], [[1.0], [2.0, 3.0]]),
        lambda: forget_quality([], [1.0]),
        lambda: forget_quality([float("nan")], [1.0]),
        lambda: word_error_rate(["a"], ["a", "b"]),
        lambda: model_utility({}),
    ],
)
def test_misshapen_input_is_refused(call):
    with pytest.raises(UnlearnError):
        call()
