"""dcgm-exporter's default names, labels and units, for the figures that we have."""

from __future__ import annotations

from collections.abc import Callable

from gpuprobe.serve.metrics import Key, Kind, Metric, PageData, Series, label
from gpuprobe.snapshot import Device
from gpuprobe.units import MIB

_LABELS = ("gpu", "UUID", "pci_bus_id", "device", "modelName", "Hostname", "DCGM_FI_DRIVER_VERSION")


def _key(device: Device, host: str) -> Key:
    domain, colon, rest = label(device.pci_bus_id).upper().partition(":")
    return (
        str(device.index),
        label(device.uuid),
        f"{domain:0>8}:{rest}" if colon else "",
        f"{label(device.vendor)}{device.index}",
        label(device.name),
        label(host),
        label(device.driver_version),
    )


class _Keys:
    """The labels of each GPU, worked out once a page for all the metrics."""

    def __init__(self) -> None:
        self._data: PageData | None = None
        self._gpus: list[tuple[Key, Device]] = []

    def of(self, data: PageData) -> list[tuple[Key, Device]]:
        if data is not self._data:
            snapshot = data.snapshot
            self._gpus = [(_key(device, snapshot.host), device) for device in snapshot.devices if device.type == "gpu"]
            self._data = data
        return self._gpus


def _whole(value: float | None, factor: float) -> int | None:
    return None if value is None else round(value * factor)


def _mebibytes(size: int | None) -> int | None:
    return None if size is None else size // MIB


def _reserved(device: Device) -> int | None:
    if device.total_bytes is None or device.free_bytes is None or device.used_bytes is None:
        return None
    return max(0, device.total_bytes - device.free_bytes - device.used_bytes) // MIB


def _core_clock(device: Device) -> int | None:
    """AMD cards have one clock for what NVIDIA's split into graphics and SM."""
    return _whole(device.clocks_hertz.get("sm", device.clocks_hertz.get("graphics")), 1e-6)


def dcgm_metrics() -> tuple[Metric, ...]:
    keys = _Keys()

    def field(name: str, help: str, value: Callable[[Device], float | None], kind: Kind = "gauge") -> Metric:
        def read(data: PageData) -> Series:
            return {key: found for key, device in keys.of(data) if (found := value(device)) is not None}

        return Metric(f"DCGM_FI_DEV_{name}", help, _LABELS, read, kind)

    return (
        field("SM_CLOCK", "The core clock, in MHz.", _core_clock),
        field("MEM_CLOCK", "The memory clock, in MHz.", lambda gpu: _whole(gpu.clocks_hertz.get("memory"), 1e-6)),
        field("GPU_TEMP", "The temperature of the chip, in Celsius.", lambda gpu: _whole(gpu.temperature_celsius, 1)),
        field("POWER_USAGE", "Power draw, in watts.", lambda gpu: gpu.power_watts),
        # OpenMetrics allows no counter whose name lacks _total.
        field(
            "TOTAL_ENERGY_CONSUMPTION",
            "Energy used since the driver loaded, in millijoules.",
            lambda gpu: _whole(gpu.energy_joules, 1000),
            "unknown",
        ),
        field(
            "GPU_UTIL", "Recent time in which a kernel ran, in percent.", lambda gpu: _whole(gpu.utilization_ratio, 100)
        ),
        field(
            "MEM_COPY_UTIL",
            "Recent time in which memory was read or written, in percent.",
            lambda gpu: _whole(gpu.memory_utilization_ratio, 100),
        ),
        field("XID_ERRORS", "The code of the last XID error.", lambda gpu: gpu.last_xid),
        field("FB_FREE", "Free memory, in MiB.", lambda gpu: _mebibytes(gpu.free_bytes)),
        field("FB_USED", "Allocated memory, in MiB.", lambda gpu: _mebibytes(gpu.used_bytes)),
        field("FB_RESERVED", "Memory that is neither free nor counted as allocated, in MiB.", _reserved),
    )
