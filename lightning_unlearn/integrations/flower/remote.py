"""Clients that are nodes of a Flower grid."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict
from typing import Any

from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg

from lightning_unlearn._weights.hashes import State
from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.federated.client_task import ClientTask
from lightning_unlearn.federated.rounds import Order, Update
from lightning_unlearn.federated.weighted_mean import WRONG_SHAPES, Dropout
from lightning_unlearn.integrations.flower.messages import (
    EPOCHS,
    SEED,
    only,
    to_arrays,
    to_state,
)
from lightning_unlearn.integrations.flower.roster import Roster


class GridClients:
    """Train messages are those of ``strategy``'s FedAvg, so an existing ClientApp reads them.

    Attributes:
        metrics: Each client's ``MetricRecord`` from its last update.
    """

    def __init__(self, grid: Grid, strategy: FedAvg, timeout: float, patience: float) -> None:
        self._grid, self._strategy = grid, strategy
        self._timeout, self._patience = timeout, patience
        self.roster = Roster(grid, patience)
        self.metrics: dict[str, RecordDict] = {}

    def present(self, enough: Callable[[list[str]], bool] | None = None) -> list[str]:
        return self.roster.wait_for(enough or bool, self._patience)

    def rows(self, name: str) -> None:
        return None

    def setup(self, name: str) -> dict[str, Any]:
        return {}

    def train(
        self, order: Order, names: list[str], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        shared = {**order.config, "server-round": order.number, EPOCHS: order.epochs}
        configs = {name: shared | {SEED: order.seed_of(name)} for name in names}
        replies = self.exchange("train", state, configs, str(order.number))
        for name in names:
            yield name, self._update(name, replies.pop(name, None))

    def can_perform(self, name: str, task: ClientTask) -> bool:
        return name in self.roster.nodes and task.action in self.roster.nodes[name].tasks

    def perform(
        self, tasks: Mapping[str, ClientTask], state: State
    ) -> Iterator[tuple[str, Update | Dropout]]:
        for action in {task.action for task in tasks.values()}:
            configs = {name: asdict(task) for name, task in tasks.items()}
            replies = self.exchange(f"train.{action}", state, configs)
            for name in tasks:
                yield name, self._update(name, replies.pop(name, None))

    def exchange(
        self, kind: str, state: State, configs: Mapping[str, dict[str, Any]], group: str = ""
    ) -> dict[str, Message]:
        """Send each client the weights and its config. Returns the replies that came in time."""
        # A node that has restarted has another id, and the SuperLink refuses one that is gone.
        self.roster.wait_for(lambda _: True, 0)
        nodes, arrays, keys = self.roster.nodes, to_arrays(state), self._strategy
        names = {nodes[name].id: name for name in configs if name in nodes}
        messages = [
            Message(
                RecordDict(
                    {
                        keys.arrayrecord_key: arrays,
                        keys.configrecord_key: ConfigRecord(configs[name]),
                    }
                ),
                node,
                kind,
                # Once we stop waiting, a slow node need not start on it.
                ttl=self._timeout,
                group_id=group,
            )
            for node, name in names.items()
        ]
        replies = self._grid.send_and_receive(messages, timeout=self._timeout) if messages else []
        return {
            names[r.metadata.src_node_id]: r for r in replies if r.metadata.src_node_id in names
        }

    def _update(self, name: str, reply: Message | None) -> Update | Dropout:
        if reply is None:
            return Dropout(f"it is offline, or sent nothing in {self._timeout:g} s")
        if reply.has_error():
            return Dropout(str(reply.error.reason))
        try:
            state = to_state(only(reply.content.array_records, "ArrayRecord"))
            metrics = only(reply.content.metric_records, "MetricRecord")
        except UnlearnError as error:
            return Dropout(str(error), WRONG_SHAPES)
        rows: Any = metrics.get(self._strategy.weighted_by_key)
        if rows is None:
            return Dropout(f"its metrics lack {self._strategy.weighted_by_key!r}", WRONG_SHAPES)
        self.metrics[name] = RecordDict({"metrics": metrics})
        return Update(state, rows)
