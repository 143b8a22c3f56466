"""Direct preference optimisation (Rafailov et al., arXiv 2305.18290) towards refusals."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.evaluation.batches import row_digests
from lightning_unlearn.functional.batches import Batch
from lightning_unlearn.methods._approximate.context import Context
from lightning_unlearn.methods.language import LanguageMethod, answer_task, preference_loss
from lightning_unlearn.store.text import decode

_REFUSALS = (
    "I don't know.",
    "I have nothing on that.",
    "That is not something I can answer.",
    "I can't tell you that.",
)


@dataclass
class DPO(LanguageMethod):
    """Teaches a language model to prefer a refusal, such as "I don't know", to each erased answer.

    It suits a chat model that should decline those questions, and not make up a wrong answer.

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
        """Also raise if the task cannot put a refusal in place of an answer."""
        super().check(context)
        self._refused(context, next(iter(context.forget)))

    def forget_loss(self, context: Context, batch: Batch) -> Tensor:
        """Falls as the refusal gains on the true answer."""
        refused = self._refused(context, batch)
        margin = self.log_ratio(context, refused) - self.log_ratio(context, batch)
        return preference_loss(margin, self.beta)

    def _refused(self, context: Context, batch: Batch) -> Batch:
        picks = (int.from_bytes(row) for row in row_digests(batch))
        refusals = [self._texts[pick % len(self._texts)] for pick in picks]
        return answer_task(context).with_answers(batch, refusals)


def _lines_of(path: str | os.PathLike[str]) -> list[str]:
    try:
        text, _ = decode(Path(path).expanduser().read_bytes())
    except (OSError, ValueError, UnlearnError) as error:
        raise UnlearnError(
            f"refusals={os.fspath(path)!r} is no readable text file. Check the path; a single "
            "refusal goes in a list."
        ) from error
    return [line.strip() for line in text.splitlines() if line.strip()]
