"""System call filters, for what namespaces and Landlock leave open.

https://github.com/torvalds/linux/blob/v6.17/Documentation/userspace-api/seccomp_filter.rst
"""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import socket
import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gpuprobe.estimator.trace.command.sandbox import linux

_LOAD, _AND, _JUMP_IF_EQUAL, _JUMP_IF_AT_LEAST, _RETURN = 0x20, 0x54, 0x15, 0x35, 0x06
_ALLOW, _ERRNO, _MODE_FILTER = 0x7FFF0000, 0x00050000, 2
# Offsets in `struct seccomp_data`.
_NUMBER, _ARCHITECTURE, _ARGUMENTS = 0, 4, 16
_AUDIT_ARCHITECTURES = dict(zip(linux.MACHINES, (0xC000003E, 0xC00000B7), strict=True))
_FIRST_X32_CALL = 0x40000000
_SOCKET_TYPE, _MSG_FASTOPEN, _F_SETOWN, _F_SETOWN_EX = 0xF, 0x20000000, 8, 15
# The ioctl families that change a file through a descriptor that is open only for reading: flags, attributes, Btrfs.
_IOCTL_WRITES, _IOCTL_FAMILY, _FILE_IOCTLS = 1 << 30, 0xFF00, (ord("f"), ord("X"), 0x94)
_SUCCEED = 0


class Argument(NamedTuple):
    """A test of the low 32 bits of one argument."""

    position: int
    value: int
    equal: bool = True
    mask: int = 0xFFFFFFFF


class Rule(NamedTuple):
    """The named calls are not made when all the conditions hold. They fail with `error`, or succeed if it is 0."""

    calls: str
    error: int
    conditions: tuple[Argument, ...] = ()


def _none_of(position: int, *values: int) -> tuple[Argument, ...]:
    return tuple(Argument(position, value, equal=False) for value in values)


def common_rules(*, unix_sockets: bool) -> Iterator[Rule]:
    """No namespace holds the keyring or a virtual machine's sockets, and io_uring's work would pass every filter."""
    yield Rule("io_uring_setup add_key keyctl request_key", errno.ENOSYS)
    families = (socket.AF_INET, socket.AF_INET6, socket.AF_NETLINK, *([socket.AF_UNIX] if unix_sockets else []))
    yield Rule("socket", errno.EAFNOSUPPORT, _none_of(0, *families))
    if not unix_sockets:  # One of a datagram pair can still send to any address.
        yield Rule("socketpair", errno.EACCES, (Argument(1, socket.SOCK_DGRAM, mask=_SOCKET_TYPE),))


def no_network() -> Iterator[Rule]:
    """Scripts bind a stream socket to find a free port, so one can be made. It can neither connect nor listen."""
    is_not_stream = Argument(1, socket.SOCK_STREAM, equal=False, mask=_SOCKET_TYPE)
    yield Rule("socket", errno.EACCES, (*_none_of(0, socket.AF_NETLINK), is_not_stream))
    yield Rule("socket", errno.EACCES, _none_of(2, 0, socket.IPPROTO_TCP))
    yield Rule("connect", errno.ENETUNREACH)
    yield Rule("listen", _SUCCEED)
    for calls, position in (("sendto sendmmsg", 3), ("sendmsg", 2)):
        yield Rule(calls, errno.ENETUNREACH, (Argument(position, _MSG_FASTOPEN, mask=_MSG_FASTOPEN),))


def beside_landlock() -> Iterator[Rule]:
    """Landlock does not cover a file's attributes, System V objects, or another process's limits and scheduling."""
    yield Rule(
        "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat", _SUCCEED
    )
    yield Rule("setxattr lsetxattr fsetxattr setxattrat removexattr lremovexattr fremovexattr", errno.ENOTSUP)
    yield Rule("removexattrat file_setattr", errno.ENOTSUP)
    for family in _FILE_IOCTLS:
        yield Rule(
            "ioctl", errno.ENOTTY, (Argument(1, _IOCTL_WRITES | family << 8, mask=_IOCTL_WRITES | _IOCTL_FAMILY),)
        )
    yield Rule("shmget shmat shmctl semget semop semctl semtimedop msgget msgsnd msgrcv msgctl", errno.ENOSYS)
    yield Rule("mq_open mq_unlink", errno.ENOSYS)
    yield Rule("setpriority ioprio_set sched_setscheduler sched_setparam sched_setattr", _SUCCEED)
    yield Rule("sched_setaffinity", _SUCCEED, _none_of(0, 0))
    yield Rule("prlimit64", errno.EPERM, _none_of(0, 0, os.getpid()))


def no_truncation() -> Iterator[Rule]:
    """Landlock before Linux 6.2 lets a file be truncated by name, or by opening it to read."""
    yield Rule("truncate", errno.EACCES)
    yield Rule("openat2", errno.ENOSYS)
    for calls, position in (("open", 1), ("openat", 2)):
        yield Rule(calls, errno.EACCES, (Argument(position, os.O_TRUNC, mask=os.O_TRUNC | os.O_ACCMODE),))


def no_signals() -> Iterator[Rule]:
    """Landlock before Linux 6.12 does not confine signals. A filter can tell only this process from the others."""
    others = _none_of(0, os.getpid())
    yield Rule("kill", errno.ESRCH, (*others, *_none_of(1, 0)))
    yield Rule("tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", errno.ESRCH, others)
    yield Rule("pidfd_send_signal", errno.ESRCH)
    for command in (_F_SETOWN, _F_SETOWN_EX):
        yield Rule("fcntl", errno.EPERM, (Argument(1, command),))


def install(rules: Iterable[Rule]) -> None:
    """Filter this process and all that it starts. It must have given up new privileges."""
    body = [
        step
        for rule in rules
        for number in map(linux.number, rule.calls.split())
        if number is not None
        for step in _steps(number, rule)
    ]
    # A 32-bit program has other numbers, and so is not run.
    program = [
        (_LOAD, 0, 0, _ARCHITECTURE),
        (_JUMP_IF_EQUAL, 0, 2, _AUDIT_ARCHITECTURES[platform.machine()]),
        (_LOAD, 0, 0, _NUMBER),
        (_JUMP_IF_AT_LEAST, 0, 1, _FIRST_X32_CALL),
        (_RETURN, 0, 0, _ERRNO | errno.ENOSYS),
        *body,
        (_RETURN, 0, 0, _ALLOW),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in program))
    linux.prctl(linux.PR_SET_SECCOMP, _MODE_FILTER, struct.pack("HP", len(program), ctypes.addressof(code)))


def _steps(number: int, rule: Rule) -> list[tuple[int, int, int, int]]:
    """Instructions as (operation, jump if true, jump if false, value). A failed test jumps past the last one."""
    steps = [(_RETURN, 0, 0, _ERRNO | rule.error)]
    for test in rule.conditions:
        jumps = (0, len(steps)) if test.equal else (len(steps), 0)
        load = (_LOAD, 0, 0, _ARGUMENTS + 8 * test.position)
        steps = [load, (_AND, 0, 0, test.mask), (_JUMP_IF_EQUAL, *jumps, test.value), *steps]
    return [(_LOAD, 0, 0, _NUMBER), (_JUMP_IF_EQUAL, 0, len(steps), number), *steps]
