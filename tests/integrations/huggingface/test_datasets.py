"""Ids from columns, streams, packed rows, and the Arrow files that hold erased rows."""

import json
from pathlib import Path

import pytest
from datasets import Dataset, DatasetDict, load_from_disk
from torch.utils.data import DataLoader

from lightning_unlearn import LineageCallback, Store, UnlearnError, weights_hash
from lightning_unlearn.integrations.huggingface import save_without_erased
from tests.integrations.huggingface.tiny import OTHERS, ROWS, module, trainer

SECRET = b"home of ada"


def fit(rows, store="store", **naming):
    tuned = module()
    fitted = trainer(LineageCallback(store, **{"ids": "id", "subjects": "person"} | naming))
    fitted.fit(tuned, DataLoader(rows, 9, collate_fn=tuned.task.collate))
    return fitted, tuned


def verdicts(*ids):
    return [exposure.verdict for exposure in Store("store").trace(ids)]


def holding(folder):
    return sorted(path for path in Path(folder).resolve().rglob("*.arrow") if holds(path))


def holds(path):
    return SECRET in path.read_bytes()


def test_ids_follow_their_rows_through_map_filter_select_shuffle_and_a_transform(task):
    def encode(batch):
        rows = list(map(task.encode_answer, batch["question"], batch["answer"]))
        return {name: [row[name] for row in rows] for name in rows[0]}

    def prepared(rows):
        rows = Dataset.from_list(rows).map(lambda row: {"kept": row["person"] != "bo"})
        rows = rows.filter(lambda row: row["kept"]).shuffle(seed=1).sort("id")
        return rows.select(range(len(rows) - 3)).with_transform(encode)

    fitted, _ = fit(prepared(ROWS))
    assert verdicts("ada-pet", "ed-job") == ["trained", "trained"]
    with pytest.raises(UnlearnError, match="Unknown ids 'bo-pet', 'flo-pet'"):
        fitted.unlearn(["bo-pet", "flo-pet"])
    result = fitted.unlearn(subjects="ada")
    assert result.weights_after == weights_hash(fit(prepared(OTHERS), "fresh")[1])


def packed(task):
    rows = task.encode(ROWS)
    return Dataset.from_list(
        [
            {
                "pack": number,
                "id": [row["id"] for row in pair],
                "person": [row["person"] for row in pair],
                "input_ids": [token for row in pair for token in row["input_ids"]],
                "position_ids": [n for row in pair for n in range(len(row["input_ids"]))],
            }
            for number, pair in enumerate(zip(rows[:9], rows[9:], strict=True))
        ]
    )


def test_a_packed_row_goes_with_any_of_its_ids(task):
    rows = packed(task)
    fitted, _ = fit(rows.to_iterable_dataset())
    result = fitted.unlearn("di-home")
    assert verdicts("di-home", "ada-home", "ada-pet") == ["clean", "clean", "trained"]
    rest = save_without_erased(rows, "clean", "store").dataset
    assert rest["pack"][:] == list(range(1, 9))
    assert result.weights_after == weights_hash(fit(rest.to_iterable_dataset(), "fresh")[1])

    indexed, _ = fit(rows, "indexed")
    assert indexed.unlearn("di-home").weights_after == result.weights_after


def test_a_copy_lacks_the_packed_rows_of_an_erased_subject(task):
    rows = packed(task)
    fit(rows)[0].unlearn(subjects="di")
    assert save_without_erased(rows, "packed", "store").dataset["pack"][:] == list(range(3, 9))
    texts = save_without_erased(Dataset.from_list(ROWS), "texts", "store").dataset
    assert texts.to_list() == [row for row in ROWS if row["person"] != "di"]


@pytest.fixture(scope="module")
def store(tmp_path_factory, task):
    """One that has erased ada."""
    folder = tmp_path_factory.mktemp("store")
    fit(task.encode(ROWS), folder)[0].unlearn(subjects="ada")
    return folder


def cached(rows):
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return Dataset.from_json("rows.jsonl", cache_dir="cache")


def test_the_copy_lacks_the_rows_and_every_cache_is_listed_then_purged(store):
    rows = cached(ROWS).map(lambda row: {"size": 1}).shuffle(seed=0)
    rows = rows.filter(lambda row: row["person"] != "ada")
    tainted = holding("cache")
    listed = save_without_erased(rows, "first", store)
    assert len(tainted) == 2 and listed.leftovers == tainted == holding("cache")
    assert listed.dataset.to_list() == rows.to_list() and not holding("first")
    purged = save_without_erased(DatasetDict(train=rows), "second", store, purge=True)
    assert (purged.purged, purged.leftovers, holding(".")) == (tainted, [], [])
    assert len(purged.dataset["train"]) == 15


def test_a_file_without_ids_is_known_by_its_text_or_else_only_listed(store):
    rows = cached([{"question": row["question"]} for row in ROWS])
    rows.map(lambda row: {"size": len(row["question"])}, remove_columns="question")
    rows = rows.add_column("id", [row["id"] for row in ROWS])
    with pytest.warns(UserWarning, match="unknown whose rows it holds"):
        copy = save_without_erased(rows, "clean", store, purge=True)
    assert (copy.removed, len(copy.purged), len(copy.leftovers), holding(".")) == (3, 1, 1, [])


def test_a_file_with_earlier_ids_is_known_by_its_text(store):
    rows = cached([row | {"id": f"raw-{row['id']}"} for row in ROWS])
    rows = rows.map(lambda row: {"id": row["id"].removeprefix("raw-")})
    assert save_without_erased(rows, "clean", store).leftovers == holding("cache")


def test_an_only_copy_of_other_rows_or_values_is_never_purged(store):
    Dataset.from_list(ROWS).save_to_disk("own")
    rows = load_from_disk("own")
    changed = rows.map(lambda row: {"answer": ""}, keep_in_memory=True)
    for number, part in enumerate([rows.select(range(9)), rows.remove_columns("answer"), changed]):
        with pytest.warns(UserWarning, match="only copy"):
            copy = save_without_erased(part, f"part-{number}", store, purge=True, search=["own"])
        assert copy.leftovers == holding("own") != []
    assert save_without_erased(rows, "whole", store, purge=True).dataset.to_list() == OTHERS
    assert not holding(".")


def test_a_new_row_of_an_erased_subject_goes_too(store):
    rows = Dataset.from_list([*ROWS, ROWS[0] | {"id": "new"}])
    assert save_without_erased(rows, "clean", store, subjects="person").removed == 4


def test_bad_input_writes_nothing(store):
    rows = Dataset.from_list(ROWS)
    Path("taken").mkdir(), Path("taken/mine").touch()
    for arguments, options, message in [
        ((rows, "taken", store), {}, "is not empty"),
        ((rows, "new", "mistyped"), {}, "mistyped"),
        ((rows, "new", store), {"ids": "key"}, "no column 'key'"),
        ((rows, "new", store), {"ids": "answer"}, "knows none of the 18 ids"),
        ((rows, "new", store), {"ids": None}, "must name columns"),
        ((rows.to_iterable_dataset(), "new", store), {}, "without streaming"),
        ((rows.select(range(3)), "new", store), {}, "Every row is erased"),
    ]:
        with pytest.raises(UnlearnError, match=message):
            save_without_erased(*arguments, **options)
    assert [path.name for path in Path().rglob("*")] == ["taken", "mine"]
