"""Generating text with an ensemble of transformers models.

The first member runs transformers' own ``generate``, so sampling, beams and stopping rules all
work. At each of its forward passes the others take the same step with caches of their own, and the
next token is chosen from the combined logits.
"""

import copy
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from lightning_unlearn._runtime.patches import patched
from lightning_unlearn.errors import UnlearnError

_CACHE_NAMES = frozenset({"past_key_values", "cache"})
_CACHE_CHANGES = (
    "reorder_cache",
    "crop",
    "batch_select_indices",
    "batch_repeat_interleave",
    "activate_past_recording",
)


def generate_together(
    members: Sequence[nn.Module], combine: Callable[..., Tensor], *args: Any, **options: Any
) -> Any:
    leader, *others = map(_generator_in, members)
    if _cache_in(options) is not None:
        raise UnlearnError(
            "The given cache is one model's, and each member of an ensemble needs its own. "
            "Leave it out, and pass the whole prompt."
        )
    if _CACHE_NAMES.isdisjoint(inspect.signature(leader.forward).parameters):
        # A recurrent model's state is not a cache that can be kept beside the leader's.
        options["use_cache"] = False
    with ExitStack() as stack:
        followers = _Followers(others, combine, stack)
        stack.enter_context(leader.register_forward_pre_hook(followers.prepare, with_kwargs=True))
        stack.enter_context(leader.register_forward_hook(followers.step, with_kwargs=True))
        if leader.config.is_encoder_decoder:
            encoder = leader.get_encoder()
            stack.enter_context(encoder.register_forward_hook(followers.encode, with_kwargs=True))
        return leader.generate(*args, **options | {"disable_compile": True})


class _Followers:
    def __init__(self, models: list[Any], combine: Callable[..., Tensor], stack: ExitStack) -> None:
        self._models, self._combine, self._stack = models, combine, stack
        self._encoded: list[Any] = []
        self._leaders_cache: Any = None
        self._caches: list[Any] = []

    def encode(
        self, _: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], output: Any
    ) -> None:
        self._encoded = [model.get_encoder()(*args, **inputs) for model in self._models]

    def prepare(self, _: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any]) -> None:
        """A cache that is new is still empty, so a copy of it serves each follower."""
        cache = _cache_in(inputs)
        if cache is None or cache is not self._leaders_cache:
            self._follow(cache, [copy.deepcopy(cache) for _ in self._models])

    def step(self, _: nn.Module, args: tuple[Any, ...], inputs: dict[str, Any], output: Any) -> Any:
        outputs = []
        for place, model in enumerate(self._models):
            own = {k: self._caches[place] if _is_cache(v) else v for k, v in inputs.items()}
            if inputs.get("encoder_outputs") is not None:
                own["encoder_outputs"] = self._encoded_for(place, len(output.logits))
            outputs.append(model(*args, **own))
        if (cache := _cache_in(output)) is not self._leaders_cache:
            self._follow(cache, [_cache_in(own) for own in outputs])
        output["logits"] = self._combine(*(own.logits.float() for own in (output, *outputs)))
        return output

    def _encoded_for(self, place: int, rows: int) -> Any:
        if not self._encoded:
            raise UnlearnError(
                "encoder_outputs= holds one model's, and each member of an ensemble has its own "
                "encoder. Pass the encoder's inputs instead."
            )
        encoded = self._encoded[place]
        # Each beam or sample of a row has a copy of it.
        if (copies := rows // len(encoded.last_hidden_state)) > 1:
            encoded["last_hidden_state"] = encoded.last_hidden_state.repeat_interleave(copies, 0)
        return encoded

    def _follow(self, cache: Any, caches: list[Any]) -> None:
        """Whatever the search does to the leader's cache is done to the others too."""
        self._leaders_cache, self._caches = cache, caches
        changes = {
            name: partial(_call_each, [getattr(own, name) for own in (cache, *caches)])
            for name in _CACHE_CHANGES
            if hasattr(cache, name)
        }
        if changes:
            self._stack.enter_context(patched(cache, **changes))


def _is_cache(value: object) -> bool:
    # Its argument's name differs between models and between releases.
    return hasattr(value, "reorder_cache")


def _cache_in(values: Mapping[str, Any]) -> Any:
    return next(filter(_is_cache, values.values()), None)


def _call_each(functions: list[Callable[..., Any]], *args: Any, **kwargs: Any) -> None:
    for function in functions:
        function(*args, **kwargs)


def holds_generator(member: nn.Module) -> bool:
    return any(hasattr(type(part), "can_generate") for part in member.modules())


def _generator_in(member: nn.Module) -> Any:
    """The transformers model in a member, beneath any PEFT wrapper: LoRA lives in its layers."""
    for part in member.modules():
        if hasattr(part, "prompt_encoder"):
            raise UnlearnError(
                "The members have learned prompts, which an ensemble cannot generate with. Train "
                "LoRA adapters instead."
            )
    found = [m for m in member.modules() if hasattr(type(m), "can_generate") and m.can_generate()]  # type: ignore[operator]
    if not found:
        raise UnlearnError(
            f"The members are of {type(member).__name__}, which holds no transformers model that "
            "can generate. Call the ensemble for its outputs instead."
        )
    # A teacher or a reference model beside the trained one is frozen.
    return next((m for m in found if any(p.requires_grad for p in m.parameters())), found[0])
