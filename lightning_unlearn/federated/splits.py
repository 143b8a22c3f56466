"""Dealing one dataset out to simulated clients."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch.utils.data import Subset

from lightning_unlearn._arguments import positive_number, whole_number
from lightning_unlearn._data.rows import Rows
from lightning_unlearn.errors import UnlearnError

_DRAWS = 200


def split_iid(dataset: Any, clients: int, *, seed: int = 0) -> list[Subset[Any]]:
    """Deal a dataset out in random shares whose sizes differ by one row at most.

    Args:
        dataset: Anything with a length and rows by index.
        clients: How many shares to make.
        seed: Decides which row goes where.

    Returns:
        One subset for each client. Each row is in exactly one.

    Raises:
        UnlearnError: If the dataset has no length, or fewer rows than there are clients.
    """
    generator = _generator(dataset, clients, seed, min_rows=1)
    return _subsets(dataset, np.array_split(generator.permutation(len(dataset)), clients))


def split_dirichlet(
    dataset: Any,
    clients: int,
    alpha: float = 0.5,
    *,
    labels: Any = 1,
    min_rows: int = 1,
    seed: int = 0,
) -> list[Subset[Any]]:
    """Deal a dataset out in shares with skewed classes and sizes.

    Args:
        dataset: Anything with a length and rows by index.
        clients: How many shares to make.
        alpha: Each class is divided by a draw from a Dirichlet distribution with this
            concentration. A smaller one is more skewed.
        labels: A sequence, a column's name, a place in each row, or a function of the dataset.
        min_rows: The division is drawn again until every client has this many.
        seed: Decides which row goes where.

    Returns:
        One subset for each client. Each row is in exactly one.

    Raises:
        UnlearnError: If a label is no class, or no draw gives every client ``min_rows``.
    """
    generator = _generator(dataset, clients, seed, whole_number("min_rows", min_rows, least=1))
    concentration = np.full(clients, positive_number("alpha", alpha))
    classes = _classes(Rows([dataset]).column(labels, "labels"))
    for _ in range(_DRAWS):
        owners = np.empty(len(classes), np.int64)
        for label in range(classes.max() + 1):
            rows = generator.permutation(np.flatnonzero(classes == label))
            ends = (generator.dirichlet(concentration).cumsum()[:-1] * len(rows)).round()
            owners[rows] = np.searchsorted(ends, np.arange(len(rows)), side="right")
        if np.bincount(owners, minlength=clients).min() >= min_rows:
            return _subsets(dataset, (np.flatnonzero(owners == n) for n in range(clients)))
    raise UnlearnError(
        f"In {_DRAWS} draws with alpha={alpha}, some client always had fewer than {min_rows} rows. "
        "Raise alpha, or lower clients or min_rows."
    )


def _generator(dataset: Any, clients: int, seed: int, min_rows: int) -> np.random.Generator:
    needed = whole_number("clients", clients, least=1) * min_rows
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")):
        raise UnlearnError(
            f"A {type(dataset).__name__} cannot be split. Pass a dataset with a length and rows."
        )
    if len(dataset) < needed:
        raise UnlearnError(
            f"{len(dataset):,} rows are too few: clients={clients} need {needed:,}. Lower that."
        )
    return np.random.default_rng(whole_number("seed", seed, least=0))


def _classes(labels: list[Any]) -> np.ndarray:
    values = [label.tolist() if hasattr(label, "tolist") else label for label in labels]
    for value in values:
        if not (isinstance(value, int | str) or (isinstance(value, float) and value.is_integer())):
            raise UnlearnError(
                f"labels holds {str(value)[:40]}, which is no class. Pass labels=, an integer or "
                "a text for each row."
            )
    classes: np.ndarray = np.unique(np.array(values), return_inverse=True)[1]
    return classes


def _subsets(dataset: Any, shares: Iterable[np.ndarray]) -> list[Subset[Any]]:
    return [Subset(dataset, sorted(share.tolist())) for share in shares]
