"""Native GPU extensions. One that has a rule is replaced by it; a call into any other ends the run and names it."""

from __future__ import annotations

import importlib.abc
import importlib.machinery
import importlib.util
import mmap
import re
import sys
from collections.abc import Callable
from functools import partial, wraps
from types import BuiltinFunctionType, ModuleType
from typing import Any, NoReturn

from ..faults import Untraceable
from ..hollow import leaves
from ..script.imports import after_import
from ..script.session import Session

# An extension that takes memory from torch's GPU allocator links to one of these.
_GPU_RUNTIME = re.compile(rb"lib(?:c10|torch)_(?:cuda|hip)\.so")
# The names of linked libraries follow the symbol table, near the start of the file.
_SEARCHED_BYTES = 16 << 20


def refuse(name: str, *_: Any, **__: Any) -> NoReturn:
    raise Untraceable(name, f"{name} is a GPU extension that gpuprobe has no memory rule for")


def allocates_nothing(*_: Any, **__: Any) -> int:
    """The rule for a function that only fills tensors that its caller made. Returns C's status for success."""
    return 0


class StandIn(ModuleType):
    """A module in a native one's place, with a function for each rule. Any other is `default`, or is refused."""

    def __init__(self, name: str, default: Callable[..., Any] | None = None, /, **rules: Any) -> None:
        super().__init__(name)
        self._default = default
        vars(self).update(rules)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self._default or partial(refuse, f"{self.__name__}.{name}")


class _StandInFinder(importlib.abc.Loader):
    def __init__(self, module: ModuleType, package: str) -> None:
        self._module, self._package = module, package

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name != self._module.__name__:
            return None
        is_installed = self._package in sys.modules or importlib.machinery.PathFinder.find_spec(self._package)
        return importlib.util.spec_from_loader(name, self) if is_installed else None

    def create_module(self, spec: Any) -> ModuleType:
        return self._module

    def exec_module(self, module: ModuleType) -> None:
        pass


def replace(module: StandIn, *, package: str) -> None:
    """Has `module` imported in place of the native one of its name, if `package` is installed."""
    sys.meta_path.insert(0, _StandInFinder(module, package))


def install(session: Session) -> None:
    execute = importlib.machinery.ExtensionFileLoader.exec_module

    def execute_and_guard(loader: Any, module: ModuleType) -> None:
        execute(loader, module)
        if _links_gpu_runtime(loader.path):
            for name, function in list(vars(module).items()):
                if isinstance(function, BuiltinFunctionType):
                    setattr(module, name, _guarded(session, f"{module.__name__}.{name}", function))

    importlib.machinery.ExtensionFileLoader.exec_module = execute_and_guard  # type: ignore[method-assign,assignment]
    after_import("torch.utils.cpp_extension", _compile_no_gpu_code)
    after_import("cutlass.cute", lambda cute: setattr(cute, "compile", partial(refuse, "cutlass.cute.compile")))


def _links_gpu_runtime(path: str) -> bool:
    with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return bool(_GPU_RUNTIME.search(data, 0, _SEARCHED_BYTES))


def _guarded(session: Session, name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """Calls on host tensors, and queries such as a version, go through."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if any(session.device.gpu_of(tensor) is not None for tensor in leaves((args, kwargs))):
            refuse(name)
        return function(*args, **kwargs)

    return call


def _compile_no_gpu_code(cpp_extension: Any) -> None:
    load, load_inline = cpp_extension.load, cpp_extension.load_inline

    def stand_in(name: str, options: dict[str, Any]) -> StandIn:
        # Otherwise it is loaded for the operators that it registers, and no later call would be seen.
        return StandIn(name) if options.get("is_python_module", True) else refuse(name)

    def load_host_code(name: str, sources: Any, *args: Any, **options: Any) -> Any:
        files = [sources] if isinstance(sources, str) else sources
        if options.get("with_cuda") or any(str(file).endswith((".cu", ".hip")) for file in files):
            return stand_in(name, options)
        return load(name, sources, *args, **options)

    def load_inline_host_code(name: str, cpp_sources: Any, cuda_sources: Any = None, *args: Any, **options: Any) -> Any:
        return stand_in(name, options) if cuda_sources else load_inline(name, cpp_sources, None, *args, **options)

    cpp_extension.load, cpp_extension.load_inline = load_host_code, load_inline_host_code
