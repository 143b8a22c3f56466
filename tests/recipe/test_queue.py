import json
import shutil
import signal
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pytest

from lightning_unlearn import Recipe, Setup, SISACallback, Store, UnlearnError, verify, weights_hash
from lightning_unlearn.recipe import serve_queue
from tests.audit.independent.checks import failures
from tests.cli.test_commands import answer, run
from tests.models import Rows, folder_content, loader, seeded, trainer
from tests.recipe import team
from tests.recipe.team import anonymous, churn, fraud, person, row, stored, twin, upsell
from tests.requests.kills import exit_code, killed_at, started

pytestmark = pytest.mark.filterwarnings("ignore::lightning_unlearn.UnlearnWarning")
ROWS, OTHERS = range(40), range(1000, 1020)


@pytest.fixture
def store():
    team.hooks.clear()
    team.save_table([*ROWS, *OTHERS])
    team.fit(churn, upsell, fraud)
    team.trainings()
    return Store("store")


def states(store):
    return [(request.status, len(request.receipts)) for request in store.requests()]


def serve(*functions, options=(), status=0):
    recipes = [word for f in functions for word in ("--recipe", f"{team.__name__}:{f.__name__}")]
    return answer("serve", "--store", "store", *recipes, *options, status=status)


def fail():
    raise RuntimeError("the disk fell over")


def assert_twins(gone):
    kept = [n for n in ROWS if n not in gone]
    parent = twin(kept)
    assert weights_hash(stored("churn")) == weights_hash(parent)
    child = twin([n for n in kept if n % 4 < 2], parent)
    assert weights_hash(stored("upsell")) == weights_hash(child)


def test_each_model_is_retrained_once_and_each_request_gets_one_receipt(store):
    store.record([row(3)], ticket="a")
    store.record(subjects=[person(8)], ticket="b")
    store.record(["nobody"], ticket="c")
    said = serve(upsell, fraud, churn)
    assert team.trainings() == ["churn", "upsell"]
    assert {m["name"]: m["status"] for m in said["models"]} == {
        "churn": "retrained",
        "fraud": "unchanged",
        "upsell": "retrained",
    }
    assert [request["unknown"] for request in said["requests"]] == [0, 0, 1]
    assert states(store) == [("done", 1)] * 3
    assert_twins({3, 8, 9})

    first, second, third = (request.receipts[0] for request in store.requests())
    assert verify(first, ids=[row(3)]).ok and not verify(first, ids=[row(8)]).ok
    assert verify(second, subjects=[person(8)], ids=[row(9)]).ok and verify(third).ok
    assert verify(second).isolation == "checked"
    assert not failures(second, Path("store"))
    for function in (churn, upsell, fraud):
        checked = Recipe(function, store, function.__name__).verify(second)
        assert checked.ok and checked["replay"].status == "passed", checked

    team.trainings()
    before = folder_content(store.path)
    assert serve(churn, upsell)["requests"] == []
    assert folder_content(store.path) == before and team.trainings() == []


def test_a_dry_run_changes_nothing_and_says_what_would_still_wait(store):
    store.record([row(4)])
    before = folder_content(store.path)
    plan = serve(churn, upsell, options=["--dry-run"])
    assert [(m["name"], m["status"], m["samples_full"]) for m in plan["models"]] == [
        ("churn", "planned", 40),
        ("upsell", "planned", 20),
    ]
    [request] = serve(churn, options=["--dry-run"], status=1)["requests"]
    assert request["waits_because"] == "no working recipe was given for 'upsell'"
    assert folder_content(store.path) == before and team.trainings() == []


def test_a_failed_recipe_holds_up_only_its_own_requests(store):
    store.record([row(4)])
    store.record([row(1000)])
    team.hooks["churn"] = fail
    said = serve(churn, upsell, fraud, status=1)
    errors = {model["name"]: model["error"] for model in said["models"]}
    assert "the disk fell over" in errors["churn"] and "served first" in errors["upsell"]
    assert states(store) == [("pending", 0), ("done", 1)]
    assert weights_hash(stored("fraud")) == weights_hash(twin(OTHERS[1:]))
    answers = json.loads(store.certificate(1, "c.json", id=row(4)).read_text())["models"]
    assert [model["treatment"] for model in answers] == ["holds", "holds", "never_used"]

    team.hooks.clear()
    team.trainings()
    serve(churn, status=1)
    assert states(store) == [("open", 1), ("done", 1)]
    serve(churn, status=1)
    serve(churn, upsell, fraud)
    assert team.trainings() == ["churn", "upsell"]
    assert states(store) == [("done", 2), ("done", 1)]
    assert all(verify(path).ok for request in store.requests() for path in request.receipts)
    assert_twins({4})


def test_a_recipe_that_cannot_be_built_or_names_no_model_is_reported(store):
    def broken(run):
        raise OSError("no table")

    store.record([row(1000)])
    result = serve_queue(store, [broken, Recipe(churn, store, "typo"), fraud])
    assert not result.ok and not result.waiting and states(store) == [("done", 1)]
    assert "no table" in repr(result) and "no model named 'typo'" in repr(result)
    said = run("serve", "--store", "store", "--recipe", "absent:churn", status=2)
    assert "cannot be imported" in said.stderr
    with pytest.raises(UnlearnError, match="No recipe"):
        serve_queue(store, [])


def test_a_request_that_arrives_during_a_retraining_waits_for_the_next(store):
    store.record([row(2)])
    team.hooks["churn"] = lambda: Store("store").record([row(6)])
    result = serve_queue(store, [churn, upsell])
    assert result.waiting[2] == "it arrived during this run"
    assert "churn" in store.requests()[1].outstanding
    team.hooks.clear()
    assert serve_queue(store, [churn, upsell]).ok
    assert [request.status for request in store.requests()] == ["done", "done"]
    assert_twins({2, 6})


def test_people_whom_a_model_cannot_name_do_not_hold_up_the_others():
    team.save_table(OTHERS)
    team.fit(anonymous)
    store = Store("store")
    store.record(subjects=[person(1004)])
    store.record([row(1000)])
    result = serve_queue(store, [anonymous])
    assert states(store) == [("pending", 0), ("done", 1)]
    assert "do not say whose rows" in result.waiting[1]


def test_cancelled_and_readmitted_requests_are_not_served(store):
    store.cancel(store.record([row(1000)]))
    store.record([row(1001)])
    store.readmit([row(1001)], reason="Consent was renewed.")
    result = serve_queue(store, [fraud])
    assert list(result.waiting) == [2] and "readmitted" in result.waiting[2]
    assert team.trainings() == []


@pytest.mark.parametrize("retire_earlier", [False, True])
def test_earlier_fits_are_retrained_or_retired(store, retire_earlier):
    team.save_table([*range(44), *OTHERS])
    team.fit(churn, fraud)
    store.record([row(4), row(1000)])
    result = serve_queue(store, [churn, upsell, fraud], retire_earlier=retire_earlier)
    assert result.ok, result
    done = {model.name: model.status for model in result.models}
    assert done.pop("fraud@1") == ("retired" if retire_earlier else "retrained")
    assert done == dict.fromkeys(("churn@1", "churn", "upsell", "fraud"), "retrained")
    assert weights_hash(stored("churn@1")) == weights_hash(twin([n for n in ROWS if n != 4]))
    assert weights_hash(stored("churn")) == weights_hash(twin([n for n in range(44) if n != 4]))
    for name in ("churn", "churn@1"):
        checked = Recipe(churn, store, name).verify(result.receipts[1])
        assert checked.ok and repr(name) in checked["replay"].detail, checked


def test_half_a_table_is_refused_unless_it_is_allowed(store):
    store.record([row(1000)])
    team.save_table([*ROWS, *OTHERS[:10]])
    [model] = serve(fraud, status=1)["models"]
    assert "10 of the 19" in model["error"] and states(store) == [("pending", 0)]
    serve(fraud, options=["--max-missing", 0.6])
    assert weights_hash(stored("fraud")) == weights_hash(twin(OTHERS[1:10]))


def test_a_chain_of_warm_starts_is_retrained_once_in_order():
    recipe, weeks = Recipe(churn, "store", "churn"), [range(20), range(30), range(40)]
    for rows in weeks:
        team.save_table(rows)
        recipe.fit(warm_start=True)
    store = Store("store")
    for number in (3, 25):
        store.record([row(number)])
    team.trainings()
    result = serve_queue(store, recipe, retire_earlier=True)
    assert result.ok and len(team.trainings()) == 3 and states(store) == [("done", 1)] * 2
    model = None
    for rows in weeks:
        model = twin([n for n in rows if n not in (3, 25)], model)
    assert weights_hash(stored("churn")) == weights_hash(model)
    for receipt in result.receipts.values():
        assert recipe.verify(receipt, require=["replay"]).ok


def test_a_receipt_lists_only_the_files_that_hold_its_own_rows():
    team.save_table([*ROWS, *OTHERS])
    for function in (churn, fraud):
        setup = Recipe(function, "store", function.__name__).fit()
        setup.trainer.save_checkpoint(f"{function.__name__}.ckpt")
    store = Store("store")
    for ids in ([row(1)], [row(1), row(1000)], ["nobody"]):
        store.record(ids)
    result = serve_queue(store, [churn, fraud], purge=True)
    purged = [json.loads(p.read_text())["purged"]["user_files"] for p in result.receipts.values()]
    assert list(map(len, purged)) == [1, 2, 0] and not list(Path().glob("*.ckpt"))


def sharded(run, **flags):
    kept = [n for n, keep in zip(ROWS, run.keeps(ROWS), strict=True) if keep]
    callback = SISACallback(run.store, shards=4, slices=2, ids=kept)
    model = seeded(schedule=False)
    return Setup(trainer(callback, **flags), model, loader(Rows(kept), batch_size=40))


@pytest.mark.parametrize("with_recipe", [True, False])
def test_shards_are_served_whether_or_not_a_recipe_fitted_them(with_recipe):
    def script(path, gone=()):
        setup = sharded(SimpleNamespace(store=path, keeps=lambda ids: [n not in gone for n in ids]))
        setup.trainer.fit(**setup.arguments())
        return Store(path)

    Recipe(sharded, "store").fit() if with_recipe else script("store")
    store = Store("store")
    for ids in ([3], [17, "nobody"]):
        store.record(ids)
    result = serve_queue(store, sharded)
    [model] = result.models
    assert result.ok and 0 < model.samples_retrained < 0.6 * model.samples_full
    assert store.models()[0].weights == script("twin", gone=(3, 17)).models()[0].weights
    for receipt in result.receipts.values():
        assert Recipe(sharded, store).verify(receipt, require=["replay"]).ok

    store.record([5])
    relaunched = serve_queue(store, [lambda run: sharded(run, devices=2, strategy="ddp")])
    assert "ddp_spawn" in repr(relaunched) and list(relaunched.waiting) == [3]


def test_two_at_once_repeat_nothing(store):
    store.record([row(4)])
    both = [started(lambda: serve(churn, upsell)) for _ in range(2)]
    assert list(map(exit_code, both)) == [0, 0]
    assert states(store) == [("done", 1)]
    assert [m.name for m in store.records.models.values() if m.request] == ["churn", "upsell"]


def test_a_termination_does_not_exit_with_0(store):
    store.record([row(4)])
    team.hooks["churn"] = lambda: signal.raise_signal(signal.SIGTERM)
    assert exit_code(started(lambda: serve(churn, upsell, status=1))) == 0
    assert states(store) == [("pending", 0)]


@pytest.mark.slow
def test_killed_at_any_step_it_loses_and_repeats_nothing(store):
    store.record([row(4)])
    store.record([row(7)])
    recipes = [Recipe(function, store, function.__name__) for function in (churn, upsell)]
    shutil.copytree("store", "before")
    serve_queue("store", recipes)
    expected = {model.name: model.weights for model in store.models()}
    for step in count(0, 2):
        shutil.rmtree("store")
        shutil.copytree("before", "store")
        if exit_code(started(killed_at, step, lambda: serve_queue("store", recipes))) == 0:
            break
        left = {m.name for m in Store("store").models() if m.weights != expected[m.name]}
        team.trainings()
        assert serve_queue("store", recipes).ok
        assert sorted(team.trainings()) == sorted(left)
        store = Store("store")
        assert {model.name: model.weights for model in store.models()} == expected
        assert states(store) == [("done", 1)] * 2
        assert all(verify(request.receipts[0]).ok for request in store.requests())
        assert not list(store.path.rglob("*.partial"))
    assert step > 15
