"""AMD's rules: HIP's limits, the size of its context, and how ROCm numbers cards. `rocm` and `amdgpu` are readers."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuprobe.backends import pci
from gpuprobe.backends.nvidia import CUDA
from gpuprobe.backends.vendor import (
    Allowance,
    Condition,
    Diagnosis,
    Vendor,
    Visible,
    ends_at,
    entries,
    joined,
    named,
    variable_note,
)

if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading
    from gpuprobe.snapshot import Device, Runtime

HIP, ROCR, ORDINAL = "HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL"
GCN, INSTINCT = ("gfx7", "gfx8", "gfx900", "gfx906"), ("gfx908", "gfx90a", "gfx94", "gfx95")
_MODULE = "/sys/module/amdgpu"
# Allowances in MiB that no measurement backs: queues, scratch, and under HIP the code objects of rocBLAS and MIOpen.
_HIP_GCN, _HIP_RADEON, _HIP_INSTINCT, _OPENCL = 150, 300, 900, 64
_KFD_ACCESS = "Add the user to the `render` group and log in again. Start a container with `--device /dev/kfd`."
CONDITIONS = {
    "kfd_denied": Condition("fault", "this user cannot open /dev/kfd", _KFD_ACCESS),
    "kfd_hidden": Condition("note", "the daemon cannot open /dev/kfd, though jobs may", _KFD_ACCESS),
}


class Amd(Vendor):
    name, title, pci_id, runtime, backends = "amd", "AMD", pci.AMD, "hip", ("rocm", "amdgpu")
    architecture_prefix, variables, kernel_drivers = "gfx", (HIP, ROCR, ORDINAL, CUDA), ("amdgpu",)
    conditions = CONDITIONS
    container_fix = "Start the container with `--device /dev/kfd --device /dev/dri`."

    def watched_paths(self) -> Sequence[str]:
        return _MODULE, "/sys/class/kfd/kfd", "/sys/class/drm"

    def ruled_out(self) -> str | None:
        return None if os.path.exists(_MODULE) else "the amdgpu driver is not loaded"

    def diagnose(self, detail: str) -> Diagnosis:
        if "librocm" in detail:
            return "note", detail, "To have it too, install librocm-smi64-1 or set ROCM_PATH."
        return super().diagnose(detail)

    def limits(self, architecture: str, total_bytes: int | None) -> dict[Runtime, Reading]:
        local = (160 if architecture == "gfx950" else 64) * 1024
        both = {"max_work_item_sizes": (1024, 1024, 1024), "local_memory_bytes": local}
        most = total_bytes and total_bytes * 85 // 100
        return {
            "hip": both | {"max_allocation_bytes": total_bytes, "max_work_group_size": 1024},
            "opencl": both | {"max_allocation_bytes": most, "max_work_group_size": 256, "uniform_work_groups": False},
        }

    def context(self, device: Device, runtime: Runtime) -> Allowance:
        target = device.architecture or ""
        hip = _HIP_GCN if target.startswith(GCN) else _HIP_INSTINCT if target.startswith(INSTINCT) else _HIP_RADEON
        size = (_OPENCL if runtime == "opencl" else hip) * 2**20
        return Allowance(size, size // 2)

    def visible(self, gpus: Sequence[Device], runtime: Runtime, environ: Mapping[str, str]) -> Visible:
        """The ROCm runtime filters first, and the layer above it numbers what is left."""
        gpus, notes = _computing(gpus), []
        for variable in (ROCR, ORDINAL if runtime == "opencl" else HIP if HIP in environ else CUDA):
            if (value := environ.get(variable)) is None or not gpus:
                continue
            names, numbered = {gpu.uuid: [gpu] for gpu in gpus}, {str(at): [gpu] for at, gpu in enumerate(gpus)}
            shown: dict[str, Device] = {}
            mistake = None
            # Above the ROCm runtime, a space or a leading zero makes an entry invalid.
            for entry in entries(value) if variable == ROCR else value.removesuffix(",").split(","):
                found = named(entry, names) if entry.upper().startswith("GPU-") else numbered.get(entry)
                if not found or (variable == ROCR and found[0].uuid in shown):
                    mistake = ends_at(entry)
                    break
                shown[found[0].uuid] = found[0]
            notes.append(variable_note(variable, value, len(shown), len(gpus), mistake))
            gpus = list(shown.values())
        return Visible(tuple(gpus), True, joined(notes))

    def export(self, chosen: Sequence[Device], gpus: Sequence[Device], runtime: Runtime) -> dict[str, str]:
        agents = [device.uuid for device in _computing(gpus)]
        uuids = [device.uuid for device in chosen if device.uuid in agents]
        # Older kernels' partitions, and cards with no serial number, have no UUID that ROCm knows.
        by_uuid = all(re.fullmatch(r"GPU-[0-9a-f]{16}", uuid) for uuid in uuids)
        first = {ROCR: ",".join(uuids if by_uuid else (str(agents.index(uuid)) for uuid in uuids))}
        # The others number what is left. All are set, since vLLM refuses an inherited one that disagrees.
        return first | dict.fromkeys((HIP, CUDA, ORDINAL), ",".join(map(str, range(len(uuids)))))


def _computing(gpus: Sequence[Device]) -> Sequence[Device]:
    """Without any card that only drives a display."""
    return [gpu for gpu in gpus if "hip" in gpu.limits or not gpu.up] or gpus
