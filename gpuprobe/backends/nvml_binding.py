"""pynvml, imported lightly, with its errors sorted into a missing field, a faulty card and a failed driver."""

from __future__ import annotations

import ctypes
import functools
import struct
import sys

from gpuprobe.backends.base import DownError

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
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

__all__ = ["MISMATCH", "CardError", "ask", "ask_either", "error_code", "nv", "running"]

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


def running(handle: object, kind: str) -> dict[int, int | None] | None:
    """PID -> bytes. pynvml's own wrappers ask the driver twice, and then spend most of a poll building objects."""
    global _process_buffer
    if (found := _process_function(kind)) is None:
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
def _process_function(kind: str) -> tuple[Callable[..., int], struct.Struct] | None:
    for version, layout in _PROCESS_LAYOUTS.items():
        if function := getattr(nv.nvmlLib, f"nvmlDeviceGet{kind}RunningProcesses{version}", None):
            return function, layout
    return None
