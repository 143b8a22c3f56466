"""Whether a receipt is about the people that the auditor has in mind."""

from itertools import compress

from lightning_unlearn.audit.checks import Finding
from lightning_unlearn.audit.evidence import Evidence
from lightning_unlearn.errors import counted, some
from lightning_unlearn.store.id_files import did_you_mean
from lightning_unlearn.store.ids import Kind, hex_tokens
from lightning_unlearn.store.registry import UNKNOWN


def check_coverage(ids: list[str], subjects: list[str], evidence: Evidence) -> str:
    evidence.require_key("to hash the ids")
    store, receipt = evidence.then, evidence.receipt
    wanted: list[tuple[Kind, list[str], set[str]]] = [
        ("sample", ids, {*receipt["samples"], *receipt["subject_samples"]}),
        ("subject", subjects, set(receipt["subjects"])),
    ]
    unknown: list[str] = []
    for kind, values, named in wanted:
        tokens = store.registry.tokens(kind, values)
        if absent := list(compress(values, (token not in named for token in hex_tokens(tokens)))):
            raise Finding(
                f"The receipt does not cover {counted(len(absent), kind)}: {some(absent)}."
            )
        unknown += compress(values, store.registry.lookup(kind, tokens) == UNKNOWN)
    if unknown and (question := did_you_mean(store, ids, subjects)):
        detail = f"The receipt names spellings that the store never recorded. {question}"
        raise Finding(detail, "inconclusive")
    covered = f"{counted(len(ids), 'id')} and {counted(len(subjects), 'subject')}"
    never = f" The store had never recorded {some(unknown)}." if unknown else ""
    return f"The receipt covers the given {covered}.{never}"
