"""A digest of the code behind a plug-in, so that a run can tell when it has changed."""

import ast
import hashlib
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def source_digest(caller: FrameType, factory: Any) -> str:
    """Covers the file or notebook cell that registers `factory`, and the user's modules that it imports."""
    path, home = Path(caller.f_code.co_filename), sys.modules.get(getattr(factory, "__module__", ""))
    waiting = [path] if path.is_file() else []
    if home and (file := users_file(home.__name__, getattr(home, "__file__", None))):
        waiting.append(file)
    sources: dict[Path, bytes] = {}
    while waiting:
        if (file := waiting.pop()) not in sources:
            sources[file] = file.read_bytes().replace(b"\r\n", b"\n")
            waiting += _imported_files(file, sources[file])
    cell = None if path.is_file() else _instructions(caller.f_code)
    return hashlib.sha256(repr((cell, sorted(set(sources.values())))).encode()).hexdigest()


def users_file(module: str, file: object) -> Path | None:
    """A module's source file, unless it is part of Python, of an installed library, or of this package."""
    if not isinstance(file, str) or file.startswith(_LIBRARIES) or "site-packages" in file:
        return None
    ours = module.partition(".")[0] == "tdma_scale"
    return Path(file) if file.endswith(".py") and not ours and Path(file).is_file() else None


def _imported_files(file: Path, source: bytes) -> Iterator[Path]:
    """Found without running them, so it does not matter what has been imported so far."""
    with suppress(SyntaxError):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                for alias in node.names:
                    yield from _files_along(alias.name.split("."))
            elif isinstance(node, ast.ImportFrom):
                parts = node.module.split(".") if node.module else []
                for alias in node.names:
                    yield from _files_along(
                        [*parts, alias.name], file.parents[node.level - 1] if node.level else None
                    )


def _files_along(parts: list[str], folder: Path | None = None) -> Iterator[Path]:
    """The user's files that importing a dotted name runs. `folder` is where a relative import starts."""
    name = parts[0]
    if folder is None:
        with suppress(ValueError, ImportError):
            if spec := find_spec(name):
                places = [*(spec.submodule_search_locations or ()), spec.origin]
                folder = Path(places[0]).parent if places[0] else None
    for part in parts if folder else ():
        folder = Path(folder or "", part)
        candidates = folder.with_name(f"{part}.py"), folder / "__init__.py"
        yield from filter(None, (users_file(name, str(candidate)) for candidate in candidates))


def _instructions(code: CodeType) -> list[Any]:
    constants = [_instructions(one) if isinstance(one, CodeType) else one for one in code.co_consts]
    return [code.co_code, code.co_names, constants]
