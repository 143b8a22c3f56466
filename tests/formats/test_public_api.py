"""A program written against a release keeps working."""

import json

import pytest

from lightning_unlearn.federated import Federation
from lightning_unlearn.integrations.yolo import Trace, YOLOProject
from lightning_unlearn.methods import Context
from lightning_unlearn.sisa import ShardEnsemble
from tests.formats.first_project import Net, data
from tests.formats.public_api import PINNED, breaks, broken, describe, promised


def test_nothing_pinned_is_broken_and_nothing_new_is_unpinned():
    api = describe()
    assert broken(api) == []
    assert promised(api) == json.loads(PINNED.read_text()), (
        "Run python -m tests.formats.public_api."
    )


def test_documented_attributes_that_only_instances_have():
    model, loader = Net(), data()
    context = Context(model, loader, loader, loader)
    assert context.model is model
    assert [len(next(iter(batches))) for batches in (context.forget, context.held_out)] == [2, 2]
    assert list(ShardEnsemble([model]).members) == [model]
    assert Federation(model, {"a": loader}, "rounds").clients == {"a": loader}
    assert YOLOProject("store").store.requests() == []
    assert Trace().images == Trace().lookalikes == []


@pytest.mark.parametrize(
    ("new", "is_break"),
    [
        ("store name='model' *seed=0 *extra=None", False),
        ("store name='model' extra=1 *seed=0", False),
        ("store extra=1 name='model' *seed=0", True),
        ("store name='other' *seed=0", True),
        ("store name='model'", True),
        ("store name='model' *seed=0 *needed", True),
    ],
)
def test_what_counts_as_a_break(new, is_break):
    assert breaks("store name='model' *seed=0", new) == is_break
