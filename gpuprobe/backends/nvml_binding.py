"""pynvml, imported lightly, with its errors sorted into a missing field, a faulty card and a failed driver."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys

from gpuprobe.backends.base import DownError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from typing import Any


def _find_library(name: str) -> str | None:
    from ctypes.util import find_library

    return find_library(name)


# pynvml imports ctypes.util, and so subprocess, shutil and three compressors, for a function that it never calls.
_deferred = sys.modules["ctypes.util"] = type(sys)("ctypes.util")
vars(_deferred)["find_library"] = _find_library
try:
    import pynvml as nv
finally:
    del sys.modules["ctypes.util"]

__all__ = ["MISMATCH", "CardError", "ask", "ask_either", "ask_struct", "error_code", "field_values", "nv", "running"]

MISMATCH = "the NVIDIA library and the loaded driver are different versions"
_DRIVER_FAULTS = {
    nv.NVML_ERROR_UNINITIALIZED: "NVML has lost its connection to the driver",
    nv.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is no longer loaded",
    nv.NVML_ERROR_LIB_RM_VERSION_MISMATCH: MISMATCH,
}
_CARD_FAULTS = {
    nv.NVML_ERROR_GPU_IS_LOST: "lost: it has fallen off the bus",
    nv.NVML_ERROR_RESET_REQUIRED: "it needs a reset",
    nv.NVML_ERROR_INSUFFICIENT_POWER: "its power cables are not attached",
    nv.NVML_ERROR_IRQ_ISSUE: "its interrupts do not work",
}
# nvmlProcessInfo_t's PID and size, by the version of the function that fills it in.
_PROCESS_LAYOUTS = {"_v3": struct.Struct("IQ8x"), "_v2": struct.Struct("IQ8x"), "": struct.Struct("IQ")}
# These drivers' version 3 has one more field, which later ones took out again.
_WIDE_DRIVERS, _WIDE_LAYOUT = ("535.043", "535.086"), struct.Struct("IQ16x")
# nvmlValue_t's members, by nvmlValueType_t.
_VALUE_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")
_NOT_AVAILABLE = 2**64 - 1
_process_buffer = ctypes.create_string_buffer(4096)


class CardError(Exception):
    """One card is out of action."""


def error_code(error: Any) -> int:
    """The error's code. Raises CardError or DownError when it means that the card or the driver has failed."""
    if error.value in _CARD_FAULTS:
        raise CardError(_CARD_FAULTS[error.value])
    if error.value in _DRIVER_FAULTS:
        raise DownError(_DRIVER_FAULTS[error.value])
    return int(error.value)


def ask(function: Callable[..., Any], *arguments: object) -> Any:
    """The answer, or None when this card or driver has none to give."""
    try:
        return function(*arguments)
    except nv.NVMLError as error:
        error_code(error)
    except UnicodeDecodeError:
        pass
    return None


def ask_either(names: tuple[str, ...], *arguments: object) -> Any:
    """The first answer from functions that NVIDIA has renamed, of those that this binding and driver have."""
    for name in names:
        if (function := getattr(nv, name, None)) and (answer := ask(function, *arguments)) is not None:
            return answer
    return None


def ask_struct(function_name: str, struct_name: str, handle: object) -> Any:
    """The structure as the function fills it in, or None where the binding, the driver or the card lacks it."""
    function, kind = getattr(nv, function_name, None), getattr(nv, struct_name, None)
    return answer if function and kind and ask(function, handle, ctypes.byref(answer := kind())) is not None else None


def field_values(handle: object, fields: Sequence[int | tuple[int, int]]) -> list[Any]:
    """The value of each field, or of each (field, scope), and None for those that the card lacks."""
    if (answers := ask(nv.nvmlDeviceGetFieldValues, handle, fields)) is None:
        return [None] * len(fields)
    members = ((each, _VALUE_MEMBERS[each.valueType : each.valueType + 1]) for each in answers)
    return [getattr(each.value, name[0], None) if name and not each.nvmlReturn else None for each, name in members]


def running(handle: object, kind: str, driver_version: str | None) -> dict[int, int | None] | None:
    """PID -> bytes. pynvml's own wrappers ask the driver twice, and then spend most of a poll building objects."""
    global _process_buffer
    if (found := _process_function(kind, driver_version)) is None:
        return None
    function, layout = found
    for _ in range(3):
        count = ctypes.c_uint(len(_process_buffer) // layout.size)
        status = function(handle, ctypes.byref(count), _process_buffer)
        if status != nv.NVML_ERROR_INSUFFICIENT_SIZE:
            break
        _process_buffer = ctypes.create_string_buffer(2 * max(len(_process_buffer), count.value * layout.size))
    if status != nv.NVML_SUCCESS:
        error_code(nv.NVMLError(status))
        return None
    entries = layout.iter_unpack(memoryview(_process_buffer)[: count.value * layout.size])
    return {pid: None if size == _NOT_AVAILABLE else size for pid, size in entries}


@functools.cache
def _process_function(kind: str, driver_version: str | None) -> tuple[Callable[..., int], struct.Struct] | None:
    release = ".".join(number.zfill(3) for number in (driver_version or "").split(".")[:2])
    wide = _WIDE_DRIVERS[0] <= release <= _WIDE_DRIVERS[1]
    for version, layout in _PROCESS_LAYOUTS.items():
        if function := getattr(nv.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses{version}", None):
            return function, _WIDE_LAYOUT if wide and version == "_v3" else layout
    return None
