"""The series that a verdict needs, and how one daemon's share of them becomes devices and backends again."""

from __future__ import annotations

from functools import lru_cache
from typing import get_args

from gpuprobe.probe.health import with_conditions
from gpuprobe.snapshot import Backend, ComputeMode, Device, HostMemory, Limits, Runtime
from gpuprobe.units import LARGEST_SIZE

Labels = dict[str, str]
_Key = tuple[str, ...]

HOST_INFO = "gpuprobe_host_info"
DEVICE_INFO = "gpuprobe_device_info"
AVAILABLE = "gpuprobe_memory_available_bytes"
CONDITION = "gpuprobe_device_condition"
RESERVED = "gpuprobe_memory_reserved_bytes"
HOST_TOTAL, HOST_AVAILABLE = "gpuprobe_host_memory_total_bytes", "gpuprobe_host_memory_available_bytes"
MODE = "gpuprobe_compute_mode"
BACKEND_UP = "gpuprobe_backend_up"
LAST_SUCCESS = "gpuprobe_backend_last_success_timestamp_seconds"
# The query computes these, and gives them these names.
HOST_SCRAPED = "host_scraped"
AVAILABLE_SCRAPED = "available_scraped"
ADVANCING = "backend_advancing"
DOWN = "target_down"

# A device's limits also say which runtimes it has, so every job needs some of them.
_JOB_LIMITS = ("gpuprobe_max_allocation_bytes", "gpuprobe_max_work_group_size")
# These would nearly double the reply, and only a job with `kernels` needs them.
KERNEL_LIMITS = ("gpuprobe_max_work_item_size", "gpuprobe_local_memory_bytes", "gpuprobe_uniform_work_groups")
FOR_EVERY_JOB = (
    HOST_INFO,
    HOST_TOTAL,
    HOST_AVAILABLE,
    BACKEND_UP,
    LAST_SUCCESS,
    DEVICE_INFO,
    "gpuprobe_device_up",
    "gpuprobe_device_healthy",
    "gpuprobe_exclusive_taken",
    "gpuprobe_memory_total_bytes",
    "gpuprobe_memory_free_bytes",
    "gpuprobe_memory_leased_bytes",
    RESERVED,
    AVAILABLE,
    *_JOB_LIMITS,
)
OF_THE_HOST = frozenset(
    {HOST_INFO, HOST_TOTAL, HOST_AVAILABLE, BACKEND_UP, LAST_SUCCESS, HOST_SCRAPED, ADVANCING, DOWN}
)
_DESCRIBED_BY = (
    "gpu",
    "name",
    "vendor",
    "type",
    "pci_bus_id",
    "driver_version",
    "architecture",
    "parent_uuid",
    "memory_group",
    "unified_memory",
)
OWN_LABELS = frozenset({"__name__", "uuid", "backend", "mode", "condition", "runtime", "dimension", *_DESCRIBED_BY})
_LIMITS = frozenset(_JOB_LIMITS + KERNEL_LIMITS)
_TOLD_APART_BY = {MODE: "mode", BACKEND_UP: "backend", LAST_SUCCESS: "backend", ADVANCING: "backend"}
_STRICTEST_FIRST: tuple[ComputeMode, ...] = ("prohibited", "exclusive_process", "default")
_RUNTIMES: tuple[Runtime, ...] = get_args(Runtime)


def own_label(labels: Labels, name: str) -> str:
    """The daemon's label. Where the target has one of that name too, Prometheus has renamed ours."""
    return labels.get("exported_" + name) or labels.get(name, "")


class Readings:
    """The values of one device's series, or of those of a host that belong to no device."""

    def __init__(self) -> None:
        self.values: dict[str | _Key, float] = {}
        self.limits: dict[_Key, float] = {}
        self.info: Labels = {}
        self.conditions: dict[str, bool] = {}

    def add(self, metric: str, labels: Labels, value: float) -> None:
        if not 0 <= value <= LARGEST_SIZE:
            return
        if metric in _LIMITS:
            # own_label, written out for the most numerous series.
            runtime = labels.get("exported_runtime") or labels.get("runtime", "")
            self.limits[metric, runtime, labels.get("exported_dimension") or labels.get("dimension", "")] = value
        elif metric in _TOLD_APART_BY:
            self.values[metric, own_label(labels, _TOLD_APART_BY[metric])] = value
        elif metric == CONDITION:
            self.conditions[own_label(labels, "condition")] = True
        elif metric == DEVICE_INFO:
            self.info = labels
        else:
            self.values[metric] = value

    def whole(self, key: str) -> int | None:
        value = self.values.get(key)
        return None if value is None else int(value)

    def flag(self, key: str | _Key) -> bool | None:
        value = self.values.get(key)
        return None if value is None else value == 1


def backends_from(readings: Readings) -> tuple[Backend, ...]:
    return tuple(
        Backend(
            name=key[1], state="up" if up == 1 else "down", last_success=readings.values.get((LAST_SUCCESS, key[1]))
        )
        for key, up in readings.values.items()
        if key[0] == BACKEND_UP
    )


def host_memory_from(readings: Readings) -> HostMemory | None:
    available = readings.whole(HOST_AVAILABLE)
    return None if available is None else HostMemory(available_bytes=available, total_bytes=readings.whole(HOST_TOTAL))


def device_from(uuid: str, readings: Readings, scraped: float) -> Device | None:
    """The device as of the scrape at `scraped`, or None when its series do not say what it is."""
    info = {name: own_label(readings.info, name) for name in _DESCRIBED_BY}
    if not (info["gpu"].isdecimal() and len(info["gpu"]) < 10):
        return None
    total, leased = readings.whole("gpuprobe_memory_total_bytes"), readings.whole("gpuprobe_memory_leased_bytes")
    free, available = readings.whole("gpuprobe_memory_free_bytes"), readings.whole(AVAILABLE)
    leases_unknown = free is not None and available is None
    # After Prometheus restarts, and behind federation, a series that has ended lingers for five minutes.
    current = readings.values.get(AVAILABLE_SCRAPED) == scraped
    if current and free is not None and available is not None and available <= free <= (total or free):
        unclaimed = free - available
    else:
        free, unclaimed = free if leases_unknown else None, None
    device = Device(
        uuid=uuid,
        index=int(info["gpu"]),
        name=info["name"],
        vendor=info["vendor"],
        type="gpu" if info["type"] == "gpu" else "cpu" if info["type"] == "cpu" else "accelerator",
        pci_bus_id=info["pci_bus_id"] or None,
        architecture=info["architecture"] or None,
        driver_version=info["driver_version"] or None,
        parent_uuid=info["parent_uuid"] or None,
        unified_memory=info["unified_memory"] == "true",
        total_bytes=total,
        free_bytes=free,
        reserved_bytes=readings.whole(RESERVED),
        memory_group=info["memory_group"] or None,
        leased_bytes=leased,
        unclaimed_bytes=unclaimed,
        lease_problem="its daemon cannot read them; its status page says why" if leases_unknown else None,
        up=readings.flag("gpuprobe_device_up") is True,
        healthy=readings.flag("gpuprobe_device_healthy"),
        compute_mode=next((mode for mode in _STRICTEST_FIRST if (MODE, mode) in readings.values), None),
        limits=dict(_limits_by_runtime(tuple(readings.limits.items()))),
        reported_taken=readings.flag("gpuprobe_exclusive_taken"),
    )
    return with_conditions(device, readings.conditions) if readings.conditions else device


@lru_cache(maxsize=256)  # A fleet has few kinds of card.
def _limits_by_runtime(series: tuple[tuple[_Key, float], ...]) -> dict[Runtime, Limits]:
    by_runtime: dict[Runtime, Limits] = {}
    for runtime in _RUNTIMES:
        own = [
            (metric.removeprefix("gpuprobe_"), axis, int(value))
            for (metric, of, axis), value in series
            if of == runtime
        ]
        values = {name: value for name, _, value in own}
        by_axis = {axis: value for name, axis, value in own if name == "max_work_item_size"}
        sizes = tuple(by_axis.get(str(axis), 0) for axis in range(len(by_axis)))
        uniform = values.get("uniform_work_groups")
        if own:
            by_runtime[runtime] = Limits(
                max_allocation_bytes=values.get("max_allocation_bytes"),
                max_work_group_size=values.get("max_work_group_size"),
                max_work_item_sizes=sizes if sizes and all(sizes) else None,
                local_memory_bytes=values.get("local_memory_bytes"),
                uniform_work_groups=None if uniform is None else uniform == 1,
                source="prometheus",
            )
    return by_runtime
