"""Why a backend sees nothing, and what to do about it, from its answer and from what the kernel shows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Literal

from msgspec import Struct

from gpuprobe.backends.base import listing, read_text
from gpuprobe.backends.registry import VENDOR_OF_BACKEND
from gpuprobe.backends.vendor import ASK_FOR_ACCESS, KERNEL_LOG, RESET
from gpuprobe.probe.health import active_conditions, fixes
from gpuprobe.probe.presence import opencl_vendors_folder
from gpuprobe.probe.visible import visible_devices
from gpuprobe.snapshot import Backend, Device, Snapshot


class Finding(Struct, frozen=True):
    # A backend's name, a device's label, or "environment".
    subject: str
    level: Literal["ok", "note", "problem"]
    message: str
    fix: str | None = None


# Words of a backend's detail -> the fix.
_FIXES = {
    "no answer": f"{KERNEL_LOG}. If it is only slow to start, raise --timeout; on NVIDIA, run nvidia-persistenced.",
    "crashed": f"The vendor's library crashed. {KERNEL_LOG}, and check that library and driver are of one release.",
    "different versions": "The driver was upgraded while loaded. Reboot, or stop its users and reload the module.",
    "ModuleNotFoundError": "A binding is missing. Install gpuprobe again, with its dependencies.",
    "pyrsmi": "Run `pip install 'pyrsmi>=0.2,<1'`.",
    "ermission": ASK_FOR_ACCESS,
}


def diagnose(snapshot: Snapshot, environ: Mapping[str, str]) -> list[Finding]:
    findings = [_of_backend(backend, snapshot) for backend in snapshot.backends if backend.state != "skipped"]
    findings += (finding for device in snapshot.devices for finding in _of_device(device))
    return findings + list(_of_environment(snapshot, environ))


def _of_backend(backend: Backend, snapshot: Snapshot) -> Finding:
    name, detail = backend.name, backend.detail or "no answer"
    if backend.state == "up":
        count = sum(name in device.backends for device in snapshot.devices)
        sees = f"sees {count} device{'s' * (count != 1)}"
        return Finding(name, "note", f"{sees}; {detail}") if backend.detail else Finding(name, "ok", sees)
    if backend.state == "down" and (fix := next((fix for words, fix in _FIXES.items() if words in detail), None)):
        return Finding(name, "problem", detail, fix)
    finding = Finding(name, *vendor.diagnose(detail)) if (vendor := VENDOR_OF_BACKEND.get(name)) else _of_opencl(detail)
    if backend.state == "down" and finding.level != "problem":
        return Finding(name, "problem", detail, finding.fix or f"{KERNEL_LOG}.")
    return finding


def _of_opencl(detail: str) -> Finding:
    folder = opencl_vendors_folder()
    files = sorted(name for name in listing(folder) if name.endswith(".icd"))
    if files:
        named = ", ".join(f"{read_text(f'{folder}/{name}') or 'nothing'} ({name})" for name in files)
        return Finding(
            "opencl", "note", detail, f"{folder} names {named}. Check that each is installed and has a device."
        )
    fix = "Only OpenCL jobs need one. Install the card's OpenCL driver, or pocl-opencl-icd for the CPU."
    return Finding("opencl", "note", detail, fix)


def _of_device(device: Device) -> Iterator[Finding]:
    problems = "; ".join(device.problems)
    if device.healthy is False or not device.up:
        yield Finding(device.label, "problem", problems or "it cannot take work", " ".join(fixes(device)) or RESET)
    elif device.free_bytes is None:
        why = problems or "OpenCL has no standard way to ask"
        yield Finding(device.label, "note", f"its free memory is unknown, so preflight cannot pass a job on it: {why}")
    for condition in active_conditions(device.conditions):
        if condition.level == "warning":
            yield Finding(device.label, "problem", condition.message, condition.fix)
    if device.compute_mode == "prohibited":
        fix = f"Run `sudo nvidia-smi -i {device.index} -c DEFAULT`."
        yield Finding(device.label, "problem", "its compute mode forbids every process", fix)
    if device.lease_problem:
        yield Finding(
            device.label, "problem", device.lease_problem, "Check the folder's permissions, or GPUPROBE_STATE_DIR."
        )


def _of_environment(snapshot: Snapshot, environ: Mapping[str, str]) -> Iterator[Finding]:
    runtimes = {runtime for device in snapshot.devices for runtime in device.limits}
    notes = (visible_devices(snapshot.devices, runtime, environ).note for runtime in sorted(runtimes))
    for note in dict.fromkeys(filter(None, notes)):
        yield Finding("environment", "note", note)
    if not visible_devices(snapshot.devices, "cuda", environ).order_certain:
        fix = "Set CUDA_DEVICE_ORDER=PCI_BUS_ID, or name MIG slices by UUID, as `gpuprobe run` does."
        yield Finding("environment", "note", "CUDA may number these devices differently from NVML", fix)
    if any(process.user is None for device in snapshot.devices for process in device.processes or ()):
        fix = "In a container, share the host's PIDs (`--pid host`, or hostPID). Elsewhere, check /proc's hidepid."
        yield Finding("environment", "note", "some processes that hold memory cannot be seen from here", fix)
