"""Encoding, losses and saving, for each kind of model."""

import sys

import lightning as L
import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from lightning_unlearn import LineageCallback, UnlearnError, evaluate
from lightning_unlearn.evaluation.relearn_attack import Relearning
from lightning_unlearn.integrations.huggingface import (
    CausalLMTask,
    HFModule,
    Seq2SeqTask,
    SpeechTask,
)
from lightning_unlearn.methods import DPO, NPO, OrthoGrad
from tests.integrations.huggingface.tiny import (
    ADA,
    CHAT,
    OTHERS,
    ROWS,
    bart,
    llama,
    module,
    nll,
    tokenizer,
    trainer,
)


def labelled(task, row):
    return task.tokenizer.decode([token for token in row["labels"] if token != -100])


def test_only_answers_have_labels(task):
    [plain] = task.encode(ROWS[1:2])
    assert task.tokenizer.decode(plain["input_ids"]) == "Question : pet of ada Answer : is v1 </s>"
    assert (labelled(task, plain), plain["id"]) == ("is v1 </s>", "ada-pet")
    chat = CausalLMTask(tokenizer(chat_template=CHAT), system="no")
    turns = zip(["user", "assistant"] * 2, ["ada", "v1", "bo", "v2 v3"], strict=True)
    messages = [{"role": role, "content": text} for role, text in turns]
    [row] = chat.encode([{"chat": messages}], messages="chat")
    assert chat.tokenizer.decode(row["input_ids"]).startswith("system : no </s> user : ada")
    assert labelled(chat, row) == "v1 </s> v2 v3 </s>"


@pytest.mark.parametrize("build", [llama, bart])
def test_the_loss_is_transformers_own_and_padding_changes_no_row(build):
    tuned = HFModule(build(), tokenizer(closes=build is bart)).eval()
    assert type(tuned.task) is (Seq2SeqTask if build is bart else CausalLMTask)
    [batch] = tuned.loader(ADA)
    own = tuned.model(**{name: batch[name] for name in ("input_ids", "attention_mask", "labels")})
    torch.testing.assert_close(tuned.task.loss(tuned, batch), own.loss)
    torch.testing.assert_close(
        tuned.task.score(tuned, batch).loss, nll(tuned.model, tuned.task, ADA)
    )


def test_rows_that_are_only_tokens_get_no_loss_on_their_padding(task):
    rows, model = [{"input_ids": [4, 5, 6, 7]}, {"input_ids": [8, 9]}], llama()
    assert task.log_likelihood(model, task.collate(rows))[1].tolist() == [3, 1]


def test_answers_do_not_depend_on_the_batch(memorised, task):
    questions = [row["question"] for row in ADA]
    assert task.answer(memorised, [*questions, "of of of of ada"])[:3] == ["v0", "is v1", "v2"]


def text_classifier():
    model = llama(kind=transformers.LlamaForSequenceClassification, num_labels=2)
    rows = [row | {"text": row["question"], "label": n % 2} for n, row in enumerate(ROWS)]
    return HFModule(model, tokenizer(), lora=2), rows, OrthoGrad


def image_classifier():
    shape = {"hidden_size": 8, "num_attention_heads": 1, "intermediate_size": 8, "patch_size": 4}
    config = transformers.ViTConfig(image_size=8, num_hidden_layers=1, num_labels=2, **shape)
    processor = transformers.ViTImageProcessor(size={"height": 8, "width": 8})
    pixels = np.random.default_rng(0).integers(256, size=(18, 10, 10), dtype=np.uint8)
    rows = [r | {"image": Image.fromarray(pixels[n]), "label": n % 2} for n, r in enumerate(ROWS)]
    return HFModule(transformers.ViTForImageClassification(config), processor), rows, OrthoGrad


def translator():
    return HFModule(bart(), tokenizer(closes=True), lora=2), ROWS, DPO


def talker():
    return module(lora=2), ROWS, NPO


@pytest.mark.parametrize("build", [text_classifier, image_classifier, translator, talker])
def test_each_kind_fits_unlearns_and_loads_in_stock_transformers(build):
    tuned, rows, method = build()
    fitted = trainer(LineageCallback(ids="id", subjects="person"))
    fitted.fit(tuned, tuned.loader(rows, 9))
    chosen = method(goal=None, max_steps=2, max_utility_drop=None)
    metrics = fitted.unlearn(subjects="ada", method=chosen).metrics
    assert metrics["after"]["forget_loss"] > metrics["before"]["forget_loss"]
    [folder], [batch] = tuned.save_pretrained("saved"), tuned.loader(rows[:3])
    architecture = transformers.AutoConfig.from_pretrained(folder).architectures[0]
    loaded = getattr(transformers, architecture).from_pretrained(folder)
    logits = [tuned.task.predict(model, batch) for model in (loaded, tuned.eval())]
    torch.testing.assert_close(*logits, atol=1e-3, rtol=1e-3)


def test_whisper_from_a_config_has_transformers_loss_and_takes_the_factored_path():
    sizes = {"layers": 1, "attention_heads": 1, "ffn_dim": 8}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    tokens = {f"{name}_token_id": 1 for name in ("pad", "bos", "eos", "decoder_start")}
    config = transformers.WhisperConfig(
        vocab_size=12, d_model=8, num_mel_bins=4, max_source_positions=5, **halves, **tokens
    )
    tuned = HFModule(transformers.WhisperForConditionalGeneration(config), lora=2).eval()
    forget, retain = (
        {"input_features": torch.randn(3, 4, 10), "labels": torch.randint(12, (3, 4))}
        for _ in range(2)
    )
    assert isinstance(tuned.task, SpeechTask)
    torch.testing.assert_close(tuned.task.loss(tuned, forget), tuned.model(**forget).loss)
    method = OrthoGrad(goal=None, max_steps=2)
    result = trainer(LineageCallback()).unlearn(
        model=tuned, method=method, forget=[forget], retain=[retain]
    )
    assert (result.status, result.details["path"]) == ("done", "factored")


class Own(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.lm = llama().train()

    def training_step(self, batch, batch_idx):
        return self.lm(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


def test_a_module_of_ones_own_works_with_its_step_or_with_a_task(task):
    own, fitted = Own(), trainer(LineageCallback(ids="id", subjects="person"))
    fitted.fit(own, task.loader(ROWS))
    for rows, method, given in [(ADA, OrthoGrad, None), (OTHERS[:3], NPO, task)]:
        before, chosen = nll(own.lm, task, rows), method(alpha=0, goal=None, max_steps=2)
        fitted.unlearn(subjects=rows[0]["person"], method=chosen, task=given)
        assert nll(own.lm, task, rows).mean() > before.mean()


def test_evaluate_attacks_by_min_k_and_by_relearning(memorised, task):
    unseen = [row | {"answer": "v19"} for row in OTHERS]
    sets = {"forget": ADA, "retain": OTHERS, "test": unseen}
    loaders = {name: task.loader(rows, 15) for name, rows in sets.items()}
    metrics = evaluate(memorised, task=task, relearning=Relearning(steps=2), **loaders).metrics
    assert (metrics["forget_token_accuracy"], metrics["mia_auc"]) == (1, 1)
    assert any("min_k" in name for name in metrics) and any("relearn" in name for name in metrics)


def test_bad_input_is_refused_before_any_training(task, monkeypatch):
    for call, message in [
        (lambda: task.loader(ROWS, answer="reply"), "no column 'reply'"),
        (lambda: task.loader([*ADA, ADA[0] | {"answer": " "}]), "Row 3 .* is blank"),
        (lambda: CausalLMTask(tokenizer(pad_token=None)).loader(ROWS), "no pad token"),
        (lambda: CausalLMTask(tokenizer(), max_length=7).loader(ROWS), "entirely to truncation"),
        (lambda: HFModule("gpt2"), "model itself"),
        (lambda: HFModule(llama(kind=transformers.LlamaModel)), "no built-in task"),
        (lambda: module(lora=0), "rank above 0"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            call()
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UnlearnError, match="'hf' extra"):
        task.loader(ROWS)
