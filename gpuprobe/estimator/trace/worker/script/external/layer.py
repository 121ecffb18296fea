"""A copy-on-write view of the file system, kept in a throwaway folder."""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import shutil
from collections.abc import Iterator
from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_KERNEL_FOLDERS = ("/proc/", "/sys/", "/dev/")
_ORIGINALS = "lstat stat open listdir scandir mkdir rmdir unlink rename symlink readlink access"
# What the kernel shows for an owner that has no id in this user namespace.
_UNMAPPED_ID = 65534


def os_error(code: int, path: Any) -> OSError:
    return OSError(code, os.strerror(code), path)


class Layer:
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
            raise os_error(errno.ENOENT, path)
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
            raise os_error(errno.EEXIST, path)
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
            raise os_error(errno.ENOTEMPTY, path)
        if self.has(self._upper + name):
            self._os[kind](self._upper + name)
        with contextlib.suppress(OSError):
            if self.changes_in_place(name):
                self._os[kind](name)
        if self.has(name):
            self._removed.add(name)


class Entry:
    """A folder's entry, under the name that the script knows it by."""

    def __init__(self, entry: Any, folder: Any) -> None:
        self._entry, self.path = entry, os.path.join(os.fsdecode(folder), entry.name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self.path


class Listing(contextlib.AbstractContextManager):  # type: ignore[type-arg]
    def __init__(self, entries: Iterator[Entry]) -> None:
        self._entries = entries

    def __iter__(self) -> Listing:
        return self

    def __next__(self) -> Entry:
        return next(self._entries)

    def close(self, *_: object) -> None:
        pass

    __exit__ = close
