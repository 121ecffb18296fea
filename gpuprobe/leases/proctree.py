"""Who a process is and whom it descends from, read from /proc. A PID alone is never trusted, since PIDs are reused."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable
from typing import NamedTuple

from msgspec import Struct

# The kernel gives the first PID namespace, whose PIDs GPU drivers report, this fixed number.
_HOST_NAMESPACE = 0xEFFFFFFC
# Ends a walk that a reused PID has bent into a loop.
_DEEPEST_TREE = 256


class PidSpace(Struct, frozen=True):
    """Where a PID has meaning: one PID namespace during one boot."""

    boot_id: str
    namespace: int


class Identity(NamedTuple):
    pid: int
    start_ticks: int


class _Status(NamedTuple):
    identity: Identity
    parent: int
    ended: bool
    stopped: bool


def own_pid_space() -> PidSpace | None:
    """None when /proc is missing, or belongs to another namespace than ours."""
    try:
        if os.readlink("/proc/self") != str(os.getpid()):
            return None
        with open("/proc/sys/kernel/random/boot_id") as file:
            return PidSpace(file.read().strip(), os.stat("/proc/self/ns/pid").st_ino)
    except OSError:
        return None


def _status(pid: int) -> _Status | None:
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            # The name, in brackets, may itself hold brackets and spaces.
            fields = file.read().rpartition(b")")[2].split()
        state, parent, threads, start_ticks = fields[0], int(fields[1]), int(fields[17]), int(fields[19])
    except (OSError, IndexError, ValueError):
        return None
    return _Status(Identity(pid, start_ticks), parent, ended=state in b"ZX" and threads <= 1, stopped=state == b"T")


def identity_of(pid: int) -> Identity | None:
    status = _status(pid)
    return status.identity if status else None


def is_stopped(pid: int) -> bool:
    status = _status(pid)
    return status is not None and status.stopped


def is_running(identity: Identity) -> bool:
    status = _status(identity.pid)
    return status is not None and status.identity == identity and not status.ended


def descends_from(pid: int, ancestors: Collection[Identity]) -> bool:
    """Whether the process is one of `ancestors`, or below one."""
    for _ in range(_DEEPEST_TREE):
        if (status := _status(pid)) is None:
            break
        if status.identity in ancestors:
            return True
        pid = status.parent
    return False


def descendants(ancestor: Identity) -> list[Identity]:
    """The running processes below this one."""
    statuses = filter(None, (_status(int(name)) for name in os.listdir("/proc") if name.isdigit()))
    running = (status.identity for status in statuses if not status.ended and status.identity != ancestor)
    return [identity for identity in running if descends_from(identity.pid, [ancestor])]


def are_our_pids(pids: Iterable[int], space: PidSpace) -> bool:
    """Whether a driver's PIDs name our processes. In a container they may be the host's, and match ours by chance."""
    return space.namespace == _HOST_NAMESPACE or all(_status(pid) for pid in pids if pid)
