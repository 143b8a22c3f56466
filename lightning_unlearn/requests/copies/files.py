"""One file at a URL, with whatever older versions of it the storage keeps."""

import hashlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlparse

from lightning_unlearn.errors import UnlearnError, require
from lightning_unlearn.store.remote_copies import Location
from lightning_unlearn.store.urls import with_credentials, without_credentials

CURRENT = ""
"""The version of a file in a storage that has only one."""
S3_SCHEMES = ("s3", "s3a")
_WITHOUT_HISTORY = ("file", "memory")
_CHUNK = 2**23


class RemoteFile(ABC):
    """Its methods raise whatever the storage's own library does.

    Attributes:
        hides_versions: The storage may keep deleted bytes, where they cannot be looked for.
        service: Tells apart storages that give the same URL different meanings.
    """

    hides_versions = True
    service = ""

    @abstractmethod
    def sizes(self) -> dict[str, int]:
        """Of each version that exists, the current one first."""

    @abstractmethod
    def digest(self, version: str) -> str: ...

    @abstractmethod
    def delete(self, version: str) -> None: ...


class FsspecFile(RemoteFile):
    def __init__(self, url: str, **options: Any) -> None:
        from fsspec.core import url_to_fs  # type: ignore[import-untyped]

        if "::" in url.partition("://")[0] or url.count("://") > 1:
            raise UnlearnError("a chained URL may read a cache in place of the file")
        self._files, self._path = url_to_fs(with_credentials(url), **options)
        self.hides_versions = urlparse(url).scheme not in _WITHOUT_HISTORY
        self.service = "" if with_credentials(url) == url else "with credentials in its URL"

    def sizes(self) -> dict[str, int]:
        return {CURRENT: info["size"]} if (info := self.info()) else {}

    def info(self) -> dict[str, Any] | None:
        self._files.invalidate_cache(self._path)
        try:
            info: dict[str, Any] = self._files.info(self._path)
        except FileNotFoundError:
            return None
        if info["type"] != "file" or info.get("islink"):
            raise UnlearnError("a folder or a link has taken its place")
        return info

    def digest(self, version: str) -> str:
        return self._read_digest()

    def _read_digest(self, **options: Any) -> str:
        digest = hashlib.sha256()
        with self._files.open(self._path, "rb", **options) as file:
            while chunk := file.read(_CHUNK):
                digest.update(chunk)
        return digest.hexdigest()

    def delete(self, version: str) -> None:
        # ``rm`` would read brackets and stars in the name as a pattern.
        self._files.rm_file(self._path)


class S3File(FsspecFile):
    """In a versioned bucket an ordinary delete only hides the bytes, so each version is named."""

    def __init__(self, url: str, *, versioned: bool, **options: Any) -> None:
        require("s3fs", extra="s3", purpose="A file on S3")
        super().__init__(url, version_aware=True, **options)
        self._bucket, self._key, _ = self._files.split_path(self._path)
        self._versioned, self._latest, self.hides_versions = versioned, CURRENT, False
        endpoint = without_credentials(self._files.s3.meta.endpoint_url)
        self.service += "" if endpoint.endswith(".amazonaws.com") else endpoint

    def sizes(self) -> dict[str, int]:
        info = None if self._versioned else self.info()
        if info and not info.get("VersionId"):
            # Such a bucket needs no permission to list versions.
            return {CURRENT: info["size"]}
        versions = list(self._versions())
        self._latest = next((v["VersionId"] for v in versions if v["IsLatest"]), CURRENT)
        return {version["VersionId"]: version["Size"] for version in versions}

    def digest(self, version: str) -> str:
        return self._read_digest(version_id=version or None)

    def delete(self, version: str) -> None:
        if version == self._latest:
            # Without its delete marker, an older version would become the file.
            super().delete(version)
        if version != CURRENT:
            self._call("delete_object", Key=self._key, VersionId=version)

    def _versions(self) -> Iterator[dict[str, Any]]:
        markers: dict[str, str] = {}
        while True:
            page = self._call("list_object_versions", Prefix=self._key, **markers)
            yield from (v for v in page.get("Versions", ()) if v["Key"] == self._key)
            if not page["IsTruncated"] or page["NextKeyMarker"] != self._key:
                return
            markers = {"KeyMarker": self._key, "VersionIdMarker": page["NextVersionIdMarker"]}

    def _call(self, method: str, **arguments: Any) -> Any:
        return self._files.call_s3(method, Bucket=self._bucket, **arguments)


def fsspec_file(location: Location) -> FsspecFile:
    url = location["remote"]
    if urlparse(url).scheme not in S3_SCHEMES:
        return FsspecFile(url)
    endpoint = "mlflow" in location and os.environ.get("MLFLOW_S3_ENDPOINT_URL")
    options = {"endpoint_url": endpoint} if endpoint else {}
    return S3File(url, versioned=location.get("versioned", False), **options)


def describe_url(location: Location) -> Location:
    """Add what the storage says of a file that was just written, and its digest if that lacks."""
    file = fsspec_file(location)
    if (info := file.info()) is None:
        return location
    return location | {
        "digest": location.get("digest") or file.digest(CURRENT),
        "size": info["size"],
        "versioned": bool(info.get("VersionId")),
        "service": file.service,
    }


def cause_of(error: Exception) -> str:
    """Another library's message may quote a URL or a key, so only its class is named."""
    return str(error).rstrip(".") if isinstance(error, UnlearnError) else type(error).__name__
