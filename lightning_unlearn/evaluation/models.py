"""The models that one evaluation compares."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from lightning.pytorch import LightningDataModule
from torch import nn

from lightning_unlearn._weights.hashes import weights_hash
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import TRANSFER_HOOKS

UNLEARNED, ORIGINAL, RETRAINED = "unlearned", "original", "retrained"


@dataclass(frozen=True)
class Models:
    """Modules in a fixed order. Arrays of scores have a row for each, in that order."""

    modules: Sequence[nn.Module]
    roles: Sequence[str]
    hashes: Sequence[str]
    datamodule: LightningDataModule | None = None
    """Its transfer hooks run on every batch."""

    @classmethod
    def of(
        cls,
        model: object,
        original: object,
        retrained: object,
        datamodule: LightningDataModule | None,
    ) -> Self:
        if datamodule is not None and not all(hasattr(datamodule, h) for h in TRANSFER_HOOKS):
            raise UnlearnError(
                f"datamodule= is a {type(datamodule).__name__}. Pass the LightningDataModule "
                "whose transfer hooks the training used; samples go in forget=, retain= and test=."
            )
        cast = [(UNLEARNED, _checked("model", model))]
        if original is not None:
            cast.append((ORIGINAL, _checked("original", original)))
        if isinstance(retrained, nn.ModuleList) or (
            isinstance(retrained, Iterable) and not isinstance(retrained, nn.Module | str)
        ):
            cast += [(RETRAINED, _checked("retrained", module)) for module in retrained]
        elif retrained is not None:
            cast.append((RETRAINED, _checked("retrained", retrained)))
        hashes = [weights_hash(module) for _, module in cast]
        models = cls([module for _, module in cast], [role for role, _ in cast], hashes, datamodule)
        references = [hashes[row] for row in models.rows(RETRAINED)]
        if len(set(references)) < len(references):
            raise UnlearnError(
                "Two of the models in retrained= have the same weights, so they cannot show how "
                "retraining varies. Train each with a seed of its own, or pass only one."
            )
        return models

    def rows(self, role: str) -> list[int]:
        return [row for row, own in enumerate(self.roles) if own == role]

    def describe(self, row: int) -> str:
        role, peers = self.roles[row], self.rows(self.roles[row])
        return f"the {role} model" if len(peers) == 1 else f"{role} model {peers.index(row) + 1}"


def _checked(name: str, module: object) -> nn.Module:
    if not isinstance(module, nn.Module):
        raise UnlearnError(
            f"{name}= holds a {type(module).__name__}, not a module. Pass a torch.nn.Module with "
            "its weights loaded, such as result.model or what lightning_unlearn.load returns."
        )
    return module
