"""A grid that hands messages to real ClientApps in this process, so that faults can be staged."""

from itertools import count

from flwr.app import Context, Error, Message, RecordDict
from flwr.serverapp import Grid

_IDS = count(100)


class DirectGrid(Grid):
    """A node is a name and an app. An app that returns None never replies."""

    run = set_run = create_message = None

    def __init__(self, app, names="abc"):
        self.nodes, self.sent, self._replies = {}, [], {}
        for name in names:
            self.connect(name, app)

    def connect(self, name, app):
        self.nodes[node := next(_IDS)] = name, app
        return node

    def get_node_ids(self):
        return list(self.nodes)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(str(next(_IDS)))
            vars(message.metadata)["_message_id"] = ids[-1]
            node = message.metadata.dst_node_id
            name, app = self.nodes[node]
            self.sent.append((name, message.metadata.message_type))
            context = Context(1, node, {"client-name": name} if name else {}, RecordDict(), {})
            try:
                self._replies[ids[-1]] = app(message, context)
            except Exception as error:
                self._replies[ids[-1]] = Message(Error(2, str(error)), reply_to=message)
        return ids

    def pull_messages(self, message_ids):
        return [self._replies.pop(each) for each in message_ids if self._replies.get(each)]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))[::-1]
