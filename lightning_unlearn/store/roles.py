"""The roles under which a model's files are kept."""

from lightning_unlearn.store.records import Model

START = "start"
WEIGHTS = "weights"
ROWS = "rows"
"""The digest of each row as it reads under a seed of its own, which shows that it changed."""
CONTENTS = "contents"
"""The digests under one seed for all rows, which show that two rows are the same."""
FEATURES = "features"
"""Begins the roles of the files that hold features by row. See ``feature_files``."""
SUMS = "sums"
"""Sums over all of a model's rows, from which its weights are solved."""
MERGED = "merged"
PROGRESS = "progress"
"""Of a draft that its interrupted request can go on with."""


def is_solved(model: Model) -> bool:
    """Whether its weights are computed from its runs' files, instead of being their result."""
    return bool(model.recipe.get(MERGED))


def stage_role(run: int) -> str:
    return f"stage/{run}"


def segment_role(part: str, run: int) -> str:
    """For one fit in a chain: its ``order``, ``settings``, ``random`` state or ``resume``."""
    return f"{part}/{run}"


def member_role(shard: int) -> str:
    return f"{WEIGHTS}/{shard}"


RANDOM = "random"
