"""Every OpenCL device's limits, through pyopencl, and a kernel's own limits on one of them."""

from __future__ import annotations

import ctypes
import hashlib
import struct
import uuid

import pyopencl as cl

from gpuprobe.backends import pci
from gpuprobe.backends.base import AbsentError, DownError
from gpuprobe.backends.registry import VENDORS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gpuprobe.backends.base import Reading, Request

_PLATFORM_NOT_FOUND = -1001
_VENDORS = {vendor.pci_id: name for name, vendor in VENDORS.items()}
_TYPES = {"cpu": cl.device_type.CPU, "gpu": cl.device_type.GPU}
_OWN_PLATFORMS = {"nvidia": "nvidia", "amd": "advanced micro devices", "intel": "intel"}

# clGetDeviceInfo's questions. pyopencl lacks some, and fails on an answer that is not UTF-8.
_NAME, _VENDOR, _DRIVER_VERSION, _VERSION, _EXTENSIONS = 0x102B, 0x102C, 0x102D, 0x102F, 0x1030
_NON_UNIFORM_GROUPS, _UUID, _PCI_BUS_INFO = 0x1065, 0x106A, 0x410F
_NVIDIA_MAJOR, _NVIDIA_MINOR, _NVIDIA_BUS, _NVIDIA_SLOT, _NVIDIA_DOMAIN = 0x4000, 0x4001, 0x4008, 0x4009, 0x400A
_AMD_TOPOLOGY, _AMD_BOARD_NAME, _AMD_FREE_KIB = 0x4037, 0x4038, 0x4039

# pyopencl's extension module is linked to the loader, so the symbol is found through it.
_get_info = ctypes.CDLL(cl._cl.__file__).clGetDeviceInfo
_get_info.argtypes = [ctypes.c_void_p, ctypes.c_uint, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_void_p]


class PlatformDevice:
    """One device on one platform."""

    def __init__(self, platform: cl.Platform, device: cl.Device, position: int) -> None:
        self.device = device
        # A simulator claims every type at once, and has only the host's memory.
        self.type = next((kind for kind in ("cpu", "gpu") if device.type & _TYPES[kind]), "accelerator")
        maker = (self._text(_VENDOR) or "unknown").lower()
        by_name = next((vendor for vendor in _OWN_PLATFORMS if vendor in maker), maker)
        self.vendor = by_name if self.type == "cpu" else _VENDORS.get(device.vendor_id, by_name)
        self.on_own_platform = _OWN_PLATFORMS.get(self.vendor, self.vendor) in platform.vendor.lower()
        self._extensions = (self._text(_EXTENSIONS) or "").split()
        self._amd = "cl_amd_device_attribute_query" in self._extensions
        self._nvidia = "cl_nv_device_attribute_query" in self._extensions
        self.address = self._address() if self.type != "cpu" else None
        self.name = (self._amd and self._text(_AMD_BOARD_NAME)) or self._text(_NAME) or "unknown"
        digits = self._raw(_UUID) if "cl_khr_device_uuid" in self._extensions else b""
        if len(digits) != 16 or not any(digits):
            digits = hashlib.sha256(f"{platform.name} {self.name} {self.address} {position}".encode()).digest()[:16]
        self.uuid = f"{'GPU' if self.type == 'gpu' else 'CL'}-{uuid.UUID(bytes=digits)}"
        self._static = self._describe(platform)

    def _describe(self, platform: cl.Platform) -> Reading:
        device, total = self.device, self.device.global_mem_size
        limits = {
            "max_allocation_bytes": min(device.max_mem_alloc_size, total),
            "max_work_group_size": device.max_work_group_size,
            "max_work_item_sizes": list(device.max_work_item_sizes),
            "local_memory_bytes": device.local_mem_size,
            "uniform_work_groups": self.needs_uniform_groups(),
            "source": platform.name,
        }
        architecture = None
        if self._nvidia and self._number(_NVIDIA_MAJOR):
            architecture = f"sm_{self._number(_NVIDIA_MAJOR)}{self._number(_NVIDIA_MINOR)}"
        elif self._amd and (target := self._text(_NAME) or "").startswith("gfx"):
            architecture = target.partition(":")[0]
        return {
            "uuid": self.uuid,
            "name": self.name,
            "vendor": self.vendor,
            "type": self.type,
            "pci_bus_id": self.address,
            "architecture": architecture,
            "driver_version": self._text(_DRIVER_VERSION),
            "total_bytes": total,
            "unified_memory": self.type == "cpu" or bool(self._number(cl.device_info.HOST_UNIFIED_MEMORY)),
            "limits": {"opencl": limits},
        }

    def reading(self) -> Reading:
        reading = self._static | {"healthy": bool(self.device.available)}
        if self._amd and self.type == "gpu" and (answer := self._raw(_AMD_FREE_KIB)):
            free = struct.unpack_from("N", answer)[0] * 1024
            reading |= {"free_bytes": free, "used_bytes": reading["total_bytes"] - free}
        return reading

    def needs_uniform_groups(self) -> bool:
        """OpenCL 2 lets the last work-group be a smaller one, and OpenCL 3 makes that optional."""
        version = (self._text(_VERSION) or "").removeprefix("OpenCL ")
        return not version.startswith("2.") and (version.startswith("1.") or not self._number(_NON_UNIFORM_GROUPS))

    def _address(self) -> str | None:
        if "cl_khr_pci_bus_info" in self._extensions and len(answer := self._raw(_PCI_BUS_INFO)) == 16:
            return pci.address(*struct.unpack("4I", answer))
        if self._nvidia and (bus := self._number(_NVIDIA_BUS)) is not None:
            slot = self._number(_NVIDIA_SLOT) or 0
            return pci.address(self._number(_NVIDIA_DOMAIN) or 0, bus, slot >> 3, slot & 7)
        if self._amd and len(answer := self._raw(_AMD_TOPOLOGY)) == 24:
            # The last three bytes, read as unsigned. The domain is left out, so the bus is searched for it.
            guess = pci.address(0, *answer[21:])
            places = [name for name in pci.cards(pci.AMD) if name[-8:-1] == guess[-8:-1]] or [guess]
            return places[0][:-1] + guess[-1] if len(places) == 1 else None
        return None

    def _raw(self, question: int) -> bytes:
        size = ctypes.c_size_t()
        if _get_info(self.device.int_ptr, question, 0, None, ctypes.byref(size)):
            return b""
        answer = ctypes.create_string_buffer(size.value)
        return b"" if _get_info(self.device.int_ptr, question, size, answer, None) else answer.raw

    def _number(self, question: int) -> int | None:
        answer = self._raw(question)
        return struct.unpack_from("I", answer)[0] if len(answer) >= 4 else None

    def _text(self, question: int) -> str | None:
        try:
            return self._raw(question).partition(b"\0")[0].decode().strip() or None
        except UnicodeDecodeError:
            return None


class Reader:
    def __init__(self, request: Request) -> None:
        self._devices, self._detail = find_devices()

    def answer(self, request: Request) -> Reading:
        devices = [found.reading() | {"index": index} for index, found in enumerate(self._devices)]
        return {"devices": devices, "detail": self._detail}


def find_devices() -> tuple[list[PlatformDevice], str | None]:
    """Each device once, and what went wrong on the platforms that gave none."""
    try:
        platforms = cl.get_platforms()
    except cl.Error as error:
        if _code(error) != _PLATFORM_NOT_FOUND:
            raise DownError(str(error)) from None
        raise AbsentError("no OpenCL platform is installed") from None
    found: list[PlatformDevice] = []
    failures = []
    for platform in platforms:
        try:
            found += [
                PlatformDevice(platform, device, position) for position, device in enumerate(platform.get_devices())
            ]
        except (cl.Error, UnicodeDecodeError) as error:
            if _code(error) != cl.status_code.DEVICE_NOT_FOUND:
                failures.append(f"a platform failed: {error}")
    if not found:
        raise DownError("; ".join(failures)) if failures else AbsentError("no OpenCL platform has a device")
    kept: list[PlatformDevice] = []
    for each in sorted(found, key=lambda each: (each.type == "cpu", not each.on_own_platform)):
        if not any(_is_duplicate(each, other) for other in kept):
            kept.append(each)
    return kept, "; ".join(failures) or None


def _is_duplicate(later: PlatformDevice, kept: PlatformDevice) -> bool:
    if later.device.platform == kept.device.platform:
        # Partitions of one card can share a UUID and an address.
        return later.uuid == kept.uuid
    if later.type == "cpu" or later.vendor != kept.vendor or kept.type == "cpu":
        return later.uuid == kept.uuid
    return later.uuid == kept.uuid or later.address is None or kept.address in (None, later.address)


def _code(error: Any) -> int | None:
    return getattr(error, "code", None)
