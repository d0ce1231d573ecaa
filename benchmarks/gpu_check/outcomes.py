"""How a check ends."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Literal


class Failed(Exception):
    pass


class Skipped(Exception):
    pass


@dataclass(frozen=True)
class Outcome:
    status: Literal["passed", "failed", "skipped"]
    detail: str
    seconds: float


def expect(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


def require(*packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise Skipped(f"needs {', '.join(missing)}: pass --wheels (see docs/gpu.md)")


def outcome_of(check: Callable[[], str]) -> Outcome:
    started = time.perf_counter()
    status: Literal["passed", "failed", "skipped"] = "failed"
    try:
        detail, status = check(), "passed"
    except Skipped as reason:
        detail, status = str(reason), "skipped"
    except (Failed, SystemExit) as failure:
        detail = str(failure)
    except Exception:  # the other checks are still worth a GPU's time
        detail = traceback.format_exc()
    return Outcome(status, detail, time.perf_counter() - started)
