"""Ultralytics YOLO: trace an image to every model that saw it, cut a new version, retrain.

Versions, imports and traces need neither torch nor Ultralytics, so those load only to train.
"""

from lightning_unlearn.integrations.yolo.lookalikes import Lookalike
from lightning_unlearn.integrations.yolo.project import TrainedModel, YOLOProject
from lightning_unlearn.integrations.yolo.tracing import Trace
from lightning_unlearn.integrations.yolo.unlearning import YOLOResult
from lightning_unlearn.integrations.yolo.versions import Difference, Image, Version

__all__ = [
    "Difference",
    "Image",
    "Lookalike",
    "Trace",
    "TrainedModel",
    "Version",
    "YOLOProject",
    "YOLOResult",
]
