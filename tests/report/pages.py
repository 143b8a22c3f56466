"""A small evaluation and request to report on, and a reader of the finished page."""

from collections import defaultdict
from functools import cache
from html.parser import HTMLParser
from pathlib import Path

from lightning_unlearn import Store, evaluate
from lightning_unlearn.evaluation import Relearning, likelihood_ratio
from tests.evaluation.cases import mislabelled
from tests.evaluation.test_likelihood_ratio import shadows
from tests.store.building import erase, record_fit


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
    """The evaluation as plain data, for a store whose weights are only names."""
    data = evaluation().to_dict()
    return data | {"weights": data["weights"] | {"unlearned": [weights]}}


def request(name="base", child="tuned", file="best.ckpt"):
    """Erase one row of a model that has a checkpoint and a descendant."""
    store = Store("unlearn", create=True)
    base = record_fit(store, name, ["ann-0017", "b", "c"])
    record_fit(store, child, ["c"], parents=[base.id])
    Path(file).write_bytes(b"weights")
    store.artifacts.add(file, base)
    return erase(store, ["ann-0017"], name, ["b", "c"])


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
