"""The readings that NVML gives for one handle, be it a card's or a MIG slice's."""

from __future__ import annotations

import re
import time

from gpuprobe.backends.base import listing, meminfo, read_text, scaled
from gpuprobe.backends.nvml_binding import ask, ask_either, error_code, field_values, nv, running

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading
    from gpuprobe.backends.process_owners import ProcessOwners

_COMPUTE_MODES = {0: "default", 1: "exclusive_process", 2: "prohibited", 3: "exclusive_process"}
# Being idle, and the clocks that an operator set, are not throttling.
_THROTTLE_BITS = {
    "sw_power_cap": 0x04,
    "hw_slowdown": 0x08,
    "sync_boost": 0x10,
    "sw_thermal": 0x20,
    "hw_thermal": 0x40,
    "hw_power_brake": 0x80,
}
_CLOCKS = {"graphics": nv.NVML_CLOCK_GRAPHICS, "sm": nv.NVML_CLOCK_SM, "memory": nv.NVML_CLOCK_MEM}
_THROTTLE_CALLS = ("nvmlDeviceGetCurrentClocksEventReasons", "nvmlDeviceGetCurrentClocksThrottleReasons")

_MEMORY_TEMPERATURE = 82
# The driver samples each process about once a second.
_UTILIZATION_SECONDS = 2

_INTEGRATED_ARCHITECTURES = ("sm_53", "sm_62", "sm_72", "sm_87", "sm_101", "sm_110", "sm_121")
_INTEGRATED_NAMES = r"\b(GB10|Jetson|Orin|Tegra|Thor|nvgpu)\b"
_NODES = "/sys/devices/system/node"


def memory(handle: object, identity: Reading, processes: list[Reading] | None, numa_node: int | None) -> Reading:
    # Version 1 counts the driver's reserve as used. Both agree on what is free.
    if (figures := ask(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)) is None:
        try:
            figures = nv.nvmlDeviceGetMemoryInfo(handle)
        except nv.NVMLError as error:
            if error_code(error) != nv.NVML_ERROR_NOT_SUPPORTED or not _is_integrated(identity):
                return {"problems": [f"NVML gives no memory figures for it: {error}"]}
            total, free = meminfo()
            sizes = [None] if processes is None else [process["used_bytes"] for process in processes]
            used = None if None in sizes else sum(filter(None, sizes))
            return {"total_bytes": total, "free_bytes": free, "used_bytes": used, "unified_memory": True}
    cached = 0 if numa_node is None else min(figures.used, _reclaimable_bytes(numa_node))
    return {
        "total_bytes": figures.total,
        "free_bytes": figures.free + cached,
        "used_bytes": figures.used - cached,
        "reserved_bytes": getattr(figures, "reserved", None),
    }


def _is_integrated(identity: Reading) -> bool:
    """A discrete card that withholds its figures must not be credited with the host's memory."""
    return bool(re.search(_INTEGRATED_NAMES, identity["name"])) or identity["architecture"] in _INTEGRATED_ARCHITECTURES


def own_numa_node(card: object) -> int | None:
    """The node that is this card's memory, on GH200 and GB200, where the kernel manages it. It has no CPU."""
    node: int | None = ask_either(("nvmlDeviceGetNumaNodeId",), card)
    return node if f"node{node}" in listing(_NODES) and not read_text(f"{_NODES}/node{node}/cpulist") else None


def _reclaimable_bytes(node: int) -> int:
    """The clean cached files on a NUMA node. NVML counts them as used, and the kernel drops them on demand."""
    lines = (line.split() for line in (read_text(f"{_NODES}/node{node}/meminfo") or "").split("\n"))
    sizes = {line[2].removesuffix(":"): int(line[3]) * 1024 for line in lines if len(line) == 5}
    files = sizes.get("Active(file)", 0) + sizes.get("Inactive(file)", 0)
    return max(0, files - sizes.get("Dirty", 0) - sizes.get("Writeback", 0))


def compute_mode(handle: object) -> str | None:
    return _COMPUTE_MODES.get(ask(nv.nvmlDeviceGetComputeMode, handle))


def processes(handle: object, owners: ProcessOwners, driver_version: str | None) -> list[Reading] | None:
    if (compute := running(handle, "Compute", driver_version)) is None:
        return None
    compute = (running(handle, "MPSCompute", driver_version) or {}) | compute
    found = [owners.process(pid, size) for pid, size in compute.items()]
    # One that both computes and draws is in two lists, with its whole size in each.
    drawing = (running(handle, "Graphics", driver_version) or {}).items()
    return found + [owners.process(pid, size) | {"graphics_only": True} for pid, size in drawing if pid not in compute]


def add_utilization(card: object, processes: list[Reading]) -> None:
    """Give each process its share of recent time in which its kernels ran, where the driver keeps that."""
    try:
        samples = nv.nvmlDeviceGetProcessUtilization(card, int((time.time() - _UTILIZATION_SECONDS) * 10**6))
    except nv.NVMLError as error:
        # The driver has no sample of an idle process. With none at all, pynvml may take success for an error.
        if error_code(error) not in (nv.NVML_ERROR_NOT_FOUND, nv.NVML_SUCCESS):
            return
        samples = []
    latest = {sample.pid: sample.smUtil for sample in sorted(samples, key=lambda sample: sample.timeStamp)}
    for process in processes:
        process["utilization_ratio"] = latest.get(process["pid"], 0) / 100


def vgpu_licensed(card: object) -> bool | None:
    if (licences := ask(nv.nvmlDeviceGetGridLicensableFeatures, card)) is None:
        return None
    features = licences.gridLicensableFeatures[
        : licences.licensableFeaturesCount * bool(licences.isGridLicenseSupported)
    ]
    return any(feature.featureState for feature in features)


def sensors(card: object) -> Reading:
    rates = ask(nv.nvmlDeviceGetUtilizationRates, card)
    reasons = ask_either(_THROTTLE_CALLS, card)
    clocks = {name: ask(nv.nvmlDeviceGetClockInfo, card, clock) for name, clock in _CLOCKS.items()}
    encoder, decoder = ask(nv.nvmlDeviceGetEncoderUtilization, card), ask(nv.nvmlDeviceGetDecoderUtilization, card)
    throttled = reasons is not None and reasons < 2**31
    return {
        "utilization_ratio": rates and rates.gpu / 100,
        "memory_utilization_ratio": rates and rates.memory / 100,
        "temperature_celsius": ask(nv.nvmlDeviceGetTemperature, card, nv.NVML_TEMPERATURE_GPU),
        # Cards with no such sensor give 0.
        "memory_temperature_celsius": field_values(card, [_MEMORY_TEMPERATURE])[0] or None,
        "encoder_utilization_ratio": encoder and encoder[0] / 100,
        "decoder_utilization_ratio": decoder and decoder[0] / 100,
        "power_watts": scaled(ask(nv.nvmlDeviceGetPowerUsage, card), 1000),
        "power_limit_watts": scaled(ask(nv.nvmlDeviceGetEnforcedPowerLimit, card), 1000),
        "energy_joules": scaled(ask(nv.nvmlDeviceGetTotalEnergyConsumption, card), 1000),
        "clocks_hertz": {name: megahertz * 10**6 for name, megahertz in clocks.items() if megahertz is not None},
        "throttle": {name: bool(reasons & bit) for name, bit in _THROTTLE_BITS.items()} if throttled else {},
    }
