"""From the name that a user gives a store or a receipt, to a path on this machine."""

import os
from pathlib import Path

from lightning_unlearn.errors import UnlearnError
from lightning_unlearn.store.home import home_of
from lightning_unlearn.store.ledger import LEDGER_NAME
from lightning_unlearn.store.remote.urls import cache_folder, url_of


def folder_of(store: str | os.PathLike[str]) -> Path:
    """The absolute folder of a store, which for a URL is its cache. Nothing is contacted."""
    if not isinstance(store, str | os.PathLike):
        raise UnlearnError(f"{store!r} cannot be a store. Pass a folder or a URL as store=.")
    # The first release took Path("s3://...") for a folder named "s3:".
    is_folder = os.fspath(store).startswith("s3:/") and Path(store, LEDGER_NAME).is_file()
    if not is_folder and (url := url_of(store)):
        return cache_folder(url)
    scheme, is_url, _ = str(store).partition("://")
    if is_url:
        raise UnlearnError(
            f"A URL that begins with {scheme}:// cannot be a store. Pass s3://bucket/prefix, or a "
            "folder on a local or mounted disk, as store=."
        )
    return Path(store).expanduser().resolve()


def receipt_file(receipt: str | os.PathLike[str]) -> Path:
    """A receipt's path. One that is named by its URL in a remote store is fetched."""
    if (url := url_of(receipt)) is None:
        return Path(receipt).expanduser()
    store, _, name = url.rpartition("/receipts/")
    if not store or "/" in name:
        raise UnlearnError(
            f"{url} is not in a store's receipts/ folder. Download it, and give the file's path."
        )
    home = home_of(cache_folder(store))
    if home.exists():
        home.fetch(home.folder / "receipts" / name)
    return home.folder / "receipts" / name
