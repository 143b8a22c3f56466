"""Flower's FedAvg, on the rounds, the record and the requests of a ``Federation``."""

import os
from collections.abc import Callable, Collection, Iterable
from dataclasses import replace
from functools import partial
from logging import INFO
from typing import Any, NoReturn

from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Result
from torch import nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._lightning.module_copies import copy_of
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    published_state,
    put_weights,
)
from lightning_unlearn.audit import Verification, verify
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.evaluation.batches import Samples
from lightning_unlearn.federated.acceptance import Acceptance
from lightning_unlearn.federated.fit import Fit
from lightning_unlearn.federated.history import History
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.receipt_replay import ReceiptReplay
from lightning_unlearn.federated.request import erase, retrained_state
from lightning_unlearn.federated.residuals import KEEPS_RESIDUALS
from lightning_unlearn.federated.rounds import Order, Round, derived_seed
from lightning_unlearn.federated.site import RemovalMethod, Site
from lightning_unlearn.integrations.flower.messages import to_arrays, to_state
from lightning_unlearn.integrations.flower.remote import GridClients
from lightning_unlearn.integrations.flower.roster import NAMELESS
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import Erasure, Unknown, UnlearnResult
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.store import store_path

_OWN_HOOKS = ("configure_train", "aggregate_train", "configure_evaluate")
_UNSEEN_SETTINGS = (
    "The server does not see the clients' settings or machines. The bits equal those of a run "
    "without the erased clients only if those are unchanged and each app uses the round's seed."
)
_OWN_STATE = (
    "Some clients run an app of their own. If it keeps state from earlier global models, that "
    "state can carry the erased clients' influence back."
)


class UnlearningFedAvg(FedAvg):
    """FedAvg that records who took part in which round, and can remove a client.

    Args:
        store: The store's folder, on the machine of the ServerApp.
        name: The model's name in the store.
        local_epochs: For apps from ``client_app``. Others find it in the config, as
            ``"unlearn-epochs"``.
        seed: With the round and the client's name, it decides who is chosen and each client's seed.
        connect_timeout: Seconds to wait for a node's name, and for clients that a request needs.
        keep_updates: Have a new fit keep what ``FedRecovery`` needs: a file of the model's size for
            each client.
        **options: Those of ``FedAvg``. The fractions are each client's chance to be chosen, and
            ``min_train_nodes`` only adds to the wait for nodes: filling a round up would make one
            client's part depend on another's.

    Raises:
        UnlearnError: If a setting is out of range, or a subclass overrides a hook that recorded
            rounds do not call.
    """

    def __init__(
        self,
        store: str | os.PathLike[str] | Store = "unlearn",
        *,
        name: str = "model",
        local_epochs: int = 1,
        seed: int = 0,
        connect_timeout: float = 120,
        keep_updates: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        own = UnlearningFedAvg
        if hooks := [h for h in _OWN_HOOKS if getattr(type(self), h) is not getattr(own, h)]:
            raise UnlearnError(
                f"{type(self).__name__} overrides {some(hooks)}, which recorded rounds do not "
                "call. For a config that changes, give start a function as train_config."
            )
        self.name, self._path = name, store_path(store)
        self._recipe = {KEEPS_RESIDUALS: True} if keep_updates else {}
        self._patience = positive_number("connect_timeout", connect_timeout)
        self._order = partial(
            Order,
            seed=whole_number("seed", seed, least=0),
            epochs=whole_number("local_epochs", local_epochs, least=1),
            participation=positive_number("fraction_train", self.fraction_train, most=1),
        )

    def start(
        self,
        grid: Grid,
        initial_arrays: ArrayRecord,
        num_rounds: int = 3,
        timeout: float = 3600,
        train_config: ConfigRecord | Callable[[int], ConfigRecord] | None = None,
        evaluate_config: ConfigRecord | None = None,
        evaluate_fn: Callable[[int, ArrayRecord], MetricRecord | None] | None = None,
    ) -> Result:
        """Train, as ``FedAvg.start`` does, and record each round.

        It goes on from the store's model if ``initial_arrays`` are ``arrays()``, or if the last
        call was interrupted. Otherwise they start a new fit.

        Args:
            grid: The Grid that the ServerApp's main function is given.
            initial_arrays: The weights to start from.
            num_rounds: How many rounds to add.
            timeout: Seconds to wait for the replies of one round.
            train_config: Sent with each train message. It may be a function of the round's number.
            evaluate_config: Sent with each evaluate message.
            evaluate_fn: Scores the weights on the server, before the first round and after each.

        Returns:
            Flower's result: the final weights, and the metrics of this call's rounds.

        Raises:
            UnlearnError: If too few clients connect, none gives a usable update, or the weights
                still hold an erased client. The rounds that were stored until then stay.
        """
        history, result = History(Store(self._path, create=True)), Result()
        fit = Fit(history, self.name, to_state(initial_arrays), num_rounds)
        clients = self._clients(grid, timeout)
        self._wait_for_nodes(clients, timeout)

        def order_for(number: int) -> Order:
            config = train_config(number) if callable(train_config) else train_config
            return self._order(number, config=dict(config or {}))

        def evaluate_here() -> None:
            metrics = evaluate_fn(fit.done, to_arrays(fit.state)) if evaluate_fn else None
            if metrics is not None:
                result.evaluate_metrics_serverapp[fit.done] = metrics

        evaluate_here()
        for each in fit.run(clients, order_for, self._recipe):
            log(INFO, "[ROUND %s/%s] %s clients", each.number, fit.until, len(each.clients))
            if records := [clients.metrics[name] for name in each.clients]:
                trained = self.train_metrics_aggr_fn(records, self.weighted_by_key)
                result.train_metrics_clientapp[each.number] = trained
            if (metrics := self._evaluate_there(clients, fit, evaluate_config)) is not None:
                result.evaluate_metrics_clientapp[each.number] = metrics
            evaluate_here()
        result.arrays = to_arrays(fit.state)
        return result

    def unlearn(
        self,
        grid: Grid,
        clients: object,
        method: str | Retrain | FederatedMethod | None = None,
        *,
        model: nn.Module | None = None,
        timeout: float = 3600,
        unknown: Unknown = "raise",
        dry_run: bool = False,
        purge: bool = False,
        purge_remote: bool = False,
        waive: Collection[str] = (),
        on_round: Callable[[Round, ArrayRecord], object] | None = None,
        forget: Samples | None = None,
        held_out: Samples | None = None,
        max_utility_drop: float | None = 0.05,
    ) -> UnlearnResult:
        """Remove clients, as ``Federation.unlearn`` does. Each round has its recorded config.

        Args:
            grid: The Grid that the ServerApp's main function is given.
            clients: The names of those that leave; one bare name will do.
            method: By default ``"retrain"``, which is exact. ``"fedmemprune"`` and the other
                methods of ``lightning_unlearn.federated`` are approximate.
            model: The module, whose initialisers FedMemPrune needs. It is given the new weights.
            timeout: Seconds to wait for the replies of one round.
            unknown: ``"record"`` goes on past names that the store never saw, and bars them.
            dry_run: Show the cost, and change nothing.
            purge: Delete the user's own tainted files that the store knows of.
            purge_remote: Delete the recorded copies at URLs and in MLflow.
            waive: Checks to overrule, such as ``"rows"`` for clients that are offline.
            on_round: Called with each ``Round`` and its weights.
            forget: As for ``Federation.unlearn``.
            held_out: As for ``Federation.unlearn``. The server scores it with ``model``.
            max_utility_drop: As for ``Federation.unlearn``.

        Returns:
            What was done, at what cost, and the receipt's path. Unless it is a dry run, its
            ``model`` is the given module, or else an ``ArrayRecord`` of the new weights.

        Raises:
            UnlearnError: If a name or the method is unknown, no client would remain, or a check
                fails; then nothing is changed. If a round or a write fails, the request stays
                pending and the same call finishes it.
        """
        history, remote = History(Store(self._path)), self._clients(grid, timeout)
        record = history.require(self.name)
        if model is not None:
            check_architecture(model, Start.of(history.store, record).state, record.label)

        def check(_: Model, chosen: RemovalMethod, findings: Findings) -> None:
            nodes = remote.roster.nodes.values()
            if isinstance(chosen, Retrain):
                findings.note(_UNSEEN_SETTINGS)
            if not all(node.tasks for node in nodes):
                findings.note(_OWN_STATE)
            if not all(node.is_named for node in nodes):
                findings.note(NAMELESS)

        site = Site(
            history,
            self.name,
            remote,
            new_module=None if model is None else partial(copy_of, model),
            given=None if model is None else to_state(to_arrays(model.state_dict())),
            check=check,
            acceptance=Acceptance(forget, held_out, max_utility_drop),
            on_round=on_round and (lambda each, state: on_round(each, to_arrays(state))),
        )
        erasure = Erasure(
            subjects=clients,
            unknown=unknown,
            dry_run=dry_run,
            purge=purge,
            purge_remote=purge_remote,
        )
        result, state = erase(site, erasure, method, waive)
        if state is not None:
            result.model = to_arrays(state) if model is None else model
            if model is not None:
                put_weights(model, state)
        return result

    def verify(
        self,
        grid: Grid,
        receipt: Any,
        *,
        initial_arrays: ArrayRecord | None = None,
        timeout: float = 3600,
        **options: Any,
    ) -> Verification:
        """Check a receipt, and replay it with the grid's clients, as ``Federation.verify`` does.

        Args:
            grid: The Grid that the ServerApp's main function is given.
            receipt: A receipt's path, or the result that has it.
            initial_arrays: The weights that the fit began from, to check those too.
            timeout: Seconds to wait for the replies of one round.
            **options: Keywords of ``verify``, such as ``public_key`` or ``subjects``.

        Returns:
            How each check ended. Other bits are inconclusive, since the server cannot see the
            clients' settings.

        Raises:
            UnlearnError: If the receipt cannot be read.
        """
        clients = self._clients(grid, timeout)
        given = None if initial_arrays is None else to_state(initial_arrays)
        doubt = "the server does not see the clients' data, settings or machines"
        replay = ReceiptReplay(self.name, lambda *_: clients, given, lambda _: doubt)
        options.setdefault("store", self._path)
        return verify(receipt, trainer=replay, **options)

    def arrays(self) -> ArrayRecord:
        """Read the store's model.

        Returns:
            Its current weights. Pass them to ``start`` to train on.

        Raises:
            UnlearnError: If the store has no federation of this name.
        """
        history = History(Store(self._path))
        return to_arrays(published_state(history.store, history.require(self.name)))

    def rounds(self, names: Iterable[object] = ()) -> list[Round]:
        """List the rounds behind the model.

        Args:
            names: The clients to show by name. The store has no names, so others show as hashes.

        Returns:
            The rounds in order.

        Raises:
            UnlearnError: If the store has no federation of this name.
        """
        history = History(Store(self._path))
        return history.rounds(history.require(self.name), names)

    def retrained(
        self, grid: Grid, without: object = (), *, seed: int | None = None, timeout: float = 3600
    ) -> ArrayRecord:
        """Play all recorded rounds again, as ``Federation.retrained`` does. Nothing is written.

        Args:
            grid: The Grid that the ServerApp's main function is given.
            without: Names of clients to leave out, beyond the erased ones.
            seed: Takes the place of the recorded seed in the clients' training.
            timeout: Seconds to wait for the replies of one round.

        Returns:
            The retrained weights.

        Raises:
            UnlearnError: If a name is unknown, or a remaining client is offline.
        """
        history, clients = History(Store(self._path)), self._clients(grid, timeout)
        return to_arrays(retrained_state(history, self.name, clients, without, seed))

    def configure_train(self, *args: Any, **kwargs: Any) -> NoReturn:
        """Refuse, as ``aggregate_train`` and ``configure_evaluate`` do.

        Raises:
            UnlearnError: Always, since only ``start`` records its rounds.
        """
        raise UnlearnError(
            "Rounds that are played through the strategy's hooks, as a wrapping strategy does, "
            "would not be recorded. Call UnlearningFedAvg.start itself."
        )

    aggregate_train = configure_evaluate = configure_train

    def _clients(self, grid: Grid, timeout: float) -> GridClients:
        if not isinstance(grid, Grid):
            raise UnlearnError(
                f"grid is a {type(grid).__name__}. The first argument is the Grid that the "
                "ServerApp's main function is given."
            )
        return GridClients(grid, self, positive_number("timeout", timeout), self._patience)

    def _wait_for_nodes(self, clients: GridClients, timeout: float) -> None:
        least = max(self.min_available_nodes, self.min_train_nodes)
        log(INFO, "Waiting for %s clients to connect and give their names.", least)
        names = clients.roster.wait_for(lambda names: len(names) >= least, timeout)
        if len(names) < least:
            raise UnlearnError(
                f"After {timeout:g} s, only {len(names)} of {least} clients are in reach. Connect "
                "more, or lower min_available_nodes and min_train_nodes."
            )

    def _evaluate_there(
        self, clients: GridClients, fit: Fit, config: ConfigRecord | None
    ) -> MetricRecord | None:
        """Erased clients are not sent the model for this either."""
        if not self.fraction_evaluate:
            return None
        order = self._order(fit.done, participation=self.fraction_evaluate)
        order = replace(order, seed=derived_seed("evaluation", order.seed))
        chosen = filter(order.chooses, fit.admitted(clients))
        names = [name for name in chosen if clients.roster.nodes[name].evaluates]
        shared = {**(config or {}), "server-round": fit.done}
        configs = dict.fromkeys(names, shared)
        replies = clients.exchange("evaluate", fit.state, configs, str(fit.done))
        return self.aggregate_evaluate(fit.done, list(replies.values()))
