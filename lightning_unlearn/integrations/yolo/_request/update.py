"""What a request does to one YOLO model, as the request driver sees it."""

from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._request.notes import model_notes
from lightning_unlearn.integrations.yolo._request.options import RerunOptions
from lightning_unlearn.integrations.yolo._request.plan import YOLOPlan
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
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
        notes = model_notes(store, model, options.callbacks, by_subject=plan.by_subject)
        visits = intake.catalog.get(recipe.version).splits["train"]
        visits *= int(recipe.arguments.get("epochs") or 0)
        self.service = Service(
            model.label,
            "retrain",
            "exact",
            settings={key: recipe.arguments.get(key) for key in ("task", "epochs", "seed")},
            samples_retrained=visits,
            samples_full=visits,
            weights_before=model.weights,
            notes=[f"{model.label}: {note}" for note in notes],
        )

    def run(self, request: int) -> Model:
        from lightning_unlearn.integrations.yolo._request.rerun import Rerun

        return Rerun(self._intake, self._plan, self._options, self.model, self.service).run(request)
