"""Lets a script write where no overlay can take the write, by sending Python's writes to a throwaway folder.

This is not what protects the user's files: the kernel refuses every write that gets past it.
"""

from __future__ import annotations

import builtins
import contextlib
import errno
import functools
import importlib
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ..imports import after_import
from .patching import replaces

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")
# These modules keep their own reference to `open`.
_KEEP_OPEN = ("bz2", "tarfile", "tokenize")
_ORIGINALS = "lstat stat open listdir scandir mkdir rmdir unlink rename symlink readlink access"
# What the kernel shows for an owner that has no id in this user namespace.
_UNMAPPED_ID = 65534
# Before Python 3.11, pathlib keeps its own references to the functions of `os`.
_PATHLIB_ACCESSOR = getattr(pathlib, "_NormalAccessor", None)


def _error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


class _Layer:
    """A changed path is kept under `folder`, at its full name. A removed one is remembered in this process."""

    def __init__(self, folder: str, *, overlaid: bool) -> None:
        """When the files are `overlaid`, only the changes that the overlay cannot make are kept here."""
        self._overlaid = overlaid
        self._own, self._upper = folder + "/", os.path.join(folder, "layer")
        self._removed: set[str] = set()
        self._os: dict[str, Any] = {name: getattr(os, name) for name in _ORIGINALS.split()}
        self._open = open

    def name_of(self, path: Any) -> str | None:
        """The full name of a path that the layer covers."""
        if not isinstance(path, (str, bytes, os.PathLike)) or not os.fspath(path):
            return None
        name = os.path.abspath(os.fsdecode(path))
        if name.startswith(self._upper + "/"):  # The working folder is one that the script made.
            return name[len(self._upper) :]
        is_kernels = name.startswith(_KERNEL_FOLDERS) and not name.startswith("/dev/shm/")
        return None if is_kernels or name.startswith(self._own) else name

    def has(self, path: str, check: str = "lstat") -> bool:
        try:
            self._os[check](path)
        except (OSError, ValueError):
            return False
        return True

    def _shows_below(self, name: str) -> bool:
        while self._removed and name != "/":
            if name in self._removed:
                return False
            name = os.path.dirname(name)
        return True

    def changes_in_place(self, name: str) -> bool:
        """Whether the overlay can change this path. It cannot copy up a file or folder of an unmapped user or group."""
        if not self._overlaid or self.has(self._upper + name) or not self._shows_below(name):
            return False
        existing = [each for each in (name, *map(str, pathlib.PurePath(name).parents)) if self.has(each)]
        owners = ((status.st_uid, status.st_gid) for status in map(self._os["lstat"], existing))
        return all(_UNMAPPED_ID not in ids for ids in owners) and self._os["access"](existing[0], os.W_OK)

    def to_read(self, path: Any) -> Any:
        name = self.name_of(path)
        if name is None:
            return path
        upper = self._upper + name
        if not self._shows_below(name):
            return upper
        # A folder that is in both places keeps its own name.
        return upper if self.has(upper) and not (self.has(upper + "/.") and self.has(name)) else name

    def to_write(self, path: Any, *, keep: bool = False) -> Any:
        """Where to write a path. With `keep`, what it held is copied there first."""
        name = self.name_of(path)
        if name is None or (self.changes_in_place(name) and self.has(os.path.dirname(name))):
            return name or path
        if not self.has(self.to_read(os.path.dirname(name)) + "/.", "stat"):
            raise _error(errno.ENOENT, path)
        parts, upper, current = name.split("/")[:-1], self._upper + name, self.to_read(name)
        for depth in range(1, len(parts) + 1):
            with contextlib.suppress(FileExistsError):
                self._os["mkdir"](self._upper + "/".join(parts[:depth]))
        if keep and current == name and self.has(name, "stat"):
            with self._open(name, "rb") as source, self._open(upper, "wb") as target:
                shutil.copyfileobj(source, target)
        return upper

    def to_open(self, path: Any, flags: int) -> Any:
        if not flags & _WRITING:
            return self.to_read(path)
        return self.to_write(path, keep=bool(flags & os.O_EXCL) or not flags & os.O_TRUNC)

    def to_create(self, path: Any) -> Any:
        if self.has(self.to_read(path)):
            raise _error(errno.EEXIST, path)
        return self.to_write(path)

    def entries(self, path: Any) -> dict[str, Any] | None:
        """A changed folder's entries by name. None for one that is as it was."""
        name = self.name_of(path)
        if name is None or not (self._removed or self.has(self._upper + name)):
            return None
        folders = [each for each in (name, self._upper + name)[not self._shows_below(name) :] if self.has(each)]
        found: dict[str, Any] = {}
        for folder in folders or [self.to_read(name)]:
            with self._os["scandir"](folder) as listing:
                found |= {each.name: each for each in listing if each.path not in self._removed}
        return found

    def remove(self, path: Any, kind: str) -> None:
        name = self.name_of(path)
        assert name
        self._os["lstat"](self.to_read(name))
        if kind == "rmdir" and os.listdir(path):
            raise _error(errno.ENOTEMPTY, path)
        if self.has(self._upper + name):
            self._os[kind](self._upper + name)
        with contextlib.suppress(OSError):
            if self.changes_in_place(name):
                self._os[kind](name)
        if self.has(name):
            self._removed.add(name)


class _Entry:
    """A folder's entry, under the name that the script knows it by."""

    def __init__(self, entry: Any, folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(os.fsdecode(folder), entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class _Listing(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: Iterator[_Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> _Listing:
        return self

    def __next__(self) -> _Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __exit__ = close


def install() -> None:
    if folder := os.environ.get("GPUPROBE_WRITES"):
        overlaid = "GPUPROBE_OVERLAID" in os.environ
        layer = _Layer(folder, overlaid=overlaid)
        _redirect(layer)
        _redirect_libraries(layer)
        if not overlaid:
            _keep_semaphores_in_memory()
            after_import("datasets.arrow_dataset", _map_in_one_process)
    for name in ("rename", "replace"):
        _replace(name, _rename_or_copy)


def _replace(name: str, function: Callable[..., Any]) -> None:
    """Unlike a function, a partial object stays unbound when a class keeps it, as a built-in function does."""
    original = getattr(os, name)
    setattr(os, name, functools.partial(function, original))
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks):
        if original in supported:
            supported.add(getattr(os, name))
    if getattr(_PATHLIB_ACCESSOR, name, None) is original:
        setattr(_PATHLIB_ACCESSOR, name, getattr(os, name))


def _rename_or_copy(rename: Any, src: Any, dst: Any, **options: Any) -> None:
    """What is one file system to the user may be several layers here, and a layer cannot rename an old folder."""
    try:
        rename(src, dst, **options)
    except OSError as error:
        if error.errno != errno.EXDEV or any(options.values()):
            raise
        if os.path.isdir(src) and not os.path.islink(src):
            shutil.copytree(src, dst, symlinks=True, dirs_exist_ok=True, copy_function=_copy)
            shutil.rmtree(src)
        else:
            _copy(src, dst)
            os.unlink(src)


def _copy(source: Any, target: Any) -> None:
    if os.path.lexists(target):
        os.unlink(target)
    shutil.copyfile(source, target, follow_symlinks=False)


def _redirect(layer: _Layer) -> None:
    def on_path(name: str, function: Callable[..., Any]) -> None:
        def call(original: Any, path: Any = ".", *args: Any, **options: Any) -> Any:
            is_covered = options.get("dir_fd") is None and layer.name_of(path)
            return function(original, path, *args, **options) if is_covered else original(path, *args, **options)

        _replace(name, call)

    def listing(scan: Any, path: Any) -> Any:
        entries = layer.entries(path)
        return scan(path) if entries is None else _Listing(_Entry(each, path) for each in entries.values())

    def rename(original: Any, src: Any, dst: Any, **options: Any) -> None:
        name = layer.name_of(src)
        if name and os.path.lexists(src) and layer.has(name) and not layer.changes_in_place(name):
            raise _error(errno.EXDEV, src)
        original(layer.to_read(src), layer.to_write(dst), **options)

    for name in ("stat", "lstat", "access", "chdir", "readlink", "statvfs", "utime", "chmod", "listxattr"):
        on_path(name, lambda call, path, *args, **options: call(layer.to_read(path), *args, **options))
    for name, kind in (("unlink", "unlink"), ("remove", "unlink"), ("rmdir", "rmdir")):
        on_path(name, lambda _, path, kind=kind, **__: layer.remove(path, kind))
    on_path("mkdir", lambda call, path, *args, **options: call(layer.to_create(path), *args, **options))
    on_path(
        "open", lambda call, path, flags, *args, **options: call(layer.to_open(path, flags), flags, *args, **options)
    )
    on_path("truncate", lambda call, path, length: call(layer.to_write(path, keep=True), length))
    on_path("listdir", lambda call, path: call(path) if (found := layer.entries(path)) is None else list(found))
    on_path("scandir", listing)
    _replace("rename", rename)
    _replace("replace", rename)
    _replace("link", lambda _, src, dst, **__: shutil.copyfile(src, layer.to_create(dst)))

    def symlink(link: Any, src: Any, dst: Any, *args: Any, **options: Any) -> None:
        target = layer.to_read(os.path.join(os.path.dirname(os.fsdecode(dst)), os.fsdecode(src)))
        link(target, layer.to_create(dst), *args, **options)

    _replace("symlink", symlink)
    # Removal through folder descriptors would pass the layer by.
    vars(shutil).update(_use_fd_functions=False, _rmtree_impl=vars(shutil)["_rmtree_unsafe"])

    def open_file(original: Any, file: Any, mode: str = "r", *args: Any, **options: Any) -> Any:
        if len(args) < 6 and not options.get("opener"):  # An opener keeps the file's `name` as the script gave it.
            options["opener"] = lambda path, flags: os.open(path, flags, 0o666)
        return original(file, mode, *args, **options)

    redirected = functools.partial(open_file, io.open)
    for place in filter(None, (builtins, io, _PATHLIB_ACCESSOR, *map(sys.modules.get, _KEEP_OPEN))):
        for name in [name for name, value in vars(place).items() if value is redirected.args[0]]:
            setattr(place, name, redirected)


def _redirect_libraries(layer: _Layer) -> None:
    """These open files from C, and training scripts depend on them."""

    def arrow(module: Any) -> None:
        replaces(module, "memory_map")(lambda call, path, *args, **options: call(layer.to_read(path), *args, **options))

    def sqlite(module: Any) -> None:
        @replaces(module, "connect")
        def _(connect: Any, database: Any, *args: Any, **options: Any) -> Any:
            is_path = not os.fsdecode(database).startswith((":", "file:"))
            return connect(layer.to_write(database, keep=True) if is_path else database, *args, **options)

    after_import("pyarrow", arrow)
    after_import("sqlite3.dbapi2", sqlite)


def _keep_semaphores_in_memory() -> None:
    """multiprocessing names its locks in /dev/shm, where nothing may be made. Shared memory serves forks as well."""
    import ctypes
    import mmap

    module: Any = importlib.import_module("_multiprocessing")
    named = module.SemLock
    regions = []

    def unnamed(kind: int, value: int, maxvalue: int, *_: Any) -> Any:
        regions.append(region := mmap.mmap(-1, mmap.PAGESIZE))
        address = ctypes.addressof(ctypes.c_char.from_buffer(region))
        ctypes.CDLL(None).sem_init(ctypes.c_void_p(address), 1, value)
        return named._rebuild(address, kind, maxvalue, None)

    vars(unnamed).update(SEM_VALUE_MAX=named.SEM_VALUE_MAX, _rebuild=named._rebuild)
    module.SemLock = unnamed


def _map_in_one_process(module: Any) -> None:
    """The workers of `datasets` report through a Unix socket, which Landlock's filter refuses."""
    replaces(module.Dataset, "map")(lambda call, *args, **options: call(*args, **{**options, "num_proc": None}))
