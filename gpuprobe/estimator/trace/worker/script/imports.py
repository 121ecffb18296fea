"""Runs a function on a module as soon as the script has imported it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Hook = Callable[[Any], None]


class _Finder:
    """Finds nothing itself. It wraps the loader that the other finders choose for a module that has hooks."""

    def __init__(self) -> None:
        self.hooks: dict[str, list[Hook]] = {}
        self._searching: set[str] = set()

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self.hooks or name in self._searching:
            return None
        self._searching.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching.remove(name)
        if spec and spec.loader:
            spec.loader = _Loader(spec.loader, self.hooks)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, hooks: dict[str, list[Hook]]) -> None:
        self._loader, self._hooks = loader, hooks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        for hook in self._hooks.pop(name, ()):
            # A package may have put another object in its own place.
            hook(sys.modules.get(name, module))


_finder = _Finder()


def after_import(name: str, hook: Hook) -> None:
    """Calls `hook(module)` once the module's code has run, and before its importer sees it. At once if it is loaded."""
    if name in sys.modules:
        hook(sys.modules[name])
        return
    if _finder not in sys.meta_path:
        sys.meta_path.insert(0, _finder)
    _finder.hooks.setdefault(name, []).append(hook)
