"""Stores built by hand, without torch."""

from lightning_unlearn.requests import Service, open_request
from lightning_unlearn.store.ids import canonical_ids


def numbers(store, ids):
    return store.registry.register("sample", canonical_ids(ids))


def record_fit(store, name, trained, validated=(), *, finish=True, steered=False, **details):
    recording = store.recording
    model = recording.begin_model(name, "fit", recipe={}, **details)
    run = recording.begin_run(model, members=numbers(store, trained))
    if steered:
        recording.mark_steered(run)
    if finish:
        recording.add_visits(run, "train", 0, [numbers(store, trained)])
        recording.add_visits(run, "validate", 0, [numbers(store, validated)])
        recording.finish_run(run)
        recording.add_file(model, f"weights of {model.id}".encode(), "weights")
        if model.state != "draft":
            recording.publish(model, f"hash {model.id}")
    return model


def erase(store, ids, name, remaining, *, purge=False, **options):
    """Serve a request for one model by recording a fit on ``remaining``."""
    with open_request(store, ids, **options) as cycle:
        model = store.lineage.require(name)
        service = Service(name, "retrain", "exact", weights_before=model.weights)
        if not cycle.needs(model, "exact"):
            return cycle.finish([service], purge=purge)
        draft = record_fit(store, model.name, remaining, replaces=model, request=cycle.record())
        service.weights_after = f"hash {draft.id}"
        cycle.publish(service, draft)
        return cycle.finish(purge=purge)


def verdicts(store, ids=(), subjects=()):
    return {(e.model, e.id or e.subject): e.verdict for e in store.trace(ids, subjects)}


def is_borne_out(receipt):
    """By the store's journal and files. The weights of these stores are only stand-ins."""
    from lightning_unlearn import verify

    checks = verify(receipt)
    return all(checks[name].status == "passed" for name in ("journal", "record", "files", "purge"))
