"""A federation whose clients are loaders in one process."""

import os
from collections.abc import Callable, Collection, Iterable, Mapping
from functools import partial
from typing import Any

from lightning.pytorch import LightningModule
from torch import nn

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._lightning.module_copies import require_copyable
from lightning_unlearn._lightning.settings import differences, warn_changed
from lightning_unlearn._weights.hashes import State
from lightning_unlearn._weights.module_state import describe_module
from lightning_unlearn._weights.stored import (
    Start,
    check_architecture,
    copied,
    put_weights,
    state_of,
)
from lightning_unlearn.audit import Verification, verify
from lightning_unlearn.errors import UnlearnError, some
from lightning_unlearn.evaluation.batches import Samples
from lightning_unlearn.federated.acceptance import Acceptance
from lightning_unlearn.federated.fit import Fit
from lightning_unlearn.federated.history import History
from lightning_unlearn.federated.local import LocalClients, LocalTraining, checked_loader
from lightning_unlearn.federated.method import FederatedMethod
from lightning_unlearn.federated.receipt_replay import ReceiptReplay
from lightning_unlearn.federated.request import erase, retrained_state
from lightning_unlearn.federated.residuals import KEEPS_RESIDUALS
from lightning_unlearn.federated.rounds import Order, Round
from lightning_unlearn.federated.site import RemovalMethod, Site
from lightning_unlearn.methods import Retrain
from lightning_unlearn.requests import Erasure, Unknown, UnlearnResult
from lightning_unlearn.requests.findings import Findings
from lightning_unlearn.store import Model, Store
from lightning_unlearn.store.ids import canonical_id
from lightning_unlearn.store.store import store_path

OnRound = Callable[[Round, Any], object]


class Federation:
    """FedAvg over a LightningModule, with a record of who took part in which round.

    Args:
        model: The module. It is never trained itself: clients train copies, and it is given the
            global weights.
        clients: A loader for each client, by name. It is read again at each call, as
            ``federation.clients``, so clients can join and go.
        store: The store's folder.
        name: The model's name in the store.
        local_epochs: Passes that a client makes over its loader in a round, with a new optimiser.
        participation: Each client's chance to be chosen for a round.
        seed: With the round and the client's name, it decides that choice and all that is random
            in the client's training.
        trainer_options: Arguments for the clients' Trainers, such as ``precision``.
        model_factory: Builds the module anew, where it cannot be copied.
        keep_updates: Have a new fit keep what ``FedRecovery`` needs: a file of the model's size for
            each client.

    Raises:
        UnlearnError: If an argument is out of range, a client has no loader that can be read
            again, or the module is no LightningModule or cannot be copied.
    """

    def __init__(
        self,
        model: LightningModule,
        clients: Mapping[Any, Iterable[Any]],
        store: str | os.PathLike[str] | Store = "unlearn",
        *,
        name: str = "model",
        local_epochs: int = 1,
        participation: float = 1.0,
        seed: int = 0,
        trainer_options: Mapping[str, Any] | None = None,
        model_factory: Callable[[], LightningModule] | None = None,
        keep_updates: bool = False,
    ) -> None:
        self._keeps = {KEEPS_RESIDUALS: True} if keep_updates else {}
        self.model, self.clients, self.name = model, _named(clients), name
        self._path, self._options, self._factory = store_path(store), trainer_options, model_factory
        self._order = partial(
            Order,
            seed=whole_number("seed", seed, least=0),
            epochs=whole_number("local_epochs", local_epochs, least=1),
            participation=positive_number("participation", participation, most=1),
        )
        self._environment = LocalTraining(lambda: model, trainer_options).environment(model)
        model.configure_model()
        if lazy := [key for key, p in model.named_parameters() if nn.parameter.is_lazy(p)]:
            raise UnlearnError(
                f"The parameters {some(lazy)} have no values yet, so clients would not share a "
                "start. Pass one batch through the module first."
            )
        if model_factory is None:
            require_copyable(model)

    def fit(self, rounds: int, *, on_round: OnRound | None = None) -> list[Round]:
        """Train for ``rounds`` more rounds, and give the module the new weights.

        After an interruption, the same call does those that are left. It goes on from the store's
        model if the module has its weights; otherwise the module's weights start a new fit.

        Args:
            rounds: How many rounds to add.
            on_round: Called with each ``Round`` and the module, once the round is stored.

        Returns:
            The rounds that this call played.

        Raises:
            UnlearnError: If no client gives a usable update, or the weights still hold an erased
                client. The rounds that were stored until then stay.
        """
        history = History(Store(self._path, create=True))
        fit = Fit(history, self.name, copied(state_of(self.model)), rounds)
        clients = self._local(history.store, fit.model)
        recipe = {
            "eval": clients.described["eval"],
            "environment": self._environment,
            **self._keeps,
        }
        played = []
        for each in fit.run(clients, self._order, recipe):
            put_weights(self.model, fit.state)
            played.append(each)
            if on_round:
                on_round(each, self.model)
        put_weights(self.model, fit.state)
        return played

    def unlearn(
        self,
        clients: object,
        method: str | Retrain | FederatedMethod | None = None,
        *,
        unknown: Unknown = "raise",
        dry_run: bool = False,
        purge: bool = False,
        purge_remote: bool = False,
        waive: Collection[str] = (),
        on_round: OnRound | None = None,
        forget: Samples | None = None,
        held_out: Samples | None = None,
        max_utility_drop: float | None = 0.05,
    ) -> UnlearnResult:
        """Remove clients from the store's model, and refuse them in later rounds.

        The rounds use the recorded seed, epochs and participation.

        Args:
            clients: Names; one bare name will do. Their loaders are not needed.
            method: By default ``"retrain"``, which is exact. ``"fedmemprune"`` and the other
                methods of this package, by name or as instances, are approximate.
            unknown: ``"record"`` goes on past names that the store never saw, and bars them.
            dry_run: Show the cost, and change nothing.
            purge: Delete the user's own tainted files that the store knows of.
            purge_remote: Delete the recorded copies at URLs and in MLflow.
            waive: Checks to overrule: ``"settings"``, or ``"rows"`` for absent clients.
            on_round: Called with each ``Round`` and a copy of the module with its weights.
            forget: The leaving clients' samples, or some of them. An approximate method ends as
                ``"target_missed"`` if the model still tells them from ``held_out``.
            held_out: The remaining clients' kind of samples, which no client trained on. An
                approximate method that harms the model there ends as ``"target_missed"``.
            max_utility_drop: How much accuracy may be lost; for a model without accuracy, the
                share of the way from its loss to that of one that knows nothing. ``None``: any.

        Returns:
            What was done, at what cost, and the receipt's path. Unless it is a dry run, its
            ``model`` is the federation's module, which now has the new weights.

        Raises:
            UnlearnError: If a name or the method is unknown, no client would remain, or a check
                fails; then nothing is changed. If a round or a write fails, the request stays
                pending and the same call finishes it.
        """
        history = History(Store(self._path))
        local = self._for_recorded_model(history)

        def check(model: Model, chosen: RemovalMethod, findings: Findings) -> None:
            if model.recipe.get("environment") and isinstance(chosen, Retrain):
                warn_changed(model.recipe["environment"], self._environment, findings)

        def tell(each: Round, state: State) -> None:
            if on_round:
                on_round(each, _with_weights(local, state))

        given = copied(state_of(self.model))
        acceptance = Acceptance(forget, held_out, max_utility_drop, _named(self.clients))
        site = Site(history, self.name, local, local.new_module, given, check, acceptance, tell)
        erasure = Erasure(
            subjects=clients,
            unknown=unknown,
            dry_run=dry_run,
            purge=purge,
            purge_remote=purge_remote,
        )
        result, state = erase(site, erasure, method, waive)
        if state is not None:
            put_weights(self.model, state)
            result.model = self.model
        return result

    def verify(self, receipt: Any, **options: Any) -> Verification:
        """Check a receipt, and replay it: play every round behind its exact weights again.

        Nothing is written, and the module keeps its weights. If those are the fit's starting
        weights, they are checked too.

        Args:
            receipt: A receipt's path, or the result that has it.
            **options: Keywords of ``verify``, such as ``public_key`` or ``subjects``.

        Returns:
            How each check ended.

        Raises:
            UnlearnError: If the receipt cannot be read.
        """

        def doubt(model: Model) -> str:
            changes = differences(model.recipe.get("environment") or {}, self._environment)
            return f"the environment differs ({changes})" if changes else ""

        replay = ReceiptReplay(self.name, self._local, copied(state_of(self.model)), doubt)
        options.setdefault("store", self._path)
        return verify(receipt, trainer=replay, **options)

    def rounds(self) -> list[Round]:
        """List the rounds behind the model.

        Returns:
            The rounds in order. A client that is not in ``clients`` shows as a hash.

        Raises:
            UnlearnError: If the store has no federation of this name.
        """
        history = History(Store(self._path))
        return history.rounds(history.require(self.name), list(self.clients))

    def retrained(self, without: object = (), *, seed: int | None = None) -> LightningModule:
        """Train a new module on all recorded rounds, less the erased clients and ``without``.

        Nothing is written. With the recorded seed it checks an exact result, bit for bit; with a
        ``seed`` of its own it is a reference for ``evaluate_federation``.

        Args:
            without: Names of further clients to leave out; one bare name will do.
            seed: Takes the place of the recorded seed in the clients' training.

        Returns:
            A copy of the module with the retrained weights, in evaluation mode.

        Raises:
            UnlearnError: If a name is unknown, a remaining client is missing, or the settings
                differ from the recorded ones.
        """
        history = History(Store(self._path))
        local = self._for_recorded_model(history)
        return _with_weights(local, retrained_state(history, self.name, local, without, seed))

    def _for_recorded_model(self, history: History) -> LocalClients:
        record = history.require(self.name)
        check_architecture(self.model, Start.of(history.store, record).state, record.label)
        return self._local(history.store, record)

    def _local(self, store: Store, record: Model | None) -> LocalClients:
        described = describe_module(store, self.model)
        if record and "eval" in record.recipe:
            described["eval"] = record.recipe["eval"]
        elif not self.model.training:
            # A module that was loaded or scored last is not meant to train in that mode.
            described["eval"] = []
        loaders = _named(self.clients)
        return LocalClients(loaders, self.model, self._factory, self._options, described)


def _with_weights(local: LocalClients, state: State) -> LightningModule:
    module = local.new_module()
    put_weights(module, state)
    return module.eval()


def _named(clients: object) -> dict[str, Iterable[Any]]:
    if not isinstance(clients, Mapping):
        raise UnlearnError(
            f"clients is a {type(clients).__name__}. Give each loader a name that stays when "
            "others leave, as in {'a': loader_a, 'b': loader_b}."
        )
    named = {canonical_id(name, "clients"): loader for name, loader in clients.items()}
    if len(named) < len(clients):
        raise UnlearnError(
            f"Two of the clients {some(clients)} have one name, since names compare as text. "
            "Rename one."
        )
    return {name: checked_loader(name, loader) for name, loader in named.items()}
