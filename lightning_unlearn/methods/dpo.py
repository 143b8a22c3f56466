"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290) towards refusals."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import row_digests
from lightning_unlearn.functional.batches import count_rows
from lightning_unlearn.methods.driver.context import Context
from lightning_unlearn.methods.language import LanguageMethod
from lightning_unlearn.store.id_files.delimited import decode

_REFUSALS = (
    "I don't know.",
    "I have nothing on that.",
    "That is not something I can answer.",
    "I can't tell you that.",
)


@dataclass
class DPO(LanguageMethod):
    """Makes the model prefer a refusal to each answer of the forget set.

    Attributes:
        beta: How soon the push fades once the refusal is preferred.
        refusals: Texts, or the path of a file with one a line. Each row keeps one of them.
    """

    name = "dpo"
    asks_task_for = ("log_likelihood", "with_answers")

    beta: float = 0.1
    refusals: Sequence[str] | str | os.PathLike[str] = _REFUSALS

    def __post_init__(self) -> None:
        super().__post_init__()
        self.expect("beta", 1e-6)
        texts = self.refusals
        texts = _lines_of(texts) if isinstance(texts, str | os.PathLike) else texts
        if not (
            isinstance(texts, Sequence)
            and texts
            and all(isinstance(text, str) and text.strip() for text in texts)
        ):
            raise UnlearnError(
                f"refusals={self.refusals!r} is empty, or holds something that is no text. Pass a "
                "list of sentences, or a file with one a line."
            )
        self.refusals = self._texts = tuple(texts)

    def check(self, context: Context) -> None:
        super().check(context)
        self._refused(context, next(iter(context.forget)))

    def forget_loss(self, context: Context, batch: Any) -> Tensor:
        refused = self._refused(context, batch)
        margin = self.log_ratio(context, refused) - self.log_ratio(context, batch)
        return -2 / self.beta * F.logsigmoid(self.beta * margin).mean()

    def _refused(self, context: Context, batch: Any) -> Any:
        task: Any = context.task
        picks = (int.from_bytes(row) for row in row_digests(batch, count_rows(batch)))
        return task.with_answers(batch, [self._texts[n % len(self._texts)] for n in picks])


def _lines_of(path: str | os.PathLike[str]) -> list[str]:
    try:
        text, _ = decode(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, UnlearnError) as error:
        raise UnlearnError(
            f"refusals={os.fspath(path)!r} is no readable text file. Check the path; a single "
            "refusal goes in a list."
        ) from error
    return [line.strip() for line in text.splitlines() if line.strip()]
