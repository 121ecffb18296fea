"""A kernel, built on a real OpenCL device to learn the limits that are its own."""

from __future__ import annotations

import warnings

import pyopencl as cl

from gpuprobe.backends.base import DownError
from gpuprobe.backends.opencl import PlatformDevice, find_devices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

# With no option a compiler takes OpenCL C 1.2. Source that needs more must be built with one of the others.
_LANGUAGES = ((), ("-cl-std=CL2.0",), ("-cl-std=CL3.0",))


class Reader:
    def __init__(self, request: Request) -> None:
        self._devices = find_devices()[0]

    def answer(self, request: Request) -> Reading:
        found = self._choose(request)
        program, newer_language = _build(found.device, request["text"], request["folder"])
        kernels = {kernel.function_name: kernel for kernel in program.all_kernels()}
        if (kernel := kernels.get(request["name"])) is None:
            raise DownError(f"it has no kernel {request['name']}, only: {', '.join(sorted(kernels)) or 'none'}")
        info = cl.kernel_work_group_info
        required = list(kernel.get_work_group_info(info.COMPILE_WORK_GROUP_SIZE, found.device))
        built = {
            "max_work_group_size": kernel.get_work_group_info(info.WORK_GROUP_SIZE, found.device),
            "required_size": required if any(required) else None,
            "local_memory_bytes": kernel.get_work_group_info(info.LOCAL_MEM_SIZE, found.device),
            "uniform_work_groups": not newer_language or found.needs_uniform_groups(),
        }
        return {"kernel": built}

    def _choose(self, request: Request) -> PlatformDevice:
        digits, slot = request["uuid"].partition("-")[2], (request["pci_bus_id"] or "?").partition(".")[0]
        kin = [found for found in self._devices if found.vendor == request["vendor"] and found.type == "gpu"]
        matches = [found for found in self._devices if found.uuid.partition("-")[2] == digits]
        matches += (found for found in kin if (found.address or "").startswith(slot))
        matches += (found for found in kin if found.address is None)
        if not matches:
            raise DownError("OpenCL no longer lists the device")
        return matches[0]


def _build(device: cl.Device, text: str, folder: str) -> tuple[cl.Program, bool]:
    """The program, and whether it took a language newer than OpenCL C 1.2."""
    context = cl.Context([device])
    warnings.simplefilter("ignore")
    complaints = []
    for language in _LANGUAGES:
        try:
            options = ["-I", f'"{folder}"' if " " in folder else folder, *language]
            return cl.Program(context, text).build(options), bool(language)
        except cl.Error as error:
            complaints.append(str(error))
    lines = [line.strip() for line in complaints[0].splitlines() if line.strip()]
    raise DownError(next((line for line in lines if "error" in line.lower()), lines[0])[:300])
