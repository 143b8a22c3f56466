"""Small federations of the shared test module."""

from lightning_unlearn import Store, verify
from lightning_unlearn.federated import Federation
from tests.models import Net, Rows, loader

OWN_ROWS = {"a": range(16), "b": range(16, 24), "c": range(24, 40), "d": range(40, 48)}


def loaders(names="abc", *, forbidden=""):
    """A forbidden client's rows raise when they are read."""
    return {
        name: loader(
            Rows(
                OWN_ROWS[name], augment=True, forbidden=OWN_ROWS[name] if name in forbidden else ()
            )
        )
        for name in names
    }


def federation(clients="abc", store="store", *, model=None, **options):
    clients = loaders(clients) if isinstance(clients, str) else clients
    options["trainer_options"] = {"accelerator": "cpu"} | options.get("trainer_options", {})
    return Federation(model or Net(schedule=False), clients, store, **options)


def fitted(clients="abc", store="store", rounds=2, **options):
    made = federation(clients, store, **options)
    made.fit(rounds)
    return made


def verdicts(*clients, store="store"):
    return [exposure.verdict for exposure in Store(store).trace(subjects=clients)]


def statuses(result, **options):
    verification = verify(result.receipt, **options)
    assert verification.ok, verification
    return {check.name: check.status for check in verification.checks}
