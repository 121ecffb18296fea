"""AMD cards through ROCm SMI, as pyrsmi loads it.

pyrsmi's getters hide errors and pass buffers of the wrong size, so the calls on its library are our own. What the
library cannot tell apart (ROCm's order, partitions, a process's share of each card) comes from KFD, as for `amdgpu`.
"""

from __future__ import annotations

import ctypes
import os
from ctypes import byref, c_int64, c_uint32, c_uint64

from gpuprobe.backends import amdgpu, pci
from gpuprobe.backends.amd_topology import Unit
from gpuprobe.backends.base import AbsentError, DownError, known, read_number, scaled

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuprobe.backends.base import Reading, Request

_POOLS = {"vram": 0, "gtt": 2}
_EDGE, _JUNCTION, _CURRENT = 0, 1, 0
_LIBRARY = "librocm_smi64.so"


class Reader(amdgpu.Reader):
    def __init__(self, request: Request) -> None:
        super().__init__(request)
        self._library = _load_library()
        self._rocml = _import_pyrsmi()
        self._rocml.rocm_lib = self._library
        self._initialised = False
        # PCI address -> the library's number for the card. 5.x drops cards, which are then read from sysfs.
        self._numbers: dict[str, int] = {}

    def _cards_changed(self) -> None:
        if not self._units:
            return
        if self._initialised:
            self._rocml.smi_shutdown()
        try:
            self._rocml.smi_initialize()
        except RuntimeError as error:
            raise DownError(str(error)) from None
        self._initialised, self._numbers = True, {}
        for number in range(self._rocml.smi_get_device_count()):
            # Bits 31 to 28 hold a partition's number.
            place = self._get("rsmi_dev_pci_id_get", c_uint64, number)
            if place is not None and not place >> 28 & 0xF:
                address = pci.address(place >> 32, place >> 8 & 0xFF, place >> 3 & 0x1F, place & 0x7)
                self._numbers.setdefault(address, number)

    def _get(self, function: str, kind: Any, *arguments: int) -> int | None:
        answer = kind()
        call = getattr(self._library, function, None)
        return answer.value if call and call(*arguments, byref(answer)) == 0 else None

    def _pool(self, unit: Unit, pool: str) -> tuple[int | None, int | None]:
        if (number := self._numbers.get(unit.address)) is None:
            return super()._pool(unit, pool)
        # For an APU with no VRAM, newer libraries give KFD's figure and so hide that it is host memory.
        if not read_number(f"{unit.folder}/mem_info_{pool}_total"):
            return super()._pool(unit, pool)
        used = self._get("rsmi_dev_memory_usage_get", c_uint64, number, _POOLS[pool])
        # The library reports success and 0 for a counter that it cannot read, so a full card would look empty.
        used = used or read_number(f"{unit.folder}/mem_info_{pool}_used")
        return self._get("rsmi_dev_memory_total_get", c_uint64, number, _POOLS[pool]), used

    def _sensors(self, unit: Unit) -> Reading:
        if (number := self._numbers.get(unit.address)) is None:
            return super()._sensors(unit)
        temperatures = (
            self._get("rsmi_dev_temp_metric_get", c_int64, number, sensor, _CURRENT) for sensor in (_EDGE, _JUNCTION)
        )
        power = self._get("rsmi_dev_power_ave_get", c_uint64, number, 0)
        read = {
            "utilization_ratio": scaled(self._get("rsmi_dev_busy_percent_get", c_uint32, number), 100),
            "memory_utilization_ratio": scaled(self._get("rsmi_dev_memory_busy_percent_get", c_uint32, number), 100),
            "temperature_celsius": scaled(next((each for each in temperatures if each is not None), None), 1000),
            "power_watts": scaled(power or self._get("rsmi_dev_current_socket_power_get", c_uint64, number), 10**6),
            "power_limit_watts": scaled(self._get("rsmi_dev_power_cap_get", c_uint64, number, 0), 10**6),
        }
        # The rest come from sysfs, since the library's structures have changed shape between releases.
        return super()._sensors(unit) | known(**read)


def _load_library() -> ctypes.CDLL:
    """pyrsmi looks only in ROCM_PATH, and distributions install the library elsewhere."""
    home = f"{os.environ.get('ROCM_PATH') or '/opt/rocm'}/lib"
    for name in (f"{home}/{_LIBRARY}", _LIBRARY, *(f"{_LIBRARY}.{major}" for major in (7, 6, 5, 1))):
        try:
            return ctypes.CDLL(name)
        except OSError:
            continue
    raise AbsentError(f"{_LIBRARY} was not found; the amdgpu backend does without it")


def _import_pyrsmi() -> Any:
    # Its import runs rocminfo, which opens every GPU, if it can find it.
    search, os.environ["PATH"] = os.environ.get("PATH", os.defpath), "/nonexistent"
    try:
        from pyrsmi import rocml
    finally:
        os.environ["PATH"] = f"{search}:{os.defpath}"
    if not hasattr(rocml, "rocm_lib"):
        raise DownError("this pyrsmi wraps AMD SMI instead of ROCm SMI; install 'pyrsmi>=0.2,<1'")
    return rocml
