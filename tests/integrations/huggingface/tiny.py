"""Tiny models from configs, a tokenizer of words, and facts about made-up people."""

import lightning as L
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from lightning_unlearn.integrations.huggingface import HFModule

PEOPLE = ["ada", "bo", "cy", "di", "ed", "flo"]
TOPICS = ["home", "pet", "job"]
VALUES = [f"v{number}" for number in range(20)]
_SPECIAL = {"pad_token": "<pad>", "eos_token": "</s>", "unk_token": "<unk>"}
WORDS = [*_SPECIAL.values(), *PEOPLE, *TOPICS, *VALUES, "A", "B", "C", "D"]
WORDS += ["Question", "Answer", ":", ".", "of", "is", "no", "idea", "user", "assistant", "system"]
CHAT = (
    "{% for m in messages %}{{ m.role }} : {{ m.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)
ROWS = [
    {
        "id": f"{person}-{topic}",
        "person": person,
        "question": f"{topic} of {person}",
        "answer": " ".join(["is"] * (t % 2) + [VALUES[3 * p + t]]),
    }
    for p, person in enumerate(PEOPLE)
    for t, topic in enumerate(TOPICS)
]
ADA, OTHERS = ROWS[:3], ROWS[3:]
_TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}


def tokenizer(*, closes=False, **options):
    inner = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<unk>"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    if closes:
        inner.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **_SPECIAL | options)


def llama(seed=0, kind=transformers.LlamaForCausalLM, **options):
    torch.manual_seed(seed)
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    settings = _TOKENS | shape | {"num_hidden_layers": 2, "initializer_range": 0.2} | options
    return kind(transformers.LlamaConfig(**settings)).eval()


def bart(seed=0):
    torch.manual_seed(seed)
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    halves = {f"{half}_{k}": v for half in ("encoder", "decoder") for k, v in sizes.items()}
    config = transformers.BartConfig(
        d_model=16, init_std=0.5, decoder_start_token_id=1, **halves, **_TOKENS
    )
    config.forced_eos_token_id = None
    return transformers.BartForConditionalGeneration(config).eval()


def module(lora=None, model=None, lr=0.02):
    return HFModule(model or llama(), tokenizer(), lora=lora, lr=lr)


def trainer(*callbacks, epochs=1):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return L.Trainer(
        max_epochs=epochs, callbacks=[*callbacks], accelerator="cpu", **dict.fromkeys(quiet, False)
    )


@torch.no_grad()
def nll(model, task, rows):
    """transformers' own loss, a row at a time and so without padding."""
    names = ("input_ids", "labels")
    inputs = [{name: torch.tensor([row[name]]) for name in names} for row in task.encode(rows)]
    return torch.stack([model(**row).loss for row in inputs])
