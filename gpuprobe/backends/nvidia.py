"""NVIDIA's rules: CUDA's limits, the size of its context, and how it numbers cards. `nvml` is the reader."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuprobe.backends import pci
from gpuprobe.backends.vendor import (
    RESET,
    Allowance,
    Condition,
    Vendor,
    Visible,
    ends_at,
    entries,
    named,
    variable_note,
)

if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading
    from gpuprobe.snapshot import Device, Runtime

CUDA, ORDER = "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"
GENERIC_CAPABILITY = 89

# A context sets memory aside for every thread that the card can keep resident: CUDA's default stack of 1 KiB, and as
# much again as an allowance for the driver's own tables, which are not published.
_BYTES_PER_THREAD = 2048
_LEAST_CONTEXT = 64 * 2**20
# Compute capability -> (resident threads a multiprocessor, multiprocessors of the largest part).
_ARCHITECTURES = {
    30: (2048, 15), 50: (2048, 24), 60: (2048, 56), 61: (2048, 30), 70: (2048, 84), 75: (1024, 72),
    80: (2048, 108), 86: (1536, 84), 87: (1536, 16), 89: (1536, 142), 90: (2048, 132),
    100: (2048, 148), 110: (1536, 20), 120: (1536, 188), 121: (1536, 48),
}  # fmt: skip
# Multiprocessors of the parts that are much smaller than their architecture's largest, by a word of their name.
_MULTIPROCESSORS = {
    "1050": 6, "1060": 10, "1070": 19, "1080": 28, "1650": 16, "1660": 24, "2060": 34, "2070": 40, "t4": 40,
    "a30": 56, "3050": 20, "3060": 28, "3060ti": 38, "3070": 48, "a2": 10, "a16": 10, "a2000": 26, "a4000": 48,
    "a5000": 64, "4050": 20, "4060": 24, "4060ti": 34, "4070": 56, "4070ti": 66, "4080": 80, "4090": 128, "l4": 58,
    "5060": 36, "5070": 48, "5070ti": 70, "5080": 84,
}  # fmt: skip
# For a part that is not named above. The densest, such as the RTX 3080 with 68 on 10 GB, have about this many.
_MOST_MULTIPROCESSORS_A_GIB = 7
_MIG_SHARES = 7

# The levels follow DCGM's health watches and diagnostics. NVML says that a pending remap does not affect new work.
# https://github.com/NVIDIA/DCGM/blob/72fa3feaa67d716a75323a8f47c34ff3ee73f824/modules/health/DcgmHealthWatch.cpp
_FABRIC = "Run `sudo systemctl restart nvidia-fabricmanager`, and check that it is of the driver's version."
_REPLACE = "Drain it and run NVIDIA's field diagnostic; it may need to be replaced."
_START = "Check that libcuda is of the driver's version, and run `sudo nvidia-modprobe -u -c0` or reload nvidia_uvm."
CONDITIONS = {
    "reset_required": Condition("fault", "it needs a reset", RESET),
    "reboot_required": Condition("fault", "its host needs a reboot", "Drain the host and reboot it."),
    "row_remap_failed": Condition("fault", "it has failed to remap a bad memory row", _REPLACE),
    "row_remap_pending": Condition("warning", "a bad memory row will be remapped at its next reset", RESET),
    "page_retirement_pending": Condition("fault", "it needs a reset to retire a bad memory page", RESET),
    "sram_threshold_exceeded": Condition("fault", "its uncorrected SRAM errors are over the threshold", _REPLACE),
    "fabric_not_registered": Condition("fault", "it is not registered with the NVLink fabric", _FABRIC),
    "fabric_unhealthy": Condition("fault", "its NVLink fabric is unhealthy", f"{_FABRIC} Then reset the card."),
    "fabric_degraded": Condition("warning", "its NVLink bandwidth is degraded", "Check `nvidia-smi nvlink -s`."),
    "fabric_manager_down": Condition("fault", "CUDA waits for the fabric manager (cuInit error 802)", _FABRIC),
    "cuda_init_failed": Condition("fault", "CUDA cannot start (cuInit fails)", _START),
    "cuda_sees_no_device": Condition(
        "warning", "CUDA sees no device from here (cuInit error 100)", "Check this user's access to /dev/nvidia*."
    ),
    "no_mig_slice": Condition(
        "fault",
        "MIG is on, and it has no slice to use",
        "Create slices with `sudo nvidia-smi mig -cgi PROFILE -C`, or turn MIG off.",
    ),
}


class Nvidia(Vendor):
    name, title, pci_id, runtime, backends = "nvidia", "NVIDIA", pci.NVIDIA, "cuda", ("nvml",)
    architecture_prefix, variables, kernel_drivers = "sm_", (CUDA,), ("nvidia",)
    conditions = CONDITIONS
    container_fix = "Start the container with `--gpus all`, and with `utility` in NVIDIA_DRIVER_CAPABILITIES."

    def watched_paths(self) -> Sequence[str]:
        folders = filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
        return "/dev/nvidiactl", "/sys/module/nvidia", *(f"{folder}/libnvidia-ml.so.1" for folder in folders)

    def access_fix(self, detail: str) -> str:
        if "not found" in detail:
            return "Install the driver's libraries (libnvidia-ml1 or libnvidia-compute), or set LD_LIBRARY_PATH."
        return "Run `sudo nvidia-smi` once to create /dev/nvidiactl, and check that this user may open it."

    def limits(self, architecture: str, total_bytes: int | None) -> dict[Runtime, Reading]:
        # A kernel may opt in to more shared memory, but gets no more unless it does.
        both = {"max_work_group_size": 1024, "max_work_item_sizes": (1024, 1024, 64), "local_memory_bytes": 48 * 1024}
        opencl = {"max_allocation_bytes": total_bytes and total_bytes // 4, "uniform_work_groups": True}
        return {"cuda": both | {"max_allocation_bytes": total_bytes}, "opencl": both | opencl}

    def context(self, device: Device, runtime: Runtime) -> Allowance:
        capability = compute_capability(device) or GENERIC_CAPABILITY
        threads, multiprocessors = _ARCHITECTURES[latest_up_to(capability, list(_ARCHITECTURES))]
        if device.total_bytes and not device.parent_uuid:
            multiprocessors = min(multiprocessors, _MOST_MULTIPROCESSORS_A_GIB * device.total_bytes // 2**30)
        for word in re.findall(r"[a-z\d]+", re.sub(r"[\s-]+ti\b", "ti", device.name.lower())):
            multiprocessors = _MULTIPROCESSORS.get(word, multiprocessors)
        if shares := re.search(r"\b([1-7])g\.\d+gb", device.name):
            multiprocessors = multiprocessors * int(shares[1]) // _MIG_SHARES
        size = max(_LEAST_CONTEXT, threads * multiprocessors * _BYTES_PER_THREAD)
        return Allowance(size, size // 4)

    def visible(self, gpus: Sequence[Device], runtime: Runtime, environ: Mapping[str, str]) -> Visible:
        gpus = _in_bus_order(gpus)
        # An index counts whole cards, however they are sliced.
        cards: dict[str, list[Device]] = {}
        for gpu in gpus:
            cards.setdefault(_cuda_name(gpu.parent_uuid or gpu.uuid), []).append(gpu)
        # CUDA puts the fastest card first by default, and only equals follow the bus.
        by_bus = len({gpu.name for gpu in gpus if gpu.up}) < 2 or environ.get(ORDER) == "PCI_BUS_ID"

        if (value := environ.get(CUDA)) is None:
            # Once there is a slice, CUDA takes one and ignores the whole cards.
            ordered = sorted(gpus, key=lambda gpu: gpu.parent_uuid is None)
            return Visible(tuple(ordered), len(gpus) == 1 if ordered[0].parent_uuid else by_bus)
        by_uuid = value.strip().startswith(("GPU-", "MIG-"))
        names, numbered = cards | {_cuda_name(gpu.uuid): [gpu] for gpu in gpus}, dict(enumerate(cards.values()))
        shown: dict[str, Device] = {}
        certain, mistake = by_uuid or by_bus, None
        for entry in entries(value):
            number = re.match(r"\+?\d{1,9}", entry)
            found = named(entry, names) if by_uuid else numbered.get(int(number[0])) if number else None
            if not found:
                mistake = ends_at(entry)
                break
            if found[0].uuid in shown:
                shown, mistake = {}, "names a device twice, so CUDA sees none"
                break
            shown |= {gpu.uuid: gpu for gpu in found}
            certain &= len(found) == 1
        note = variable_note(CUDA, value, len(shown), len(gpus), mistake)
        return Visible(tuple(shown.values()), certain or not shown, note)

    def export(self, chosen: Sequence[Device], gpus: Sequence[Device], runtime: Runtime) -> dict[str, str]:
        """By index where that is sure, since DeepSpeed's launcher and many vLLM releases take no UUID."""
        # CUDA does not number a lost card, and beside a MIG slice it ignores the whole ones.
        if all(gpu.up and not gpu.parent_uuid and (gpu.pci_bus_id or len(gpus) == 1) for gpu in gpus):
            order = [gpu.uuid for gpu in _in_bus_order(gpus)]
            return {CUDA: ",".join(str(order.index(device.uuid)) for device in chosen), ORDER: "PCI_BUS_ID"}
        return {CUDA: ",".join(_cuda_name(device.uuid) for device in chosen)}


def compute_capability(device: Device) -> int | None:
    match = re.fullmatch(r"sm_(\d{2,3})[a-z]?", device.architecture or "")
    return int(match[1]) if match else None


def latest_up_to(capability: int, known: list[int]) -> int:
    return max((each for each in known if each <= capability), default=min(known))


def _in_bus_order(gpus: Sequence[Device]) -> Sequence[Device]:
    return sorted(gpus, key=lambda gpu: gpu.pci_bus_id or "") if all(gpu.pci_bus_id for gpu in gpus) else gpus


def _cuda_name(uuid: str) -> str:
    """NVML on Jetson gives a UUID without the prefix that CUDA wants."""
    return f"GPU-{uuid}" if re.match(r"[0-9a-f]{8}-", uuid) else uuid
