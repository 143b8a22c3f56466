"""Ultralytics YOLO: trace an image to every model that saw it, cut a new version, retrain.

Versions, imports and traces need neither torch nor Ultralytics, so those load only to train.
"""

from lightning_unlearn.integrations.yolo._datasets.lookalikes import Lookalike
from lightning_unlearn.integrations.yolo._datasets.names import frames_and_tiles
from lightning_unlearn.integrations.yolo._datasets.versions import Difference, Image, Version
from lightning_unlearn.integrations.yolo._request.result import YOLOResult
from lightning_unlearn.integrations.yolo._request.trace import Trace
from lightning_unlearn.integrations.yolo._runs.trained_models import TrainedModel
from lightning_unlearn.integrations.yolo.project import YOLOProject

__all__ = [
    "Difference",
    "Image",
    "Lookalike",
    "Trace",
    "TrainedModel",
    "Version",
    "YOLOProject",
    "YOLOResult",
    "frames_and_tiles",
]
