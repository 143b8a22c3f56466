"""What merging PEFT's adapters makes of a ``state_dict``, worked out without the model."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from lightning_unlearn.store import Model

ADAPTERS = "adapters"
"""In the description of a module: for each LoRA layer, its active adapters and their scales."""
BASE = ".base_layer."
_SAVED_COPY = re.compile(r"\.modules_to_save\.([^.]+)(?=\.)")
_MEMBER = re.compile(r"^members\.\d+\.")


def describe_adapters(module: nn.Module) -> dict[str, Any]:
    """Only layers that merge by adding a scaled product are listed. DoRA's, for one, do not."""
    described = {}
    layer: Any
    for path, layer in module.named_modules():
        own = vars(layer)
        if not isinstance(own.get("scaling"), dict) or not hasattr(layer, "lora_A"):
            continue
        scales = {n: float(own["scaling"][n]) for n in layer.active_adapters if n in own["scaling"]}
        variants = (own.get(kind, {}) for kind in ("lora_variant", "use_dora", "lora_bias"))
        is_plain = not any(kind.get(name) for kind in variants for name in scales)
        if is_plain and not own.get("parameter_name") and not own.get("kernel_size"):
            described[path] = [scales, bool(own.get("fan_in_fan_out"))]
    return {ADAPTERS: described} if described else {}


def adapters_of(model: Model) -> dict[str, Any]:
    return dict(model.recipe.get("module", {}).get(ADAPTERS, {}))


@dataclass(frozen=True)
class Product:
    """One adapter's part in a merged weight: ``scale * (left @ right)``, perhaps transposed."""

    left: Tensor
    right: Tensor
    scale: float
    is_transposed: bool

    def value(self, dtype: torch.dtype | None = None, size: int | None = None) -> Tensor:
        """With PEFT's own roundings. ``size`` limits the rows and the columns."""
        dtype = dtype or self.left.dtype
        exact = torch.promote_types(dtype, torch.float32)
        left, right = self.left[:size], self.right[:, :size]
        product = left.to("cpu", dtype).to(exact) @ right.to("cpu", dtype).to(exact)
        return ((product.T if self.is_transposed else product) * self.scale).to(dtype)


def products_for(
    name: str, state: Mapping[str, Any], adapters: Mapping[str, Any]
) -> list[Product] | None:
    """What a merge adds to the tensor ``name``, or None if that is not known."""
    layer, found, leaf = name.partition(BASE)
    if not found or leaf == "bias":
        return []
    if (described := adapters.get(layer) or adapters.get(_MEMBER.sub("", layer))) is None:
        return None
    if leaf != "weight":
        # Such as the scales of a quantised base.
        return []
    scales, is_transposed = described
    products = []
    for adapter, scale in scales.items():
        linear = [state.get(f"{layer}.lora_{side}.{adapter}.weight") for side in "BA"]
        embedding = [state.get(f"{layer}.lora_embedding_{side}.{adapter}") for side in "BA"]
        left, right = embedding if linear[0] is None else linear
        if left is None or right is None or left.ndim != 2:
            return None
        products.append(Product(left, right, scale, is_transposed or linear[0] is None))
    return products


def adapted_layers(names: Collection[str], changed: Collection[str]) -> set[str]:
    """The layers with a base that hold one of the ``changed`` tensors."""
    layers = {name.partition(BASE)[0] for name in names if BASE in name}
    return {
        layer
        for name in (changed if layers else ())
        for dot in re.finditer(r"\.", name)
        if (layer := name[: dot.start()]) in layers
    }


def merged_names(state: Mapping[str, Any], adapters: Mapping[str, Any]) -> dict[str, str]:
    """For each tensor that a merge leaves, its name after the merge and its name before."""
    active = {name for scales, _ in adapters.values() for name in scales} or {"default"}
    return {
        merged_name(name): name
        for name in state
        if ".lora_" not in name and ".original_module." not in name
        if not (saved := _SAVED_COPY.search(name)) or saved[1] in active
    }


def merged_name(name: str) -> str:
    return _SAVED_COPY.sub("", name).replace(BASE, ".")
