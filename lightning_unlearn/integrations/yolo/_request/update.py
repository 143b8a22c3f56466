"""What a request does to one YOLO model, as the request driver sees it."""

from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._request.notes import model_notes
from lightning_unlearn.integrations.yolo._request.plan import YOLOPlan, is_tainted
from lightning_unlearn.integrations.yolo._runs.options import RerunOptions
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe, first_phase_of
from lightning_unlearn.requests import Service
from lightning_unlearn.requests.driver import ModelUpdate
from lightning_unlearn.store import Model


class YOLOUpdate(ModelUpdate):
    """Describes a retraining without Ultralytics, which only ``run`` needs."""

    model: Model

    def __init__(self, intake: Intake, plan: YOLOPlan, options: RerunOptions, model: Model) -> None:
        self._intake, self._plan, self._options, self.model = intake, plan, options, model
        store = intake.catalog.store
        recipe = YOLORecipe.of(store, model)
        notes = list(model_notes(store, model, options.callbacks, by_subject=plan.by_subject))
        visits = full = self._visits(recipe)
        if first := first_phase_of(store, model):
            if is_tainted(store, first, plan.erased):
                notes.append("Some of the images were not withdrawable, so both phases are redone.")
            else:
                full += self._visits(YOLORecipe.of(store, first))
        self.service = Service(
            model.label,
            "retrain",
            "exact",
            settings={key: recipe.arguments.get(key) for key in ("task", "epochs", "seed")},
            samples_retrained=visits,
            samples_full=full,
            weights_before=model.weights,
            notes=[f"{model.label}: {note}" for note in notes],
        )

    def _visits(self, recipe: YOLORecipe) -> int:
        images = self._intake.catalog.get(recipe.version).splits["train"]
        return images * int(recipe.arguments.get("epochs") or 0)

    def run(self, request: int) -> Model:
        from lightning_unlearn.integrations.yolo._request.rerun import Rerun

        return Rerun(self._intake, self._plan, self._options, self.model, self.service).run(request)
