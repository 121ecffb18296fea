"""The metrics of the daemon, its devices and their cards. Their help texts are also the reference in the docs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, get_args

from gpuprobe import __version__
from gpuprobe.backends.registry import CONDITIONS
from gpuprobe.serve.metric import OF_DEVICE, Metric, PageData, Series, label
from gpuprobe.serve.tenant_metrics import TENANT_METRICS
from gpuprobe.snapshot import ComputeMode, Device

_COMPUTE_MODES = get_args(ComputeMode)
_CARD_LABELS = ("name", "vendor", "pci_bus_id", "driver_version", "architecture")
_DEVICE_LABELS = (*_CARD_LABELS, "type", "parent_uuid", "memory_group")


def _device(name: str, help: str, value: str | Callable[[Device], Any], *, cards: bool = False) -> Metric:
    """One series a device, and with `cards` one a divided card too: a field of it, or a function of it."""
    get = attrgetter(value) if isinstance(value, str) else value

    def read(data: PageData) -> Series:
        sources = data.devices + data.cards if cards else data.devices
        return {key: found for key, device in sources if (found := get(device)) is not None}

    return Metric(f"gpuprobe_{name}", help, OF_DEVICE, read)


def _sensor(name: str, help: str, field: str | None = None) -> Metric:
    return _device(name, help, field or name.removesuffix("_total"), cards=True)


def _by(by: str, name: str, help: str, values: str | Callable[[Device], Mapping[str, float]] | None = None) -> Metric:
    """Several series a device or divided card, told apart by the label `by`."""
    get = values if callable(values) else attrgetter(values or name.removesuffix("_total"))

    def read(data: PageData) -> Series:
        sources = data.devices + data.cards
        return {(*key, label(each)): value for key, device in sources for each, value in get(device).items()}

    return Metric(f"gpuprobe_{name}", help, (*OF_DEVICE, by), read)


def _interconnect(by: str, name: str, help: str) -> Metric:
    get = attrgetter(f"interconnect_{name.removesuffix('_total')}")

    def read(data: PageData) -> Series:
        return {
            (*key, label(device.interconnect), label(each)): value
            for key, device in data.devices + data.cards
            for each, value in get(device).items()
        }

    return Metric(f"gpuprobe_interconnect_{name}", help, (*OF_DEVICE, "kind", by), read)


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


def _device_info(data: PageData) -> Series:
    described = attrgetter(*_DEVICE_LABELS)
    return {
        (*key, *map(label, described(device)), "true" if device.unified_memory else ""): 1
        for key, device in data.devices
    }


def _card_info(data: PageData) -> Series:
    return {(*key, *map(label, attrgetter(*_CARD_LABELS)(card))): 1 for key, card in data.cards}


def _conditions(data: PageData) -> Series:
    return {
        (*key, name, CONDITIONS[name].level): active
        for key, device in data.devices
        for name, active in device.conditions.items()
        if name in CONDITIONS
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


# By the heading under which the docs list them.
SECTIONS = {
    "The daemon": (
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
        Metric(
            "gpuprobe_preflight_total",
            "Verdicts that the API has given.",
            ("verdict",),
            lambda data: {(verdict,): count for verdict, count in data.verdicts.items()},
        ),
    ),
    "Devices and their memory": (
        Metric(
            "gpuprobe_device_info", "What the device is.", (*OF_DEVICE, *_DEVICE_LABELS, "unified_memory"), _device_info
        ),
        Metric("gpuprobe_card_info", "What a divided card is.", (*OF_DEVICE, *_CARD_LABELS), _card_info),
        _device("device_up", "Whether the device answers. A lost card stays listed, at 0.", "up"),
        _device("device_healthy", "Whether the device can take work.", "healthy"),
        Metric(
            "gpuprobe_device_condition",
            "Whether this health condition holds.",
            (*OF_DEVICE, "condition", "level"),
            _conditions,
        ),
        _by("mode", "compute_mode", "1 for the compute mode in force, 0 for the others.", _compute_mode),
        _device("exclusive_taken", "Whether a device that allows one process has it, or is leased.", "exclusive_taken"),
        _device("memory_total_bytes", "Memory on the device.", "total_bytes"),
        _device("memory_free_bytes", "Memory that nothing holds.", "free_bytes"),
        _device("memory_used_bytes", "Memory that is allocated.", "used_bytes"),
        _device(
            "memory_reserved_bytes", "Memory that the driver keeps, which frameworks do not see.", "reserved_bytes"
        ),
        _device("memory_leased_bytes", "Memory promised to running jobs.", "leased_bytes"),
        _device("memory_available_bytes", "Free memory, less what leases have yet to claim.", "available_bytes"),
        Metric("gpuprobe_leases", "Running jobs that hold a lease on the device.", OF_DEVICE, _leases),
    ),
    "Limits": (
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
    ),
    "Sensors and errors": (
        _sensor("utilization_ratio", "The share of recent time in which a kernel ran."),
        _sensor("memory_utilization_ratio", "The share of recent time in which memory was read or written."),
        _sensor("encoder_utilization_ratio", "How busy the video encoder is."),
        _sensor("decoder_utilization_ratio", "How busy the video decoder is."),
        _by("unit", "activity_ratio", "GPM's profile of graphics, sm, sm_occupancy, tensor and memory."),
        _sensor("temperature_celsius", "The temperature of the chip."),
        _sensor("memory_temperature_celsius", "The temperature of its memory."),
        _sensor("power_watts", "Power draw."),
        _sensor("power_limit_watts", "The power cap in force."),
        _sensor("energy_joules_total", "Energy used since the driver loaded."),
        _by("clock", "clock_hertz", "The frequency of the graphics, sm or memory clock.", "clocks_hertz"),
        _by("reason", "throttle_active", "Whether this reason holds the clocks down.", "throttle"),
        _by("type", "ecc_errors_total", "Corrected and uncorrected errors that ECC found."),
        _by("cause", "remapped_rows_total", "Memory rows remapped for correctable and uncorrectable errors."),
        _by("xid", "xid_errors_total", "XID errors since watching began. A code's series starts at its first."),
        _by("xid", "xid_last_timestamp_seconds", "When this XID last occurred.", "xid_times"),
    ),
    "Links": (
        _sensor("pcie_link_width", "PCIe lanes in use."),
        _sensor("pcie_max_link_width", "The most lanes that the link can have."),
        _sensor("pcie_link_generation", "The PCIe generation in use, which falls when idle.", "pcie_generation"),
        _sensor("pcie_replays_total", "PCIe packets that had to be sent again."),
        _by("direction", "pcie_bytes_per_second", "PCIe throughput, on NVIDIA cards."),
        _interconnect("state", "links", "NVLink or XGMI links that are up, and down."),
        _interconnect("type", "errors_total", "Errors over all of those links."),
        _interconnect("direction", "bytes_total", "Data moved over all of those links."),
    ),
    "Who holds the memory": TENANT_METRICS,
}
METRICS = tuple(metric for section in SECTIONS.values() for metric in section)
