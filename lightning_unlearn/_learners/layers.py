"""Building the layers that a module leaves to ``configure_model``, outside a fit."""

from typing import Any

from lightning_unlearn._lightning.settings import was_split
from lightning_unlearn._runtime.patches import do_nothing
from lightning_unlearn._weights.hashes import state_dict_of
from lightning_unlearn._weights.split.files import map_files_of
from lightning_unlearn._weights.split.modules import is_split
from lightning_unlearn._weights.stored import Start
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store import Model, Store


def build_layers(store: Store, record: Model, module: Any) -> None:
    """Call ``configure_model``, unless all that it has left to do is to split the weights."""
    configure = getattr(module, "configure_model", do_nothing)
    if not (is_split(module) or was_split(record)):
        configure()
        return
    map_files_of(store)
    if is_split(module) or state_dict_of(module).keys() >= Start.of(store, record).state.keys():
        return
    try:
        configure()
    except Exception as error:
        raise UnlearnError(
            f"{type(module).__name__}.configure_model failed outside a Trainer ({error!r}). To "
            "load the whole model, have it build the layers, and split them only if "
            "self.device_mesh is not None."
        ) from error
