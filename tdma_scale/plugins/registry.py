"""A table of one kind of method, and how a method is given what it asks for."""

import difflib
import inspect
import pkgutil
import sys
from collections import ChainMap
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from typing import Any

from tdma_scale.errors import UserError
from tdma_scale.plugins.source import source_digest


@dataclass(frozen=True)
class Method:
    name: str
    factory: Callable[..., Any]
    offered: tuple[str, ...]  # the parameters that the trainer fills; the others are options
    module: str  # that registered it
    source: str | None  # a digest of an outsider's code; None for ours

    @cached_property
    def parameters(self) -> Mapping[str, inspect.Parameter]:
        # A module without a constructor of its own inherits one that seems to take anything.
        inherited = getattr(self.factory.__init__, "__qualname__", "") == "Module.__init__"
        return {} if inherited else inspect.signature(self.factory).parameters

    def takes(self, name: str) -> bool:
        return name in self.parameters

    def check(self, options: Mapping[str, Any], key: str) -> None:
        """Refuse options that it lacks, that are missing, or that are text where a number is wanted."""
        kinds = {spec.kind for spec in self.parameters.values()}
        own = {
            name: spec.default
            for name, spec in self.parameters.items()
            if name not in self.offered and spec.kind not in (spec.VAR_POSITIONAL, spec.VAR_KEYWORD)
        }
        for name, value in options.items():
            if name in self.offered:
                raise UserError(f"{key}.{name} is no option: the trainer sets it, from the stage's own keys.")
            if name not in own and inspect.Parameter.VAR_KEYWORD not in kinds:
                raise UserError(f"{key}.{name}: {self.name} has no such option. {_near(str(name), own)}")
            if isinstance(value, str) and isinstance(own.get(name), int | float):
                raise UserError(f"{key}.{name} takes a value such as {own[name]}, not {value!r}.")
        for name, default in own.items():
            if default is inspect.Parameter.empty and name not in options:
                raise UserError(
                    f"{self.name} needs {key}.{name}. The trainer itself gives: {', '.join(self.offered)}."
                )

    def build(self, options: Mapping[str, Any], **offered: Any) -> Any:
        return self.factory(**{name: offered[name] for name in offered if self.takes(name)}, **options)


class Registry:
    """Call it with a name to get the decorator that registers a method."""

    def __init__(self, kind: str, home: str, offered: str) -> None:
        """`home` is the module or package of our own methods. It imports torch, so it waits for a look-up."""
        self.kind, self._home, self._offered = kind, home, tuple(offered.split())
        self._ours: dict[str, Method] = {}
        self._outside: dict[str, Method] = {}

    def __call__[Factory: Callable[..., Any]](self, name: str) -> Callable[[Factory], Factory]:
        if not isinstance(name, str) or name == "none":
            raise UserError(f'Give the {self.kind} a name, as in @register.{self.kind}("mine").')
        caller = sys._getframe(1)
        module = caller.f_globals.get("__name__", "")
        ours = module.startswith(self._home)

        def add[Same: Callable[..., Any]](factory: Same) -> Same:
            source = None if ours else source_digest(caller, factory)
            (self._ours if ours else self._outside)[name] = Method(
                name, factory, self._offered, module, source
            )
            return factory

        return add

    @property
    def methods(self) -> Mapping[str, Method]:
        """An outsider's comes before ours of the same name, so that our adding one breaks no program."""
        return ChainMap(self._outside, self.built_in)

    @cached_property
    def built_in(self) -> dict[str, Method]:
        home = import_module(self._home)
        for module in pkgutil.iter_modules(getattr(home, "__path__", [])):
            import_module(f"{self._home}.{module.name}")
        return self._ours

    def find(self, name: str, key: str) -> Method:
        if name not in self.methods:
            raise UserError(
                f"{key}: there is no {self.kind} {name!r}. {_near(name, self.methods)} "
                "One of your own needs its file in `plugins`."
            )
        return self.methods[name]

    def forget(self, modules: Collection[str]) -> None:
        self._outside = {name: one for name, one in self._outside.items() if one.module not in modules}


def _near(name: str, known: Collection[str]) -> str:
    if nearest := difflib.get_close_matches(name.lower(), list(known)):
        return f"Nearest: {', '.join(nearest)}."
    return f"Choose from: {', '.join(known)}." if known else "It takes none."
