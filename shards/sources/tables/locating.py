"""Finds the files that a table names."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote

from tdma_scale.errors import DatasetError
from tdma_scale.shards.sources.omissions import Omissions
from tdma_scale.shards.walking import walk_images

# Label Studio keeps an upload under its project's number, with a random prefix to its name.
_UPLOAD = re.compile(r"(?:.*/data/|/?)upload/(?:\d+/)?((?:[0-9a-f]{8}(?:-[0-9a-f-]{27})?-)?([^/]+))")
_LOCAL_FILE = re.compile(r".*/data/local-files/?\?d=([^&]*).*")
_URL = re.compile(r"\w+://[^/]*/([^?#]*).*")
_REMEDY = "Give the folder that its paths start from: shard FOLDER DATASET --list TABLE."


def find_file(folder: str, path: str) -> str | None:
    """The file, under whichever way of storing accents its name uses."""
    forms = [path] if path.isascii() else [path, _nfc(path), unicodedata.normalize("NFD", path)]
    return next(filter(os.path.isfile, (_joined(folder, form) for form in forms)), None)


def _joined(folder: str, path: str) -> str:
    return path if path.startswith("/") else folder + path


def _nfc(path: str) -> str:
    return unicodedata.normalize("NFC", path)


def locate(paths: Sequence[str], folders: Sequence[str], table: Path, omissions: Omissions) -> list[str]:
    """Where the files are. One rule serves the whole list, so that no namesake stands in for a lost file."""
    for folder in folders:
        if any(find_file(folder, path) for path in paths):
            return [
                (not path.isascii() and find_file(folder, path)) or _joined(folder, path) for path in paths
            ]
    return _locate_by_name(paths, folders[0], table, omissions)


def _locate_by_name(paths: Sequence[str], root: str, table: Path, omissions: Omissions) -> list[str]:
    """For paths that lack an extension, lack folders, or have too many, as ImageNet-LT's do for `val/`."""
    wanted = {name for path in paths for name in _address(path)[1]}
    has_uploads = any(name.startswith("/") for name in wanted)
    namesakes = defaultdict(list)
    for file in walk_images(root):
        *parents, name = _nfc(file.removeprefix(root)).split("/")
        spellings = [name, name.rpartition(".")[0], _as_uploaded(name) if has_uploads else name]
        for spelling in wanted.intersection(spellings):
            namesakes[spelling].append((parents, file))
    files, found = [], False
    for path in paths:
        listed, names = _address(path)
        candidates = next((namesakes[name] for name in names if name in namesakes), [])
        fitting = [file for parents, file in candidates if _agree(listed, parents)]
        if len(fitting) > 1:
            fitting = [file for file in fitting if not omissions.exclude(file.removeprefix(root))] or fitting[
                :1
            ]
        if len(fitting) > 1:
            raise DatasetError(
                f"{path} in {table} could be {fitting[0]} or {fitting[1]}. {_REMEDY} "
                "Or leave one kind of file out with --exclude."
            )
        found = found or bool(fitting)
        files.append(fitting[0] if fitting else _joined(root, path))
    if not found:
        raise DatasetError(f"None of the images in {table}, such as {paths[0]}, is under {root}. {_REMEDY}")
    return files


def _address(path: str) -> tuple[list[str], list[str]]:
    """The folders in a path or URL, and the names that its file may have here, the likeliest first."""
    if "upload/" in path and (upload := _UPLOAD.fullmatch(path)):
        stored, own = (_nfc(unquote(name)) for name in upload.groups())
        return [], [stored, own, _as_uploaded(own)]
    if ("://" in path or "?" in path) and (url := _LOCAL_FILE.fullmatch(path) or _URL.fullmatch(path)):
        path = unquote(url[1])
    *folders, name = _nfc(path).split("/")
    return folders, [name, _nfc(unquote(name))] if "%" in name else [name]


def _as_uploaded(name: str) -> str:
    """What an upload leaves of a name. The slash keeps it apart from the names that files have."""
    return "/" + re.sub(r"[^-\w.]", "", name.replace(" ", "_"))


def _agree(listed: list[str], actual: list[str]) -> bool:
    """Whether one list of folders is the other with some left out."""
    shorter, longer = sorted((listed, actual), key=len)
    remaining = iter(longer)
    return all(folder in remaining for folder in shorter)
