"""FedRecovery (Zhang et al., IEEE Transactions on Information Forensics and Security 18, 2023)."""

from dataclasses import dataclass

import torch

from lightning_unlearn._arguments import real_number
from lightning_unlearn.federated.departure import Departure
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.state_vectors import moved


@dataclass(kw_only=True)
class FedRecovery(FederatedMethod):
    """Subtracts a weighted mean of the leaving client's past contributions, and adds noise.

    It needs no client at all, but the fit must have had ``keep_updates=True``. It takes out about
    one round's worth of the client, so after a long fit it forgets little.

    Attributes:
        rounds: Of fine-tuning afterwards. The paper has none.
        noise: The standard deviation of the Gaussian noise on each trained weight. The paper's
            privacy bound rests on conditions that cannot be checked here, so none is claimed.

    Raises:
        UnlearnError: If a setting is out of range.
    """

    name = "fedrecovery"

    rounds: int = 0
    noise: float = 0.02

    def __post_init__(self) -> None:
        super().__post_init__()
        self.noise = real_number("noise", self.noise, least=0)

    def check(self, departure: Departure) -> None:
        """Refuse if the fit did not keep the clients' updates."""
        if not all(departure.residuals.cover(departure.numbers[n]) for n in departure.leaving):
            departure.findings.refuse(
                "FedRecovery needs the clients' past updates, and this fit did not keep them. Use "
                "another method, such as 'fedmemprune', or start a fit with keep_updates=True."
            )

    def opening_rounds(self, departure: Departure) -> int:
        """None: the server has all that it needs."""
        return 0

    def change(self, departure: Departure) -> None:
        """Subtract each leaving client's residual, and add the noise."""
        residuals = [departure.residuals.of(departure.numbers[name]) for name in departure.leaving]
        correction = {}
        for name in residuals[0] if residuals else ():
            total = torch.stack([residual[name] for residual in residuals]).sum(0)
            if total.any():
                # Seeded by content, so that tied weights get the same noise.
                seed = departure.seed(f"noise {float(total.double().sum())}")
                noise = torch.randn(total.shape, generator=torch.Generator().manual_seed(seed))
                correction[name] = self.noise * noise - total
        departure.state = moved(departure.state, correction)
