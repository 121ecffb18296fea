"""The system calls that Python's `os` lacks. Each raises OSError when it fails."""

from __future__ import annotations

import ctypes
import errno
import os
import platform
import struct

_libc = ctypes.CDLL(None, use_errno=True)

# Name -> number on x86-64 and on arm64, which lacks some old calls.
# https://github.com/torvalds/linux/blob/v6.17/arch/x86/entry/syscalls/syscall_64.tbl
# https://github.com/torvalds/linux/blob/v6.17/include/uapi/asm-generic/unistd.h
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "open": (2, None), "openat": (257, 56), "truncate": (76, 45), "ioctl": (16, 29), "fcntl": (72, 25),
    "socket": (41, 198), "socketpair": (53, 199), "connect": (42, 203), "listen": (50, 201), "sendto": (44, 206),
    "sendmsg": (46, 211), "sendmmsg": (307, 269), "kill": (62, 129), "tkill": (200, 130), "tgkill": (234, 131),
    "rt_sigqueueinfo": (129, 138), "rt_tgsigqueueinfo": (297, 240), "chmod": (90, None), "fchmod": (91, 52),
    "fchmodat": (268, 53), "chown": (92, None), "fchown": (93, 55), "lchown": (94, None), "fchownat": (260, 54),
    "utime": (132, None), "utimes": (235, None), "futimesat": (261, None), "utimensat": (280, 88), "setxattr": (188, 5),
    "lsetxattr": (189, 6), "fsetxattr": (190, 7), "removexattr": (197, 14), "lremovexattr": (198, 15),
    "fremovexattr": (199, 16), "shmget": (29, 194), "shmat": (30, 196), "shmctl": (31, 195), "semget": (64, 190),
    "semop": (65, 193), "semctl": (66, 191), "semtimedop": (220, 192), "msgget": (68, 186), "msgsnd": (69, 189),
    "msgrcv": (70, 188), "msgctl": (71, 187), "mq_open": (240, 180), "mq_unlink": (241, 181), "add_key": (248, 217),
    "keyctl": (250, 219), "request_key": (249, 218), "prlimit64": (302, 261), "setpriority": (141, 140),
    "sched_setaffinity": (203, 122), "sched_setscheduler": (144, 119), "sched_setparam": (142, 118),
    "sched_setattr": (314, 274), "ioprio_set": (251, 30), "pivot_root": (155, 41), "unshare": (272, 97),
}  # fmt: skip
# Calls since Linux 5.1 have one number everywhere.
_COMMON_NUMBERS = {
    "pidfd_send_signal": 424, "io_uring_setup": 425, "openat2": 437, "mount_setattr": 442,
    "landlock_create_ruleset": 444, "landlock_add_rule": 445, "landlock_restrict_self": 446, "fchmodat2": 452,
    "setxattrat": 463, "removexattrat": 466, "file_setattr": 469,
}  # fmt: skip
MACHINES = ("x86_64", "aarch64")

# https://github.com/torvalds/linux/blob/v6.17/include/uapi/linux/prctl.h
PR_SET_PDEATHSIG, PR_SET_SECCOMP, PR_SET_CHILD_SUBREAPER, PR_SET_NO_NEW_PRIVS = 1, 22, 36, 38
_CAPABILITY_VERSION_3 = 0x20080522
_CAP_DAC_OVERRIDE = 1


def number(name: str) -> int | None:
    """A system call's number here, or None when this architecture has no such call."""
    if platform.machine() not in MACHINES:
        raise OSError(errno.ENOSYS, f"{platform.machine()} is not supported")
    return _COMMON_NUMBERS.get(name) or _NUMBERS[name][MACHINES.index(platform.machine())]


def call(name: str, *arguments: int | str | bytes | None) -> int:
    """Call a function of the C library, or else the system call of that name."""
    is_raw = name in _COMMON_NUMBERS or name in _NUMBERS
    values = [
        ctypes.c_long(value) if isinstance(value, int) else os.fsencode(value) if isinstance(value, str) else value
        for value in ((number(name), *arguments) if is_raw else arguments)
    ]
    result: int = getattr(_libc, "syscall" if is_raw else name)(*values)
    if result < 0:
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
    return result


def prctl(option: int, first: int, second: bytes | None = None) -> None:
    call("prctl", option, first, second, 0, 0)


def drop_privileges() -> None:
    """Give up every capability for good. Root keeps only the one that lets it read other users' files."""
    prctl(PR_SET_NO_NEW_PRIVS, 1)
    header = struct.pack("Ii", _CAPABILITY_VERSION_3, 0)
    with open("/proc/self/status", "rb") as status:
        held = next(int(line.split()[1], 16) for line in status if line.startswith(b"CapPrm:"))
    kept = held & (1 << _CAP_DAC_OVERRIDE) if os.geteuid() == 0 else 0
    call("capset", header, struct.pack("6I", kept, kept, 0, 0, 0, 0))
