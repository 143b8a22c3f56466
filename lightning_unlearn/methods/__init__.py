"""The ways to unlearn. Only ``SISA`` and ``Retrain`` are exact."""

from typing import Any

from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.goals import MatchBase, Suppress
from lightning_unlearn.methods.amun import AMUN
from lightning_unlearn.methods.approximate import GuidedMethod, LossMethod
from lightning_unlearn.methods.base import ExactMethod, Method
from lightning_unlearn.methods.distillation import Distillation
from lightning_unlearn.methods.dpo import DPO
from lightning_unlearn.methods.duck import DUCK
from lightning_unlearn.methods.finetune import FineTune
from lightning_unlearn.methods.gdr_gma import GDRGMA
from lightning_unlearn.methods.grad_diff import GradDiff
from lightning_unlearn.methods.gradient_ascent import GradientAscent
from lightning_unlearn.methods.harry_potter import HarryPotter
from lightning_unlearn.methods.influence import InfluenceUpdate
from lightning_unlearn.methods.neggrad_plus import NegGradPlus
from lightning_unlearn.methods.npo import NPO
from lightning_unlearn.methods.orthograd import OrthoGrad
from lightning_unlearn.methods.own import OwnMethod
from lightning_unlearn.methods.retrain import Retrain
from lightning_unlearn.methods.rmu import RMU
from lightning_unlearn.methods.salun import SalUn
from lightning_unlearn.methods.satimp import SatImp
from lightning_unlearn.methods.scar import SCAR
from lightning_unlearn.methods.scrub import SCRUB
from lightning_unlearn.methods.shrink_repair import ShrinkRepair
from lightning_unlearn.methods.simnpo import SimNPO
from lightning_unlearn.methods.sisa import SISA
from lightning_unlearn.methods.ssd import SSD
from lightning_unlearn.methods.undial import UNDIAL
from lightning_unlearn.methods.wga import WGA

__all__ = [
    "AMUN",
    "DPO",
    "DUCK",
    "GDRGMA",
    "NPO",
    "RMU",
    "SCAR",
    "SCRUB",
    "SISA",
    "SSD",
    "UNDIAL",
    "WGA",
    "Context",
    "Distillation",
    "FineTune",
    "GradDiff",
    "GradientAscent",
    "HarryPotter",
    "InfluenceUpdate",
    "LossMethod",
    "MatchBase",
    "Method",
    "NegGradPlus",
    "OrthoGrad",
    "Retrain",
    "SalUn",
    "SatImp",
    "ShrinkRepair",
    "SimNPO",
    "Suppress",
]

_BY_NAME: dict[str, type[Method]] = {
    method.name: method
    for method in (
        SISA,
        Retrain,
        ShrinkRepair,
        OrthoGrad,
        GradientAscent,
        NegGradPlus,
        FineTune,
        InfluenceUpdate,
        SCRUB,
        SSD,
        SalUn,
        GDRGMA,
        DUCK,
        SCAR,
        AMUN,
        GradDiff,
        NPO,
        SimNPO,
        DPO,
        RMU,
        Distillation,
        UNDIAL,
        WGA,
        SatImp,
        HarryPotter,
    )
}


def built_in_methods() -> list[Method]:
    """One of each, at its defaults."""
    return [method() for method in _BY_NAME.values()]


def resolve_method(method: Any) -> Method:
    """From a name, a ``Method``, or any other object with ``guarantee`` and ``run(context)``."""
    if isinstance(method, ExactMethod | GuidedMethod):
        return method
    if isinstance(method, str) and method in _BY_NAME:
        return _BY_NAME[method]()
    if isinstance(method, type):
        raise UnlearnError(f"method= is a class. Pass an instance: {method.__name__}().")
    if callable(getattr(method, "run", None)):
        return OwnMethod.around(method)
    raise UnlearnError(
        f"method={method!r} is unknown. Use one of {some(_BY_NAME, len(_BY_NAME))}, or an "
        "instance of a class from lightning_unlearn.methods."
    )
