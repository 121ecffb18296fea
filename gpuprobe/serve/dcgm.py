"""dcgm-exporter's default names, labels and units.

https://github.com/NVIDIA/dcgm-exporter/blob/d5e5f510a1b6b393f39a43293ccd9dc985defc79/etc/default-counters.csv
"""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache

from gpuprobe.serve.metric import Key, Metric, PageData, Series, label
from gpuprobe.snapshot import Device
from gpuprobe.units import MIB

_CARD = ("gpu", "UUID", "pci_bus_id", "device", "modelName", "DCGM_FI_DRIVER_VERSION")
# dcgm-exporter renamed the first of these to the second.
LABELS = (*_CARD, "Hostname", "hostname", "GPU_I_PROFILE", "GPU_I_ID", "namespace", "pod", "container")


@lru_cache(maxsize=1)
def _entities(data: PageData) -> list[tuple[Key, Device]]:
    """The labels of each GPU, divided card and MIG GPU instance, worked out once a page."""
    snapshot, host = data.snapshot, label(data.snapshot.host)
    cards = {card.uuid: card for card in snapshot.cards}
    groups: dict[str, list[Device]] = {}
    for device in (*snapshot.cards, *snapshot.devices):
        if device.type == "gpu":
            groups.setdefault(device.memory_group or device.uuid, []).append(device)
    found = []
    for device, *others in groups.values():
        card, instance = device, ("", "")
        if device.gpu_instance is not None and device.parent_uuid in cards:
            profile = re.search(r"\dg\.\S+", device.name)
            card, instance = cards[device.parent_uuid], (label(profile and profile[0]), str(device.gpu_instance))
        found.append(((*_card_labels(card), host, host, *instance, *_pod_labels([device, *others])), device))
    return found


def _card_labels(card: Device) -> Key:
    domain, colon, rest = label(card.pci_bus_id).upper().partition(":")
    address, node = f"{domain:0>8}:{rest}" if colon else "", f"{label(card.vendor)}{card.index}"
    return str(card.index), label(card.uuid), address, node, label(card.name), label(card.driver_version)


def _pod_labels(devices: list[Device]) -> Key:
    """Those of the one pod that uses these devices. With several, the figures are no single pod's."""
    processes = [process for device in devices for process in device.processes or () if process.pod]
    if len({process.pod for process in processes}) != 1:
        return "", "", ""
    namespace, _, pod = label(processes[0].pod).rpartition("/")
    containers = {label(process.container_name) for process in processes}
    return namespace, pod, containers.pop() if len(containers) == 1 else ""


def _field(name: str, help: str, value: Callable[[Device], float | None], factor: float | None = None) -> Metric:
    """With a `factor`, the value is multiplied by it and rounded."""

    def read(data: PageData) -> Series:
        values = ((key, value(device)) for key, device in _entities(data))
        return {key: found if factor is None else round(found * factor) for key, found in values if found is not None}

    return Metric(f"DCGM_FI_{name}", help, LABELS, read)


def _mebibytes(size: int | None) -> int | None:
    return None if size is None else size // MIB


def _reserved(gpu: Device) -> int | None:
    """An older driver counts its reserve as used, and then gives 0."""
    if gpu.total_bytes is None or gpu.free_bytes is None or gpu.used_bytes is None or gpu.unified_memory:
        return None
    return max(0, gpu.total_bytes - gpu.free_bytes - gpu.used_bytes) // MIB


def _link_bandwidth(gpu: Device) -> float | None:
    return sum(gpu.interconnect_bytes_per_second.values()) if gpu.interconnect_bytes_per_second else None


def _xids(data: PageData) -> Series:
    return {(*key, str(gpu.active_xid)): gpu.active_xid for key, gpu in _entities(data) if gpu.active_xid is not None}


DCGM_METRICS = (
    # AMD cards have one clock for what NVIDIA's split into graphics and SM.
    _field(
        "DEV_SM_CLOCK",
        "The core clock, in MHz.",
        lambda gpu: gpu.clocks_hertz.get("sm", gpu.clocks_hertz.get("graphics")),
        1e-6,
    ),
    _field("DEV_MEM_CLOCK", "The memory clock, in MHz.", lambda gpu: gpu.clocks_hertz.get("memory"), 1e-6),
    _field("DEV_MEMORY_TEMP", "Memory temperature, in Celsius.", lambda gpu: gpu.memory_temperature_celsius, 1),
    _field("DEV_GPU_TEMP", "Chip temperature, in Celsius.", lambda gpu: gpu.temperature_celsius, 1),
    _field("DEV_POWER_USAGE", "Power draw, in watts.", lambda gpu: gpu.power_watts),
    _field("DEV_TOTAL_ENERGY_CONSUMPTION", "Energy used, in millijoules.", lambda gpu: gpu.energy_joules, 1000),
    _field("DEV_PCIE_REPLAY_COUNTER", "PCIe replays.", lambda gpu: gpu.pcie_replays),
    _field("DEV_GPU_UTIL", "Utilisation, in percent.", lambda gpu: gpu.utilization_ratio, 100),
    _field("DEV_MEM_COPY_UTIL", "Memory utilisation, in percent.", lambda gpu: gpu.memory_utilization_ratio, 100),
    _field("DEV_ENC_UTIL", "Encoder use, in percent.", lambda gpu: gpu.encoder_utilization_ratio, 100),
    _field("DEV_DEC_UTIL", "Decoder use, in percent.", lambda gpu: gpu.decoder_utilization_ratio, 100),
    Metric("DCGM_FI_DEV_XID_ERRORS", "The last XID, or 0 once the card has recovered.", (*LABELS, "err_code"), _xids),
    _field("DEV_FB_FREE", "Free memory, in MiB.", lambda gpu: _mebibytes(gpu.free_bytes)),
    _field("DEV_FB_USED", "Allocated memory, in MiB.", lambda gpu: _mebibytes(gpu.used_bytes)),
    _field("DEV_FB_RESERVED", "Reserved memory, in MiB.", _reserved),
    # DCGM divides its count of KiB by 1,000.
    _field("DEV_NVLINK_BANDWIDTH_TOTAL", "NVLink throughput both ways, in MB a second.", _link_bandwidth, 1 / 1024000),
    _field("DEV_VGPU_LICENSE_STATUS", "Whether a vGPU is licensed.", lambda gpu: gpu.vgpu_licensed),
    _field(
        "DEV_UNCORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for uncorrectable errors.",
        lambda gpu: gpu.remapped_rows.get("uncorrectable"),
    ),
    _field(
        "DEV_CORRECTABLE_REMAPPED_ROWS",
        "Rows remapped for correctable errors.",
        lambda gpu: gpu.remapped_rows.get("correctable"),
    ),
    _field(
        "DEV_ROW_REMAP_FAILURE",
        "Whether remapping has failed.",
        lambda gpu: gpu.conditions.get("row_remap_failed") if gpu.remapped_rows else None,
    ),
    # NVML's utilisation is the same share of time, and cards without GPM have it.
    _field(
        "PROF_GR_ENGINE_ACTIVE",
        "Graphics engine activity, from 0 to 1.",
        lambda gpu: gpu.activity_ratio.get("graphics", gpu.utilization_ratio),
    ),
    _field("PROF_SM_ACTIVE", "SM activity, from 0 to 1.", lambda gpu: gpu.activity_ratio.get("sm")),
    _field("PROF_SM_OCCUPANCY", "SM occupancy, from 0 to 1.", lambda gpu: gpu.activity_ratio.get("sm_occupancy")),
    _field(
        "PROF_PIPE_TENSOR_ACTIVE", "Tensor core activity, from 0 to 1.", lambda gpu: gpu.activity_ratio.get("tensor")
    ),
    _field("PROF_DRAM_ACTIVE", "Memory activity, from 0 to 1.", lambda gpu: gpu.activity_ratio.get("memory")),
    _field("PROF_PCIE_TX_BYTES", "PCIe bytes sent a second.", lambda gpu: gpu.pcie_bytes_per_second.get("transmit"), 1),
    _field(
        "PROF_PCIE_RX_BYTES", "PCIe bytes received a second.", lambda gpu: gpu.pcie_bytes_per_second.get("receive"), 1
    ),
)
