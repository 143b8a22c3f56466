"""NoT: unlearning by negating weights (Khalil et al., arXiv 2503.05657)."""

from dataclasses import dataclass

from lightning_unlearn.errors import some
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.state_vectors import change


@dataclass(kw_only=True)
class NoT(FederatedMethod):
    """Negates the first layer's weights, then fine-tunes. The leaving client is not needed.

    The later layers no longer fit the first, so the rounds have to teach them again.

    Attributes:
        rounds: Of fine-tuning with the remaining clients.
        layer: The layer's name in the module. By default it is the first one that was registered
            and trained, which need not be the first that runs.

    Raises:
        UnlearnError: If ``rounds`` is no whole number from 0 up.
    """

    name = "not"

    rounds: int = 10
    layer: str | None = None

    def check(self, departure: Departure) -> None:
        """Refuse if there is no such layer."""
        if self._weight(departure) is None:
            layers = [name.removesuffix(".weight") for name in _trained_matrices(departure)]
            mend = f"Name one of {some(layers)}" if layers else "Use another method"
            departure.findings.refuse(
                f"NoT(layer={self.layer!r}) finds no trained layer with a weight matrix. {mend}."
            )

    def opening_rounds(self, departure: Departure) -> int:
        """None: the server negates the weights by itself."""
        return 0

    def change(self, departure: Departure) -> None:
        """Negate the layer's weights, under each of their names, and leave its bias."""
        name, state = self._weight(departure), departure.state
        assert name is not None
        tied = [other for other in _trained_matrices(departure) if state[other].equal(state[name])]
        departure.state = state | dict.fromkeys(tied, -state[name])
        departure.details["negated"] = name

    def _weight(self, departure: Departure) -> str | None:
        names = _trained_matrices(departure)
        wanted = (self.layer, f"{self.layer}.weight")
        return next((name for name in names if self.layer is None or name in wanted), None)


def _trained_matrices(departure: Departure) -> list[str]:
    moves = change(departure.start, departure.original)
    return [name for name, move in moves.items() if move.ndim > 1 and move.any()]
