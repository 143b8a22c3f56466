"""The user's logger, as a child Trainer sees it."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.loggers import Logger
from lightning.pytorch.loggers.logger import DummyLogger

from lightning_unlearn._runtime.ranks import Ranks


class PrefixedLogger(Logger):
    """Logs under a prefix, through the first rank, and stays open for the next child."""

    def __init__(self, logger: Any, prefix: str, ranks: Ranks) -> None:
        super().__init__()
        self._logger, self._prefix, self._ranks = logger, prefix, ranks

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._logger, name)

    @property
    def original(self) -> Any:
        return self._logger

    @property
    def name(self) -> Any:
        return self._logger.name

    @property
    def version(self) -> Any:
        return self._logger.version

    @property
    def save_dir(self) -> Any:
        return self._logger.save_dir

    @property
    def log_dir(self) -> Any:
        return self._logger.log_dir

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        named = {k if k == "epoch" else f"{self._prefix}/{k}": v for k, v in metrics.items()}
        self._ranks.record(_log, self._logger, named, step)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The parent's are the same."""

    def after_save_checkpoint(self, checkpoint_callback: Any) -> None:
        self._logger.after_save_checkpoint(checkpoint_callback)

    def save(self) -> None:
        self._logger.save()


class SilentLogger(DummyLogger):
    """Lets a module that calls its logger, or asks for its folder, run without one."""

    def __init__(self, folder: str) -> None:
        super().__init__()
        self._folder = folder

    @property
    def save_dir(self) -> str:
        return self._folder

    log_dir = root_dir = save_dir


def _log(logger: Any, metrics: dict[str, float], step: int | None) -> None:
    logger.log_metrics(metrics, step)
