"""A remote store's URL, and the cache folder that stands for it on this machine.

The folder's name spells the URL, so a path that was pickled or passed on still names the store.
"""

import hashlib
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from lightning_unlearn.errors import UnlearnError

CACHE_VARIABLE = "LIGHTNING_UNLEARN_CACHE"
_SCHEME = "s3://"
# A Path keeps only one of the two slashes.
_URL = re.compile(r"s3:[/\\]+(.*)", re.I | re.DOTALL)
_BUCKET = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_ENDPOINT_VARIABLES = ("FSSPEC_S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL")
_LONGEST_NAME = 255


def url_of(path: str | os.PathLike[str]) -> str | None:
    """The URL in its one spelling, if ``path`` is one or is the cache folder of one."""
    text = os.fspath(path)
    if (name := Path(text).name).startswith(quote(_SCHEME, safe="")):
        text = unquote(name)
    if not (match := _URL.fullmatch(text)):
        return None
    bucket, *prefix = [part for part in re.split(r"[/\\]", match[1]) if part] or [""]
    if not _BUCKET.fullmatch(bucket) or "?" in text or {".", ".."} & set(prefix):
        # It is not shown, since it may hold a credential.
        raise UnlearnError(
            "The store's URL is not of the form s3://bucket/prefix. Leave out any '?', '.' and "
            "'..', and give credentials and the endpoint in the AWS environment variables."
        )
    return _SCHEME + "/".join([bucket, *prefix])


def cache_folder(url: str) -> Path:
    name = quote(url, safe="")
    if len(name) > _LONGEST_NAME:
        raise UnlearnError(f"{url} is too long to name its cache folder. Use a shorter prefix.")
    usual = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "lightning-unlearn")
    root = Path(os.environ.get(CACHE_VARIABLE) or usual).expanduser().resolve()
    # Two services may each have a bucket of that name.
    endpoint = next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), "")
    return root / hashlib.sha256(endpoint.rstrip("/").encode()).hexdigest()[:8] / name
