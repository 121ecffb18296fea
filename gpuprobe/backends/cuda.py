"""Whether CUDA starts, and its launch limits, which NVML lacks. libcuda tells both without taking GPU memory."""

from __future__ import annotations

import ctypes

from gpuprobe.backends.base import AbsentError, DownError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

_THREADS_PER_BLOCK, _BLOCK_DIMENSIONS, _SHARED_MEMORY_PER_BLOCK = 1, (2, 3, 4), 8
_STUB_LIBRARY, _NO_DEVICE, _SYSTEM_NOT_READY = 34, 100, 802


class Reader:
    def __init__(self, request: Request) -> None:
        try:
            self._library = ctypes.CDLL("libcuda.so.1")
        except OSError:
            raise AbsentError("libcuda.so.1 was not found") from None

    def answer(self, request: Request) -> Reading:
        """Also `conditions`, which hold for every NVIDIA card."""
        if (status := self._library.cuInit(0)) == _STUB_LIBRARY:
            raise AbsentError("libcuda.so.1 is the toolkit's stub")
        conditions = {
            "fabric_manager_down": status == _SYSTEM_NOT_READY,
            "cuda_sees_no_device": status == _NO_DEVICE,
            "cuda_init_failed": status not in (0, _SYSTEM_NOT_READY, _NO_DEVICE),
        }
        count = 0 if status else self._number("cuDeviceGetCount")
        return {"devices": [self._device(ordinal) for ordinal in range(count)], "conditions": conditions}

    def _device(self, ordinal: int) -> Reading:
        device = self._number("cuDeviceGet", ordinal)
        uuid, total = ctypes.create_string_buffer(16), ctypes.c_size_t()
        # Only the second version tells a MIG slice from its card.
        self._call("cuDeviceGetUuid" + "_v2" * hasattr(self._library, "cuDeviceGetUuid_v2"), uuid, device)
        self._call("cuDeviceTotalMem_v2", ctypes.byref(total), device)
        limits = {
            "max_allocation_bytes": total.value,
            "max_work_group_size": self._number("cuDeviceGetAttribute", _THREADS_PER_BLOCK, device),
            "max_work_item_sizes": [self._number("cuDeviceGetAttribute", axis, device) for axis in _BLOCK_DIMENSIONS],
            "local_memory_bytes": self._number("cuDeviceGetAttribute", _SHARED_MEMORY_PER_BLOCK, device),
            "source": "libcuda",
        }
        return {"uuid": uuid.raw.hex(), "index": ordinal, "name": "", "vendor": "nvidia", "limits": {"cuda": limits}}

    def _number(self, function: str, *arguments: int) -> int:
        number = ctypes.c_int()
        self._call(function, ctypes.byref(number), *arguments)
        return number.value

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, function)(*arguments):
            raise DownError(f"{function} gave error {status}")
