"""Saved evaluations, which are written over no other kind of file."""

import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.files import write_atomically
from lightning_unlearn.store.pages import destination, has_content
from lightning_unlearn.store.text import decode

EVALUATION_FORMAT = "lightning-unlearn-evaluation"
EVALUATION_VERSION = 1
_LARGEST = 16 * 2**20


def write_evaluation(path: str | os.PathLike[str], evaluation: Mapping[str, Any]) -> Path:
    """Write an evaluation as JSON, over nothing but another evaluation."""
    path = destination(path)
    if has_content(path):
        try:
            read_evaluation(path)
        except UnlearnError as error:
            raise UnlearnError(
                f"{path} exists and is not a saved evaluation, so it was not written over. "
                "Give another name."
            ) from error
    write_atomically(path, json.dumps(evaluation, indent=1, allow_nan=False).encode())
    return path


def read_evaluation(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Read what ``Evaluation.to_json`` saved.

    Args:
        path: The JSON file.

    Returns:
        The evaluation, as ``Evaluation.to_dict`` gives it.

    Raises:
        UnlearnError: If the file cannot be read, is no evaluation, or is from a newer version.
    """
    try:
        with open(path, "rb") as file:
            evaluation = json.loads(decode(file.read(_LARGEST))[0])
        if not isinstance(evaluation, dict) or evaluation.get("format") != EVALUATION_FORMAT:
            raise ValueError("it is another kind of JSON")
    except (OSError, ValueError, RecursionError, UnlearnError) as error:
        cause = "it is not text" if isinstance(error, UnlearnError) else error
        raise UnlearnError(
            f"{os.fspath(path)!r} is not a readable evaluation: "
            f"{getattr(error, 'strerror', cause)}. Give a file that Evaluation.to_json wrote."
        ) from error
    if evaluation.get("version") != EVALUATION_VERSION:
        raise UnlearnError(
            f"{os.fspath(path)!r} has the format version {evaluation.get('version')!r}, and this "
            f"lightning-unlearn reads version {EVALUATION_VERSION}. Upgrade it."
        )
    return evaluation
