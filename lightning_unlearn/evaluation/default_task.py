"""The default task, for ensembles as well as single modules."""

from torch import Tensor, nn

from lightning_unlearn._learners.bound_module import bind
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn._lightning.tasks import ModuleTask, Task
from lightning_unlearn.evaluation.scores import ScoringTask
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.sisa.ensemble import ShardEnsemble


def own_task(model: nn.Module) -> Task | ScoringTask | None:
    """The task that a module, or an ensemble's member, brings as its ``unlearning_task``."""
    owner = model.members[0] if isinstance(model, ShardEnsemble) else model
    return getattr(owner, "unlearning_task", None)


class DefaultTask(ModuleTask):
    """An ensemble has no ``training_step``, so it borrows one from a copy of a member."""

    def __init__(self, *, from_step: bool = False) -> None:
        super().__init__(from_step=from_step)
        self._hosts: dict[ShardEnsemble, nn.Module] = {}

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        if isinstance(model, ShardEnsemble) and hasattr(model.members[0], "training_step"):
            if model not in self._hosts:
                self._hosts[model] = copy_of(model.members[0])
                bind(self._hosts[model], model)
            model = self._hosts[model]
        return super().loss(model, batch)
