"""AMD cards for the real ROCm SMI library to find: a made-up /sys, mounted in a private namespace."""

from __future__ import annotations

import ctypes.util
import functools
import os
import shutil
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.rigs.compiler import MissingPackageError
from tests.rigs.pocl import no_opencl_env

GIB = 2**30
_MOUNT = (
    # PoCL learns of the CPU from /sys/devices/system.
    'mount --rbind /sys/devices/system "$0/devices/system" && mount --rbind "$0" /sys && '
    # The rig's own /dev holds the cards' files, and the few real ones that programs need.
    'for name in null zero urandom; do mount --bind /dev/$name "$0/../dev/$name" || exit; done && '
    'mount --rbind "$0/../dev" /dev && mount -t tmpfs none /dev/shm && exec "$@"'
)


@dataclass(slots=True)
class Card:
    """In the kernel's own units. A reading of None has no file."""

    bus: int
    unique_id: int | None
    name: str | bytes | None = "AMD Instinct MI210"
    target: int = 90010
    total: int | None = 64 * GIB
    used: int | str | None = 0
    gtt_total: int = 128 * GIB
    gtt_used: int = 0
    # The memory that KFD offers each node, where that is not an equal share of the VRAM.
    bank: int | None = None
    partitions: int = 1
    # Each node's unique_id, where it is not the card's.
    kfd_ids: tuple[int, ...] = ()
    # False for a card that only drives a display, which KFD does not list.
    computes: bool = True
    # The N of cardN, where it does not follow the last card's.
    number: int | None = None
    utilization: int | None = 0
    temperature: int | None = 41_000
    power: int | None = 43_000_000
    power_limit: int | None = 300_000_000
    clock: int | None = 800_000_000
    memory_clock: int | None = 1_600_000_000
    ecc_corrected: int | None = 0
    ecc_uncorrected: int = 0
    gpu_metrics: bytes | None = None
    # Further files in the card's folder, by path.
    files: dict[str, object] = field(default_factory=dict)
    runtime_status: str = "active"
    # PID -> bytes. On a partitioned card they are the first partition's.
    processes: dict[int, int] = field(default_factory=dict)

    @property
    def uuid(self) -> str:
        return f"GPU-{self.unique_id:016x}"

    @property
    def address(self) -> str:
        return f"0000:{self.bus:02x}:00.0"


def card(index: int, **values) -> Card:
    return Card(**{"bus": 0xC1 + index, "unique_id": 0x5EED_0000_0000_00A0 + index} | values)


class RocmRig:
    """A command sees these cards when it is run through `wrap`, with `env`. Changes reach it at once."""

    def __init__(self, folder, cards: int | list[Card] = 2):
        _check_packages()
        self.root = Path(folder, "sys")
        self.cards = [card(index) for index in range(cards)] if isinstance(cards, int) else cards
        self._written: set[Path] = set()
        (self.root / "devices/system").mkdir(parents=True, exist_ok=True)
        self.dev = Path(folder, "dev")
        (self.dev / "shm").mkdir(parents=True, exist_ok=True)
        for name in ("null", "zero", "urandom", "kfd"):
            (self.dev / name).touch()
        self._link(self.dev / "fd", Path("/proc/self/fd"), relative=False)
        self.save()
        self.env = no_opencl_env(folder)

    def wrap(self, command) -> list[str]:
        """The command keeps its PID, so signals reach it."""
        return ["unshare", "-Urm", "sh", "-c", _MOUNT, str(self.root), *map(str, command)]

    def set(self, index: int, **values) -> None:
        for name, value in values.items():
            setattr(self.cards[index], name, value)
        self.save()

    def device_folder(self, index: int) -> Path:
        return self.root / "devices/pci0000:00" / self.cards[index].address

    def save(self) -> None:
        before, self._written = self._written, set()
        self._write("module/amdgpu", {"initstate": "live", "version": "6.10.5"})
        (self.root / "class/kfd/kfd/proc").mkdir(parents=True, exist_ok=True)
        self._write("class/kfd/kfd/topology/nodes/0", {"gpu_id": 0, "properties": "cpu_cores_count 8\nsimd_count 0"})
        (self.root / "class/kfd/kfd/topology/nodes/0/io_links").mkdir(exist_ok=True)
        node = number = 0
        for index, each in enumerate(self.cards):
            number = number if each.number is None else each.number
            self._write_card(self.device_folder(index), each, index)
            for partition in range(each.partitions):
                extra = self.root / f"devices/platform/amdgpu_xcp_{number}"
                self._write_drm(extra if partition else self.device_folder(index), number)
                if each.computes:
                    node += 1
                    self._write_node(each, node, partition, 128 + number)
                number += 1
        for path in before - self._written:
            path.unlink()
        for process in (self.root / "class/kfd/kfd/proc").iterdir():
            if not (process / "pasid").exists():
                shutil.rmtree(process)

    def _write_card(self, folder: Path, each: Card, index: int) -> None:
        files = {
            "vendor": "0x1002",
            "device": "0x740f",
            "class": "0x038000",
            "vbios_version": "113-D67301-063",
            "product_name": each.name,
            "unique_id": None if each.unique_id is None else f"{each.unique_id:016x}",
            "mem_info_vram_total": each.total,
            "mem_info_vram_used": each.used,
            "mem_info_gtt_total": each.gtt_total,
            "mem_info_gtt_used": each.gtt_used,
            "gpu_busy_percent": each.utilization,
            "mem_busy_percent": each.utilization and each.utilization // 2,
            "gpu_metrics": each.gpu_metrics,
            "current_compute_partition": "CPX" if each.partitions > 1 else None,
            "power/control": "auto",
            "power/runtime_status": each.runtime_status,
        }
        if each.ecc_corrected is not None:
            files["ras/umc_err_count"] = f"ue: {each.ecc_uncorrected}\nce: {each.ecc_corrected}"
        self._write(folder, files | each.files)
        sensors = {
            "name": "amdgpu",
            "in0_label": "vddgfx",
            "temp1_label": "edge",
            "temp1_input": each.temperature,
            "power1_average": each.power,
            "power1_cap": each.power_limit,
            "freq1_input": each.clock,
            "freq2_input": each.memory_clock,
        }
        self._write(folder / f"hwmon/hwmon{index}", sensors)
        self._link(self.root / "bus/pci/devices" / each.address, folder)
        self._link(folder / "driver", self.root / "bus/pci/drivers/amdgpu")

    def _write_drm(self, folder: Path, number: int) -> None:
        for name in (f"card{number}", f"renderD{128 + number}"):
            self._link(folder / "drm" / name / "device", folder)
            self._link(self.root / "class/drm" / name, folder / "drm" / name)

    def _write_node(self, each: Card, node: int, partition: int, render_minor: int) -> None:
        gpu_id = 40000 + node
        properties = {
            "cpu_cores_count": 0,
            "simd_count": 416,
            "lds_size_in_kb": 64,
            "array_count": 8,
            "simd_arrays_per_engine": 1,
            "cu_per_simd_array": 14,
            "gfx_target_version": each.target,
            "vendor_id": 0x1002,
            "location_id": each.bus << 8 | partition,
            "domain": 0,
            "drm_render_minor": render_minor,
            "hive_id": 0,
            "unique_id": each.kfd_ids[partition] if each.kfd_ids else each.unique_id or 0,
        }
        bank = each.bank or (each.total or 0) // each.partitions
        files = {
            "gpu_id": gpu_id,
            "properties": "\n".join(f"{name} {value}" for name, value in properties.items()),
            "mem_banks/0/properties": f"heap_type 1\nsize_in_bytes {bank}",
        }
        self._write(f"class/kfd/kfd/topology/nodes/{node}", files)
        (self.root / f"class/kfd/kfd/topology/nodes/{node}/io_links").mkdir(exist_ok=True)
        for pid, size in each.processes.items() if not partition else ():
            files = {"pasid": 32768, f"vram_{gpu_id}": size, f"queues/{node - 1}/gpuid": gpu_id}
            self._write(f"class/kfd/kfd/proc/{pid}", files)

    def _write(self, folder, files: dict) -> None:
        for name, value in files.items():
            if value is not None:
                path = self.root / folder / name
                path.parent.mkdir(parents=True, exist_ok=True)
                draft = self.root.with_name("draft")
                draft.write_bytes(value if isinstance(value, bytes) else f"{value}\n".encode())
                draft.replace(path)
                self._written.add(path)

    def _link(self, path: Path, target: Path, *, relative=True) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.is_symlink():
            path.symlink_to(os.path.relpath(target, path.parent) if relative else target)


@functools.cache
def _check_packages() -> None:
    if not ctypes.util.find_library("rocm_smi64"):
        raise MissingPackageError("needs librocm_smi64, from the package librocm-smi64-1")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        raise MissingPackageError("needs `unshare -Urm`, from the package util-linux, and user namespaces")
