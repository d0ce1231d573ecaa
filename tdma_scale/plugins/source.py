"""A digest of the code behind a plug-in, so that a run can tell when it has changed."""

import hashlib
import inspect
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

_LIBRARIES = tuple(sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib"))


def source_digest(caller: FrameType, factory: Any) -> str:
    """Covers the file or notebook cell that registers `factory`, and the user's own modules that it uses."""
    path = Path(caller.f_code.co_filename)
    own = path.read_bytes() if path.is_file() else repr(_instructions(caller.f_code)).encode()
    helpers: dict[Path, bytes] = {}
    # A notebook's names are those of all its cells, so there only the factory's own module is followed.
    _collect([factory, *(caller.f_globals.values() if path.is_file() else ())], helpers)
    parts = {own, *helpers.values()}
    return hashlib.sha256(repr(sorted(part.replace(b"\r\n", b"\n") for part in parts)).encode()).hexdigest()


def _collect(values: Iterable[Any], sources: dict[Path, bytes]) -> None:
    for value in list(values):
        if not (inspect.ismodule(value) or inspect.isclass(value) or inspect.isroutine(value)):
            continue
        module = value if inspect.ismodule(value) else sys.modules.get(getattr(value, "__module__", ""))
        if module and (file := users_file(module)) and file not in sources:
            sources[file] = file.read_bytes()
            _collect(vars(module).values(), sources)


def users_file(module: ModuleType) -> Path | None:
    """The module's source file, unless it is part of Python, of an installed library, or of this package."""
    file = getattr(module, "__dict__", {}).get("__file__")
    if not isinstance(file, str) or file.startswith(_LIBRARIES) or "site-packages" in file:
        return None
    ours = module.__name__.partition(".")[0] == "tdma_scale"
    return Path(file) if file.endswith(".py") and not ours and Path(file).is_file() else None


def _instructions(code: CodeType) -> list[Any]:
    constants = [_instructions(one) if isinstance(one, CodeType) else one for one in code.co_consts]
    return [code.co_code, code.co_names, constants]
