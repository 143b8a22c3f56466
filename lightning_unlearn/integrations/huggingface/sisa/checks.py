"""What SISA cannot honour in a ``transformers.Trainer``."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch
from torch import nn

from lightning_unlearn._data.fit_data import FitData
from lightning_unlearn._data.loaders import is_stream
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.integrations.huggingface.models import library, model_of
from lightning_unlearn.integrations.huggingface.trainer.references import modules_held_by
from lightning_unlearn.requests.findings import Findings

if TYPE_CHECKING:
    from transformers import Trainer

_OR_LINEAGE = "or use HFLineageCallback, which retrains the whole model"
_SHARED = "would carry something from each shard into the next"
_CHOOSES = "needs validation inside each shard, and shards are not evaluated"
_UNFIT_SETTINGS = {
    "load_best_model_at_end": _CHOOSES,
    "metric_for_best_model": _CHOOSES,
    "auto_find_batch_size": f"finds a size that {_SHARED}",
    "sync_ref_model": f"trains the reference, which {_SHARED}",
}


def check_trainer(trainer: Trainer, findings: Findings, *, own_scheduler: bool) -> None:
    def refuse(what: str, cause: str, mend: str = "Leave it out") -> None:
        findings.refuse(f"SISA cannot honour {what}: it {cause}. {mend}, {_OR_LINEAGE}.")

    args = trainer.args
    for name, cause in _UNFIT_SETTINGS.items():
        is_implied = name == "metric_for_best_model" and args.load_best_model_at_end
        if (value := getattr(args, name, None)) and not is_implied:
            refuse(f"{name}={value!r}", cause)
    for callback in trainer.callback_handler.callbacks:
        if isinstance(callback, library("transformers").EarlyStoppingCallback):
            refuse(type(callback).__name__, _CHOOSES)
    if own_scheduler:
        cause = "was built for the steps of all rows"
        refuse("a scheduler in optimizers=", cause, "Name one with lr_scheduler_type=")
    if args.max_steps <= 0 and args.num_train_epochs <= 0:
        findings.refuse(f"num_train_epochs={args.num_train_epochs} trains nothing. Give more.")
    with findings.collecting():
        _require_lora(model_of(trainer))


def check_rows(fit_data: FitData, findings: Findings) -> None:
    [loader] = fit_data.train
    if is_stream(loader):
        findings.refuse(
            f"SISA cannot honour the stream {type(loader.dataset).__name__}: it reads rows by "
            f"index. Load the dataset without streaming=True, {_OR_LINEAGE}."
        )
    elif not len(loader.dataset):
        findings.refuse("The training dataset is empty. Give it some rows.")


def _require_lora(model: nn.Module) -> None:
    configs = getattr(model, "peft_config", {})
    kinds = {type(config).__name__ for config in configs.values()}
    if kinds != {"LoraConfig"}:
        raise UnlearnError(
            f"SISA trains one LoRA adapter a shard, and this {type(model).__name__} has "
            f"{some(sorted(kinds)) or 'none'}. Pass peft_config=LoraConfig(...) to TRL, or wrap "
            f"the model with peft.get_peft_model; {_OR_LINEAGE}."
        )
    if not any(p.requires_grad for p in model.parameters()):
        raise UnlearnError("The adapter is frozen. Load it with is_trainable=True.")


class SharedWeights:
    """The frozen base and the references. Every shard reads them, so none may change them."""

    def __init__(self, trainer: Trainer) -> None:
        own = {id(p) for p in model_of(trainer).parameters() if p.requires_grad}
        modules = {"model": model_of(trainer), **dict(modules_held_by(trainer))}
        self._tensors = {
            f"{owner}.{name}": parameter
            for owner, module in modules.items()
            for name, parameter in module.named_parameters()
            if id(parameter) not in own and not parameter.is_meta
        }
        self._sums = self._summed()

    def require_unchanged(self) -> None:
        if changed := [name for name, own in self._summed().items() if own != self._sums[name]]:
            raise UnlearnError(
                f"Training changed {some(changed)}, which all shards share, so they would not be "
                f"isolated. Keep the base and any reference frozen, {_OR_LINEAGE}."
            )

    def _summed(self) -> dict[str, int]:
        return {name: _sum_of_bits(parameter.data) for name, parameter in self._tensors.items()}


def _sum_of_bits(tensor: torch.Tensor) -> int:
    """Far quicker than a hash. A sum of floats could hide a small change."""
    data = tensor.reshape(-1).view(torch.uint8)
    is_aligned = len(data) % 8 == data.storage_offset() % 8 == 0
    return int((data.view(torch.int64) if is_aligned else data).sum())
