"""The side that owns the data."""

import copy
import math
import time
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import torch

from lightning_unlearn._lightning.tasks import Task
from lightning_unlearn.errors import UnlearnError, warn
from lightning_unlearn.evaluation.batches import prepared
from lightning_unlearn.functional.gradients import Vector
from lightning_unlearn.integrations.huggingface import CausalLMTask
from lightning_unlearn.methods import SSD, LossMethod, Method, OrthoGrad, SalUn, resolve_method
from lightning_unlearn.methods._approximate.context import Context, Outcome
from lightning_unlearn.methods._approximate.goals import MatchUnseen, resolve_goal
from lightning_unlearn.methods._approximate.sets import SampleSet
from lightning_unlearn.methods.approximate import StepMethod
from lightning_unlearn.mpu.architectures import empty_model
from lightning_unlearn.mpu.equivariance import equivariant
from lightning_unlearn.mpu.messages import COPY, UPDATE, Folder, MessagePart, Outbox, read_message
from lightning_unlearn.mpu.schedule import calibrate, repeat
from lightning_unlearn.requests import UnlearnResult
from lightning_unlearn.requests.result import Status

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_CONFIG = "config.json"
_NOT_APPLIED = (
    "Measured on the first copy, with its noise. The server's model changes only when it applies "
    "the updates, and may then fall short of the goal: check what it answers."
)


class MPUClient:
    """Unlearns on each of a server's copies, and writes nothing but the changes of their weights.

    Args:
        method: A loss-based method or OrthoGrad, or its name.
        forget: The text to forget, in batches of ``input_ids``, ``attention_mask`` and ``labels``.
        retain: Text that the model should keep, in like batches.
        held_out: Like text that the model never saw, for ``goal="match_unseen"``. Without it that
            goal becomes ``"suppress"``.
        task: In place of the causal language model's loss.
        device: By default CUDA if there is one, else the CPU.

    Raises:
        UnlearnError: If the method cannot take the same steps on each copy, or the data, the task
            or the device cannot be used.
    """

    def __init__(
        self,
        method: str | Method,
        *,
        forget: Any,
        retain: Any = None,
        held_out: Any = None,
        task: Task | None = None,
        device: str | torch.device | None = None,
    ) -> None:
        self._method = _usable(resolve_method(method))
        if task is not None and not isinstance(task, Task):
            raise UnlearnError(
                f"task= is a {type(task).__name__}, which is not a task. Pass an object with "
                "loss(model, batch) and predict(model, batch), or leave it out."
            )
        if held_out is None and isinstance(resolve_goal(self._method.goal), MatchUnseen):
            self._method.goal = "suppress"
            warn(
                "goal='match_unseen' needs held_out=, so the goal is 'suppress', which goes "
                "further than retraining would. Pass held_out=, or choose a goal."
            )
        self._task, self._device = task, _device(device)
        # An iterator can be read only once, and each copy reads the data.
        self._forget = SampleSet("forget", forget, dict).loader
        self._others = [
            None if data is None else SampleSet(name, data, dict).loader
            for name, data in (("retain", retain), ("held_out", held_out))
        ]

    def run(self, copies: Folder, updates: Folder) -> UnlearnResult:
        """Read the server's folder, and write the one to send back.

        Args:
            copies: The folder that the server published, with ``copy-1``, ``copy-2`` and so on.
            updates: The folder to write. Earlier updates in it are replaced.

        Returns:
            What the method did on the first copy. It stays with the client. After the status
            ``"target_missed"``, nothing is written.

        Raises:
            UnlearnError: If a copy is missing or damaged, the data does not fit the model, or
                ``updates`` cannot be written or has other files in the way.
        """
        started = time.perf_counter()
        parts = read_message(COPY, copies)
        for part in parts:
            part.check_files()
        model = self._empty_model(parts)
        method = equivariant(self._method, model)
        with Outbox(UPDATE, updates, parts[0].round, len(parts)) as outbox:
            first, schedule = calibrate(method, self._context(model, parts[0]))
            samples = first.samples
            if first.met:
                outbox.add(_change(model, parts[0]))
                for part in parts[1:]:
                    samples += repeat(method, self._context(model, part), schedule).samples
                    outbox.add(_change(model, part))
                outbox.send()
        result = _result(method, first, moved=bool(schedule.steps))
        result.samples_retrained, result.seconds = samples, time.perf_counter() - started
        result.details |= {"round": parts[0].round, "copies": len(parts)}
        return result

    def _empty_model(self, parts: list[MessagePart]) -> "PreTrainedModel":
        """Built here from the configuration, since ``from_pretrained`` trusts a whole folder."""
        first = parts[0]
        for part in parts:
            if _CONFIG not in part.files or part.files[_CONFIG] != first.files[_CONFIG]:
                raise part.refusal(f"its {_CONFIG} is not listed, or is not that of the others")
        settings = first.read_json(_CONFIG)
        dtype = torch.float64 if settings.get("dtype") == "float64" else torch.float32
        # Per-sample gradients by vmap fail in fused attention.
        attention = "eager" if isinstance(self._method, OrthoGrad) else "sdpa"
        try:
            model = empty_model(settings, dtype, attention)
        except UnlearnError:
            raise
        except Exception as error:
            raise first.refusal(f"its {_CONFIG} describes no model ({error})") from error
        return model.to(self._device)

    def _context(self, model: "PreTrainedModel", part: MessagePart) -> Context:
        """A new one for each copy, so that a loss's reference model is that very copy."""
        weights = dict(model.named_parameters())
        for name, tensor in part.tensors(weights):
            weights[name].detach().copy_(tensor)
        task, size = self._task or CausalLMTask(), self._method.batch_size
        return Context(
            model,
            self._forget,
            *self._others,
            task=task,
            place=partial(_placed, model),
            batch_size=size,
        )


def _placed(model: "PreTrainedModel", batch: Any) -> Any:
    """The client did not choose this model, so its tokens may not fit."""
    tokens = batch.get("input_ids") if isinstance(batch, Mapping) else None
    if isinstance(tokens, torch.Tensor):
        known, positions = model.config.vocab_size, getattr(model.config, "n_positions", math.inf)
        if len(strange := tokens[(tokens < 0) | (tokens >= known)]):
            raise UnlearnError(
                f"A batch has the token {int(strange[0])}, and the copies know only {known} "
                "tokens. Encode the text with the server's tokenizer."
            )
        if tokens.shape[-1] > positions:
            raise UnlearnError(
                f"A batch is {tokens.shape[-1]} tokens long, and the copies read at most "
                f"{positions}. Split the long rows."
            )
    return prepared(model, batch)


def _usable(method: Method) -> StepMethod:
    if isinstance(method, LossMethod | OrthoGrad):
        return copy.copy(method)
    if isinstance(method, SSD | SalUn):
        cause = "it picks single weights, and would pick others in each copy's basis"
    elif method.guarantee == "exact":
        cause = "it trains again on the server's data"
    else:
        cause = "only steps on a loss can be repeated alike on each copy"
    name = type(getattr(method, "inner", method)).__name__
    raise UnlearnError(
        f"MPU cannot use {name}: {cause}. Use 'npo', 'gradient_ascent', 'orthograd' or any other "
        "LossMethod."
    )


def _device(given: str | torch.device | None) -> torch.device:
    try:
        default = "cuda" if torch.cuda.is_available() else "cpu"
        return torch.empty(0, device=default if given is None else given).device
    except (RuntimeError, AssertionError, TypeError, ImportError) as error:
        raise UnlearnError(
            f"device={given!r} cannot be used ({error}). Pass 'cpu', or a device that is here."
        ) from error


def _change(model: "PreTrainedModel", part: MessagePart) -> Vector:
    weights = {name: parameter.detach().cpu() for name, parameter in model.named_parameters()}
    change = {name: weights[name] - start for name, start in part.tensors(weights)}
    if not all(tensor.isfinite().all() for tensor in change.values()):
        raise UnlearnError(
            f"The steps that suited the first copy gave weights that are not finite on "
            f"{part.folder.name}, so nothing was written. Take smaller steps, or ask the server "
            "for less noise."
        )
    return change


def _result(method: StepMethod, first: Outcome, *, moved: bool) -> UnlearnResult:
    status: Status = "target_missed" if not first.met else "done" if moved else "nothing_to_do"
    return UnlearnResult(
        status,
        "approximate",
        method=method.identity()[0],
        metrics={"before": first.before, "after" if first.met else "attempted": first.after},
        notes=[*first.notes, _NOT_APPLIED if first.met else "No update was written."],
        details=dict(first.details),
    )
