"""The settings and surroundings that decide a Trainer's bits, and how they differ from a record."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Mapping
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.spot_check import describe_rows
from lightning_unlearn._learners.fit_start import UNCHECKED
from lightning_unlearn._lightning.settings import describe_machine, refuse_changed, warn_changed
from lightning_unlearn._weights.hashes import digest_of
from lightning_unlearn._weights.module_state import describe_module
from lightning_unlearn.integrations.huggingface.internals import (
    attention_of,
    is_logger,
    is_users,
    package_of,
)
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.trainer.source_rows import SOURCE_ROWS, SourceRows
from lightning_unlearn.integrations.huggingface.trainer.stand_ins import AsLightning
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Erased

if TYPE_CHECKING:
    from transformers import Trainer

SETTINGS = "settings"
"""In a model's ``recipe``: all that shapes it beyond the ``arguments`` of the first release."""
PROCESSES = "the number of processes"
_DISPLAYS = {"ProgressCallback", "NotebookProgressCallback", "PrinterCallback"}
_INCIDENTAL = ("dataloader_num_workers", "eval_on_start", "gradient_checkpointing", "torch_compile")
_SHAPING = (
    *("num_train_epochs", "max_steps", "train_batch_size", "gradient_accumulation_steps"),
    *("learning_rate", "lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps"),
    *("optim", "optim_args", "weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon"),
    *("max_grad_norm", "label_smoothing_factor", "neftune_noise_alpha", "bf16", "fp16"),
    *("seed", "data_seed", "dataloader_drop_last", "train_sampling_strategy"),
    *("eval_strategy", "eval_steps", "load_best_model_at_end", "metric_for_best_model"),
)
# Every other argument counts as shaping, so that a setting which TRL adds is never missed.
_OF_VALIDATION = re.compile(
    r"(per_device_|batch_)?eval_.*|.*_full_eval|greater_is_better|save_(strategy|steps)"
)
_HARMLESS = re.compile(
    r"(_|log|save_|hub_|push_|trackio|wandb|ddp_|do_|include_|dataloader_|vllm_server|ray_).*"
    r"|.*(_dir|_path|_init_kwargs|_num_proc|_checkpoint|_to_print)"
    r"|(gradient|activation)_(checkpointing|offloading).*|torch_(compile|empty_cache).*"
    r"|report_to|run_name|project|disable_tqdm|debug|skip_memory_metrics|prediction_loss_only"
    r"|use_cpu|no_cuda|local_rank|deepspeed|fsdp_config|trust_remote_code|use_cache"
    r"|auto_find_batch_size|per_device_train_batch_size|ignore_data_skip"
)


def describe_set_up(rows: SourceRows, fit_data: FitData, erased: Erased) -> dict[str, Any]:
    """For a model's ``recipe``, once the model is built."""
    trainer, store = rows.trainer, fit_data.store
    return {
        "arguments": describe_arguments(trainer),
        SETTINGS: describe_settings(trainer),
        "environment": describe_environment(trainer),
        "module": describe_module(store, AsLightning(model_of(trainer))),
        "rows": describe_rows(store, fit_data.catalogue, erased),
        SOURCE_ROWS: not rows.as_prepared,
        "subjects": fit_data.id_columns.subjects is not None,
        UNCHECKED: not fit_data.validation_is_checked,
    }


def describe_arguments(trainer: Trainer) -> dict[str, Any]:
    trained = sum(p.numel() for p in model_of(trainer).parameters() if p.requires_grad)
    arguments = {name: getattr(trainer.args, name, None) for name in _SHAPING}
    return plain(arguments | {"trainable parameters": trained})


def describe_settings(trainer: Trainer) -> dict[str, Any]:
    args = trainer.args
    settings: dict[str, Any] = {PROCESSES: args.world_size}
    kind = next(kind for kind in type(args).__mro__ if not is_users(kind))
    published = {field.name for field in dataclasses.fields(kind)}
    for name in (field.name for field in dataclasses.fields(args) if field.name not in _SHAPING):
        value = getattr(args, name, None)
        if _OF_VALIDATION.fullmatch(name):
            counts = bool(args.metric_for_best_model)
        else:
            counts = not _HARMLESS.fullmatch(name)
        # The journal is for good, and other text of the user's may be a path or a secret.
        if counts and (name in published or isinstance(value, int | float)):
            settings[name] = value
    for adapter, config in getattr(model_of(trainer), "peft_config", {}).items():
        numbers = {k: v for k, v in vars(config).items() if isinstance(v, int | float)}
        numbers.pop("inference_mode", None)
        settings |= {f"{key} of the adapter {adapter}": value for key, value in numbers.items()}
    if template := getattr(trainer.processing_class, "chat_template", None):
        settings["chat_template"] = digest_of(template)[:12]
    return plain(settings)


def describe_environment(trainer: Trainer) -> dict[str, Any]:
    """What else can move the bits, so that a replay that differs in it shows nothing."""
    callbacks = {type(c).__name__ for c in trainer.callback_handler.callbacks if not is_logger(c)}
    bases = {package_of(kind) for kind in type(trainer).__mro__} & {"trl", "sentence_transformers"}
    config = getattr(model_of(trainer), "config", None)
    return describe_machine(trainer.args.device) | {
        "transformers": library("transformers").__version__,
        **{name: version(name) for name in ("accelerate", "datasets", "peft", *sorted(bases))},
        **{name: getattr(trainer.args, name) for name in _INCIDENTAL},
        "attention": attention_of(config),
        "trainer": type(trainer).__name__,
        "callbacks": sorted(callbacks - _DISPLAYS),
    }


def is_display(callback: object) -> bool:
    return type(callback).__name__ in _DISPLAYS


def as_recorded(current: Mapping[str, Any], recorded: Mapping[str, Any]) -> dict[str, Any]:
    """What the record knows of. Another release or version of TRL has other keys."""
    return {name: current.get(name, value) for name, value in recorded.items()}


def check_settings(trainer: Trainer, recipe: Mapping[str, Any], findings: Findings) -> None:
    recorded = {PROCESSES: 1} | recipe["arguments"] | recipe.get(SETTINGS, {})
    current = as_recorded(describe_arguments(trainer) | describe_settings(trainer), recorded)
    refuse_changed("The Trainer", recorded, current, findings)
    environment = recipe["environment"]
    warn_changed(environment, as_recorded(describe_environment(trainer), environment), findings)
