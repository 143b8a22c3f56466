"""Exports, which carry the influence of the weights that they were made from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ultralytics.engine.model import Model as UltralyticsModel

from lightning_unlearn.integrations.yolo._datasets.intake import Intake
from lightning_unlearn.integrations.yolo._runs.recipes import YOLORecipe
from lightning_unlearn.integrations.yolo._runs.run_records import begin_run
from lightning_unlearn.requests.plain import plain
from lightning_unlearn.store import Model


def export_and_record(
    intake: Intake, model: UltralyticsModel, owners: Sequence[Model], arguments: dict[str, Any]
) -> str:
    """Export an Ultralytics model whose weights came from the recorded ``owners``."""
    store = intake.catalog.store
    calibration = None
    if arguments.get("data") and owners:
        calibration = intake.take(arguments["data"], model.task, unreadable="skip").version
    exported = type(model).export(model, **arguments)
    path = Path(exported)
    files = [file for file in (path, *path.rglob("*")) if file.is_file()]
    export = {
        "checkpoint": Path(getattr(model.model, "pt_path", None) or "best").stem,
        "arguments": plain({key: value for key, value in arguments.items() if key != "data"}),
        "version": calibration.name if calibration else None,
    }
    with store.journal.transaction():
        for owner in owners:
            for file in files:
                store.artifacts.add(file, owner)
            recipe = YOLORecipe.of(store, owner)
            if export not in recipe.exports:
                recipe.exports.append(export)
                recipe.save(store, owner)
            if calibration:
                # Calibration shapes the export, so its images count as validated on.
                split = arguments.get("split") or "val"
                used = [image.hash for image in calibration.images() if image.split == split]
                store.recording.finish_run(begin_run(store, owner, [], used))
    return exported
