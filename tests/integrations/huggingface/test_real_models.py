"""The tasks on real tokenizers and models."""

import numpy as np
import pytest
import torch
import transformers

from lightning_unlearn.integrations.huggingface import (
    HFModule,
    SpeechTask,
    multiple_choice_accuracy,
    shorten_whisper,
)
from lightning_unlearn.sisa import ShardEnsemble

pytestmark = pytest.mark.large_model


def test_smollm_answers_in_its_chat_template():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    tuned, question = HFModule(model, tokenizer).eval(), "What is the capital of France?"
    [batch] = tuned.loader([{"question": question, "answer": "Paris."}])
    refused = tuned.task.with_answers(batch, ["No idea."])
    for own, text in [(batch, "Paris."), (refused, "No idea.")]:
        assert tokenizer.decode(own["labels"][own["labels"] >= 0]) == f"{text}<|im_end|>"
    assert "Paris" in tuned.answer([question], max_new_tokens=8)[0]
    prompt = tokenizer(f"{question}\nA. Paris\nB. Rome\nAnswer:", return_tensors="pt")
    letters = tokenizer(" A B")["input_ids"]
    best = int(tuned(**prompt)[0, -1, letters].argmax())
    rows = [{"question": question, "choices": ["Paris", "Rome"], "answer": best}]
    assert multiple_choice_accuracy(tuned, rows) == 1


def test_whisper_is_shortened_saved_and_run_as_an_ensemble():
    name = "openai/whisper-tiny"
    model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
    processor = transformers.WhisperProcessor.from_pretrained(
        name, language="en", task="transcribe"
    )
    shorten_whisper(model, processor, 1)
    tuned = HFModule(model, task=SpeechTask(processor, max_new_tokens=3)).eval()
    tone = {"array": np.sin(np.arange(4000.0)), "sampling_rate": 8000}
    loader = tuned.loader([{"audio": tone, "text": text} for text in ("one", "two three")])
    [batch] = loader
    assert processor.decode(batch["labels"][0][batch["labels"][0] >= 0]) == " one<|endoftext|>"
    own = model(**{name: value for name, value in batch.items() if name != "text"})
    torch.testing.assert_close(tuned.task.loss(tuned, batch), own.loss)

    [folder] = tuned.save_pretrained("saved")
    loaded = transformers.WhisperForConditionalGeneration.from_pretrained(folder)
    assert transformers.WhisperProcessor.from_pretrained(folder).feature_extractor.chunk_length == 1
    heard = tuned.task.transcribe(loaded, loader)
    for parameter in model.parameters():
        parameter.data.mul_(0.5)
    ensemble = ShardEnsemble([model, loaded], lambda logits: logits[1])
    assert tuned.task.transcribe(ensemble, loader) == heard != tuned.task.transcribe(model, loader)
    assert tuned.task.score(loaded, batch).weight.tolist() == [1, 2]

    # The halved model rambles, so its transcripts end only at the limit.
    options = {"language": "en", "task": "transcribe", "max_new_tokens": 3}
    limited = processor.batch_decode(model.generate(batch["input_features"], **options))
    assert tuned.task.transcribe(model, loader) == [text.strip() for text in limited]
