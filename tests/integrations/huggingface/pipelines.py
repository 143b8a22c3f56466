"""Users' scripts for transformers and TRL. Without ``name``, each is its own untracked twin."""

import peft
import transformers
from datasets import Dataset

from lightning_unlearn import Store, weights_hash
from lightning_unlearn.integrations.huggingface import HFLineageCallback
from tests.integrations.huggingface.tiny import CHAT, llama, tokenizer

QUIET = {"use_cpu": True, "bf16": False, "report_to": "none", "disable_tqdm": True}
BRIEF = QUIET | {"num_train_epochs": 1, "learning_rate": 0.01, "save_strategy": "no"}
TOKENIZER = tokenizer(chat_template=CHAT)


def small(**options):
    return llama(**{"num_hidden_layers": 1} | options)


def adapted(model=None, **options):
    config = peft.LoraConfig(**{"r": 4, "target_modules": "all-linear"} | options)
    return peft.get_peft_model(model or small(), config)


def tracking(name, **columns):
    columns = {"ids": "id", "subjects": "person"} | columns
    return [HFLineageCallback("store", name=name, **columns)] if name else []


def table(rows, columns):
    return Dataset.from_list([{"id": r["id"], "person": r["person"], **columns(r)} for r in rows])


def texts(rows):
    return table(rows, lambda row: {"text": f"{row['question']} {row['answer']}"})


def tokens(rows):
    def encode(row):
        ids = TOKENIZER(f"{row['question']} {row['answer']}")["input_ids"]
        return {"input_ids": ids, "labels": ids}

    return table(rows, encode)


def plain(model, rows, name=None, *, callbacks=(), kind=transformers.Trainer, **settings):
    return kind(
        model,
        transformers.TrainingArguments("out", **BRIEF | settings),
        train_dataset=rows if isinstance(rows, Dataset) else tokens(rows),
        data_collator=transformers.DataCollatorForSeq2Seq(TOKENIZER),
        callbacks=[*callbacks, *tracking(name)],
    )


def sft(dataset, name=None, *, model=None, columns=None, val=None, lora=None, **settings):
    from trl import SFTConfig, SFTTrainer

    return SFTTrainer(
        model or small(),
        SFTConfig("out", **BRIEF | {"activation_checkpointing": False} | settings),
        train_dataset=dataset,
        eval_dataset=val,
        processing_class=TOKENIZER,
        peft_config=lora,
        callbacks=tracking(name, **columns or {}),
    )


def dpo(model, rows, name=None, *, reference=None, **settings):
    from trl import DPOConfig, DPOTrainer

    def pair(row):
        return {"prompt": row["question"], "chosen": f" {row['answer']}", "rejected": " no idea"}

    return DPOTrainer(
        model,
        reference,
        DPOConfig("out", **BRIEF | {"activation_checkpointing": False} | settings),
        train_dataset=table(rows, pair),
        processing_class=TOKENIZER,
        callbacks=tracking(name),
    )


def run(trainer):
    trainer.train()
    return trainer


def bits(trainer):
    return weights_hash(trainer.model)


def loaded(folder, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def verdicts(sample="ada-home"):
    return {exposure.model: exposure.verdict for exposure in Store("store").trace(sample)}
