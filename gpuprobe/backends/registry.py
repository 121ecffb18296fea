"""Every vendor and backend. A new vendor's module is registered by adding it to VENDORS."""

from __future__ import annotations

from typing import TYPE_CHECKING

from gpuprobe.backends.amd import Amd
from gpuprobe.backends.intel import Intel
from gpuprobe.backends.nvidia import Nvidia
from gpuprobe.backends.vendor import SHARED_CONDITIONS, Allowance, Vendor

if TYPE_CHECKING:
    from gpuprobe.snapshot import Device, Runtime

# Devices are numbered in this order, and a job that names no runtime gets the first one that the host has.
VENDORS: dict[str, Vendor] = {vendor.name: vendor for vendor in (Nvidia(), Amd(), Intel())}

# The one backend that belongs to no vendor.
OPENCL: Runtime = "opencl"
VENDOR_OF_BACKEND = {name: vendor for vendor in VENDORS.values() for name in vendor.backends}
BACKENDS = (*VENDOR_OF_BACKEND, OPENCL)
BACKENDS_OF = {**{vendor.runtime: vendor.backends for vendor in VENDORS.values()}, OPENCL: (OPENCL,)}
VARIABLES = tuple(dict.fromkeys(name for vendor in VENDORS.values() for name in vendor.variables))
CONDITIONS = SHARED_CONDITIONS | {name: each for it in VENDORS.values() for name, each in it.conditions.items()}

# For a GPU whose vendor is not registered, which only OpenCL can see.
_OTHER_CONTEXT = Allowance(64 * 2**20, 64 * 2**20)


def vendor_of_architecture(architecture: str) -> str:
    """The vendor's name for an architecture such as `sm_90` or `gfx942`."""
    return next(name for name, vendor in VENDORS.items() if architecture.startswith(vendor.architecture_prefix))


def bare_context(device: Device, runtime: Runtime | None = None) -> Allowance:
    """What a process holds on the device before it loads a library, by default under the device's own runtime."""
    if device.type == "cpu":
        return Allowance(0, 0)
    vendor = VENDORS.get(device.vendor)
    return vendor.context(device, runtime or vendor.runtime_of(device)) if vendor else _OTHER_CONTEXT
