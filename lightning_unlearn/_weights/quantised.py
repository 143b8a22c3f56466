"""Reading the weights of quantised layers, whatever their format, from what the layers answer."""

import copy
import warnings
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from lightning_unlearn._weights.sketches import CORNER, corner_of, is_plain

_PACKED = (torch.int8, torch.uint8, torch.int32, torch.float8_e4m3fn, torch.float8_e5m2)


def quantised_corners(module: nn.Module) -> dict[str, Tensor | None]:
    """The corner of each such linear layer's ``weight``, or None if the layer cannot run here."""
    return {
        f"{path}.weight".lstrip("."): _corner(layer, packed)
        for path, layer, packed in _quantised_layers(module)
    }


def _quantised_layers(module: nn.Module) -> Iterator[tuple[str, nn.Module, Tensor]]:
    for path, layer in module.named_modules():
        own = dict([*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)])
        packed = [value for value in own.values() if value.dtype in _PACKED and value.ndim == 2]
        is_linear = hasattr(layer, "in_features") or any(name.endswith("weight") for name in own)
        if packed and is_linear and not is_plain(own.get("weight")):
            yield path, layer, max(packed, key=Tensor.numel)


def _corner(layer: nn.Module, packed: Tensor) -> Tensor | None:
    inputs = getattr(layer, "in_features", packed.shape[1])
    dtypes = [own.dtype for own in (*layer.parameters(), *layer.buffers()) if is_plain(own)]
    # The last row is zero, and gives the bias.
    units = torch.eye(min(inputs, CORNER) + 1, inputs, device=packed.device)
    units[-1] = 0
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"):
            # Some layers repack their weights, or choose a precision, at their first call.
            answers = copy.deepcopy(layer)(units.to(dtypes[0] if dtypes else torch.float32))
        return corner_of((answers[:-1].float() - answers[-1].float()).T)
    except Exception:
        # Its kernel may need another device. The caller then answers "unknown".
        return None
