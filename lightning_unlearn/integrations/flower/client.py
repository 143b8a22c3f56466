"""The client's side: a whole app for a LightningModule, and two additions to an app of your own."""

from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

from flwr.app import ConfigRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from lightning.pytorch import LightningModule

from lightning_unlearn._runtime.randomness import isolated, seed_globals
from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.federated.client_task import ClientTask
from lightning_unlearn.federated.local import LocalTraining, checked_loader
from lightning_unlearn.federated.registry import TASKS
from lightning_unlearn.federated.rounds import Update
from lightning_unlearn.integrations.flower.messages import (
    EPOCHS,
    FORMAT,
    IDENTIFY,
    ROWS,
    SEED,
    only,
    to_arrays,
    to_state,
)
from lightning_unlearn.store.ids import canonical_id

LoaderFactory = Callable[[Context], Iterable[Any]]
NameFactory = Callable[[Context], object]
_NAME_KEYS = ("client-name", "partition-id")


def client_app(
    model: Callable[[Context], LightningModule],
    train_loader: LoaderFactory,
    val_loader: LoaderFactory | None = None,
    *,
    name: NameFactory | None = None,
    trainer_options: Mapping[str, Any] | None = None,
) -> ClientApp:
    """A ClientApp that trains as the clients of a ``Federation`` do, bit for bit.

    Args:
        model: Builds the LightningModule. Like the loaders and ``name``, it is given the node's
            ``Context``.
        train_loader: Is called only when this client is asked to train.
        val_loader: With it, the app answers Flower's evaluation with ``validation_step``.
        name: As for ``name_clients``.
        trainer_options: Arguments for the Trainer.

    Returns:
        The app, to be named as the ``clientapp`` of a Flower project.

    Raises:
        UnlearnError: If a module or a loader is given in place of a function that builds it.
    """
    given = {"model": model, "train_loader": train_loader, "val_loader": val_loader}
    for argument, value in given.items():
        if value is not None and (not callable(value) or hasattr(value, "state_dict")):
            raise UnlearnError(
                f"{argument} is a {type(value).__name__}. Pass a function that builds it from "
                "the node's Context, as in lambda context: ..."
            )
    app = ClientApp()
    tasks = [kind.action for kind in TASKS]
    _answer_to_name(app, name, ascends=True, tasks=tasks, evaluates=val_loader is not None)

    def opened(
        message: Message, context: Context, loader: LoaderFactory
    ) -> tuple[LocalTraining, Iterable[Any], State]:
        def build() -> LightningModule:
            module = model(context)
            module.configure_model()
            return module if module.training else module.train()

        batches = checked_loader(_name_of(context, name), loader(context))
        state = to_state(only(message.content.array_records, "ArrayRecord"))
        return LocalTraining(build, trainer_options), batches, state

    @app.train()
    def train(message: Message, context: Context) -> Message:
        config = _config_of(message)
        if SEED not in config:
            raise UnlearnError("The message has no seed. Use UnlearningFedAvg on the server.")
        training, loader, state = opened(message, context, train_loader)
        return _reply(message, training.train(loader, state, config[EPOCHS], config[SEED]))

    def perform(kind: type[ClientTask], message: Message, context: Context) -> Message:
        training, loader, state = opened(message, context, train_loader)
        return _reply(message, training.perform(loader, state, kind(**_config_of(message))))

    for kind in TASKS:
        app.train(kind.action)(partial(perform, kind))

    if val_loader is not None:

        @app.evaluate()
        def evaluate(message: Message, context: Context) -> Message:
            training, loader, state = opened(message, context, val_loader)
            return _reply(message, training.validate(loader, state))

    return app


def name_clients(app: ClientApp, name: NameFactory | None = None) -> ClientApp:
    """Let an app of your own tell the server who it is.

    Args:
        app: Your ClientApp. It gains one query function.
        name: Gives the client's name from the node's ``Context``. By default it is the node
            config's ``client-name``, or else its ``partition-id``.

    Returns:
        The same app.
    """
    _answer_to_name(app, name, ascends=False, evaluates=True)
    return app


def seed_mod(
    message: Message, context: Context, call_next: Callable[[Message, Context], Message]
) -> Message:
    """A Flower mod that seeds torch, NumPy and ``random``, so that a round can be repeated.

    Use it as ``ClientApp(mods=[seed_mod])``; Flower passes the arguments.

    Args:
        message: The server's message, whose config has this client's seed for the round.
        context: The node's context.
        call_next: The rest of the app.

    Returns:
        The app's reply. The random state is then as it was before.
    """
    configs: list[Any] = list(message.content.config_records.values())
    with isolated():
        for config in configs:
            if SEED in config:
                seed_globals(config[SEED])
        return call_next(message, context)


def _answer_to_name(app: ClientApp, name: NameFactory | None, **abilities: Any) -> None:
    @app.query(IDENTIFY)
    def identify(message: Message, context: Context) -> Message:
        identity = ConfigRecord({"format": FORMAT, "name": _name_of(context, name), **abilities})
        return Message(RecordDict({"identity": identity}), reply_to=message)


def _name_of(context: Context, name: NameFactory | None) -> str:
    if name is not None:
        return canonical_id(name(context), "name")
    for key in _NAME_KEYS:
        if key in context.node_config:
            return canonical_id(context.node_config[key], key)
    raise UnlearnError(
        "This SuperNode has no name. Start it with --node-config \"client-name='NAME'\"."
    )


def _config_of(message: Message) -> dict[str, Any]:
    return dict(only(message.content.config_records, "ConfigRecord"))


def _reply(message: Message, update: Update) -> Message:
    content = RecordDict({"metrics": MetricRecord({**update.metrics, ROWS: update.rows})})
    if update.state:
        content["arrays"] = to_arrays(update.state)
    return Message(content, reply_to=message)
