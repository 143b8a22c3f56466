"""What we rely on in Flower beyond its public API. A failure here names what an upgrade changed."""

from flwr.app import Message, RecordDict
from flwr.clientapp import ClientApp

from lightning_unlearn.integrations.flower.internals import lacks_query
from tests.integrations.flower.grids import DirectGrid


def reply_of(app):
    grid = DirectGrid(app, "a")
    [node] = grid.get_node_ids()
    [reply] = grid.send_and_receive([Message(RecordDict(), node, "query.name")])
    return reply


def test_an_app_without_a_query_function_is_told_from_one_that_crashes():
    reply = reply_of(ClientApp())
    assert lacks_query(reply, "name"), (
        f"ClientApp has reworded its error for a missing query function: {reply.error.reason!r}"
    )
    crashing = ClientApp()
    crashing.query("name")(lambda message, context: 1 / 0)
    assert reply_of(crashing).has_error() and not lacks_query(reply_of(crashing), "name")
