"""Lets a script write where no overlay can take the write, by sending Python's writes to a throwaway folder.

This is not what protects the user's files: the kernel refuses every write that gets past it.
"""

from __future__ import annotations

import builtins
import errno
import functools
import importlib
import io
import os
import pathlib
import shutil
import sys
from collections.abc import Callable
from typing import Any

from ..imports import after_import
from .layer import Entry, Layer, Listing, os_error
from .patching import replaces

# These modules keep their own reference to `open`.
_KEEP_OPEN = ("bz2", "tarfile", "tokenize")
# Before Python 3.11, pathlib keeps its own references to the functions of `os`.
_PATHLIB_ACCESSOR = getattr(pathlib, "_NormalAccessor", None)


def install() -> None:
    if folder := os.environ.get("GPUPROBE_WRITES"):
        overlaid = "GPUPROBE_OVERLAID" in os.environ
        layer = Layer(folder, overlaid=overlaid)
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


def _redirect(layer: Layer) -> None:
    def on_path(name: str, function: Callable[..., Any]) -> None:
        def call(original: Any, path: Any = ".", *args: Any, **options: Any) -> Any:
            is_covered = options.get("dir_fd") is None and layer.name_of(path)
            return function(original, path, *args, **options) if is_covered else original(path, *args, **options)

        _replace(name, call)

    def listing(scan: Any, path: Any) -> Any:
        entries = layer.entries(path)
        return scan(path) if entries is None else Listing(Entry(each, path) for each in entries.values())

    def rename(original: Any, src: Any, dst: Any, **options: Any) -> None:
        name = layer.name_of(src)
        if name and os.path.lexists(src) and layer.has(name) and not layer.changes_in_place(name):
            raise os_error(errno.EXDEV, src)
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


def _redirect_libraries(layer: Layer) -> None:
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
