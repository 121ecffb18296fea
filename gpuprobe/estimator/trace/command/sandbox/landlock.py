"""Isolation without namespaces: Landlock allows writes in one folder only, and seccomp closes the rest.

https://github.com/torvalds/linux/blob/v6.17/Documentation/userspace-api/landlock.rst
"""

from __future__ import annotations

import contextlib
import os
import stat
import struct

from gpuprobe.estimator.trace.command.sandbox import linux, seccomp

_WRITE_FILE, _READ_FILE, _REFER, _TRUNCATE = 1 << 1, 1 << 2, 1 << 13, 1 << 14
# Removing files and folders, and making each kind of file.
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 13))
_SCOPE_SIGNAL = 1 << 1
_GET_VERSION, _PATH_BENEATH = 1, 1
# The first versions of Landlock's interface that have each of these.
_WITH_REFER, _WITH_TRUNCATE, _WITH_SCOPES = 2, 3, 6
HARMLESS_DEVICES = ("null", "zero", "full", "random", "urandom")


def version() -> int:
    return linux.call("landlock_create_ruleset", None, 0, _GET_VERSION)


def confine(writable: str, *, network: bool, abi: int) -> None:
    """Confine this process and all that it starts, using what version `abi` of Landlock has."""
    on_files = _READ_FILE | _WRITE_FILE | (_TRUNCATE if abi >= _WITH_TRUNCATE else 0)
    handled = on_files | _CHANGE_FOLDER | (_REFER if abi >= _WITH_REFER else 0)
    attributes = struct.pack("3Q", handled, 0, _SCOPE_SIGNAL if abi >= _WITH_SCOPES else 0)
    ruleset = linux.call("landlock_create_ruleset", attributes, len(attributes), 0)
    # All can be read but /dev, since a GPU can be used through a descriptor that is open only for reading.
    for path in (*(f"/{name}" for name in os.listdir("/") if name != "dev"), "/dev/shm"):
        _allow(ruleset, path, _READ_FILE)
    for name in HARMLESS_DEVICES:
        _allow(ruleset, f"/dev/{name}", on_files)
    _allow(ruleset, writable, handled)
    linux.drop_privileges()
    linux.call("landlock_restrict_self", ruleset, 0)
    os.close(ruleset)
    seccomp.install(
        [
            *seccomp.common_rules(unix_sockets=False),
            *seccomp.beside_landlock(),
            *(() if network else seccomp.no_network()),
            *(() if abi >= _WITH_TRUNCATE else seccomp.no_truncation()),
            *(() if abi >= _WITH_SCOPES else seccomp.no_signals()),
        ]
    )


def _allow(ruleset: int, path: str, rights: int) -> None:
    with contextlib.suppress(FileNotFoundError, PermissionError):
        descriptor = os.open(path, os.O_PATH | os.O_NOFOLLOW)
        if not stat.S_ISLNK(os.fstat(descriptor).st_mode):
            linux.call("landlock_add_rule", ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, descriptor), 0)
        os.close(descriptor)
