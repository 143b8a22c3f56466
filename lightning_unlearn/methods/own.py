"""A user's own method, under the same guard and rollback as the built-in ones."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.functional.gradients import evaluating
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods._approximate.monitor import Assessment, Monitor
from lightning_unlearn.methods.approximate import GuidedMethod
from lightning_unlearn.requests.plain import plain


@dataclass
class OwnMethod(GuidedMethod):
    """Wraps an object with ``run(context)``. Fields named like a built-in method's are honoured."""

    needs_retain = False

    inner: Any

    @classmethod
    def around(cls, inner: Any) -> "OwnMethod":
        if getattr(inner, "guarantee", None) != "approximate":
            raise UnlearnError(
                f"{type(inner).__name__}.guarantee is {getattr(inner, 'guarantee', None)!r}. Set "
                "it to 'approximate': only the library's own retraining is vouched for as exact."
            )
        names = [field.name for field in dataclasses.fields(GuidedMethod)]
        shared: dict[str, Any] = {"goal": None}
        shared |= {name: getattr(inner, name) for name in names if hasattr(inner, name)}
        return cls(inner, **shared)

    def identity(self) -> tuple[str, dict[str, Any]]:
        name = getattr(self.inner, "name", "") or type(self.inner).__name__
        return name, plain(self.inner) if dataclasses.is_dataclass(self.inner) else {}

    def changes_frozen_weights(self) -> bool:
        return True

    def search(self, context: Context, monitor: Monitor) -> Assessment:
        with evaluating(context.model):
            self.inner.run(context)
        context.outcome.details["steps"] = 1
        return monitor.check(1)
