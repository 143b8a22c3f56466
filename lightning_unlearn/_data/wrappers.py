"""The base of the objects that stand in for a user's dataset, loader or iterator."""

from typing import Any

_STATE_METHODS = ("state_dict", "load_state_dict")


class Forwarding:
    """Stands in for ``wrapped``, since ``worker_init_fn`` and others expect its attributes."""

    wrapped: Any

    def __init__(self, wrapped: Any, **own: Any) -> None:
        # From Python 3.12, the protocols by which a resumed fit finds these skip __getattr__.
        state = {name: getattr(wrapped, name) for name in _STATE_METHODS if hasattr(wrapped, name)}
        vars(self).update(state, wrapped=wrapped, **own)

    def __getattr__(self, name: str) -> Any:
        if name == "wrapped" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.wrapped, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in vars(self):
            vars(self)[name] = value
        else:
            setattr(self.wrapped, name, value)
