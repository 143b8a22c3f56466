"""The only place that touches the private parts of torch's FSDP.

``tests/processes/test_fsdp.py`` trains through all of them.
"""

import sys
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn._runtime.internals import LENT
from lightning_unlearn._runtime.patches import patched
from lightning_unlearn._weights.split.tensors import FlatRange, SplitTensor

ROOT = "_fsdp_root"
"""Where a module keeps the FSDP1 wrapper around it, which torch does not lead back to."""
_BOOKKEEPING = (ROOT, "_device_mesh", "__composable_api_", "_is_fsdp_", "_fsdp_use_orig_")
_WRAPPED = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_STATE_HOOKS = (
    "_state_dict_pre_hooks",
    "_state_dict_hooks",
    "_load_state_dict_pre_hooks",
    "_load_state_dict_post_hooks",
)
FLAT_PARAMETER = "_flat_param"


def _fsdp_class(name: str) -> Any:
    """Asking for the class would import it."""
    return getattr(sys.modules.get("torch.distributed.fsdp"), name, ())


def is_wrapper(module: object) -> bool:
    return isinstance(module, _fsdp_class("FullyShardedDataParallel"))


def is_sharded_tensor(value: object) -> bool:
    """What FSDP1 puts into a sharded checkpoint."""
    package = sys.modules.get("torch.distributed._shard.sharded_tensor")
    return isinstance(value, getattr(package, "ShardedTensor", ()))


def is_flattened(parameter: Tensor) -> bool:
    return hasattr(parameter, "_fsdp_flattened")


def own_class(owner: object) -> type:
    """``fully_shard`` gives a module a new class, derived from its own."""
    is_derived = isinstance(owner, _fsdp_class("FSDPModule"))
    return type(owner).__bases__[-1] if is_derived else type(owner)


def own_attributes(owner: object) -> dict[str, Any]:
    """Less what FSDP and Lightning keep there to split the weights, and an ensemble's."""
    if is_wrapper(owner):
        return {}
    lent = vars(owner).get(LENT, ())
    return {
        name: value
        for name, value in vars(owner).items()
        if not (name.startswith(_BOOKKEEPING) or name in lent)
    }


def unwrapped_name(name: str) -> str:
    """What a part or a tensor was called before its layers were wrapped."""
    return ".".join(part for part in name.split(".") if part not in _WRAPPED)


@contextmanager
def gathering_nothing(wrappers: list[Any]) -> Iterator[None]:
    """``state_dict`` and ``load_state_dict`` then see each rank's own tensors, as they lie."""
    with ExitStack() as stack:
        for wrapper in wrappers:
            stack.enter_context(patched(wrapper, **{name: OrderedDict() for name in _STATE_HOOKS}))
        yield


def flat_parts(wrapper: Any) -> Iterator[tuple[nn.Module, str, Tensor | SplitTensor]]:
    """The owner, the name and this rank's memory of each parameter that the wrapper manages."""
    if (handle := wrapper._handle) is None:
        return
    flat, parts = handle.flat_param, {}
    own = getattr(flat, "_local_shard", flat).detach()
    for info, shape, place in zip(
        flat._param_infos, flat._shapes, flat._shard_param_infos, strict=True
    ):
        start, length = place.intra_param_start_idx or 0, place.numel_in_shard or 0
        local = own[place.offset_in_shard or 0 :][:length]
        division = FlatRange(handle.process_group, handle.device, start, length)
        is_split = handle.uses_sharded_strategy
        part = SplitTensor(local, shape, division) if is_split else local.view(shape)
        parts[info.module, info.param_name] = part
        yield info.module, info.param_name, part
    for tied in flat._shared_param_infos:
        yield tied.module, tied.param_name, parts[tied.prim_module, tied.prim_param_name]


def full_precisions(wrapper: Any) -> dict[str, torch.dtype]:
    """Of the buffers below it, by name. Mixed precision lowers them at the first step."""
    return dict(wrapper._buffer_name_to_orig_dtype)


def drop_gathered_weights(wrapper: Any) -> None:
    """A pass without gradients leaves them behind, and the next step would use them again."""
    handle = wrapper._handle
    if handle and hasattr(handle.flat_param, "_local_shard"):
        handle.reshard(handle.uses_sharded_strategy)
        handle._prefetched = False


def raise_buffers_until_next_pass(wrapper: Any) -> None:
    """FSDP lowers their precision only before its first pass, and a retraining has a first too."""
    from torch.distributed.fsdp import _runtime_utils as runtime

    def lower(*arguments: Any) -> None:
        hook.remove()
        buffers, dtypes = runtime._get_buffers_and_dtypes_for_computation(wrapper, wrapper)
        runtime._cast_buffers_to_dtype_and_device(buffers, dtypes, wrapper.compute_device)

    if wrapper._is_root:
        full = full_precisions(wrapper)
        for name, buffer in wrapper.named_buffers():
            buffer.data = buffer.data.to(full.get(unwrapped_name(name), buffer.dtype))
        hook = wrapper.register_forward_pre_hook(lower)
