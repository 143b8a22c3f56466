"""Rows that list several ids."""

import numpy as np
import pytest
import torch

from lightning_unlearn import (
    LineageCallback,
    SISACallback,
    Store,
    UnlearnError,
    load,
    verify,
    weights_hash,
)
from lightning_unlearn.methods import GradientAscent
from tests.audit import independent
from tests.models import Net, Rows, loader, seeded, trainer

pytestmark = pytest.mark.filterwarnings("ignore:Leaving .* erased")

# Each text runs on into the next row, and the text 0 fills two more rows alone.
PACKS = [[n, n + 1] for n in range(22)] + [[0], [0]]
HOLDING_0 = [0, 22, 23]


def naming(packs):
    return {
        "ids": lambda rows: [packs[n] for n in rows.ids],
        "subjects": lambda rows: [[f"writer-{text // 2}" for text in packs[n]] for n in rows.ids],
    }


def data(packs=PACKS, **options):
    return loader(Rows(range(len(packs)), **options), batch_size=30)


def fit(store="store", *, sisa=False, packs=PACKS, name="model", **options):
    shards = {"shards": 2} if sisa else {}
    callback = (SISACallback if sisa else LineageCallback)(
        store, name=name, **shards, **naming(packs)
    )
    fitted, model = trainer(callback, max_epochs=1), seeded(schedule=False)
    fitted.fit(model, data(packs, **options))
    return fitted, model


def verdicts(*ids, subjects=()):
    return [exposure.verdict for exposure in Store("store").trace(ids, subjects)]


@pytest.mark.parametrize("sisa", [False, True], ids=["retrain", "sisa"])
def test_an_id_takes_every_row_that_holds_it_and_the_receipt_replays(sisa):
    fitted, _ = fit(sisa=sisa)
    assert verdicts(0, 1, 99) == ["trained", "trained", "unknown"]
    unread = {"train_dataloaders": data(forbidden=HOLDING_0)}
    result = fitted.unlearn(0, **unread)
    fit("fresh", sisa=sisa, without=HOLDING_0)
    assert result.weights_after == weights_hash(load("fresh", Net()))
    assert verdicts(0, 1) == ["clean", "trained"]
    replay = {"trainer": fitted, "model": Net(schedule=False), "require": ["coverage", "replay"]}
    assert verify(result, ids=0, **replay, train_dataloaders=data(without=HOLDING_0)).ok
    assert independent.failures(result.receipt, Store("store").path) == []


def test_a_subject_takes_its_own_ids_and_not_their_neighbours():
    fitted, _ = fit()
    result = fitted.unlearn(subjects="writer-2")
    assert result.weights_after == weights_hash(fit("fresh", without=[3, 4, 5])[1])
    assert verdicts(3, 4, 5, 6) == ["trained", "clean", "clean", "trained"]
    assert verdicts(subjects=["writer-1", "writer-2"]) == ["trained", "clean"]


def test_an_erased_id_stays_out_of_rows_packed_anew_until_it_is_readmitted():
    fit()[0].unlearn(5)
    repacked = [[3 * n, 3 * n + 1, 3 * n + 2] for n in range(7)]
    assert sorted(fit(packs=repacked, name="again")[1].trained_on[0]) == [0, 2, 3, 4, 5, 6]
    Store("store").readmit(5, reason="renewed consent")
    assert sorted(fit(packs=repacked, name="again")[1].trained_on[0]) == list(range(7))


def test_a_request_passes_over_a_new_row_that_holds_an_erased_id():
    fitted, _ = fit()
    grown = [*PACKS, [7, 50]]
    callback = LineageCallback("store", **naming(grown))
    result = trainer(callback, max_epochs=1).unlearn(
        7, model=Net(schedule=False), train_dataloaders=data(grown, forbidden=[6, 7, 24])
    )
    assert result.weights_after == weights_hash(fit("fresh", without=[6, 7])[1])
    assert fitted.unlearn(7).status == "nothing_to_do"


def test_a_model_of_single_texts_does_not_hide_one_of_packed_rows():
    fit(name="packed")
    single, _ = fit(packs=[[n] for n in range(23)])
    plain = trainer(LineageCallback("store", name="plain", ids="ids"), max_epochs=1)
    plain.fit(seeded(), loader(Rows(range(23)), batch_size=30))
    assert plain.unlearn(9).outstanding == ["packed", "model"]
    assert single.unlearn(9).outstanding == ["packed"]


ASCENT = GradientAscent(goal=None, max_steps=1, max_utility_drop=None)


@pytest.mark.parametrize(("sisa", "gap"), [(False, None), (True, None), (False, "no record")])
def test_an_approximate_method_treats_single_texts_and_never_their_neighbours(sisa, gap):
    fitted, store = fit(sisa=sisa)[0], Store("store")
    with store.journal.transaction():
        store.journal.append("model.amended", model=store.models()[0].id, gap=gap)
    with pytest.raises(UnlearnError, match="lie in packed rows"):
        fitted.unlearn(4, method=ASCENT)
    # Every row of the text 5 is one of the text 4 or of the text 6.
    for texts in ([4, 6], [5]):
        assert not store.trace(5)[0].forgotten
        result = fitted.unlearn(
            texts, method=ASCENT, forget=loader(Rows(range(90, 90 + len(texts))))
        )
        assert result.weights_after != result.weights_before and not result.outstanding
    forgotten = [(e.verdict, e.forgotten) for e in store.trace([3, 4, 5])]
    assert forgotten == [("trained", False), ("trained", True), ("trained", True)]
    assert [request.status for request in store.requests()] == ["done", "done"]


def test_a_packed_parents_samples_are_found_among_a_childs_single_ones():
    _, model = fit(name="parent")
    child = trainer(LineageCallback("store", ids="ids"), max_epochs=1)
    child.fit(model, loader(Rows(range(23)), batch_size=30))
    result = child.unlearn(9, method=ASCENT)
    assert (result.status, result.outstanding) == ("done", ["parent"])


def test_a_later_fit_gives_subjects_to_packed_rows_that_had_none():
    old = trainer(LineageCallback("store", name="old", ids=PACKS[:10]), max_epochs=1)
    old.fit(seeded(), loader(Rows(range(10)), batch_size=30))
    fit(packs=PACKS[:9])
    assert verdicts(subjects="writer-0") == ["trained", "trained"]
    fit(packs=[*PACKS[:9], [30, 31]], name="other")
    assert verdicts(subjects="writer-15")[0] == "unknown"
    fit()
    assert verdicts(subjects="writer-15")[0] == "clean"


def test_a_row_may_have_an_array_of_ids_or_a_bare_one():
    ids = [torch.tensor([0, 1]), np.array([2, 3]), ["4", 5, 6], 7]
    fitted = trainer(LineageCallback("store", ids=ids, subjects=list("abcd")), max_epochs=1)
    fitted.fit(seeded(), loader(Rows(range(4))))
    assert verdicts(*range(8), subjects="d") == ["trained"] * 9


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ids": [[1, 2], []]}, "Row 1 has an empty list in ids"),
        ({"ids": [[1, 2], [3.5]]}, "the float 3.5"),
        ({"ids": torch.eye(2).long()}, "a table of shape"),
        ({"ids": [("a", 1), ("a", 2)]}, "a tuple"),
        ({"ids": [[1, 2, 3], [4]], "subjects": [["a", "b"], "c"]}, "Row 0 has 3 ids but 2 subj"),
    ],
)
def test_bad_lists_stop_the_fit_before_its_first_batch(options, message):
    model = Net()
    with pytest.raises(UnlearnError, match=message):
        trainer(LineageCallback("store", **options)).fit(model, loader(Rows(range(2))))
    assert model.trained_on == []
