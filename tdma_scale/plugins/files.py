"""Runs the plug-in files that the user names. Nothing stored ever leads here."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tdma_scale import register
from tdma_scale.errors import UserError
from tdma_scale.plugins.source import users_file

_named: list[Path] = []  # the files that are loaded
_sources: dict[Path, bytes] = {}  # as they ran: those files, and the user's modules that they imported
_modules: set[str] = set()


def load_plugins(files: Sequence[str | Path]) -> None:
    """Put these files' methods in the place of those of the files before, unless nothing has changed."""
    paths = list(dict.fromkeys(Path(file).expanduser().absolute() for file in files))
    for path in paths:
        if not path.is_file():
            raise UserError(f"plugins: there is no file {path}.")
    if (
        paths == _named
        and bool(paths) == bool(_modules)
        and all(path.is_file() and path.read_bytes() == old for path, old in _sources.items())
    ):
        return
    for registry in register.REGISTRIES:
        registry.forget(_modules)
    while _modules:
        sys.modules.pop(_modules.pop(), None)
    _named.clear()
    _sources.clear()
    before = set(sys.modules)
    try:
        for path in paths:
            _run(path, path.read_bytes())
        _named.extend(paths)
    finally:
        for name in sys.modules.keys() - before:
            file = users_file(name, vars(sys.modules[name] or object).get("__file__"))
            if file and any(file.is_relative_to(path.parent) for path in paths):
                _modules.add(name)
                _sources[file] = file.read_bytes()


def _run(path: Path, source: bytes) -> None:
    # Not through the import system, whose cached bytecode misses an edit made within the same second.
    module = ModuleType(f"tdma_scale_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    sys.path.append(str(path.parent))  # so that it can import the files beside it
    try:
        exec(compile(source, path, "exec"), vars(module))
    except Exception as error:
        lines = [
            frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)
        ]
        where = f"{path}, line {lines[-1]}" if lines else path
        raise UserError(f"The plug-in {where} failed: {type(error).__name__}: {error}") from error
    finally:
        with suppress(ValueError):
            sys.path.remove(str(path.parent))
