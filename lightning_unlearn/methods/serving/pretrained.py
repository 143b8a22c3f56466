"""What an approximate request owes a model that came from ``from_pretrained``."""

from pathlib import Path

from torch import nn

from lightning_unlearn.errors import UnlearnError


def weight_files(folder: Path, *, adapter: bool) -> list[Path]:
    """The weights that ``save_pretrained`` writes for an adapter, or for a whole model."""
    stems = ("adapter_model",) if adapter else ("model", "pytorch_model")
    found = (path for stem in stems for path in folder.glob(f"{stem}*"))
    return sorted(p for p in found if p.suffix in (".safetensors", ".bin") and p.is_file())


def refuse_quantised(model: nn.Module, otherwise: str) -> None:
    for part in model.modules():
        config = vars(part).get("config")
        if vars(part).get("is_quantized") or getattr(config, "quantization_config", None):
            raise UnlearnError(
                f"{type(part).__name__} is quantised, so an adapter cannot be merged into it "
                f"without being rounded away. {otherwise}, or load the model unquantised."
            )
