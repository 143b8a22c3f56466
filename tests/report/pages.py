"""A small evaluation and request to report on, and a reader of the finished page."""

from collections import defaultdict
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

from torch.utils.data import Subset

from lightning_unlearn import LineageCallback, evaluate, load
from lightning_unlearn.evaluation import Relearning, likelihood_ratio
from tests.evaluation.cases import mislabelled
from tests.evaluation.test_likelihood_ratio import shadows
from tests.models import Net, Rows, loader, seeded, trainer

IDS = ["ann-0017", *(f"row-{number}" for number in range(1, 8))]


@cache
def evaluation():
    case = mislabelled()
    return evaluate(
        case.retrained[3],
        **case.sets,
        original=case.original,
        retrained=case.retrained[:2],
        relearning=Relearning(steps=5),
        ulira=likelihood_ratio.attack(*shadows(0), method="retrain"),
        resamples=100,
    )


def measured_on(weights):
    """The evaluation as plain data, as if it had measured these weights."""
    data = evaluation().to_dict()
    return data | {"weights": data["weights"] | {"unlearned": [weights]}}


def fitted(name, model, rows=range(8)):
    tracked = trainer(LineageCallback(name=name, ids=IDS), max_epochs=1)
    tracked.fit(model, loader(Subset(Rows(range(8)), rows)))
    return tracked


def request(name="base", child="tuned", file="best.ckpt", copies=()):
    """Erase one row of a model that has a checkpoint and a descendant."""
    model = seeded(schedule=False)
    tracked = fitted(name, model)
    for path in (file, *copies):
        tracked.save_checkpoint(path)
    fitted(child, load("unlearn", Net(schedule=False), name), range(4, 8))
    return tracked.unlearn("ann-0017")


def later_request(first):
    tracked = trainer(LineageCallback(name="base", ids=IDS), max_epochs=1)
    data = loader(Subset(Rows(range(8)), range(8)))
    return tracked.unlearn("row-1", model=first.model, train_dataloaders=data)


class Page(HTMLParser):
    """The text under each element that has an id, and every tag with its attributes."""

    def __init__(self, path):
        super().__init__()
        self.tags, self._open, self._text = [], [], defaultdict(str)
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))
        self.handle_data("" if tag in ("a", "b", "code") else " ")
        if tag not in ("meta", "link", "img"):
            self._open.append(dict(attributes).get("id"))

    def handle_endtag(self, tag):
        self._open.pop()

    def handle_data(self, data):
        for name in filter(None, self._open):
            self._text[name] += data

    def __getitem__(self, name):
        return " ".join(self._text.get(name, "").split())

    @property
    def sections(self):
        return list(self._text)
