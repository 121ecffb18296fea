"""The readings that NVML gives for one handle, be it a card's or a MIG slice's."""

from __future__ import annotations

from gpuprobe.backends.base import known, meminfo, scaled
from gpuprobe.backends.nvml_binding import ask, ask_either, error_code, nv, running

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

_RECOVERY_ACTION_FIELD = 230
_RECOVERY_ACTIONS = {
    1: "it needs a reset",
    2: "the host needs a reboot",
    4: "it must be drained and reset",
    6: "its bus needs a reset",
    7: "the system needs a reboot",
}
_INTEGRATED_ARCHITECTURES = (None, "sm_53", "sm_62", "sm_72", "sm_87", "sm_101", "sm_110", "sm_121")
_INTEGRATED_NAMES = ("GB10", "Jetson", "Orin", "Tegra", "Thor", "nvgpu")


def memory(handle: object, identity: Reading) -> Reading:
    # Version 1 counts the driver's reserve as used. Both agree on what is free.
    if (figures := ask(nv.nvmlDeviceGetMemoryInfo, handle, nv.nvmlMemory_v2)) is None:
        try:
            figures = nv.nvmlDeviceGetMemoryInfo(handle)
        except nv.NVMLError as error:
            if error_code(error) != nv.NVML_ERROR_NOT_SUPPORTED or not _is_integrated(identity):
                return {"problems": [f"NVML gives no memory figures for it: {error}"]}
            total, free = meminfo()
            used = None if total is None or free is None else total - free
            return {"total_bytes": total, "free_bytes": free, "used_bytes": used, "unified_memory": True}
    reserved = getattr(figures, "reserved", None)
    return {
        "total_bytes": figures.total,
        "free_bytes": figures.free,
        "used_bytes": figures.used,
        "reserved_bytes": reserved,
    }


def _is_integrated(identity: Reading) -> bool:
    """A discrete card that withholds its figures must not be credited with the host's memory."""
    named = any(name in identity["name"] for name in _INTEGRATED_NAMES)
    return named or identity["architecture"] in _INTEGRATED_ARCHITECTURES


def compute_mode(handle: object) -> str | None:
    return _COMPUTE_MODES.get(ask(nv.nvmlDeviceGetComputeMode, handle))


def processes(handle: object, owners: ProcessOwners) -> list[Reading] | None:
    if (compute := running(handle, "Compute")) is None:
        return None
    compute = (running(handle, "MPSCompute") or {}) | compute
    found = [owners.process(pid, size) for pid, size in compute.items()]
    # One that both computes and draws is in two lists, with its whole size in each.
    drawing = (running(handle, "Graphics") or {}).items()
    return found + [owners.process(pid, size) | {"graphics_only": True} for pid, size in drawing if pid not in compute]


def ecc_errors(handle: object) -> dict[str, int]:
    """Since the driver was loaded, or the card was reset."""
    count = nv.nvmlDeviceGetTotalEccErrors
    return known(
        corrected=ask(count, handle, nv.NVML_MEMORY_ERROR_TYPE_CORRECTED, nv.NVML_VOLATILE_ECC),
        uncorrected=ask(count, handle, nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC),
    )


def faults(card: object, ecc: dict[str, int]) -> list[str]:
    """Why a card that answers should get no new work."""
    found = []
    fields = ask(nv.nvmlDeviceGetFieldValues, card, [_RECOVERY_ACTION_FIELD])
    if fields and fields[0].nvmlReturn == nv.NVML_SUCCESS:
        if action := _RECOVERY_ACTIONS.get(fields[0].value.uiVal):
            found.append(action)
    elif 0 < (count := ecc.get("uncorrected", 0)) < 2**31 - 16:
        # An older driver does not say whether it has contained them.
        found.append(f"it has had {count} uncorrected ECC error{'s' * (count > 1)} since its last reset")
    if ecc:
        if rows := ask(nv.nvmlDeviceGetRemappedRows, card):
            found += ["it has failed to remap a bad memory row"] if rows[3] else []
        elif ask(nv.nvmlDeviceGetRetiredPagesPendingStatus, card):
            found.append("it needs a reset to retire a bad memory page")
    return found


def sensors(card: object) -> Reading:
    rates = ask(nv.nvmlDeviceGetUtilizationRates, card)
    reasons = ask_either(_THROTTLE_CALLS, card)
    clocks = {name: ask(nv.nvmlDeviceGetClockInfo, card, clock) for name, clock in _CLOCKS.items()}
    throttled = reasons is not None and reasons < 2**31
    return {
        "utilization_ratio": rates and rates.gpu / 100,
        "memory_utilization_ratio": rates and rates.memory / 100,
        "temperature_celsius": ask(nv.nvmlDeviceGetTemperature, card, nv.NVML_TEMPERATURE_GPU),
        "power_watts": scaled(ask(nv.nvmlDeviceGetPowerUsage, card), 1000),
        "power_limit_watts": scaled(ask(nv.nvmlDeviceGetEnforcedPowerLimit, card), 1000),
        "energy_joules": scaled(ask(nv.nvmlDeviceGetTotalEnergyConsumption, card), 1000),
        "clocks_hertz": {name: megahertz * 10**6 for name, megahertz in clocks.items() if megahertz is not None},
        "throttle": {name: bool(reasons & bit) for name, bit in _THROTTLE_BITS.items()} if throttled else {},
    }
