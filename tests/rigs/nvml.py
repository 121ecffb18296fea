"""NVIDIA cards for the real pynvml to find: a stand-in library, steered through a state file."""

from __future__ import annotations

import os
import sys
import threading
from dataclasses import dataclass, field
from pathlib import Path

from tests.rigs.compiler import MissingPackageError, shared_library
from tests.rigs.pocl import no_opencl_env

GIB = 2**30
NOT_SUPPORTED, NO_PERMISSION, NOT_LOADED, LOST, RESET_REQUIRED, MISMATCH, UNKNOWN = 3, 4, 9, 15, 16, 18, 999
PROHIBITED, EXCLUSIVE_PROCESS = 2, 3

# In the order of the enum in nvml.c, after PARENT.
NUMBERS = (
    *("error", "memory_error", "mig", "bus", "major", "minor", "total", "free", "reserved", "compute_mode"),
    *("utilization", "memory_utilization", "temperature", "power", "power_limit", "energy", "clock", "memory_clock"),
    *("throttle", "ecc_corrected", "ecc_uncorrected", "recovery_action", "remap_failed", "gpu_instance"),
    *(
        "sensor_error",
        "remap_pending",
        "remapped_correctable",
        "remapped_uncorrectable",
        "retirement_pending",
        "sram_exceeded",
    ),
    *("fabric_state", "fabric_status", "fabric_mask", "memory_temperature", "encoder", "decoder", "pcie_width"),
    *("pcie_replays", "pcie_kib", "nvlinks", "nvlinks_down", "nvlink_errors", "nvlink_kib", "gpm"),
    *("numa_node", "process_utilization", "fabric_summary"),
)


@dataclass(slots=True)
class Card:
    """A card or a MIG slice, in NVML's own units. A reading of None is not supported."""

    uuid: str
    name: str | bytes = "NVIDIA A100-SXM4-80GB"
    bus: int | None = 0x10
    major: int | None = 8
    minor: int | None = 0
    total: int = 80 * GIB
    free: int = 80 * GIB
    reserved: int = 0
    # What every call on the card answers, and what only the memory calls do.
    error: int = 0
    memory_error: int = 0
    compute_mode: int | None = 0
    utilization: int | None = 0
    memory_utilization: int | None = 0
    temperature: int | None = 34
    power: int | None = 62_000
    power_limit: int | None = 400_000
    energy: int | None = 5_000_000
    clock: int | None = 1410
    memory_clock: int | None = 1593
    throttle: int | None = 0
    ecc_corrected: int | None = 0
    ecc_uncorrected: int | None = 0
    recovery_action: int | None = None
    remap_failed: int | None = 0
    gpu_instance: int | None = None
    # What only the sensors answer.
    sensor_error: int = 0
    remap_pending: int = 0
    remapped_correctable: int = 0
    remapped_uncorrectable: int = 0
    retirement_pending: int | None = None
    sram_exceeded: int | None = 0
    fabric_state: int = 0
    fabric_status: int = 0
    fabric_mask: int = 0
    # Only version 3 of the structure has it.
    fabric_summary: int | None = None
    memory_temperature: int | None = 40
    encoder: int | None = 0
    decoder: int | None = 0
    pcie_width: int | None = 16
    pcie_replays: int | None = 0
    pcie_kib: int | None = 1000
    nvlinks: int = 12
    nvlinks_down: int = 0
    # Of each kind on each link, and in each direction over all links.
    nvlink_errors: int = 0
    nvlink_kib: int = 0
    # GPM's graphics activity in percent, or None with no GPM. Every other metric is this divided by its number.
    gpm: int | None = None
    numa_node: int | None = None
    # Of the first process. The others are idle.
    process_utilization: int | None = 0
    # PID -> bytes, or None where NVML withholds them.
    processes: dict[int, int | None] = field(default_factory=dict)
    graphics_processes: dict[int, int | None] = field(default_factory=dict)
    # A list, even an empty one, turns MIG on.
    slices: list[Card] | None = None

    @property
    def mig(self) -> bool:
        return self.slices is not None


def card(index: int, **values) -> Card:
    return Card(**{"uuid": f"GPU-{0xA0 + index:02x}5e0000-1111-2222-3333-{index:012x}", "bus": 0x10 + index} | values)


def mig_slice(index: int, gib: int = 10, **values) -> Card:
    uuid = f"MIG-{0xB0 + index:02x}5e0000-1111-2222-3333-{index:012x}"
    name = f"NVIDIA A100-SXM4-80GB MIG {gib // 10}g.{gib}gb"
    return Card(
        **{"uuid": uuid, "name": name, "total": gib * GIB, "free": gib * GIB, "gpu_instance": index + 1} | values
    )


class NvmlRig:
    """A process sees these cards if `env` is in its environment when it starts. Changes reach it at once."""

    def __init__(
        self,
        folder,
        cards: int | list[Card] = 2,
        *,
        old_driver=False,
        libcuda=False,
        installed=True,
        wide_records=False,
    ):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True, exist_ok=True)
        self.cards = [card(index) for index in range(cards)] if isinstance(cards, int) else cards
        self._library = shared_library(
            "nvml.c", f"-isystem{_headers()}", *["-DOLD_DRIVER"] * old_driver, *["-DWIDE_RECORDS"] * wide_records
        )
        self._events: list[tuple[int, int]] = []
        self._generation = 0
        self._saving = threading.Lock()
        (self.folder / "generation").write_bytes(bytes(8))
        self.set_driver()
        if installed:
            self.install()
        if libcuda:
            (self.folder / "libcuda.so.1").symlink_to(self._library)
        search = os.pathsep.join(filter(None, [str(self.folder), os.environ.get("LD_LIBRARY_PATH")]))
        self.env = {"NVML_RIG": str(self.folder), "LD_LIBRARY_PATH": search, **no_opencl_env(self.folder)}

    def install(self) -> None:
        (self.folder / "libnvidia-ml.so.1").symlink_to(self._library)

    def set(self, index: int, **values) -> None:
        for name, value in values.items():
            setattr(self.cards[index], name, value)
        self.save()

    def set_driver(self, *, hang=False, crash=False, init_error=0, init_seconds=0.0, drift=False, cuda_error=0) -> None:
        """With no arguments, a healthy driver. With `drift`, sensors change from one reading to the next.

        A negative `cuda_error` is a signal that cuInit raises.
        """
        self._driver = [hang, crash, init_error, init_seconds * 1000, drift, cuda_error]
        self.save()

    def raise_xid(self, index: int, code: int) -> None:
        self._events.append((index, code))
        self.save()

    def save(self) -> None:
        devices = [(-1, each) for each in self.cards]
        devices += [(parent, each) for parent, whole in enumerate(self.cards) for each in whole.slices or ()]
        lines = [_numbers(*self._driver, len(self.cards), len(devices), len(self._events))]
        lines += (_device_line(parent, device) for parent, device in devices)
        lines += (_numbers(*event) for event in self._events)
        with self._saving:
            (self.folder / "next").write_text("\n".join(lines) + "\n")
            (self.folder / "next").replace(self.folder / "state")
            self._generation += 1
            with open(self.folder / "generation", "r+b") as counter:
                counter.write(self._generation.to_bytes(8, sys.byteorder))


def _device_line(parent: int, device: Card) -> str:
    texts = (text.encode() if isinstance(text, str) else text for text in (device.uuid, device.name))
    held = [(pid, 0, size) for pid, size in device.processes.items()]
    held += [(pid, 1, size) for pid, size in device.graphics_processes.items()]
    numbers = _numbers(parent, *(getattr(device, name) for name in NUMBERS), len(held))
    return " ".join([*(f"x{text.hex()}" for text in texts), numbers, *(_numbers(*each) for each in held)])


def _numbers(*values) -> str:
    """As signed 64-bit numbers, which the library casts back."""
    return " ".join("-1" if value is None else str((int(value) + 2**63) % 2**64 - 2**63) for value in values)


def _headers() -> Path:
    for folder in sys.path:
        for header in Path(folder).glob("nvidia/*/include/nvml.h"):
            return header.parent
    raise MissingPackageError("needs nvml.h, from the PyPI package nvidia-nvml-dev")
