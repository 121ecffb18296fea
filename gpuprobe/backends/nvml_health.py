"""The health conditions of an NVIDIA card that answers. `nvidia.CONDITIONS` says what each one means."""

from __future__ import annotations

from gpuprobe.backends.base import known
from gpuprobe.backends.nvml_binding import ask, ask_struct, error_code, field_values, nv

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading

# The numbers are nvml.h's. Older releases of pynvml lack some of their names.
_RECOVERY_ACTION = 230
_RESET_ACTIONS, _REBOOT_ACTIONS = (1, 4, 6), (2, 7)
_REMAPPED_ROWS = [142, 143, 144, 145]
_FABRIC_NOT_SUPPORTED, _FABRIC_COMPLETED = 0, 3
# The health mask has two bits for each flag, of which 1 means true, and four for a mistake in the configuration.
_DEGRADED_BANDWIDTH, _FABRIC_FAULTS, _CONFIGURATION, _CORRECT = 0, (2, 4, 6), 8, 1
# The summary also covers the flags that newer drivers add.
_SUMMARY_UNHEALTHY, _SUMMARY_LIMITED = 2, 3
_FABRIC_CALLS = (
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v3_t"),
    ("nvmlDeviceGetGpuFabricInfoV", "c_nvmlGpuFabricInfo_v2_t"),
    ("nvmlDeviceGetGpuFabricInfo", "c_nvmlGpuFabricInfo_t"),
)
_NO_SUCH_SENSOR = (
    nv.NVML_ERROR_INVALID_ARGUMENT,
    nv.NVML_ERROR_NOT_SUPPORTED,
    nv.NVML_ERROR_NO_PERMISSION,
    nv.NVML_ERROR_FUNCTION_NOT_FOUND,
)


def ecc_errors(card: object) -> dict[str, int]:
    """Since the driver was loaded, or the card was reset."""
    count = nv.nvmlDeviceGetTotalEccErrors
    return known(
        corrected=ask(count, card, nv.NVML_MEMORY_ERROR_TYPE_CORRECTED, nv.NVML_VOLATILE_ECC),
        uncorrected=ask(count, card, nv.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nv.NVML_VOLATILE_ECC),
    )


def urgent_conditions(card: object, ecc: dict[str, int]) -> dict[str, bool]:
    """Those that are cheap enough to read at every poll."""
    found = {"sensors_failed": _sensors_fail(card)}
    if (action := field_values(card, [_RECOVERY_ACTION])[0]) is not None:
        found |= {"reset_required": action in _RESET_ACTIONS, "reboot_required": action in _REBOOT_ACTIONS}
    elif "uncorrected" in ecc:
        # An older driver does not say whether it has contained them. The highest counts are its sentinels.
        found["uncorrected_errors"] = 0 < ecc["uncorrected"] < 2**31 - 16
    return found


def slow_health(card: object) -> Reading:
    """`conditions` and `remapped_rows`, which seldom change."""
    found, remapped = _fabric(card), {}
    # Under MIG only the fields answer.
    correctable, uncorrectable, pending, failed = ask(nv.nvmlDeviceGetRemappedRows, card) or field_values(
        card, _REMAPPED_ROWS
    )
    if failed is not None:
        found |= {"row_remap_pending": bool(pending), "row_remap_failed": bool(failed)}
        remapped = known(correctable=correctable, uncorrectable=uncorrectable)
    if (retiring := ask(nv.nvmlDeviceGetRetiredPagesPendingStatus, card)) is not None:
        found["page_retirement_pending"] = bool(retiring)
    if sram := ask_struct("nvmlDeviceGetSramEccErrorStatus", "c_nvmlEccSramErrorStatus_v1_t", card):
        found["sram_threshold_exceeded"] = bool(sram.bThresholdExceeded)
    return {"conditions": found, "remapped_rows": remapped}


def _fabric(card: object) -> dict[str, bool]:
    info = next(filter(None, (ask_struct(function, struct, card) for function, struct in _FABRIC_CALLS)), None)
    if info is None or info.state == _FABRIC_NOT_SUPPORTED:
        return {}
    registered = info.state == _FABRIC_COMPLETED and info.status in (nv.NVML_SUCCESS, nv.NVML_ERROR_NOT_SUPPORTED)
    mask, summary = getattr(info, "healthMask", 0), getattr(info, "healthSummary", 0)
    flagged = any(mask >> at & 3 == 1 for at in _FABRIC_FAULTS) or mask >> _CONFIGURATION & 15 > _CORRECT
    return {
        "fabric_not_registered": not registered,
        "fabric_unhealthy": flagged or summary == _SUMMARY_UNHEALTHY,
        "fabric_degraded": mask >> _DEGRADED_BANDWIDTH & 3 == 1 or summary == _SUMMARY_LIMITED,
    }


def _sensors_fail(card: object) -> bool:
    """Whether no sensor answers though the card has some, which nvidia-smi shows as ERR!."""
    failed = False
    for function, *arguments in (
        (nv.nvmlDeviceGetTemperature, nv.NVML_TEMPERATURE_GPU),
        (nv.nvmlDeviceGetPowerUsage,),
        (nv.nvmlDeviceGetUtilizationRates,),
    ):
        try:
            function(card, *arguments)
        except nv.NVMLError as error:
            failed |= error_code(error) not in _NO_SUCH_SENSOR
        else:
            return False
    return failed
