"""Lists of ids as people save them: text, CSV, TSV, JSON, JSON Lines and xlsx."""

from lightning_unlearn.store.id_files.id_list import IdList, read_id_file
from lightning_unlearn.store.id_files.selection import NamedIds, select
from lightning_unlearn.store.id_files.suggestions import (
    did_you_mean,
    known_in,
    respellings,
    suggest,
    unknown_to,
)
from lightning_unlearn.store.id_files.table import MAX_BYTES, MAX_ROWS

Selection = NamedIds
"""The name under which the first release exported it."""

__all__ = [
    "MAX_BYTES",
    "MAX_ROWS",
    "IdList",
    "NamedIds",
    "Selection",
    "did_you_mean",
    "known_in",
    "read_id_file",
    "respellings",
    "select",
    "suggest",
    "unknown_to",
]
