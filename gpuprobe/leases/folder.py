"""The folder that all users share, and the files in it that count for as long as their owner holds a lock on them.

Anyone can put anything in that folder, so no name in it is fixed, and nothing in it is followed or waited for.
"""

from __future__ import annotations

import fcntl
import os
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

PREFIX = "gpuprobe-"
SHARED_MODE = 0o1777
# Root owns these and they are sticky, so no user can remove another's file. A folder of our own inside one of them
# would give that power to whoever made it first; /dev/shm is emptied of a user's files at logout.
_DAEMON_FOLDER, _LOCK_FOLDER, _LAST_RESORT = "/run/gpuprobe", "/run/lock", "/tmp"
_LARGEST_FILE = 64 * 1024
_DRAFT = ".draft"
_HIGH_DESCRIPTOR = 222
_FLOCK = struct.Struct("hhqqi4x")  # type, whence, start, length, pid


class Entry(NamedTuple):
    path: str
    owner: int
    modified: float
    held: bool
    content: bytes


def _folders() -> list[str]:
    """Where leases may be. New ones go in the first; the daemon's folder may appear while jobs hold older ones."""
    if chosen := os.environ.get("GPUPROBE_STATE_DIR"):
        return [os.path.abspath(chosen)]
    everywhere = _LOCK_FOLDER if _is_shared(_LOCK_FOLDER) else _LAST_RESORT
    return [_DAEMON_FOLDER, everywhere] if _is_shared(_DAEMON_FOLDER) else [everywhere]


def _is_shared(folder: str) -> bool:
    try:
        return os.stat(folder).st_mode & SHARED_MODE == SHARED_MODE
    except OSError:
        return False


def lease_folder() -> str:
    return _folders()[0]


def make_lease_folder() -> None:
    """Raises OSError."""
    if not os.path.isdir(folder := lease_folder()):
        mask = os.umask(0o022)
        try:
            os.makedirs(os.path.dirname(folder), exist_ok=True)
            os.umask(0)  # A chmod afterwards would leave a moment in which other users are shut out.
            with suppress(FileExistsError):
                os.mkdir(folder, SHARED_MODE)
        finally:
            os.umask(mask)


def folder_weakness() -> str | None:
    """How someone else could remove our lease."""
    try:
        found = os.stat(folder := lease_folder())
    except OSError:
        return None
    if found.st_mode & stat.S_IWOTH and not found.st_mode & stat.S_ISVTX:
        return f"any user can remove leases from {folder}; give it mode 1777"
    if found.st_uid not in (0, os.geteuid()):
        return f"the user who owns {folder} can remove leases from it; let root own it"
    return None


def entries(suffix: str) -> Iterator[Entry]:
    """The plain files of one kind. One that may not be opened has no content. Raises OSError."""
    for folder in _folders():
        try:
            names = os.listdir(folder)
        except FileNotFoundError:
            continue
        for name in sorted(name for name in names if name.startswith(PREFIX) and name.endswith(suffix)):
            with suppress(FileNotFoundError):
                if entry := _read(os.path.join(folder, name)):
                    yield entry


def _read(path: str) -> Entry | None:
    found = os.lstat(path)
    if not stat.S_ISREG(found.st_mode):
        return None
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except (PermissionError, BlockingIOError):
        return Entry(path, found.st_uid, found.st_mtime, _is_listed_as_held(found.st_ino), b"")
    try:
        return Entry(path, found.st_uid, found.st_mtime, _is_held(descriptor), os.pread(descriptor, _LARGEST_FILE, 0))
    finally:
        os.close(descriptor)


def _is_held(descriptor: int) -> bool:
    """Asks without locking, so readers cannot mislead each other. Only a write lock counts: it takes write access."""
    answer = fcntl.fcntl(descriptor, fcntl.F_OFD_GETLK, _FLOCK.pack(fcntl.F_RDLCK, os.SEEK_SET, 0, 0, 0))
    return bool(_FLOCK.unpack(answer)[0] == fcntl.F_WRLCK)


def _is_listed_as_held(inode: int) -> bool:
    with open("/proc/locks") as locks:
        return any("OFDLCK" in line and "WRITE" in line and f":{inode} " in line for line in locks)


class HeldFile:
    """A file of ours that appears whole and already locked. The lock lasts until every copy of `descriptor` closes."""

    def __init__(self, suffix: str, content: bytes) -> None:
        stem = os.path.join(lease_folder(), PREFIX + os.urandom(12).hex())
        self.path = stem + suffix
        self.descriptor = os.open(stem + _DRAFT, os.O_WRONLY | os.O_APPEND | os.O_CREAT | os.O_EXCL, 0o600)
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_OFD_SETLK, _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, 0, 0, 0))
            with open(self.descriptor, "ab", closefd=False) as file:
                file.write(content)
            os.fchmod(self.descriptor, 0o644)
            os.rename(stem + _DRAFT, self.path)
        except BaseException:
            remove(stem + _DRAFT)
            os.close(self.descriptor)
            raise

    def share_with_children(self) -> None:
        """Have the next program inherit the lock, clear of the low descriptors that shell scripts redirect."""
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_DUPFD, _HIGH_DESCRIPTOR)
        except OSError:
            os.set_inheritable(self.descriptor, True)

    def withdraw(self) -> None:
        remove(self.path)
        os.close(self.descriptor)


def remove(path: str) -> None:
    """Tidying only: a file that stays, being another user's, counts for nothing once its lock is gone."""
    with suppress(OSError):
        os.unlink(path)


def remove_abandoned_drafts() -> None:
    for entry in entries(_DRAFT):
        # A young draft may be just about to get its lock.
        if not entry.held and time.time() - entry.modified > 60:
            remove(entry.path)
