"""Which devices a runtime shows a job, and in what order, under the visible-device variables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from gpuprobe.backends.registry import OPENCL, VENDORS
from gpuprobe.backends.vendor import Vendor, Visible, joined
from gpuprobe.snapshot import Device, Runtime


def visible_devices(devices: Sequence[Device], runtime: Runtime, environ: Mapping[str, str]) -> Visible:
    ruled = _by_vendor(devices, runtime)
    views = [vendor.visible(gpus, runtime, environ) for vendor, gpus in ruled.items()]
    if runtime != OPENCL:
        return views[0] if views else Visible(())
    # Each vendor's OpenCL obeys that vendor's variables, and the program chooses among the platforms.
    rest = [device for device in devices if device.type != "gpu" or device.vendor not in VENDORS]
    ordered = [*(device for view in views for device in view.devices), *sorted(rest, key=lambda it: it.type == "cpu")]
    shown = tuple(device for device in ordered if OPENCL in device.limits)
    one_platform = len({device.vendor for device in shown if device.type != "cpu"}) < 2
    return Visible(shown, one_platform and all(view.order_certain for view in views), joined(v.note for v in views))


def export_variables(chosen: Sequence[Device], devices: Sequence[Device], runtime: Runtime) -> dict[str, str]:
    """The variables under which a job sees just `chosen`, in that order, whatever it would have inherited."""
    variables: dict[str, str] = {}
    for vendor, gpus in _by_vendor(devices, runtime).items():
        uuids = {gpu.uuid for gpu in gpus}
        # CUDA's variable is an alias under AMD's runtime, so the first vendor's value stands.
        variables = vendor.export([device for device in chosen if device.uuid in uuids], gpus, runtime) | variables
    return variables


def _by_vendor(devices: Sequence[Device], runtime: Runtime) -> dict[Vendor, list[Device]]:
    """The GPUs of each vendor that has some and that this runtime drives, in order of index."""
    gpus = sorted((device for device in devices if device.type == "gpu"), key=lambda device: device.index)
    vendors = (vendor for vendor in VENDORS.values() if runtime in (vendor.runtime, OPENCL))
    return {vendor: own for vendor in vendors if (own := [gpu for gpu in gpus if gpu.vendor == vendor.name])}
