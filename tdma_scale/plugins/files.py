"""Runs the plug-in files that the user names. Nothing stored ever leads here."""

import sys
import traceback
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from tdma_scale import register
from tdma_scale.errors import UserError

_loaded: list[tuple[Path, bytes]] = []


def load_plugins(files: Sequence[str | Path]) -> None:
    """Run each file, unless these very files ran last and are unchanged."""
    paths = [Path(file).expanduser().absolute() for file in files]
    for path in paths:
        if not path.is_file():
            raise UserError(f"plugins: there is no file {path}.")
    sources = [(path, path.read_bytes()) for path in paths]
    if sources and sources != _loaded:
        _loaded.clear()
        for path, source in sources:
            _run(path, source)
        _loaded.extend(sources)


def _run(path: Path, source: bytes) -> None:
    # Not through the import system, whose cached bytecode misses an edit made within the same second.
    module = ModuleType(f"tdma_scale_plugin_{path.stem}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    for registry in register.REGISTRIES:
        registry.forget(module.__name__)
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
