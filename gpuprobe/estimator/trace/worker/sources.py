"""Loads the job's code, and notes all that a trace depended on, so that the cache can tell when it is out of date."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from typing import Any

from .faults import BadSetting, is_installed, is_own

_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_WORKER = os.path.dirname(__file__)
_OS_MODULES = ("os", "collections.abc", "_collections_abc")

_IMPORT_MACHINERY = ("importlib", "_frozen_importlib", "pkgutil", "pkg_resources")

_start = os.getcwd()
# The files that were read or looked for, and with a final slash, the folders that were listed.
_opened: set[str] = set()
_variables: set[str] = set()


def watch() -> None:
    """From here on, notes the files and folders that are read, and the variables that the job's own code reads."""
    sys.addaudithook(_note_file)
    stat = os.stat
    read_variable = type(os.environ).__getitem__
    cached_code = importlib.machinery.SourceFileLoader.get_code

    def note_variable(environ: Any, name: Any) -> Any:
        frame = sys._getframe(1)
        while frame.f_back and frame.f_globals.get("__name__") in _OS_MODULES:
            frame = frame.f_back
        if is_own(frame.f_code.co_filename):
            _variables.add(os.fsdecode(name))
        return read_variable(environ, name)

    def note_stat(path: Any, **options: Any) -> Any:
        # A script takes another path when a checkpoint exists, and C code reads files that Python only looks for.
        if options.get("dir_fd") is None:
            _note(path)
        return stat(path, **options)

    def fresh_code(loader: Any, name: str) -> Any:
        # Cached bytecode misses an edit of the same length within one second.
        if is_own(loader.path):
            return loader.source_to_code(loader.get_data(loader.path), loader.path)
        return cached_code(loader, name)

    # Unlike a function, a partial object stays unbound when a class keeps it, as a built-in function does.
    os.stat = functools.partial(note_stat)
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        supported.add(os.stat)
    type(os.environ).__getitem__ = note_variable  # type: ignore[method-assign, assignment, unused-ignore]
    importlib.machinery.SourceFileLoader.get_code = fresh_code  # type: ignore[method-assign, assignment, unused-ignore]


def _note_file(event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open" and arguments[2] & os.O_ACCMODE == os.O_RDONLY:
        _note(arguments[0])
    elif event in ("os.listdir", "os.scandir"):
        # Importing lists the script's folder, where a new log would then make every trace out of date.
        frame = sys._getframe(1)
        while frame.f_back and frame.f_code.co_filename.startswith(_WORKER):
            frame = frame.f_back
        if not frame.f_globals.get("__name__", "").startswith(_IMPORT_MACHINERY):
            _note(arguments[0] or ".", "/")


def _note(path: Any, ending: str = "") -> None:
    with contextlib.suppress(TypeError, OSError):  # A descriptor, or a working folder that has been removed.
        name = os.fsdecode(path)
        _opened.add((name if os.path.isabs(name) or os.getcwd() == _start else os.path.abspath(name)) + ending)


def dependencies() -> dict[str, list[str]]:
    """The fields of `gpuprobe.estimator.trace.messages.Dependencies`."""
    files = set(_opened)
    # Installing or removing a package changes the folder that it is in.
    installed = {sys.executable, *filter(is_installed, sys.path)}
    for module in list(sys.modules.values()):
        path = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(path, str) and os.path.isabs(path):
            files.add(path)
            if "-packages/" in path:
                installed.add(path)
    own = [path for path in files if is_own(path) and not path.startswith(_NOT_DATA) and path.isprintable()]
    return {
        "own": sorted(own),
        "installed": sorted(path for path in installed if not os.path.isdir(path) or path.endswith("-packages")),
        "variables": sorted(_variables),
    }


def load(key: str, reference: str) -> Any:
    """What `module:name` or `file.py:name` refers to."""
    source, _, name = reference.rpartition(":")
    found = _load_file(key, source) if source.endswith(".py") else _load_module(key, source)
    for attribute in name.split("."):
        if not hasattr(found, attribute):
            import difflib

            close = difflib.get_close_matches(attribute, dir(found), n=1)
            raise BadSetting(key, f"{source} has no {name!r}" + (f"; did you mean {close[0]!r}?" if close else ""))
        found = getattr(found, attribute)
    if not callable(found):
        raise BadSetting(key, f"{reference} is a {type(found).__name__}, which cannot be called")
    return found


def _load_module(key: str, name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise
        raise BadSetting(
            key, f"{sys.executable} has no module {error.name!r}; set `python` to the job's own interpreter"
        ) from None


def _load_file(key: str, source: str) -> Any:
    path = os.path.abspath(os.path.expanduser(source))
    if not os.path.isfile(path):
        raise BadSetting(key, f"there is no file {path}")
    folder, name = os.path.split(path[: -len(".py")])
    if folder not in sys.path:
        sys.path.insert(0, folder)
    # Inside a package, the file is imported through it, so that its relative imports work.
    while os.path.isfile(os.path.join(folder, "__init__.py")) and os.path.basename(folder).isidentifier():
        folder, package = os.path.split(folder)
        name = f"{package}.{name}"
    if folder not in sys.path:
        sys.path.append(folder)
    if "." in name and _is_at(name, path):
        return importlib.import_module(name)
    name = os.path.basename(path)[: -len(".py")]
    # A file called code.py or random.py must not displace the module that is already loaded.
    while name in sys.modules and getattr(sys.modules[name], "__file__", None) != path:
        name += "_"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, path)
        sys.modules[name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


def _is_at(name: str, path: str) -> bool:
    try:
        spec = importlib.util.find_spec(name)
    except ModuleNotFoundError:
        return False
    return spec is not None and spec.origin == path
