"""Today's code goes on with what release feb49a7 stored, to the bits that the release gives."""

import json
from itertools import compress

import pytest
import torch

from lightning_unlearn import Recipe, Setup, Store, verify
from tests.formats.projects import COMMITTED, LIVE, allow_new_keys
from tests.formats.projects.stores import AFTER_NEXT, AFTER_SERVED, NEXT, SERVED
from tests.formats.projects.training import ROWS, ids_of

pytestmark = [
    pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning"),
    # One worker takes them all, so that the release runs once.
    pytest.mark.xdist_group("release"),
]

TRAINERS = ("lineage", "sisa", "ridge", "transformers")
RECORD_CHECKS = {"signature", "signer", "journal", "history", "record", "files"}
REPLAY_CHECKS = {"coverage", "weights", "inputs", "start", "replay"}


def projects(*names):
    cases = [
        f"{group}/{name}"
        for group, members in {"committed": COMMITTED, "live": LIVE}.items()
        for name in members
        if name in names or not names
    ]
    return pytest.mark.parametrize("released", cases, indirect=True)


def passed(receipt, **given):
    verification = verify(receipt, public_key="store/signing-key.pub", **given)
    assert verification.ok, verification
    return {check.name for check in verification.checks if check.status == "passed"}


@projects()
def test_it_goes_on_as_the_release_does(released):
    allow_new_keys()
    found, expected = json.loads(json.dumps(released.project.resume())), released.expected
    if released.project is LIVE["sisa"]:
        # The release stretched this decay over 1,000 steps. Its models keep that, a new fit not.
        assert found.pop("fit again") != expected.pop("fit again")
    assert found == expected


@projects(*TRAINERS, "federation", "mpu", "yolo")
def test_its_receipt_agrees_with_the_store(released):
    served, pending = Store("store").requests()
    assert (served.status, pending.status, pending.receipts) == ("done", "pending", [])
    assert passed(*served.receipts) >= RECORD_CHECKS


@projects(*TRAINERS)
def test_its_receipt_replays(released):
    store = Store("store")
    served, pending = store.requests()
    # A replay decides nothing while another request waits.
    store.cancel(pending)
    given = released.project.given(AFTER_SERVED)
    assert passed(*served.receipts, **SERVED, **given) >= RECORD_CHECKS | REPLAY_CHECKS


@projects(*TRAINERS)
def test_a_new_receipt_replays_through_its_records(released):
    allow_new_keys()
    released.project.serve()
    newest = Store("store").requests()[-1]
    given = released.project.given(AFTER_NEXT)
    assert passed(*newest.receipts, **NEXT, **given) >= RECORD_CHECKS | REPLAY_CHECKS


@pytest.mark.parametrize("released", ["committed/lineage", "committed/sisa"], indirect=True)
def test_a_recipe_calls_its_request_checked_only_after_training_again(released):
    def recipe(run):
        torch.manual_seed(1)
        return Setup(**released.project.given([*compress(ROWS, run.keeps(ids_of(ROWS)))]))

    allow_new_keys()
    result = Recipe(recipe, "store").unlearn(**SERVED)
    assert (result.status, result.isolation) == ("done", "checked")
    assert result.samples_retrained > result.samples_full / 2
