"""What we rely on in Flower beyond its public API."""

from flwr.app import Message


def lacks_query(reply: Message, action: str) -> bool:
    """Whether ``reply`` is the error of an app without a function for that query.

    Flower gives this error no code of its own, so only its wording tells it from a crash.
    """
    wording = f"No query function registered with name '{action}'"
    return reply.has_error() and wording in (reply.error.reason or "")
