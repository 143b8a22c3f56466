"""Where loggers write, and what they upload."""

import os
from typing import Any

from lightning_unlearn._lightning.packages import classes


def logger_attributes_for(logger: Any, subfolder: str) -> dict[str, Any]:
    """With these, a CSV or TensorBoard logger starts new files in a subfolder of its own folder."""
    if isinstance(logger, classes("loggers.TensorBoardLogger")):
        return {
            "_experiment": None,
            "_sub_dir": os.path.join(vars(logger)["_sub_dir"] or "", subfolder),
        }
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return {"_experiment": None, "_version": os.path.join(version, subfolder)}


def uploads_checkpoints(logger: Any) -> bool:
    """Whether it acts on each saved checkpoint, and has no switch for that which is off."""
    idle = classes("loggers.Logger", "loggers.TensorBoardLogger")
    if type(logger).after_save_checkpoint in [vars(kind)["after_save_checkpoint"] for kind in idle]:
        return False
    # The names in Lightning's loggers for Weights & Biases, its own service and Neptune.
    return all(vars(logger).get(name, True) for name in ("_log_model", "_log_model_checkpoints"))


def mlflow_client(logger: Any) -> Any:
    """The public ``experiment`` would start a run, and is a dummy on other ranks."""
    return logger._mlflow_client
