"""Every metric, and how it is read from a snapshot. A value that is unknown has no series."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from operator import attrgetter
from typing import Any, Literal, NamedTuple, get_args

from gpuprobe import __version__
from gpuprobe.snapshot import ComputeMode, Device, Snapshot
from gpuprobe.text import printable

# A series's label values, in the order of its metric's `labels`. An empty one is left out.
Key = tuple[str, ...]
Series = dict[Key, float]
Kind = Literal["gauge", "counter", "unknown"]

OF_DEVICE = ("uuid", "gpu")
_COMPUTE_MODES = get_args(ComputeMode)


class Metric(NamedTuple):
    name: str
    help: str
    labels: tuple[str, ...]
    read: Callable[[PageData], Series]
    kind: Kind = "gauge"


class PageData:
    """What one page of metrics is read from."""

    def __init__(self, snapshot: Snapshot, verdicts: Mapping[str, int]) -> None:
        self.snapshot = snapshot
        self.verdicts = verdicts
        self.devices = [((label(device.uuid), str(device.index)), device) for device in snapshot.devices]


def label(text: str | None) -> str:
    return printable(text) if text else ""


def _device(name: str, help: str, value: str | Callable[[Device], Any], kind: Kind = "gauge") -> Metric:
    """One series a device: a field of it, or a function of it."""
    get = attrgetter(value) if isinstance(value, str) else value

    def read(data: PageData) -> Series:
        return {key: found for key, device in data.devices if (found := get(device)) is not None}

    return Metric(f"gpuprobe_{name}", help, OF_DEVICE, read, kind)


def _device_by(
    name: str, help: str, by: str, values: Callable[[Device], Mapping[str, float]], kind: Kind = "gauge"
) -> Metric:
    """Several series a device, told apart by the label `by`."""

    def read(data: PageData) -> Series:
        return {(*key, each): value for key, device in data.devices for each, value in values(device).items()}

    return Metric(f"gpuprobe_{name}", help, (*OF_DEVICE, by), read, kind)


def _limit(field: str, help: str) -> Metric:
    def read(data: PageData) -> Series:
        return {
            (*key, runtime): value
            for key, device in data.devices
            for runtime, limits in device.limits.items()
            if (value := getattr(limits, field)) is not None
        }

    return Metric(f"gpuprobe_{field}", help, (*OF_DEVICE, "runtime"), read)


def _backend(name: str, help: str, value: Callable[[Any], float | None]) -> Metric:
    def read(data: PageData) -> Series:
        present = (backend for backend in data.snapshot.backends if backend.state in ("up", "down"))
        return {(label(backend.name),): found for backend in present if (found := value(backend)) is not None}

    return Metric(f"gpuprobe_backend_{name}", help, ("backend",), read)


def _host_memory(field: str, help: str) -> Metric:
    def read(data: PageData) -> Series:
        size = getattr(data.snapshot.host_memory, field, None)
        return {} if size is None else {(): size}

    return Metric(f"gpuprobe_host_memory_{field}", help, (), read)


_DESCRIBED_BY = (
    "name",
    "vendor",
    "type",
    "pci_bus_id",
    "driver_version",
    "architecture",
    "parent_uuid",
    "memory_group",
)
_description = attrgetter(*_DESCRIBED_BY)


def _device_info(data: PageData) -> Series:
    return {
        (*key, *map(label, _description(device)), "true" if device.unified_memory else ""): 1
        for key, device in data.devices
    }


def _work_item_sizes(data: PageData) -> Series:
    return {
        (*key, runtime, str(dimension)): size
        for key, device in data.devices
        for runtime, limits in device.limits.items()
        for dimension, size in enumerate(limits.max_work_item_sizes or ())
    }


def _compute_mode(device: Device) -> dict[str, float]:
    return {mode: mode == device.compute_mode for mode in _COMPUTE_MODES} if device.compute_mode else {}


def _leases(data: PageData) -> Series:
    leased = [lease.uuid for lease in data.snapshot.leases]
    return {key: leased.count(device.uuid) for key, device in data.devices if device.leased_bytes is not None}


_OWNER = ("user", "container", "pod", "slurm_job")
_owner = attrgetter(*_OWNER)


def _owner_memory(data: PageData) -> Series:
    series: Series = {}
    for key, device in data.devices:
        sizes: defaultdict[tuple[str | None, ...], list[Any]] = defaultdict(list)
        for process in device.processes or ():
            sizes[_owner(process)].append(process.used_bytes)
        for tenant, held in sizes.items():
            # A sum that left a process out would look complete.
            if None not in held:
                series[key + tuple(map(label, tenant))] = sum(held)
    return series


def _processes(data: PageData) -> Iterator[tuple[Key, float]]:
    for key, device in data.devices:
        for process in device.processes or ():
            if process.used_bytes is not None:
                yield (*key, str(process.pid), label(process.name), label(process.user)), process.used_bytes


def process_metrics(most: int) -> tuple[Metric, ...]:
    """Series for the `most` processes that hold the most memory."""
    return (
        Metric(
            "gpuprobe_process_memory_bytes",
            "Device memory that one process holds.",
            (*OF_DEVICE, "pid", "name", "user"),
            lambda data: dict(sorted(heapq.nlargest(most, _processes(data), key=lambda series: series[1]))),
        ),
        Metric(
            "gpuprobe_process_series_omitted",
            "Per-process series left out because of the cap.",
            (),
            lambda data: {(): max(0, sum(1 for _ in _processes(data)) - most)},
        ),
    )


METRICS = (
    Metric(
        "gpuprobe_host_info",
        "The host, and whether its readings are live or replayed.",
        ("host", "origin", "version"),
        lambda data: {(label(data.snapshot.host), data.snapshot.origin, __version__): 1},
    ),
    _host_memory("total_bytes", "The host's RAM."),
    _host_memory("available_bytes", "RAM that a job could take without swapping."),
    _backend("up", "Whether the backend answered its last poll in time.", lambda backend: backend.state == "up"),
    _backend("last_success_timestamp_seconds", "When the backend last answered.", attrgetter("last_success")),
    _backend("poll_duration_seconds", "How long the backend's last poll took.", attrgetter("poll_seconds")),
    Metric("gpuprobe_device_info", "What the device is.", (*OF_DEVICE, *_DESCRIBED_BY, "unified_memory"), _device_info),
    _device("device_up", "Whether the device answers.", "up"),
    _device("device_healthy", "Whether the device can take work.", "healthy"),
    _device_by("compute_mode", "1 for the compute mode in force, 0 for the others.", "mode", _compute_mode),
    _device("exclusive_taken", "Whether a device that allows one process has it, or is leased.", "exclusive_taken"),
    _device("memory_total_bytes", "Memory on the device.", "total_bytes"),
    _device("memory_free_bytes", "Memory that nothing holds.", "free_bytes"),
    _device("memory_used_bytes", "Memory that is allocated.", "used_bytes"),
    _device(
        "memory_reserved_bytes",
        "Memory that the driver keeps, and that CUDA leaves out of its total.",
        "reserved_bytes",
    ),
    _device("memory_leased_bytes", "Memory promised to running jobs.", "leased_bytes"),
    _device("memory_available_bytes", "Free memory, less what leases have yet to claim.", "available_bytes"),
    Metric("gpuprobe_leases", "Running jobs that hold a lease on the device.", OF_DEVICE, _leases),
    _limit("max_allocation_bytes", "The largest single allocation that the runtime allows."),
    _limit("max_work_group_size", "The most work-items in one work-group."),
    Metric(
        "gpuprobe_max_work_item_size",
        "The most work-items along one dimension of a work-group.",
        (*OF_DEVICE, "runtime", "dimension"),
        _work_item_sizes,
    ),
    _limit("local_memory_bytes", "Local (shared) memory for one work-group."),
    _limit("uniform_work_groups", "Whether a global size must be a multiple of the local size."),
    _device("utilization_ratio", "The share of recent time in which a kernel ran.", "utilization_ratio"),
    _device(
        "memory_utilization_ratio",
        "The share of recent time in which memory was read or written.",
        "memory_utilization_ratio",
    ),
    _device("temperature_celsius", "The temperature of the chip.", "temperature_celsius"),
    _device("power_watts", "Power draw.", "power_watts"),
    _device("power_limit_watts", "The power cap in force.", "power_limit_watts"),
    _device("energy_joules_total", "Energy used since the driver loaded.", "energy_joules", "counter"),
    _device_by("clock_hertz", "A clock's frequency.", "clock", attrgetter("clocks_hertz")),
    _device_by("throttle_active", "Whether this reason holds the clocks down.", "reason", attrgetter("throttle")),
    _device_by("ecc_errors_total", "Memory errors that ECC found.", "type", attrgetter("ecc_errors"), "counter"),
    _device_by("xid_errors_total", "XID errors since watching began.", "xid", attrgetter("xid_errors"), "counter"),
    _device(
        "processes",
        "Processes that use the device.",
        lambda device: None if device.processes is None else len(device.processes),
    ),
    Metric(
        "gpuprobe_tenant_memory_bytes",
        "Device memory that one tenant's processes hold.",
        (*OF_DEVICE, *_OWNER),
        _owner_memory,
    ),
    Metric(
        "gpuprobe_preflight_total",
        "Verdicts that the API has given.",
        ("verdict",),
        lambda data: {(verdict,): count for verdict, count in data.verdicts.items()},
        "counter",
    ),
)
