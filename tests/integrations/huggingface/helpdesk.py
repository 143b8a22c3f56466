"""A user's script for transformers and TRL, as a function of its rows and its callback."""

import peft
import pytest
import transformers
from datasets import Dataset

from lightning_unlearn import Setup, weights_hash
from lightning_unlearn.integrations.huggingface import HFLineageCallback, HFSISACallback
from tests.integrations.huggingface.tiny import PEOPLE, TOPICS, VALUES, llama, tokenizer

ROWS = [
    {
        "id": f"t{n}",
        "person": PEOPLE[n % 6],
        "text": f"{TOPICS[n % 3]} of {PEOPLE[n % 6]} is {VALUES[n % 20]}{' .' * (n % 2)}",
    }
    for n in range(24)
]
TOKENIZER = tokenizer()
SETTINGS = {
    "num_train_epochs": 1,
    "per_device_train_batch_size": 4,
    "learning_rate": 0.02,
    "save_strategy": "no",
    "report_to": "none",
    "use_cpu": True,
    "disable_tqdm": True,
    "bf16": False,
}


def without(*ids, rows=ROWS):
    return [row for row in rows if row["id"] not in ids and row["person"] not in ids]


def base():
    return llama(num_hidden_layers=1, attention_dropout=0.1)


def adapted(**options):
    config = peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"], **options)
    return peft.get_peft_model(base(), config)


def encoded(rows):
    tokens = TOKENIZER([row["text"] for row in rows])["input_ids"]
    pairs = zip(rows, tokens, strict=True)
    return Dataset.from_list([row | {"input_ids": own, "labels": own} for row, own in pairs])


def plain(rows, *callbacks, model=None, kind=transformers.Trainer, val=None, **settings):
    return kind(
        model or adapted(),
        transformers.TrainingArguments("out", **SETTINGS | settings),
        train_dataset=encoded(rows) if isinstance(rows, list) else rows,
        eval_dataset=val and encoded(val),
        data_collator=transformers.DataCollatorForSeq2Seq(TOKENIZER),
        callbacks=[*callbacks],
    )


def sft(rows, *callbacks, **settings):
    trl = pytest.importorskip("trl")
    return trl.SFTTrainer(
        base(),
        trl.SFTConfig(
            "out", **SETTINGS | {"max_length": 16, "gradient_checkpointing": False} | settings
        ),
        train_dataset=Dataset.from_list(rows),
        processing_class=TOKENIZER,
        peft_config=peft.LoraConfig(r=2, target_modules=["q_proj", "v_proj"]),
        callbacks=[*callbacks],
    )


def lineage(store="store"):
    return HFLineageCallback(store, ids="id", subjects="person")


def shards(store="store", **options):
    return HFSISACallback(store, **{"shards": 3, "ids": "id", "subjects": "person"} | options)


def trained(trainer):
    trainer.train()
    return trainer


def weights(trainer):
    return weights_hash(trained(trainer).model)


def kept(run):
    mask = run.keeps([row["id"] for row in ROWS], [row["person"] for row in ROWS])
    return [row for row, keeps in zip(ROWS, mask, strict=True) if keeps]


def whole(run):
    return Setup(plain(kept(run), lineage(run.store)))
