"""Which client is behind each of a grid's nodes.

A SuperNode without authentication has a new node id each time it starts, so it is asked its name.
"""

import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from flwr.app import Message, RecordDict
from flwr.serverapp import Grid

from lightning_unlearn.errors import UnlearnError, some, warn
from lightning_unlearn.federated.projected_ascent import Ascent
from lightning_unlearn.integrations.flower.internals import lacks_query
from lightning_unlearn.integrations.flower.messages import FORMAT, IDENTIFY, only
from lightning_unlearn.store.ids import canonical_id

NAMELESS = (
    "Some clients are known only by their node ids. Without SuperNode authentication such a client "
    "comes back under a new id, and is then neither recognised nor refused. Give them names with "
    "name_clients(app)."
)
_POLL_SECONDS = 0.25


@dataclass(frozen=True)
class Node:
    id: int
    name: str
    is_named: bool = True
    tasks: tuple[str, ...] = ()
    evaluates: bool = True


class Roster:
    """Each node is asked once. One that gives no name stays out, since it may be an erased one.

    Args:
        patience: Seconds to wait for a new node's answer, and before a failed one is asked again.
    """

    def __init__(self, grid: Grid, patience: float) -> None:
        self._grid, self._patience = grid, patience
        self._known: dict[int, Node] = {}
        self._questions: dict[str, int] = {}
        self._due: dict[int, float] = {}
        self._said: set[str] = set()
        self.nodes: dict[str, Node] = {}

    def wait_for(self, enough: Callable[[list[str]], bool], seconds: float) -> list[str]:
        """The names in reach, once they are ``enough`` or the time is up."""
        deadline = time.monotonic() + seconds
        while not enough(names := self._call()) and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
        return names

    def _call(self) -> list[str]:
        online = set(self._grid.get_node_ids())
        for node in online - self._known.keys() - set(self._questions.values()):
            if time.monotonic() >= self._due.get(node, 0):
                question = Message(RecordDict(), node, f"query.{IDENTIFY}")
                sent = filter(None, self._grid.push_messages([question]))
                self._questions |= dict.fromkeys(sent, node)
                self._due[node] = time.monotonic() + self._patience
        self._listen(online)
        nodes = [self._known[node] for node in sorted(online & self._known.keys())]
        counts = Counter(node.name for node in nodes)
        if twice := sorted(name for name, count in counts.items() if count > 1):
            self._say(
                f"Several nodes call themselves {some(twice)}. They stay out until one is left: "
                "give each SuperNode a name of its own."
            )
        self.nodes = {node.name: node for node in nodes if counts[node.name] == 1}
        return list(self.nodes)

    def _listen(self, online: set[int]) -> None:
        while self._questions:
            for reply in self._grid.pull_messages(list(self._questions)):
                node = self._questions.pop(reply.metadata.reply_to_message_id)
                try:
                    self._known[node] = self._read(node, reply)
                except UnlearnError as error:
                    self._say(f"Node {node} stays out, since it gave no name: {error}")
            silent = online.intersection(self._questions.values())
            if all(time.monotonic() >= self._due[node] for node in silent):
                for node in sorted(silent):
                    self._say(f"Node {node} stays out until it answers with its name.")
                return
            time.sleep(_POLL_SECONDS)

    def _read(self, node: int, reply: Message) -> Node:
        if lacks_query(reply, IDENTIFY):
            self._say(NAMELESS)
            return Node(node, str(node), is_named=False)
        if reply.has_error():
            raise UnlearnError(reply.error.reason)
        identity = only(reply.content.config_records, "ConfigRecord")
        if identity.get("format") != FORMAT:
            raise UnlearnError(
                f"its messages have format {identity.get('format')!r}, not {FORMAT}. Install the "
                "server's version of lightning-unlearn there."
            )
        # An app of the first release knows one task, and has a flag for it.
        tasks: Any = identity.get("tasks", [Ascent.action] if identity.get("ascends") else [])
        return Node(
            node,
            canonical_id(identity.get("name"), "name"),
            tasks=tuple(tasks),
            evaluates=bool(identity.get("evaluates")),
        )

    def _say(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            warn(message)
