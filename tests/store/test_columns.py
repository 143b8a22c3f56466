"""Packed ids and the quick searches, each against the plain way of doing the same."""

import hashlib
import shutil

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from lightning_unlearn import Store, UnlearnError
from lightning_unlearn._data.catalogue import Catalogue
from lightning_unlearn._data.rows import Rows
from lightning_unlearn.sisa.plan import Sharding, place
from lightning_unlearn.store import memo, numbers, registry, token_search
from lightning_unlearn.store.columns import Ids, Subjects
from lightning_unlearn.store.ids import TOKEN, canonical_id, canonical_ids, hex_tokens
from tests.store.building import erase, record_fit

few = settings(max_examples=30)
an_id = st.integers() | st.text(st.sampled_from("a7e\u0301\u00ff\n\0 \udce9")).filter(str.strip)


@pytest.fixture
def store(tmp_path):
    return Store(tmp_path / "store", create=True)


def catalogue(store, ids, subjects=None):
    return Catalogue(Rows([range(len(ids))]), ids, subjects, store)


def token(key, text):
    message = text.encode("utf-8", "surrogatepass")
    return hashlib.blake2b(message, key=key, person=b"sample", digest_size=16).hexdigest()


@few
@given(st.lists(an_id) | st.lists(st.integers()))
def test_packed_ids_are_the_canonical_ones(values):
    ids, expected = Ids(values), [canonical_id(value) for value in values]
    assert list(ids) == [ids[i] for i in range(len(ids))] == canonical_ids(values) == expected
    assert ids[::-2] == expected[::-2]


@few
@given(st.lists(st.none() | an_id | st.lists(an_id, max_size=3)) | st.lists(an_id))
def test_packed_subjects_keep_their_rows(values):
    subjects = Subjects(values)
    expected = [list(dict.fromkeys(canonical_ids(value))) for value in values]
    assert list(subjects) == subjects[:] == expected
    pairs = [(row, name) for row, names in enumerate(expected) for name in names]
    assert list(zip(subjects.rows.tolist(), subjects.names, strict=True)) == pairs


@pytest.mark.parametrize(
    "values",
    [
        range(4000, -2000, -1),
        list(range(-5, 5000)),
        np.arange(6000, dtype=np.int32)[::2],
        np.array([2**64 - 1, 0], np.uint64),
        np.array([1, 256], ">i2"),
        torch.arange(5),
        [2**70, 1],
        np.array(["a", "e\u0301"]),
        [f"photos/2024/holiday-{number}.jpg" for number in range(5000)],
    ],
    ids=lambda values: type(values).__name__,
)
def test_every_form_of_a_column_gives_the_tokens_of_its_text(store, values):
    expected = [token(store.journal.key, canonical_id(value)) for value in values]
    assert hex_tokens(store.registry.tokens("sample", catalogue(store, values).ids)) == expected


@pytest.mark.parametrize(
    ("values", "named"),
    [
        (np.array([4, 5, 4]), "duplicates: '4'"),
        ([1, "1"], "duplicates: '1'"),
        (["e\u0301", "\u00e9"], "duplicates"),
        ([0, True], "True"),
        (["a", "\n"], "blank"),
        (np.array([1.0, 2.0]), "float"),
        (torch.tensor([True, False]), "True"),
        (np.ma.array([1, 2], mask=[False, True]), "None"),
        (np.zeros((2, 1), int), "list"),
    ],
)
def test_a_bad_column_is_refused_whether_or_not_its_ids_are_known(store, values, named):
    store.registry.register("sample", ["4"])
    with pytest.raises(UnlearnError, match=named):
        catalogue(store, values)


def test_a_repeat_hashes_and_searches_nothing(store, monkeypatch):
    catalogue(store, ["a", "b"]).register()
    first = catalogue(store, ["a", "b"]).numbers
    monkeypatch.delattr(registry, "tokens_of_pages")
    monkeypatch.delattr(registry.Registry, "lookup")
    assert catalogue(Store(store.path), ["a", "b"]).numbers.tolist() == first.tolist()


@pytest.mark.parametrize("ids", [["a", "b", "c"], [5, 6, 7], np.array([5, 6, 7])], ids=repr)
def test_what_is_remembered_never_outlives_its_inputs(store, tmp_path, ids):
    def is_right(store):
        expected = store.registry.numbers("sample", canonical_ids(ids))
        return catalogue(store, ids).numbers.tolist() == expected.tolist()

    twin = Store(shutil.copytree(store.path, tmp_path / "twin"))
    stranger = Store(tmp_path / "stranger", create=True)
    assert is_right(store)
    before = catalogue(store, ids)
    before.register()
    for other in (twin, stranger):
        other.registry.register("sample", ["shifts the numbers"])
        catalogue(other, ids).register()
    assert all(map(is_right, (store, twin, stranger)))
    first = str(ids[0])
    ids[0], ids[2] = ids[2], ids[0]
    assert is_right(store)
    assert before.ids[0] == first


def test_the_memo_is_bounded(monkeypatch):
    monkeypatch.setattr(memo, "_LIMIT_BYTES", 100)
    for key in range(5):
        memo.remembered(key, lambda: np.zeros(5))
    assert memo.remembered(4, lambda: np.ones(5)).sum() == 0
    assert memo.remembered(0, lambda: np.ones(5)).sum() == 5
    large = memo.remembered("large", lambda: np.zeros(50))
    assert memo.remembered("large", lambda: np.ones(50)) is large
    del large
    assert memo.remembered("large", lambda: np.ones(50)).sum() == 50


def test_new_rows_of_erased_ids_and_subjects_are_barred(store):
    record_fit(store, "model", ["kept", "old"])
    erase(store, ["old", "late"], "model", ["kept"], subjects=["ann"], unknown="record")
    rows = catalogue(
        store, ["new", "old", "late", "kept", "hers"], ["bob", None, [], "bob", ["bob", "ann"]]
    )
    for _ in range(2):
        assert rows.barred(store.erasures.all()).tolist() == [False, True, True, False, True]
        rows.register()


@pytest.mark.parametrize("leads", [3, 10**6])
def test_numbers_hold_across_blocks_and_for_tokens_that_start_alike(store, monkeypatch, leads):
    monkeypatch.setattr(token_search, "_AT_ONCE", 70)
    monkeypatch.setattr(registry, "_FEW_BYTES", 0)
    random, known = np.random.default_rng(0), {}
    halves = random.integers(0, [leads, 300], (400, 2), np.uint64)
    halves[:, 0] *= np.uint64(2**64 // leads)
    pool = halves.astype(">u8").view(TOKEN).ravel()
    for size in (1, 200, 0, 300):
        tokens = random.choice(pool, size)
        new = sorted(set(hex_tokens(tokens)) - known.keys())
        known |= {text: len(known) + place for place, text in enumerate(new)}
        given_numbers = store.registry.register_tokens("sample", tokens)
        assert given_numbers.tolist() == [known[text] for text in hex_tokens(tokens)]
        assert hex_tokens(store.registry.tokens_at("sample", given_numbers)) == hex_tokens(tokens)
        store.registry.free_memory()
        for asked in (pool, pool[:1]):
            expected = [known.get(text, -1) for text in hex_tokens(asked)]
            assert store.registry.lookup("sample", asked).tolist() == expected


@pytest.mark.parametrize("span", [10, 1000, 2**40])
def test_unions_and_searches_agree_with_python_sets(monkeypatch, span):
    monkeypatch.setattr(numbers, "_MERGE_FROM", 20)
    random = np.random.default_rng(span)
    parts = [random.integers(3, span, size) for size in (0, 5, 40, 1, 90, 7)]
    merged = numbers.union(iter(parts))
    assert merged.tolist() == sorted({number for part in parts for number in part.tolist()})
    values = np.concatenate([[-1, 2, span], merged[::2], random.integers(0, span, 50)])
    assert numbers.contains(merged, values).tolist() == np.isin(values, merged).tolist()


def test_a_place_is_the_hash_of_a_single_subject_or_else_of_the_id():
    def expected(key):
        digest = hashlib.blake2b(f"9\0place\0{key}".encode(), digest_size=8).digest()
        return int.from_bytes(digest[:4], "little") % 50, int.from_bytes(digest[4:], "little") % 7

    places = place(Sharding(50, 7, 9), Ids(range(3)), Subjects(["ann", None, ["a", "b"]]), None)
    assert list(zip(*places, strict=True)) == [*map(expected, ["subject:ann", "id:1", "id:2"])]
