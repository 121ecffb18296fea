"""Readings that cannot be true, turned into unknowns. Drivers give sentinels, and files get edited."""

from __future__ import annotations

from typing import Any

from msgspec.structs import replace

from gpuprobe.snapshot import Device, Limits, Process
from gpuprobe.units import LARGEST_SIZE

# Each bound is far above any real part, and below the all-ones values that drivers give for "no reading".
_RANGES = (
    ("total_bytes", 1, LARGEST_SIZE),
    ("utilization_ratio", 0, 1),
    ("memory_utilization_ratio", 0, 1),
    ("encoder_utilization_ratio", 0, 1),
    ("decoder_utilization_ratio", 0, 1),
    ("card_share", 0, 1),
    ("temperature_celsius", -100, 200),
    ("memory_temperature_celsius", -100, 200),
    ("pcie_link_width", 1, 32),
    ("pcie_max_link_width", 1, 32),
    ("pcie_generation", 1, 16),
    ("pcie_replays", 0, 2**32 - 17),
    ("power_watts", 0, 4000),
    ("power_limit_watts", 1, 4000),
    ("energy_joules", 0, 1e13),
    ("leased_bytes", 0, LARGEST_SIZE),
    ("unclaimed_bytes", 0, LARGEST_SIZE),
)
_COUNTS = (
    ("clocks_hertz", 50 * 10**9),
    ("ecc_errors", 2**31 - 17),
    ("xid_errors", 2**53),
    ("xid_times", 2**35),
    ("activity_ratio", 1),
    ("remapped_rows", 2**31 - 17),
    ("pcie_bytes_per_second", 10**12),
    ("interconnect_links", 1024),
    ("interconnect_errors", 2**53),
    ("interconnect_bytes", 2**63),
    ("interconnect_bytes_per_second", 10**14),
)
_LARGEST_GROUP = 2**24


def validated(device: Device) -> Device:
    changes: dict[str, Any] = {}
    for field, least, most in _RANGES:
        if (value := getattr(device, field)) is not None and not least <= value <= most:
            changes[field] = None
    for field, most in _COUNTS:
        counts = getattr(device, field)
        if counts and not all(0 <= count <= most for count in counts.values()):
            changes[field] = {key: count for key, count in counts.items() if 0 <= count <= most}

    room = device.total_bytes or LARGEST_SIZE
    if "total_bytes" in changes or not (
        0 <= (device.free_bytes or 0) <= room and 0 <= (device.used_bytes or 0) <= room
    ):
        problem = "its memory figures are impossible"
        changes |= {"free_bytes": None, "used_bytes": None, "problems": (*device.problems, problem)}
    if not 0 <= (device.reserved_bytes or 0) < room:
        changes["reserved_bytes"] = None
    most = min(room, LARGEST_SIZE)
    if device.processes:
        changes["processes"] = tuple(_validated_process(process, most) for process in device.processes)
    if device.limits:
        changes["limits"] = {runtime: _validated_limits(limits) for runtime, limits in device.limits.items()}
    return replace(device, **changes) if changes else device


def _validated_process(process: Process, most_bytes: int) -> Process:
    if not 0 <= (process.used_bytes or 0) <= most_bytes:
        process = replace(process, used_bytes=None)
    return process if 0 <= (process.utilization_ratio or 0) <= 1 else replace(process, utilization_ratio=None)


def _validated_limits(limits: Limits) -> Limits:
    sizes = limits.max_work_item_sizes
    return replace(
        limits,
        max_allocation_bytes=_within(limits.max_allocation_bytes, 1, LARGEST_SIZE),
        max_work_group_size=_within(limits.max_work_group_size, 1, _LARGEST_GROUP),
        max_work_item_sizes=sizes if sizes and min(sizes) > 0 and max(sizes) <= _LARGEST_GROUP else None,
        local_memory_bytes=_within(limits.local_memory_bytes, 0, LARGEST_SIZE),
    )


def _within(value: int | None, least: int, most: int) -> int | None:
    return value if value is not None and least <= value <= most else None
