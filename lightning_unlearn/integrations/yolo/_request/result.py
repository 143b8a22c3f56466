"""What a request for images gives back."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from lightning_unlearn.integrations.yolo._datasets.lookalikes import Lookalike
from lightning_unlearn.integrations.yolo._datasets.versions import Version
from lightning_unlearn.requests import UnlearnResult

_ASSUMED = (
    "assumed: the dataset lacks the images, and nothing shows that they had no other way into the "
    "weights, such as tuned arguments or predicted labels."
)


@dataclass(repr=False)
class YOLOResult(UnlearnResult):
    """The outcome of ``YOLOProject.unlearn``.

    Its ``metrics`` holds, for each model, each score ``before`` and ``after``.

    Attributes:
        version: The dataset without the images. None in a dry run.
        versions: The successor of each version that held them, by the old one's name.
        models: The new weights of each retrained model. In a dry run, None for each.
        exports: The exports that were made again, by model.
        lookalikes: Possible copies of the images, which were not erased.
        images: Where the erased images were found, with each photograph's exported copies.
    """

    version: Version | None = None
    versions: dict[str, Version | None] = field(default_factory=dict)
    models: dict[str, Path | None] = field(default_factory=dict)
    exports: dict[str, list[Path]] = field(default_factory=dict)
    lookalikes: list[Lookalike] = field(default_factory=list)
    images: list[Path] = field(default_factory=list, kw_only=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack this.
        super().__setstate__({"images": []} | state)

    def rows(self) -> list[tuple[str, list[str]]]:
        """Lay the result out as it is printed.

        Returns:
            Each heading with its lines.
        """
        versions = [
            f"{old} -> {f'{new.name}, {new.location}' if new else 'a new version'}"
            for old, new in self.versions.items()
        ]
        scores = [
            f"{model} {name}: {_score(score['before'])} -> {_score(score['after'])}"
            for model, metrics in self.metrics.items()
            for name, score in metrics.items()
        ]
        # A dry run is there to be checked, so it shows every image.
        shown = self.images if self.status == "planned" else self.images[:8]
        more = [f"and {len(self.images) - 8:,} more"] if len(shown) < len(self.images) else []
        own = [
            ("Images", [*map(str, shown), *more]),
            ("Versions", versions),
            ("Models", [f"{name}: {path or 'to retrain'}" for name, path in self.models.items()]),
            ("Exports", [str(path) for paths in self.exports.values() for path in paths]),
            ("Metrics", scores),
            ("Lookalikes", [f"{match.path} ({match.hash})" for match in self.lookalikes[:8]]),
        ]
        common = [
            (title, [_ASSUMED] if title == "Isolation" else lines)
            for title, lines in super().rows()
            if title != "Metrics"
        ]
        cut = next(at for at, (title, _) in enumerate(common) if title == "Cost") + 1
        return [*common[:cut], *(row for row in own if row[1]), *common[cut:]]


def _score(value: object) -> str:
    return f"{value:.3f}" if isinstance(value, float) else "unknown"
