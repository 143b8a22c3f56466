"""The strategy with real ClientApps: ours, and one that was written for Flower's FedAvg."""

import sys
from importlib import import_module

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg

from lightning_unlearn import Store, UnlearnError, UnlearnWarning, weights_hash
from lightning_unlearn.federated import (
    FedAU,
    FedMemPrune,
    FedOSD,
    FedRecovery,
    ProjectedAscent,
    RapidRetrain,
    Round,
)
from lightning_unlearn.integrations.flower import (
    UnlearningFedAvg,
    client_app,
    name_clients,
    seed_mod,
)
from tests.federated.federations import OWN_ROWS, fitted, loaders, statuses, verdicts
from tests.integrations.flower.grids import DirectGrid
from tests.models import Net, Rows, loader
from tests.requests.kills import assert_survives_kills


def lightning_app(val_loader=None):
    def own(context):
        name = context.node_config["client-name"]
        return loaders(name)[name]

    options = {"accelerator": "cpu"}
    return client_app(
        lambda _: Net(seed=5, schedule=False), own, val_loader, trainer_options=options
    )


def numpy_app(*, noise=0.0, named=True):
    """Each client pulls twelve arrays, which it knows by their order, towards its own number."""
    app = ClientApp(mods=[seed_mod])

    def answer(message, rows, arrays=None, **metrics):
        content = RecordDict({"mine": MetricRecord({"num-examples": rows, **metrics})})
        if arrays:
            content["weights"] = ArrayRecord(arrays)
        return Message(content, reply_to=message)

    @app.train()
    def train(message, context):
        own, rate = ord(context.node_config["client-name"]) - 96, message.content["config"]["lr"]
        arrays = [
            value + rate * (own * place - value) + noise * np.random.rand()
            for place, value in enumerate(message.content["arrays"].to_numpy_ndarrays())
        ]
        return answer(message, own, arrays, loss=own / message.content["config"]["server-round"])

    @app.evaluate()
    def evaluate(message, context):
        return answer(message, 1, last=message.content["arrays"]["11"].numpy().mean().item())

    return name_clients(app) if named else app


def zeros():
    return ArrayRecord([np.zeros(2) for _ in range(12)])


def values(arrays):
    return np.array(arrays.to_numpy_ndarrays())


def started(grid, store="store", rounds=2, config=None, **options):
    options = {"min_available_nodes": 1, "min_train_nodes": 1, "connect_timeout": 0.01} | options
    strategy = UnlearningFedAvg(store, **options)
    config = config or ConfigRecord({"lr": 0.5})
    return strategy, strategy.start(grid, zeros(), rounds, train_config=config)


@pytest.mark.parametrize(
    ("method", "asks"),
    [
        (None, None),
        (FedMemPrune(rounds=1), None),
        (ProjectedAscent(rounds=0, epochs=1), "ascend"),
        (RapidRetrain(rounds=1), None),
        (FedRecovery(), None),
        (FedAU(rounds=0, epochs=1), "wrong_labels"),
        (FedOSD(rounds=1, unlearning_rounds=1), "bounded_descent"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_each_method_gives_the_bits_of_one_process(method, asks):
    options = {"local_epochs": 2, "keep_updates": isinstance(method, FedRecovery)}
    local = fitted(store="local", participation=0.5, **options)
    strategy = UnlearningFedAvg("store", fraction_train=0.5, **options)
    trained = strategy.start(DirectGrid(lightning_app()), ArrayRecord(Net().state_dict()), 2)
    assert weights_hash(trained.arrays.to_torch_state_dict()) == weights_hash(local.model)
    assert trained.train_metrics_clientapp[2]["train_loss"] > 0

    # Every node has restarted, and has another id.
    grid = DirectGrid(lightning_app())
    result = UnlearningFedAvg("store").unlearn(grid, "a", method, model=Net(seed=8))
    assert weights_hash(result.model) == local.unlearn("a", method).weights_after
    assert strategy.rounds(list("abc")) == local.rounds()
    asked = {kind for name, kind in grid.sent if name == "a"} - {"query.unlearn_identify"}
    assert asked == ({f"train.unlearn_{asks}"} if asks else set())
    statuses(result, subjects=["a"])
    replayed = strategy.verify(grid, result, initial_arrays=ArrayRecord(Net().state_dict()))
    expected = "not run" if method else "passed"
    assert [replayed[name].status for name in ("start", "replay")] == [expected] * 2


def test_swapping_the_strategy_keeps_the_result_of_flowers_fedavg():
    def run(strategy):
        return strategy.start(
            DirectGrid(numpy_app()),
            zeros(),
            2,
            train_config=ConfigRecord({"lr": 0.5}),
            evaluate_fn=lambda _, arrays: MetricRecord({"sum": values(arrays).sum().item()}),
        )

    ours, theirs = run(UnlearningFedAvg()), run(FedAvg())
    np.testing.assert_allclose(values(ours.arrays), values(theirs.arrays))
    for kind in (
        "train_metrics_clientapp",
        "evaluate_metrics_clientapp",
        "evaluate_metrics_serverapp",
    ):
        expected = {n: pytest.approx(dict(each)) for n, each in getattr(theirs, kind).items()}
        assert {n: dict(each) for n, each in getattr(ours, kind).items()} == expected != {}


def test_an_app_of_ones_own_is_retrained_with_each_rounds_config_and_seed():
    def decaying(number):
        return ConfigRecord({"lr": 0.5 / number, "tags": [b"x"]})

    app = numpy_app(noise=0.1)
    strategy, _ = started(DirectGrid(app), config=decaying)
    _, never = started(DirectGrid(app, "cb"), "other", config=decaying)
    grid = DirectGrid(app, "bc")
    assert np.array_equal(values(strategy.retrained(grid, "a")), values(never.arrays))
    for method, message in (("fedmemprune", "Pass model="), ("projected_ascent", "cannot do it")):
        with pytest.raises(UnlearnError, match=message):
            strategy.unlearn(grid, "a", method)
    result = strategy.unlearn(grid, "a")
    assert np.array_equal(values(result.model), values(never.arrays))
    assert any("keeps state" in note for note in result.notes)

    grid.connect("a", app)
    with pytest.warns(UnlearnWarning, match="erased client out of the fit: 'a'"):
        later = strategy.start(grid, strategy.arrays(), 1, train_config=decaying)
    assert list(later.evaluate_metrics_clientapp) == [3]
    assert {kind for name, kind in grid.sent if name == "a"} == {"query.unlearn_identify"}


def altering(change):
    app = numpy_app()

    def node(message, context):
        reply = app(message, context)
        if message.metadata.message_type == "train":
            return None if change(reply.content) is False else reply
        return reply

    return node


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda content: False, "dropped out"),
        (lambda content: 1 / 0, "dropped out"),
        (lambda content: content["weights"].update({"3": Array(np.full(2, np.nan))}), "not finite"),
        (lambda content: content["weights"].update({"3": Array(np.zeros(1))}), "wrong shapes"),
        (lambda content: content["weights"].update({"3": Array(np.array(["x"]))}), "wrong shapes"),
        (lambda content: content["weights"].pop("3"), "wrong shapes"),
        (lambda content: content.pop("weights"), "wrong shapes"),
        (lambda content: content["mine"].pop("num-examples"), "wrong shapes"),
        (lambda content: content["mine"].update({"num-examples": -1}), "wrong shapes"),
    ],
)
def test_a_bad_reply_is_left_out_and_named(change, cause):
    grid = DirectGrid(numpy_app(), "a")
    grid.connect("b", altering(change))
    with pytest.warns(UnlearnWarning, match=f"leaves out client 'b': {cause}"):
        strategy, result = started(grid, rounds=1)
    assert strategy.rounds(["a", "b"]) == [Round(1, ["a"], {"b": cause})]
    assert values(result.arrays)[:, 0].tolist() == [place / 2 for place in range(12)]
    assert dict(result.train_metrics_clientapp[1]) == {"loss": 1}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([("", numpy_app())], "gave no name: This SuperNode has no name"),
        ([("b", lambda message, context: None)], "until it answers"),
        ([("b", numpy_app())] * 2, "Several nodes call themselves 'b'"),
    ],
)
def test_a_node_without_a_clear_name_is_sent_nothing(nodes, message):
    grid = DirectGrid(numpy_app(), "a")
    for node in nodes:
        grid.connect(*node)
    with pytest.warns(UnlearnWarning, match=message):
        started(grid, rounds=1)
    assert {name for name, kind in grid.sent if not kind.startswith("query")} == {"a"}


def test_an_unchanged_app_is_known_by_node_id_and_the_receipt_says_so():
    grid = DirectGrid(numpy_app(named=False), "ab")
    first, second = grid.nodes
    with pytest.warns(UnlearnWarning, match="known only by their node ids"):
        result = started(grid)[0].unlearn(grid, first)
    assert verdicts(first, second) == ["clean", "trained"]
    assert "known only by their node ids" in result.receipt.read_text()


def test_a_request_is_refused_while_a_remaining_client_is_offline():
    strategy, _ = started(DirectGrid(numpy_app()))
    with pytest.raises(UnlearnError, match="Retraining lacks 1 client"):
        strategy.unlearn(DirectGrid(numpy_app(), "b"), "a")
    with pytest.raises(UnlearnError, match="The first argument is the Grid"):
        strategy.unlearn(["a"], "fedmemprune")
    assert Store("store").requests() == []


def test_an_interrupted_run_goes_on_and_a_restarted_node_keeps_its_name():
    def config(number):
        if number == 2 and not restarted:
            restarted.append(grid.connect(*grid.nodes.pop(min(grid.nodes))))
        elif number == 3 and len(restarted) == 1:
            restarted.append(None)
            raise KeyboardInterrupt
        return ConfigRecord({"lr": 0.5})

    grid, restarted = DirectGrid(numpy_app(), "ab"), []
    with pytest.raises(KeyboardInterrupt):
        started(grid, rounds=3, config=config)
    strategy, result = started(grid, rounds=3, config=config)
    assert list(result.train_metrics_clientapp) == [3]
    assert [each.clients for each in strategy.rounds(["a", "b"])] == [["a", "b"]] * 3


def test_clients_validate_with_the_modules_own_step():
    rows = Rows(OWN_ROWS["d"])
    grid, model = (
        DirectGrid(lightning_app(lambda _: loader(rows, shuffle=False)), "ab"),
        Net().eval(),
    )
    result = UnlearningFedAvg().start(grid, ArrayRecord(model.state_dict()), 1)
    model.load_state_dict(result.arrays.to_torch_state_dict())
    expected = model.loss(next(iter(loader(rows)))).item()
    assert dict(result.evaluate_metrics_clientapp[1]) == pytest.approx({"val_loss": expected})


def test_uses_that_would_go_unrecorded_or_hang_are_refused():
    class Decaying(UnlearningFedAvg):
        def configure_train(self, *arguments):
            return []

    grid = DirectGrid(numpy_app(), "a")
    with pytest.raises(UnlearnError, match="overrides 'configure_train'"):
        Decaying()
    with pytest.raises(UnlearnError, match="would not be recorded"):
        FedAvg.start(UnlearningFedAvg(), grid, zeros())
    with pytest.raises(UnlearnError, match="only 1 of 2 clients"):
        UnlearningFedAvg().start(grid, zeros(), timeout=0.01)
    with pytest.raises(UnlearnError, match="model is a Net"):
        client_app(Net(), lambda _: loader())


def test_a_missing_flower_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "flwr", None)
    monkeypatch.delitem(sys.modules, "lightning_unlearn.integrations.flower")
    with pytest.raises(UnlearnError, match="'flower' extra"):
        import_module("lightning_unlearn.integrations.flower")


@pytest.mark.slow
def test_a_killed_request_is_finished_by_the_same_call():
    def call():
        return UnlearningFedAvg("store").unlearn(DirectGrid(app, "bc"), "a")

    def outcome(result):
        assert np.array_equal(values(result.model), values(never.arrays))
        return UnlearningFedAvg("store").rounds(["b", "c"])

    app = numpy_app(noise=0.1)
    started(DirectGrid(app))
    _, never = started(DirectGrid(app, "bc"), "other")
    assert assert_survives_kills(call, outcome) >= 10
