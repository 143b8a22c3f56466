"""The calls that a store makes to S3, with their retries and their errors."""

import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from random import SystemRandom
from typing import Any, TypeVar

from lightning_unlearn.errors import UnlearnError, require

T = TypeVar("T")
U = TypeVar("U")

ROUNDS = 5
TRIES_IN_A_ROUND = 3
"""These are s3fs's own, which repeat one part of a large file and not the whole."""
FIRST_PAUSE_SECONDS = 0.5
PAGE = 1000
"""The most keys that S3 lists, or deletes, in one call."""

_THREADS = 8
_LARGE_BYTES = 100 << 20
_UNMET = ("PreconditionFailed", "NoSuchKey")
_PASSING = ("ConditionalRequestConflict", "OperationAborted", "RequestTimeout", "IncompleteBody")
_THROTTLED = ("SlowDown", "Throttling", "TooManyRequests", "RequestLimitExceeded", "429", "503")
_NOT_ALLOWED = ("AccessDenied", "NotImplemented", "MethodNotAllowed")
_NO_CREDENTIALS = re.compile(r"Credential|Token|Profile|SSO|InvalidAccessKeyId|Signature")
_REPEAT = "The store is whole, so repeat the call"

_clients: dict[tuple[Any, ...], Any] = {}


class BucketError(UnlearnError):
    """The bucket could not be reached or refused a call. That says nothing about its content."""

    code = ""


@dataclass(frozen=True)
class Version:
    """One version of a key. In a bucket without versioning, its ``id`` is ``"null"``."""

    key: str
    id: str
    is_latest: bool
    is_marker: bool

    @property
    def name(self) -> str:
        """As s3fs spells it."""
        is_plain = self.id == "null" and self.is_latest
        return self.key if is_plain else f"{self.key}?versionId={self.id}"


def at_once(action: Callable[[T], U], items: Iterable[T]) -> list[U]:
    """Most of a call's time is spent waiting for the answer."""
    items = list(items)
    if len(items) < 2:
        return list(map(action, items))
    with ThreadPoolExecutor(_THREADS) as pool:
        return list(pool.map(action, items))


def pause(longest: float) -> None:
    # The global generator belongs to the user's training, whose bits must not depend on retries.
    time.sleep(SystemRandom().uniform(longest / 2, longest))


class Bucket:
    """Keys are relative to the store's prefix.

    Attributes:
        is_versioned: Whether the answer to a write has shown that the bucket keeps versions.
    """

    def __init__(self, url: str) -> None:
        self.url, self.is_versioned = url, False
        self._name, _, prefix = url.removeprefix("s3://").partition("/")
        self._prefix = prefix and f"{prefix}/"
        self._s3fs = require("s3fs", extra="s3", purpose=f"The store at {url}")

    def read(self, key: str, start: int = 0, end: int | None = None) -> bytes | None:
        """None if there is no such key. Asking for a range spares s3fs a call for the size."""
        return self._read(key, start=start, end=end)

    def read_sized(self, key: str, size: int) -> bytes | None:
        """A large file comes in parts, several at a time."""
        return self._read(key) if size >= _LARGE_BYTES else self.read(key)

    def head(self, key: str) -> dict[str, Any] | None:
        return self._unless(("404", "NoSuchKey"), "head_object", Key=self._prefix + key)

    def write(self, key: str, data: bytes) -> str:
        """Returns its ETag."""
        answer = self._retried(lambda: self._client().pipe_file(self._path(key), data))
        # s3fs gives no answer for a file that it sent in parts.
        return self._etag(answer or self.head(key) or {})

    def write_if(self, key: str, data: bytes, etag: str | None, **metadata: str) -> str | None:
        """Write only if the key has that ETag, or with None if it is absent. Returns the new one.

        None also comes back if an earlier try succeeded, and its answer was lost.
        """
        condition = {"IfMatch": etag} if etag else {"IfNoneMatch": "*"}
        fields = {"Key": self._prefix + key, "Body": data, "Metadata": metadata, **condition}
        try:
            answer = self._unless(_UNMET, "put_object", **fields)
        except BucketError as error:
            raise self.unconditional() if error.code == "NotImplemented" else error from None
        return answer and self._etag(answer)

    def create(self, key: str, data: bytes) -> bytes | None:
        """Write unless the key exists. Returns what it holds afterwards."""
        return data if self.write_if(key, data, None) else self.read(key)

    def keys(self, folder: str, after: str = "", page: int = PAGE) -> Iterator[str]:
        """In order. Each page is fetched only when it is reached."""
        fields: dict[str, Any] = {"Prefix": self._prefix + folder, "MaxKeys": page}
        fields |= {"StartAfter": self._prefix + after} if after else {}
        pages = self._pages("list_objects_v2", fields, ContinuationToken="NextContinuationToken")
        return (self._key(item) for answer in pages for item in answer.get("Contents", ()))

    def versions(self, prefix: str) -> list[Version] | None:
        """None if the credentials or the service do not allow listing them."""
        markers = {"KeyMarker": "NextKeyMarker", "VersionIdMarker": "NextVersionIdMarker"}
        pages = self._pages_if_allowed("list_object_versions", prefix, markers)
        if pages is None:
            return None
        return [
            Version(self._key(item), item["VersionId"], item["IsLatest"], kind == "DeleteMarkers")
            for answer in pages
            for kind in ("Versions", "DeleteMarkers")
            for item in answer.get(kind, ())
        ]

    def delete(self, key: str) -> None:
        """In a versioned bucket this only hides the bytes. A refusal leaves the key listed."""
        self._unless(_NOT_ALLOWED, "delete_object", Key=self._prefix + key)

    def destroy(self, versions: Sequence[Version]) -> None:
        """Delete these versions for good. What may not be deleted is at least hidden."""
        kept = self._delete_versions([each for each in versions if not each.is_marker])
        # Without its marker, a version that is kept would show again.
        self._delete_versions([v for v in versions if v.is_marker and v.key not in kept])
        at_once(self.delete, kept & {v.key for v in versions if v.is_latest and not v.is_marker})

    def abort_uploads(self, prefix: str, is_dead: Callable[[str], bool]) -> None:
        """The parts of an upload that was never completed stay, though no listing shows them."""
        markers = {"KeyMarker": "NextKeyMarker", "UploadIdMarker": "NextUploadIdMarker"}
        for answer in self._pages_if_allowed("list_multipart_uploads", prefix, markers) or ():
            for upload in answer.get("Uploads", ()):
                if is_dead(self._key(upload)):
                    named = {name: upload[name] for name in ("Key", "UploadId")}
                    self._unless((*_NOT_ALLOWED, "NoSuchUpload"), "abort_multipart_upload", **named)

    def unconditional(self) -> BucketError:
        return BucketError(
            f"The service behind {self.url} does not enforce conditional writes (If-None-Match and "
            "If-Match), so two writers could lose each other's requests. Nothing was recorded. "
            "Use a service that does, such as Amazon S3, or a folder."
        )

    def _delete_versions(self, versions: Sequence[Version]) -> set[str]:
        """Returns the keys of those that were refused."""
        refused: set[str] = set()
        for start in range(0, len(versions), PAGE):
            page = versions[start : start + PAGE]
            named = [{"Key": self._prefix + each.key, "VersionId": each.id} for each in page]
            delete = {"Objects": named, "Quiet": True}
            answer = self._unless(_NOT_ALLOWED, "delete_objects", Delete=delete)
            refused.update(map(self._key, named if answer is None else answer.get("Errors", ())))
        return refused

    def _read(self, key: str, **options: Any) -> bytes | None:
        try:
            return self._retried(lambda: self._client().cat_file(self._path(key), **options))
        except BucketError as error:
            if error.code in ("NoSuchKey", "FileNotFoundError"):
                return None
            if error.code == "InvalidRange":
                return b""
            raise

    def _pages(self, method: str, fields: dict[str, Any], **markers: str) -> Iterator[Any]:
        while True:
            yield (answer := self._call(method, **fields))
            if not answer.get("IsTruncated"):
                return
            fields |= {own: answer[name] for own, name in markers.items() if answer.get(name)}

    def _pages_if_allowed(self, method: str, prefix: str, markers: Any) -> list[Any] | None:
        try:
            fields = {"Prefix": self._prefix + prefix}
            return list(self._pages(method, fields, **markers))
        except BucketError as error:
            if error.code in _NOT_ALLOWED:
                return None
            raise

    def _unless(self, codes: Sequence[str], method: str, **fields: Any) -> Any:
        """The answer, or None for one of these errors."""
        try:
            return self._call(method, **fields)
        except BucketError as error:
            if error.code in codes:
                return None
            raise

    def _call(self, method: str, **fields: Any) -> Any:
        return self._retried(lambda: self._client().call_s3(method, Bucket=self._name, **fields))

    def _retried(self, action: Callable[[], T]) -> T:
        for number in range(ROUNDS):
            try:
                return action()
            except Exception as error:
                code, may_pass = _classified(error)
            if not may_pass or number == ROUNDS - 1:
                break
            pause(FIRST_PAUSE_SECONDS * 2**number)
        # Raised out here, so that it has no cause: the service's own words may quote a credential.
        failure = BucketError(f"The store at {self.url} {self._explained(code, may_pass)}.")
        failure.code = code
        raise failure

    def _explained(self, code: str, may_pass: bool) -> str:
        if code == "NoSuchBucket":
            return (
                f"cannot be opened: there is no bucket {self._name!r}. Check its name and "
                "AWS_ENDPOINT_URL, or create the bucket first"
            )
        if _NO_CREDENTIALS.search(code):
            return (
                f"cannot be used: the credentials are missing or were refused ({code}). Check "
                "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or AWS_PROFILE. "
                f"{_REPEAT} then"
            )
        if code in ("AccessDenied", "403"):
            return (
                f"refused these credentials ({code}). They need s3:ListBucket and s3:GetObject, "
                f"and for writing s3:PutObject and s3:DeleteObject. {_REPEAT} then"
            )
        if code in _THROTTLED:
            return f"was still throttling ({code}) after {ROUNDS} rounds of tries. {_REPEAT} later"
        tried = f" after {ROUNDS} rounds of tries" if may_pass else ""
        return (
            f"could not be reached{tried} ({code}). Check the network, AWS_ENDPOINT_URL and "
            f"AWS_DEFAULT_REGION. {_REPEAT} then"
        )

    def _client(self) -> Any:
        """One for each process and set of credentials: a forked child cannot use its parent's."""
        settings = (item for item in os.environ.items() if item[0].startswith("AWS_"))
        if (key := (os.getpid(), *sorted(settings))) not in _clients:
            # botocore's own retries, and a wait for a free connection, draw from `random`.
            config = {"retries": {"mode": "standard", "total_max_attempts": 1}}
            _clients[key] = self._s3fs.S3FileSystem(
                config_kwargs=config | {"max_pool_connections": 256, "read_timeout": 60},
                use_listings_cache=False,
                skip_instance_cache=True,
            )
        _clients[key].retries = TRIES_IN_A_ROUND
        return _clients[key]

    def _etag(self, answer: dict[str, Any]) -> str:
        self.is_versioned |= answer.get("VersionId", "null") != "null"
        return str(answer.get("ETag"))

    def _path(self, key: str) -> str:
        return f"{self._name}/{self._prefix}{key}"

    def _key(self, item: dict[str, Any]) -> str:
        return str(item["Key"]).removeprefix(self._prefix)


def _classified(error: Exception) -> tuple[str, bool]:
    """A name for the error that holds no credential, and whether S3 says to try again."""
    from aiohttp import ClientError
    from botocore import exceptions

    if answer := getattr(error.__cause__, "response", None):
        status = answer.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        code = str(answer.get("Error", {}).get("Code"))
        code = code if re.fullmatch(r"[A-Z][a-z][A-Za-z]{0,50}|XAmz\w+", code) else str(status)
        return code, code in _PASSING + _THROTTLED or status in (429, 500, 502, 503, 504)
    network = (exceptions.ConnectionError, exceptions.HTTPClientError, ClientError)
    cut = (exceptions.IncompleteReadError, ConnectionError, TimeoutError)
    name = type(error).__name__
    return name, isinstance(error, network + cut) or name in (
        "ResponseParserError",
        "FSTimeoutError",
    )
