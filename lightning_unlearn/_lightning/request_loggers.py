"""Where the Trainer's loggers write while a request is served."""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from fsspec.core import url_to_fs  # type: ignore[import-untyped]
from lightning.pytorch import Trainer

from lightning_unlearn._lightning import internals
from lightning_unlearn._lightning.packages import classes
from lightning_unlearn._lightning.uploads import upload_watches
from lightning_unlearn._runtime.patches import patched

FOLDER_LOGGERS = classes("loggers.CSVLogger", "loggers.TensorBoardLogger")

# For each logger that a request is using, by its id, the attributes with which it writes as usual.
_usual: dict[int, dict[str, Any]] = {}


@contextmanager
def request_loggers(trainer: Trainer, label: str) -> Iterator[None]:
    """Keep ``trainer.loggers`` off their earlier files for a request, and finalise them after it.

    A logger whose folder holds anything writes to a new subfolder, named ``label``, and so does
    MLflow with its artefacts.
    """
    loggers: list[Any] = [logger for logger in trainer.loggers if id(logger) not in _usual]
    with ExitStack() as stack:
        for logger in loggers:
            moved = _moved(logger, label) if isinstance(logger, FOLDER_LOGGERS) else {}
            _usual[id(logger)] = {name: vars(logger)[name] for name in moved}
            stack.callback(_usual.pop, id(logger))
            stack.enter_context(patched(logger, **moved))
        for watch in upload_watches(loggers):
            stack.enter_context(patched(watch, folder=label))
        status = "failed"
        try:
            yield
            status = "success"
        finally:
            for logger in loggers:
                logger.finalize(status)


@contextmanager
def usual_loggers(trainer: Trainer) -> Iterator[None]:
    """Undo :func:`request_loggers` for a moment, to read the loggers' own versions."""
    with ExitStack() as stack:
        for logger in trainer.loggers:
            stack.enter_context(patched(logger, **_usual.get(id(logger), {})))
        yield


def _moved(logger: Any, label: str) -> dict[str, Any]:
    files, folder = url_to_fs(logger.log_dir)
    taken = (
        {os.path.basename(p) for p in files.ls(folder, detail=False)} if files.isdir(folder) else ()
    )
    if not taken:
        return {}
    name, number = label, 1
    while name in taken:
        number += 1
        name = f"{label}-{number}"
    return internals.logger_attributes_for(logger, name)
