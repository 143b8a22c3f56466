"""Filling in an HTML page, and writing it over no other kind of file."""

import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lightning_unlearn._version import __version__
from lightning_unlearn.errors import UnlearnError, counted
from lightning_unlearn.store.dates import in_words
from lightning_unlearn.store.files import write_atomically

PAGE_SUFFIXES = (".html", ".htm")


def render(package: str, template: str, **facts: Any) -> str:
    """A template of ``package``, which may use the layout and the parts in this one's."""
    # It loads slowly, and most commands write no page.
    from jinja2 import ChoiceLoader, Environment, PackageLoader

    environment = Environment(
        loader=ChoiceLoader([PackageLoader(package), PackageLoader("lightning_unlearn.store")]),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    now = datetime.now(UTC).isoformat()
    environment.globals.update(counted=counted, day=in_words, version=__version__, now=now, **facts)
    return environment.get_template(template).render()


def write_page(path: str | os.PathLike[str], page: str) -> Path:
    """Write a page, over nothing but another HTML file."""
    path = page_destination(path)
    write_atomically(path, page.encode(errors="backslashreplace"))
    return path


def page_destination(given: str | os.PathLike[str]) -> Path:
    path = destination(given)
    if has_content(path) and path.suffix.lower() not in PAGE_SUFFIXES:
        raise UnlearnError(
            f"{path} exists and is not an HTML file, so the page was not written over it. "
            "Give a name that ends in .html."
        )
    return path


def destination(path: Any) -> Path:
    if not isinstance(path, str | os.PathLike) or Path(path).expanduser().is_dir():
        raise UnlearnError(f"{path!r} is not the name of a file. Give one, such as 'report.html'.")
    return Path(path).expanduser()


def has_content(path: Path) -> bool:
    return path.exists() and (not path.is_file() or path.stat().st_size > 0)
