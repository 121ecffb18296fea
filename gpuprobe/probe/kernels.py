"""A kernel's own limits, learnt by building it on a real device, in a worker."""

from __future__ import annotations

import os

import msgspec

from gpuprobe.errors import CannotTellError
from gpuprobe.kernel import BuiltKernel
from gpuprobe.probe.source import Source, collect, stop_all
from gpuprobe.snapshot import Device
from gpuprobe.text import read_text
from gpuprobe.units import MIB

LARGEST_SOURCE = 4 * MIB


def build_kernel(device: Device, source_path: str | os.PathLike[str], name: str, timeout: float) -> BuiltKernel:
    """Raises InputError when the file cannot be read, and CannotTellError when the build fails, crashes or hangs."""
    request = {
        "text": read_text(source_path, LARGEST_SOURCE).rstrip("\x1a"),
        "folder": os.path.dirname(os.path.abspath(source_path)),
        "name": name,
        "uuid": device.uuid,
        "pci_bus_id": device.pci_bus_id,
        "vendor": device.vendor,
    }
    builder = Source("opencl_kernel", timeout)
    try:
        builder.ask(request)
        collect([builder])
    finally:
        stop_all([builder])
    if builder.state != "up":
        raise CannotTellError(f"{os.path.basename(source_path)} could not be built on {device.label}: {builder.detail}")
    return msgspec.convert(builder.reply["kernel"], BuiltKernel)
