"""URLs as the store records and shows them, which is without their credentials."""

import re

# A password may hold slashes and at signs. A port is no password.
_PASSWORD = re.compile(r"(?<=://)[^/:@]*:(?!\d+(?:/|$))[^@]*(?:@[^/@]*)*@")
# Other schemes have a container or a plain account's name there.
_WEB_TOKEN = re.compile(r"((?:https?|webdav)://)[^/@]*@")
_QUERY = re.compile(r"\?[^/=]*=.*", re.DOTALL)

_as_given: dict[str, str] = {}


def is_url(path: object) -> bool:
    """Whether it names something other than a local file."""
    return "://" in str(path) and not str(path).startswith("file://")


def without_credentials(url: str) -> str:
    """Less its user, password and query. This process remembers them, and nothing else does."""
    if not is_url(url):
        return url
    shown = _WEB_TOKEN.sub(r"\1", _PASSWORD.sub("", _QUERY.sub("", url)))
    if shown != url:
        _as_given[shown] = url
    return shown


def with_credentials(url: str) -> str:
    """The URL as this process was last given it."""
    return _as_given.get(url, url)
