"""Is this person out of our models? The answer for each model, from the journal, in plain words."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any, Literal, get_args

from lightning_unlearn.errors import counted
from lightning_unlearn.store.dates import in_words
from lightning_unlearn.store.erasures import FOREVER, Erased
from lightning_unlearn.store.journal import Journal
from lightning_unlearn.store.lineage import Lineage
from lightning_unlearn.store.records import Model, RequestRecord

Treatment = Literal["holds", "unknown", "adjusted", "retrained", "never_used", "deleted"]
"""In the order in which an answer lists them."""
Outcome = Literal[
    "erased", "reduced", "not_used", "waiting", "unknown", "no_record", "readmitted", "cancelled"
]

# The word "erased" is in one of these alone.
_STATEMENTS: dict[Outcome, str] = {
    "erased": "The data has been erased from every model that held it, and is kept out of all "
    "later training.",
    "reduced": "The data's influence has been reduced, but nothing proves that it is gone. It is "
    "kept out of all later training.",
    "not_used": "No model was trained on the data, and it is kept out of all later training.",
    "waiting": "The request is not finished. The data is kept out of all new training already.",
    "unknown": "For some models, the records cannot show whether they hold the data. It is kept "
    "out of all later training.",
    "no_record": "There is no record under this spelling. Data under another spelling is not "
    "affected. Any that arrives under this one is kept out of training.",
    "readmitted": "The data was admitted to training again after this request, so models may "
    "hold it.",
    "cancelled": "The request was withdrawn, so models may hold the data.",
}
_ISOLATIONS = {
    "checked": "Checked: the steps that prepare the data and the model were run again without it "
    "too.",
    "assumed": "Assumed: it was left out of the training, but the steps that prepare the data and "
    "the model were not shown to be free of it.",
}


@dataclass(frozen=True)
class ModelAnswer:
    """What became of one model, over all of its versions.

    ``held`` is None where the records cannot tell. ``when`` is the time of the ``treatment``.
    """

    name: str
    treatment: Treatment
    held: bool | None
    when: str | None = None
    isolation: str | None = None
    weights: str | None = None

    @property
    def statement(self) -> str:
        day = in_words(self.when) if self.when else ""
        return {
            "holds": "It still holds the data.",
            "unknown": "The records cannot show whether it holds the data.",
            "adjusted": f"It was adjusted on {day} to reduce the data's influence, without being "
            "trained again.",
            "retrained": f"It was trained again without the data on {day}. "
            f"{_ISOLATIONS.get(self.isolation or '', '')}",
            "deleted": f"It was recorded as deleted on {day}.",
            "never_used": "It was not trained on the data.",
        }[self.treatment].strip()


@dataclass(frozen=True)
class Answer:
    outcome: Outcome
    models: list[ModelAnswer]

    @property
    def statement(self) -> str:
        holders = sum(model.treatment == "holds" for model in self.models)
        still = f" It is still in {counted(holders, 'model')}." if holders else ""
        return _STATEMENTS[self.outcome] + (still if self.outcome == "waiting" else "")

    @property
    def isolation(self) -> str | None:
        """Of all the retrained models together."""
        levels = {model.isolation for model in self.models if model.treatment == "retrained"}
        return None if not levels else "checked" if levels == {"checked"} else "assumed"


class Answers:
    def __init__(self, journal: Journal, lineage: Lineage) -> None:
        self._journal, self._lineage = journal, lineage

    def about(self, request: RequestRecord, erased: Erased) -> Answer:
        """For ``erased``, which is what ``request`` covers, or one person's part of it."""
        lines = defaultdict(list)
        for version in self._journal.records.models.values():
            if version.state not in ("draft", "dropped"):
                lines[self._lineage.latest(version).id].append(version)
        found = (self._about_model(versions, request, erased) for versions in lines.values())
        order = get_args(Treatment)
        models = sorted(filter(None, found), key=lambda model: order.index(model.treatment))
        if not len(erased.samples):
            # Of a name that was never seen, no model can be called free.
            models = [model for model in models if model.treatment in ("unknown", "adjusted")]
        return Answer(_outcome(request, erased, {model.treatment for model in models}), models)

    def _about_model(
        self, versions: list[Model], request: RequestRecord, erased: Erased
    ) -> ModelAnswer | None:
        """None for a retired model that never had the data. ``versions`` are oldest first."""
        lineage, last = self._lineage, versions[-1]
        has = [bool(len(lineage.held(version, erased, "exact"))) for version in versions]
        may_have = [h or self._is_unclear(v, erased) for h, v in zip(has, versions, strict=True)]
        held = True if any(has) else None if any(may_have) else False
        if not last.live:
            return ModelAnswer(last.label, "deleted", held, last.ended) if any(may_have) else None
        name, weights = last.label, last.weights
        if not any(may_have):
            return ModelAnswer(name, "never_used", held, weights=weights)
        if len(lineage.held(last, erased)):
            return ModelAnswer(name, "holds", held, weights=weights)
        if not may_have[-1]:
            clean = versions[len(versions) - may_have[::-1].index(True)]
            # A later check covers every row that was erased by then.
            levels = {self._service_of(version).get("isolation") for version in (clean, last)}
            isolation = "checked" if "checked" in levels else "assumed"
            return ModelAnswer(name, "retrained", held, clean.published, isolation, weights)
        if self._is_unclear(last, erased):
            own = {service["model"] for service in request.services if service["published"]}
            treated = [v for v in versions if v.id in own and v.forgotten]
        else:
            treated = [v for v in versions if v.forgotten and not len(lineage.held(v, erased))]
        if treated:
            return ModelAnswer(name, "adjusted", held, treated[0].published, weights=weights)
        # Without a treatment of its own, it descends from a model that had one.
        if not self._is_unclear(last, erased):
            return ModelAnswer(name, "adjusted", held, last.published or last.began, None, weights)
        return ModelAnswer(name, "unknown", held, weights=weights)

    def _is_unclear(self, version: Model, erased: Erased) -> bool:
        by_subject = len(erased.subject_tokens) and self._lineage.lacks_subjects(version)
        return bool(by_subject or self._lineage.gap(version))

    def _service_of(self, version: Model) -> dict[str, Any]:
        """The one that published it."""
        services = (s for r in self._journal.records.requests.values() for s in r.services)
        return next((s for s in services if s["model"] == version.id and s["published"]), {})


def _outcome(request: RequestRecord, erased: Erased, treatments: set[Treatment]) -> Outcome:
    if request.cancelled:
        return "cancelled"
    if not len(erased.samples):
        # An approximate method may have been given the rows themselves.
        if "adjusted" in treatments and "unknown" not in treatments:
            return "reduced"
        return "no_record" if erased.bars_anything else "unknown"
    if (erased.until != FOREVER).any():
        return "readmitted"
    if request.pending or "holds" in treatments:
        return "waiting"
    if "unknown" in treatments:
        return "unknown"
    if "adjusted" in treatments:
        return "reduced"
    return "erased" if treatments & {"retrained", "deleted"} else "not_used"
