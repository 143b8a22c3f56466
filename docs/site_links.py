"""A MkDocs hook. Links to source files work on GitHub; the site lacks those files."""

import re

_SOURCE_LINK = re.compile(r"\[([^\]]+)\]\((?:\.\./)+((?:examples|tests)/[^)]*)\)")


def on_page_markdown(markdown: str, **_: object) -> str:
    """Show each such link as the file's path in the repository."""
    return _SOURCE_LINK.sub(_as_path, markdown)


def _as_path(link: re.Match[str]) -> str:
    text, path = link.groups()
    return f"`{path}`" if text.strip("`") in path else f"{text} (`{path}`)"
