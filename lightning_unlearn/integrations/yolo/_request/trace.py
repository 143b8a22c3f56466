"""Which versions hold an image, and which models saw it."""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from lightning_unlearn.errors import some
from lightning_unlearn.integrations.yolo._datasets.lookalikes import Lookalike, lookalikes
from lightning_unlearn.integrations.yolo._datasets.queries import Images, find_photographs
from lightning_unlearn.integrations.yolo._datasets.versions import Catalog, Image, images_in
from lightning_unlearn.integrations.yolo._runs.parents import untracked_bases
from lightning_unlearn.store import Exposure, Model, Store


class Trace(list[Exposure]):
    """A verdict from each model for each image and subject. An exposure's id is a content hash.

    Attributes:
        images: Each place in a version that holds one of the images, under whatever name.
            A photograph's exported copies are among them.
        lookalikes: Possible resized or re-encoded copies. The verdicts do not cover them.
        unknown: What was asked for and is in no version.
        hashes: The content hash of each image that was asked for.
        doubtful: The path of each image that may be an exported copy, by its hash. The verdicts
            do not cover them, and a request is refused until it says which they are.
    """

    def __init__(self, exposures: Iterable[Exposure] = ()) -> None:
        super().__init__(exposures)
        self.images: list[Image] = []
        self.lookalikes: list[Lookalike] = []
        self.unknown: list[str] = []
        self.hashes: dict[str, str] = {}
        self.doubtful: dict[str, str] = {}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release's pickles lack this.
        vars(self).update({"doubtful": {}} | state)

    def __str__(self) -> str:
        names = {image.hash: image.name for image in self.images if image.name}
        names |= {image: query for query, image in self.hashes.items()}
        lines = []
        for exposure in self:
            asked = names.get(exposure.id or "", exposure.id or exposure.subject)
            reason = f" ({exposure.reason})" if exposure.reason else ""
            lines.append(f"{asked}: {exposure.model} {exposure.verdict}{reason}")
        lines += [
            f"In {i.version} {i.split}: {i.name or f'{i.hash} (purged)'}" for i in self.images
        ]
        lines += [f"May be a copy: {path}" for path in self.doubtful.values()]
        lines += [f"Looks alike ({m.distance} bits off): {m.path}" for m in self.lookalikes]
        lines += [f"In no version: {query}" for query in self.unknown]
        return "\n".join("".join(c if c.isprintable() else "?" for c in line) for line in lines)


def trace(catalog: Catalog, images: Images, subjects: Any, *, similar: bool) -> Trace:
    store, pool = catalog.store, catalog.pool()
    found = find_photographs(catalog, pool, images, subjects)
    caveats = {model.label: _caveat(store, model) for model in store.models()}
    result = Trace(
        replace(exposure, reason=exposure.reason or caveats[exposure.model])
        for exposure in store.trace([*found.ids, *found.unmatched], found.subjects)
    )
    hashes = found.hashes
    result.hashes, result.doubtful = found.named, found.copies.doubtful
    result.images = [
        image for version in catalog.all() for image in images_in(version, pool, hashes)
    ]
    held = {image.hash for image in result.images}
    held.update(found.copies.same.values())
    absent = [query for query, image in found.named.items() if image not in held]
    result.unknown = [*absent, *found.unmatched]
    if similar:
        result.lookalikes = lookalikes(catalog, pool, found, keep=True)
    return result


def _caveat(store: Store, model: Model) -> str | None:
    bases = untracked_bases(store, model)
    uncovered = f"what the untracked {some(bases)} saw is not covered" if bases else None
    return store.lineage.gap(model) or uncovered
