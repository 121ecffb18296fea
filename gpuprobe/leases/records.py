"""Memory that is promised to running jobs, and how much of it they have yet to allocate.

A lease file is one line of JSON, the `Terms`, and then a line `PID START_TICKS` for each root of the job's process
tree. It stands while its lock is held or one of those processes runs.
"""

from __future__ import annotations

import os
import pwd
from collections.abc import Iterable
from contextlib import suppress
from typing import Literal, NamedTuple

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.leases.folder import Entry, HeldFile, entries, lease_folder, remove
from gpuprobe.leases.proctree import (
    Identity,
    PidSpace,
    are_our_pids,
    descends_from,
    identity_of,
    is_running,
    own_pid_space,
)
from gpuprobe.snapshot import Device, Lease, Process, Snapshot
from gpuprobe.text import as_utf8
from gpuprobe.units import LARGEST_SIZE

LEASE = ".lease"
_MOST_ROOTS = 1024
_LONGEST_NAME = 200


class Terms(Struct, frozen=True, kw_only=True):
    version: Literal[1]
    name: str | None = None
    # Device UUID -> bytes.
    sizes: dict[str, int]
    pid_space: PidSpace | None = None

    def __post_init__(self) -> None:
        if not all(0 <= size <= LARGEST_SIZE for size in self.sizes.values()):
            raise ValueError("a size is out of range")


class Holding(NamedTuple):
    """One job's leases. `roots` is empty when its processes cannot be seen from here."""

    terms: Terms
    owner: int
    roots: tuple[Identity, ...] = ()


class UnreadableLeaseError(Exception):
    """Someone holds a lease, and we cannot tell on what."""


def take_lease(name: str | None, sizes: dict[str, int]) -> HeldFile:
    terms = Terms(version=1, name=name and as_utf8(name[:_LONGEST_NAME]), sizes=sizes, pid_space=own_pid_space())
    return HeldFile(LEASE, msgspec.json.encode(terms) + b"\n")


def add_root(lease: HeldFile) -> None:
    """Name the calling process as a root of the job. On a full disk the lock still keeps the lease standing."""
    add_roots(lease, filter(None, [identity_of(os.getpid())]))


def add_roots(lease: HeldFile, roots: Iterable[Identity]) -> None:
    with suppress(OSError):
        os.write(lease.descriptor, b"".join(b"%d %d\n" % root for root in roots))


def with_leases(snapshot: Snapshot, *, besides: HeldFile | None = None, queued: Iterable[Holding] = ()) -> Snapshot:
    """A live snapshot with the host's leases counted in.

    The snapshot must be the older of the two readings. What a job allocates after it is then still unclaimed, so
    those bytes are counted exactly once.
    """
    if snapshot.origin != "live":
        return snapshot
    try:
        files = [entry for entry in entries(LEASE) if besides is None or entry.path != besides.path]
        holdings = [*filter(None, map(_standing, files)), *queued]
    except OSError as error:
        return _in_doubt(snapshot, f"the leases in {lease_folder()} cannot be read: {error.strerror}")
    except UnreadableLeaseError as error:
        return _in_doubt(snapshot, str(error))
    leases = [
        _lease_on(device, each) for device in snapshot.devices for each in holdings if device.uuid in each.terms.sizes
    ]
    devices = []
    for device in snapshot.devices:
        sharing = sharing_memory(device, snapshot)
        leased = sum(lease.leased_bytes for lease in leases if lease.uuid == device.uuid)
        unclaimed = sum(lease.unclaimed_bytes for lease in leases if lease.uuid in sharing)
        devices.append(replace(device, leased_bytes=leased, unclaimed_bytes=unclaimed))
    return replace(snapshot, devices=tuple(devices), leases=tuple(leases))


def sharing_memory(device: Device, snapshot: Snapshot) -> set[str]:
    """The UUIDs of the devices that draw on this one's memory, its own included."""
    group = device.memory_group
    return {device.uuid, *(other.uuid for other in snapshot.devices if group and other.memory_group == group)}


def _in_doubt(snapshot: Snapshot, problem: str) -> Snapshot:
    return replace(snapshot, devices=tuple(replace(device, lease_problem=problem) for device in snapshot.devices))


def _standing(entry: Entry) -> Holding | None:
    """The holding in a file, unless its job is over."""
    head, *lines = entry.content.split(b"\n")
    try:
        terms = msgspec.json.decode(head, type=Terms)
        # The last line is empty, or is being written.
        roots = [Identity(*map(int, line.split())) for line in lines[:-1][:_MOST_ROOTS]]
    except (ValueError, TypeError, RecursionError, msgspec.DecodeError):
        if entry.held:
            raise UnreadableLeaseError(
                f"{_user_name(entry.owner)} holds the lease {entry.path}, which is private, damaged, "
                "or from a newer gpuprobe"
            ) from None
        return None
    visible = terms.pid_space is not None and terms.pid_space == own_pid_space()
    running = tuple(filter(is_running, dict.fromkeys(roots))) if visible else ()
    return Holding(terms, entry.owner, running) if entry.held or running else None


def traced_processes(device: Device, roots: tuple[Identity, ...]) -> list[Process] | None:
    """The device's processes in the trees under `roots`, or None when they or their sizes cannot be told."""
    if not roots or device.processes is None or (space := own_pid_space()) is None:
        return None
    if not are_our_pids((process.pid for process in device.processes), space):
        return None
    traced = [process for process in device.processes if descends_from(process.pid, roots)]
    return None if any(process.used_bytes is None for process in traced) else traced


def _lease_on(device: Device, holding: Holding) -> Lease:
    size = holding.terms.sizes[device.uuid]
    traced = sum(process.used_bytes or 0 for process in traced_processes(device, holding.roots) or ())
    claimed = max(0, traced - _not_yet_counted(device))
    return Lease(
        uuid=device.uuid,
        leased_bytes=size,
        unclaimed_bytes=max(0, size - claimed),
        pid=holding.roots[-1].pid if holding.roots else None,
        user=_user_name(holding.owner),
        name=holding.terms.name,
    )


def _not_yet_counted(device: Device) -> int:
    """Memory that shows on a process but is still in `free`, having been allocated between two calls to the driver."""
    if device.total_bytes is None or device.free_bytes is None:
        return 0
    held = sum(process.used_bytes or 0 for process in device.processes or ())
    return max(0, held - (device.total_bytes - device.free_bytes))


def _user_name(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def remove_ended_leases(owner: int) -> None:
    """Tidy up after one user's jobs that were killed along with everything that would have done so."""
    for entry in entries(LEASE):
        if entry.owner == owner and not entry.held and _standing(entry) is None:
            remove(entry.path)
