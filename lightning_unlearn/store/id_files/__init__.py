"""Lists of ids as people save them: text, CSV, TSV, JSON, JSON Lines and xlsx."""

from lightning_unlearn.store.id_files.reading import IdList, read_id_file
from lightning_unlearn.store.id_files.selection import Selection, select
from lightning_unlearn.store.id_files.spelling import did_you_mean, known_in, respellings, suggest
from lightning_unlearn.store.id_files.table import MAX_BYTES, MAX_ROWS

__all__ = [
    "MAX_BYTES",
    "MAX_ROWS",
    "IdList",
    "Selection",
    "did_you_mean",
    "known_in",
    "read_id_file",
    "respellings",
    "select",
    "suggest",
]
