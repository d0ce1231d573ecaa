"""A dataset's folder or URL as the user typed it: whether it is sound, and how to show it without secrets."""

import os
import re
from pathlib import Path
from typing import NamedTuple

from tdma_scale.errors import UserError

_SCHEME = r"[A-Za-z][\w+.-]*://"
_WRAPPERS = re.compile(r"(?:(?:\w*cached?|dir|tar|zip)::)*")  # as in fsspec's simplecache::s3://bucket
_BUCKET_SCHEMES = ("s3", "s3a", "gs", "gcs", "hf")
_SERVER = re.compile(r"(?P<host>\[[\w:.%]+\]|[^:\[\]\s\\]*)(:(?P<port>\d{1,5}))?")
_ADDRESS = r"localhost|\d+(\.\d+){3}|\[[\w:.%]+\]"
_SEEMS_A_SERVER = re.compile(rf"({_ADDRESS}|[\w.-]+\.[A-Za-z]{{2,}}|[\w.-]+:\d+)([:/?#]|$)")

_NO_FOLDER = (
    "is no folder, and no URL either. A URL is a string that begins with a scheme and two slashes, "
    "such as https:// (a Path drops one of them)."
)
_AMBIGUOUS = (
    "is a URL whose host or port cannot be made out. In a user name or password, write / as %2F, # as %23, "
    "? as %3F and @ as %40. Write an @ after the host as %40 too."
)
_NO_CREDENTIALS = (
    "has a : or @ in place of a bucket's or repository's name. This service takes its credentials "
    "from the environment, not from the URL."
)


class Url(NamedTuple):
    scheme: str
    credentials: str  # user:password, still escaped
    server: str  # host:port, or a bucket
    path: str
    query: str
    fragment: str


def check_location(root: str) -> None:
    """Refuse a mistyped URL without repeating it. Nothing is contacted."""
    if fault := _fault(root):
        raise UserError(f"The dataset's location {fault} It is not shown, since it may hold a secret.")


def check_local(path: str | os.PathLike[str], what: str) -> None:
    """Refuse a URL where only a path will do. It would be repeated in an error, or made into folders."""
    text = os.fspath(path)
    before, at, after = text.rpartition("@")
    has_login = at and (":" in before or ("/" not in before and _SEEMS_A_SERVER.match(after)))
    has_scheme = re.match(r"[A-Za-z][\w+.-]+:/", text)  # A Path drops the second slash.
    if (has_login or has_scheme or "=" in text.partition("?")[2]) and not Path(text).exists():
        raise UserError(
            f"{what} looks like a URL, and must be on a mounted disk. It is not shown, since it may hold a "
            "secret. Work in a local folder, and download or upload with the service's own tool."
        )


def redact(root: str) -> str:
    """A URL without user, password, query or fragment, in every link of a chain. A folder stays as it is."""
    if _fault(root):
        return _redact_mistyped(root)
    if local_folder(root) is not None:
        return root
    wrappers, urls = _chain(root)
    return wrappers + "::".join(f"{url.scheme}://{url.server}{url.path}" for url in map(split_url, urls))


def local_folder(root: str) -> str | None:
    """The folder that `root` names, or None for a URL."""
    path = root.removeprefix("file://")
    return None if "://" in path else os.path.expanduser(path)  # noqa: PTH111 (Path raises on ~nobody)


def split_url(url: str) -> Url:
    """Unlike `urlsplit`, this raises no error that quotes the URL, and lets a password hold brackets."""
    scheme, _, rest = url.partition("://")
    rest, _, fragment = rest.partition("#")
    rest, _, query = rest.partition("?")
    authority, slash, path = rest.partition("/")
    credentials, _, server = authority.rpartition("@")
    return Url(scheme.lower(), credentials, server, slash + path, query, fragment)


def _chain(root: str) -> tuple[str, list[str]]:
    links = _WRAPPERS.sub("", root, count=1)
    is_last = links.lower().startswith(("http://", "https://"))  # so a :: is part of it
    return root.removesuffix(links), [links] if is_last else re.split(f"::(?={_SCHEME})", links)


def _fault(root: str) -> str | None:
    if (folder := local_folder(root)) is not None:
        return _NO_FOLDER if _seems_a_url(folder) and not os.path.exists(folder) else None  # noqa: PTH110
    _, urls = _chain(root)
    if not re.match(_SCHEME, urls[0]):
        return _NO_FOLDER
    return next(filter(None, (_url_fault(split_url(url)) for url in urls)), None)


def _seems_a_url(folder: str) -> bool:
    before_at = folder.replace("%40", "@").rpartition("@")[0]
    return bool(
        ":" in before_at
        or re.match(r"(//)?[^/]*@|\s*(https?|s3a?|gc?s|hf|s?ftp)(:|;/|//)", folder, re.IGNORECASE)
        or "=" in folder.partition("?")[2]
    )


def _url_fault(url: Url) -> str | None:
    if url.scheme in _BUCKET_SCHEMES:
        has_colon = ":" in url.server and not url.server.startswith("arn:")
        return _NO_CREDENTIALS if url.credentials or has_colon or (not url.server and url.path) else None
    server = _SERVER.fullmatch(url.server)
    if not server or int(server["port"] or 0) > 65535 or "@" in url.credentials + url.fragment:
        return _AMBIGUOUS
    before, at, after = f"{url.path}?{url.query}".rpartition("@")
    if not at or re.fullmatch(_ADDRESS, server["host"]):
        return None
    # This @ is either part of the path, or ends a password whose beginning was just taken for the server.
    short_name, server_follows = "." not in server["host"], bool(_SEEMS_A_SERVER.match(after))
    if url.credentials or server["port"]:
        return _AMBIGUOUS if short_name or server_follows else None
    return _AMBIGUOUS if short_name and (server_follows or ":" in before) else None


def _redact_mistyped(text: str) -> str:
    """Keep what can be no secret: a scheme or the words before the URL, and what follows the password."""
    kept = re.match(rf"{_SCHEME}|([^\s:@?]+\s+)*", text)
    before, at, after = text.rpartition("@")
    shown = re.split(r"[?#]", after)[0] if at and not re.search(r"[?#]", before) else "…"
    return (kept[0] if kept else "") + shown
