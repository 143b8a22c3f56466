"""A model's scores, overall and by class."""

from pathlib import Path
from typing import Any

import torch
from ultralytics import YOLO
from ultralytics.engine.validator import BaseValidator

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.integrations.yolo._runs.origins import Tensors
from lightning_unlearn.store.files import scratch_folder

_SHARED_WITH_TRAINING = (
    *("imgsz", "split", "single_cls", "classes", "conf", "iou", "max_det", "nms"),
    *("device", "workers", "overlap_mask", "mask_ratio"),
)
_HEADS = {"box": "", "seg": "mask ", "pose": "pose "}


def scores_of(validator: BaseValidator) -> dict[str, float]:
    """The scores of a validator's last pass. A class's are named like ``mAP50/cat``."""
    metrics, names = validator.metrics, validator.names
    scores: dict[str, Any] = {}
    heads = {prefix: getattr(metrics, h) for h, prefix in _HEADS.items() if hasattr(metrics, h)}
    for prefix, head in heads.items():
        scores |= {f"{prefix}mAP50": head.map50, f"{prefix}mAP50-95": head.map}
        for number, ap50, ap in zip(head.ap_class_index, head.ap50, head.ap, strict=False):
            scores[f"{prefix}mAP50/{names[int(number)]}"] = ap50
            scores[f"{prefix}mAP50-95/{names[int(number)]}"] = ap
    if not heads:
        overall = metrics.results_dict.items()
        scores = {key.removeprefix("metrics/"): value for key, value in overall if key != "fitness"}
    if validator.args.task == "classify":
        best, targets = torch.cat(validator.pred)[:, 0], torch.cat(validator.targets)
        for number in targets.unique().tolist():
            right = best[targets == number] == number
            scores[f"accuracy_top1/{names[number]}"] = right.float().mean()
    if validator.args.task == "semantic":
        scores |= {f"mIoU/{row['Class']}": row["IoU"] for row in metrics.summary()}
    return {key: round(float(value), 5) for key, value in scores.items()}


def measure(
    tensors: Tensors, like: Path, data: Path, arguments: dict[str, Any]
) -> dict[str, float]:
    """Validate ``tensors`` in the model, and as the training, that wrote the file ``like``."""
    model, scores = YOLO(like), {}
    own = {name: t for name, t in model.model.state_dict().items() if t.is_floating_point()}
    if {n: t.shape for n, t in own.items()} != {n: t.shape for n, t in tensors.items()}:
        raise UnlearnError("The weights are of another architecture.")
    for name, tensor in own.items():
        tensor.copy_(torch.from_numpy(tensors[name].astype("float32")))
    model.add_callback("on_val_end", lambda validator: scores.update(scores_of(validator)))
    settings = {key: arguments[key] for key in _SHARED_WITH_TRAINING if key in arguments}
    doubled = model.task not in ("obb", "semantic", "depth")
    batch = max(int(arguments["batch"]), 1) * (2 if doubled else 1)
    with scratch_folder() as scratch:
        model.val(data=str(data), batch=batch, plots=False, project=str(scratch), **settings)
    return scores
