"""Isolation by namespaces: a private network and process tree, and every file system under a throwaway layer.

https://github.com/torvalds/linux/blob/v6.17/Documentation/filesystems/overlayfs.rst
"""

from __future__ import annotations

import contextlib
import fcntl
import os
import re
import shutil
import socket
import stat
import struct
from collections.abc import Iterator, Sequence
from itertools import count, islice

from gpuprobe.estimator.trace.command.sandbox import linux
from gpuprobe.estimator.trace.command.sandbox.landlock import HARMLESS_DEVICES

_NEW_MOUNTS, _NEW_HOSTNAME, _NEW_IPC = 0x20000, 0x4000000, 0x8000000
_NEW_USERS, _NEW_PIDS, _NEW_NETWORK = 0x10000000, 0x20000000, 0x40000000
_READ_ONLY, _NO_SUID, _NO_DEVICES, _NO_EXEC = 1, 2, 4, 8
_BIND, _RECURSIVE, _PRIVATE, _DETACH = 0x1000, 0x4000, 0x40000, 2
_AT_CWD, _AT_RECURSIVE = -100, 0x8000
_SET_INTERFACE_FLAGS, _INTERFACE_UP = 0x8914, 1

# A file beside a mount point cannot be overlaid. It is copied while these last, and is otherwise read-only.
_LARGEST_COPY, _MOST_COPIED = 4 << 20, 64 << 20
# Each overlay takes a millisecond or so to mount, and a folder of homes may hold thousands of folders.
_MOST_OVERLAYS_A_FOLDER = 200
_MOST_SEEN, _MOST_SEEN_A_FOLDER = 2000, 200
_UNMAPPED_ID = 65534
_FOLDER_HAS_NO_SOCKETS = ("squashfs", "iso9660", "vfat", "exfat", "erofs")


def unshare(*, network: bool) -> bool:
    """Enter new namespaces. Returns whether one is a user namespace, whose ids the parent process must then map."""
    flags = _NEW_MOUNTS | _NEW_HOSTNAME | _NEW_IPC | _NEW_PIDS | (0 if network else _NEW_NETWORK)
    try:
        linux.call("unshare", flags | _NEW_USERS)
    except OSError:
        if os.geteuid():
            raise
        linux.call("unshare", flags)
        return False
    return True


def map_ids(pid: int) -> None:
    """Give a child's user namespace our own ids: all of them if we may, so that every file keeps its owner."""
    for name, own in (("uid_map", os.geteuid()), ("gid_map", os.getegid())):
        with open(f"/proc/self/{name}", encoding="ascii") as file:
            every = "".join(f"{first} {first} {length}\n" for first, _, length in map(str.split, file))
        try:
            _write(f"/proc/{pid}/{name}", every)
        except OSError:
            _write(f"/proc/{pid}/setgroups", "deny")
            _write(f"/proc/{pid}/{name}", f"{own} {own} 1")


def _write(path: str, text: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(text.encode())


def enter(scratch: str, *, network: bool, limit: int, used: Sequence[str], shared: Sequence[str]) -> Tree:
    """Make the overlaid tree this process's root, and return it.

    Call as the first process of the new namespaces. `used` are folders that are likely to be written to. `shared` are
    folders that stay read-only and show the changes made outside. The layer takes at most `limit` bytes.
    """
    linux.call("mount", None, "/", None, _RECURSIVE | _PRIVATE, None)
    tree = Tree(scratch, limit, used)
    for name in os.listdir("/"):
        if name not in ("dev", "proc", "sys"):
            tree.mirror(f"/{name}")
    tree.add_kernel_folders()
    for path in shared:
        os.makedirs(tree.root + path, exist_ok=True)
        _bind_read_only(path, tree.root + path)
    os.chdir(tree.root)
    linux.call("pivot_root", ".", ".")
    linux.call("umount2", ".", _DETACH)
    os.chdir("/")
    if not network:
        with socket.socket() as probe:
            fcntl.ioctl(probe, _SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", _INTERFACE_UP))
    return tree


def _mount(kind: str, target: str, options: str = "", flags: int = _NO_SUID) -> None:
    os.makedirs(target, exist_ok=True)
    linux.call("mount", kind, target, kind, flags, options)


def _bind_read_only(source: str, target: str) -> None:
    if not os.path.isdir(source) and not os.path.exists(target):
        os.close(os.open(target, os.O_CREAT))
    linux.call("mount", source, target, None, _BIND | _RECURSIVE, None)
    attributes = struct.pack("4Q", _READ_ONLY | (0 if source.startswith("/dev/") else _NO_DEVICES), 0, 0, 0)
    try:
        linux.call("mount_setattr", _AT_CWD, target, _AT_RECURSIVE, attributes, len(attributes))
    except OSError as error:
        raise RuntimeError(f"{source} cannot be made read-only ({error.strerror})") from None


def _mount_points() -> dict[str, str]:
    """Each mount point -> the kind of its file system."""
    with open("/proc/self/mountinfo", "rb") as file:
        rows = [(line.split()[4], line.partition(b" - ")[2].split()[0]) for line in file]
    unescaped = ((re.sub(rb"\\(\d{3})", lambda code: bytes([int(code[1], 8)]), path), kind) for path, kind in rows)
    return {os.fsdecode(path): os.fsdecode(kind) for path, kind in unescaped}


def _folders_above(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)) != "/":
        yield path


class Tree:
    """A copy of the folder tree. An overlay cannot span a mount point, so each is mounted just clear of them."""

    def __init__(self, scratch: str, limit: int, used: Sequence[str]) -> None:
        self.root = os.path.join(scratch, "root")
        # A socket that is seen through an overlay leads nowhere. One in a folder that is only bound could be reached.
        self.may_show_sockets = False
        self._mounts = _mount_points()
        self._above_mounts = {folder for path in self._mounts for folder in _folders_above(path)}
        self._used = {path for folder in used for path in (folder, *_folders_above(folder))}
        unmapped = list(_unmapped([folder for folder in used if folder != os.path.dirname(scratch)]))
        self._prepared = sorted({*self._used, *unmapped})
        # Whether the program may want to change a file that is its user's to change, but is read-only here.
        self.has_unwritable_files = bool(unmapped)
        self._numbers, self._copied = count(), 0
        _mount("tmpfs", self.root, f"size={limit},mode=755")
        self._layers = os.path.join(scratch, "layers")
        _mount("tmpfs", self._layers, f"size={limit}")
        try:
            os.setxattr(self._layers, "user.probe", b"")
        except OSError:  # Before Linux 6.6, tmpfs cannot mark a folder as replaced, so the layer goes on the disk.
            linux.call("umount2", self._layers, 0)
        # A kernel that cannot overlay at all should fail here, and not leave everything read-only.
        os.makedirs(probe := os.path.join(scratch, "probe"))
        self._overlay(probe, probe)

    def mirror(self, path: str, *, may_overlay: bool = True) -> None:
        """Show a file or folder at its own path under the root. One that we may not read is left out."""
        target = self.root + path
        with contextlib.suppress(OSError):
            status = os.lstat(path)
            if stat.S_ISLNK(status.st_mode):
                os.symlink(os.readlink(path), target)
            elif stat.S_ISREG(status.st_mode):
                self._mirror_file(path, target, status.st_size)
            elif stat.S_ISDIR(status.st_mode):
                os.mkdir(target)
                if path in self._above_mounts or self._mounts.get(path) == "autofs":
                    self._mirror_entries(path)
                else:
                    self._mirror_folder(path, target, may_overlay or path in self._used)

    def _mirror_entries(self, path: str) -> None:
        names = set()
        with contextlib.suppress(OSError):
            # Listing an automounter's folder would mount all that it knows of.
            names = set() if self._mounts.get(path) == "autofs" else set(os.listdir(path))
        known = (*self._mounts, *self._above_mounts, *self._used)
        names |= {os.path.basename(other) for other in known if os.path.dirname(other) == path}
        for index, name in enumerate(sorted(names)):
            self.mirror(os.path.join(path, name), may_overlay=index < _MOST_OVERLAYS_A_FOLDER)

    def _mirror_file(self, path: str, target: str, size: int) -> None:
        if os.access(path, os.R_OK | os.W_OK) and size <= min(_LARGEST_COPY, _MOST_COPIED - self._copied):
            self._copied += size
            shutil.copy2(path, target)
        else:
            self.has_unwritable_files |= os.access(path, os.W_OK) and os.path.dirname(path) in self._used
            _bind_read_only(path, target)

    def _mirror_folder(self, path: str, target: str, may_overlay: bool) -> None:
        kind = self._mounts.get(path)
        if kind in ("proc", "sysfs", "devtmpfs", "devpts") or not os.access(path, os.X_OK):
            return None
        with contextlib.suppress(OSError):
            if may_overlay:
                return self._overlay(path, target)
        if path in self._used and kind not in _FOLDER_HAS_NO_SOCKETS and os.access(path, os.W_OK):
            raise RuntimeError(f"{path} cannot be overlaid")
        self.may_show_sockets |= kind not in _FOLDER_HAS_NO_SOCKETS
        return _bind_read_only(path, target)

    def _overlay(self, path: str, target: str) -> None:
        layer = os.path.join(self._layers, str(next(self._numbers)))
        for folder in ("upper", "work"):
            os.makedirs(os.path.join(layer, folder))
        # The kernel cannot copy up a folder whose owner or group has no id in our user namespace, so we make those.
        for folder in self._prepared:
            if folder.startswith(path + "/") and os.path.isdir(folder):
                os.makedirs(f"{layer}/upper{folder[len(path) :]}", exist_ok=True)
        # Descriptors stand for the paths, in which a comma or colon would be misread.
        folders = [os.open(folder, os.O_PATH) for folder in (path, f"{layer}/upper", f"{layer}/work")]
        try:
            options = "userxattr,lowerdir=/proc/self/fd/{},upperdir=/proc/self/fd/{},workdir=/proc/self/fd/{}"
            _mount("overlay", target, options.format(*folders))
        finally:
            for descriptor in folders:
                os.close(descriptor)

    def add_kernel_folders(self) -> None:
        """/proc and /sys, read-only, and a /dev with no GPU or disk in it."""
        _mount("proc", f"{self.root}/proc", flags=_READ_ONLY | _NO_SUID | _NO_DEVICES | _NO_EXEC)
        for folder in ("sys", "dev"):
            os.mkdir(f"{self.root}/{folder}")
        _bind_read_only("/sys", f"{self.root}/sys")
        for name in HARMLESS_DEVICES:
            _bind_read_only(f"/dev/{name}", f"{self.root}/dev/{name}")
        links = {"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"}
        for name, number in links.items():
            os.symlink(f"/proc/self/fd{number}", f"{self.root}/dev/{name}")
        self.mirror("/dev/shm")
        os.makedirs(f"{self.root}/dev/shm", exist_ok=True)


def _unmapped(tops: Sequence[str]) -> Iterator[str]:
    """What is writable within three levels of these folders, but whose owner or group has no id in this namespace."""
    level, seen = list(tops), 0
    for _ in range(3):
        parents, level = level, []
        for parent in parents:
            with contextlib.suppress(OSError), os.scandir(parent) as entries:
                for entry in islice(entries, _MOST_SEEN_A_FOLDER):
                    status, seen = entry.stat(follow_symlinks=False), seen + 1
                    if stat.S_ISDIR(status.st_mode) and not entry.name.startswith("."):
                        level.append(entry.path)
                    if _UNMAPPED_ID in (status.st_uid, status.st_gid) and os.access(entry.path, os.W_OK):
                        yield entry.path
            if seen > _MOST_SEEN:
                return
