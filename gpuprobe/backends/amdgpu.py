"""AMD cards and their partitions, from sysfs and KFD alone."""

from __future__ import annotations

import os

from gpuprobe.backends import amd_topology, pci
from gpuprobe.backends.amd_topology import KFD, Unit
from gpuprobe.backends.base import (
    AbsentError,
    known,
    listing,
    meminfo,
    read_bytes,
    read_number,
    read_text,
    scaled,
)
from gpuprobe.backends.process_owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

# The groups of bits in indep_throttle_status, which version 1.3 of gpu_metrics has.
_THROTTLE_BITS = {"power": 0xFFFF, "current": 0xFFFF << 16, "thermal": 0xFFFFFF << 32}
_THROTTLE_AT, _HOTSPOT_CELSIUS_AT = slice(112, 120), slice(6, 8)
# RDNA 3 and 4 firmware sets this bit even when idle, so it is believed only of a card that is hot.
_HOTSPOT_BIT, _HOT_CELSIUS = 1 << 36, 100


class Reader:
    def __init__(self, request: Request) -> None:
        self._watching = request.get("watch", False)
        self._owners = ProcessOwners()
        self._generation: object = None
        self._units: list[Unit] = []

    def answer(self, request: Request) -> Reading:
        if (generation := amd_topology.generation()) != self._generation:
            self._generation, self._units = generation, amd_topology.find_units()
            self._cards_changed()
        if not self._units:
            raise AbsentError("amdgpu drives no card that this process may use", may_arrive=True)
        self._owners.next_poll()
        holders = _processes()
        return {
            "devices": [self._read(unit, holders, request.get("sensors", False)) for unit in self._units],
            "display_only": [unit.identity["uuid"] for unit in self._units if unit.gpu_id is None],
        }

    def _cards_changed(self) -> None:
        pass

    def _read(self, unit: Unit, holders: dict[int, dict[int, int | None]] | None, with_sensors: bool) -> Reading:
        if read_number(f"{unit.folder}/vendor", 16) != pci.AMD:
            return unit.identity | {"up": False, "healthy": False, "problems": ["lost: it has left the bus"]}
        held = None if holders is None or unit.gpu_id is None else holders.get(unit.gpu_id, {})
        device = unit.identity | self._memory(unit, held)
        if held is not None:
            device["processes"] = [self._owners.process(pid, size) for pid, size in sorted(held.items())]
        # Its memory counters are the driver's, and reading them does not wake it.
        if self._watching and unit.may_sleep and pci.is_asleep(unit.folder):
            device["problems"] = [*device.get("problems", ()), pci.ASLEEP]
        elif with_sensors and unit.partition is None:
            device |= self._sensors(unit)
        return device

    def _memory(self, unit: Unit, held: dict[int, int | None] | None) -> Reading:
        total, used = self._pool(unit, "vram")
        # An APU's VRAM is a small part set aside at boot, and KFD then offers host memory instead.
        unified = total is not None and (unit.bank_bytes or 0) > total * 1.05
        if unified:
            used, total = self._pool(unit, "gtt")[1], unit.bank_bytes
        free = None if total is None or used is None else total - used
        if unified and free is not None:
            available = meminfo()[1]
            free = None if available is None else max(0, min(free, available))
            used = min(used or 0, total or 0)
        if unit.partition is not None:
            # The card's counters cover every partition, so one's own use is the sum of its processes'.
            total, sizes = unit.bank_bytes, None if held is None else list(held.values())
            used = None if sizes is None or None in sizes else sum(filter(None, sizes))
            free = None if free is None or total is None or used is None else min(free, max(0, total - used))
            used = min(used, total) if used and total else used
        figures = {"total_bytes": total, "free_bytes": free, "used_bytes": used, "unified_memory": unified}
        return figures | ({"problems": ["its memory counters cannot be read"]} if free is None else {"healthy": True})

    def _pool(self, unit: Unit, pool: str) -> tuple[int | None, int | None]:
        """The total and the used bytes of `vram` or `gtt`."""
        prefix = f"{unit.folder}/mem_info_{pool}"
        return read_number(f"{prefix}_total"), read_number(f"{prefix}_used")

    def _sensors(self, unit: Unit) -> Reading:
        def first(*names: str) -> int | None:
            return next((value for name in names if (value := read_number(f"{unit.hwmon}/{name}")) is not None), None)

        return {
            "utilization_ratio": scaled(read_number(f"{unit.folder}/gpu_busy_percent"), 100),
            "memory_utilization_ratio": scaled(read_number(f"{unit.folder}/mem_busy_percent"), 100),
            # The edge sensor, or the junction's on cards that have none.
            "temperature_celsius": scaled(first("temp1_input", "temp2_input"), 1000),
            "power_watts": scaled(first("power1_average", "power1_input"), 10**6),
            "power_limit_watts": scaled(first("power1_cap"), 10**6),
            "energy_joules": scaled(first("energy1_input"), 10**6),
            "clocks_hertz": known(graphics=first("freq1_input"), memory=first("freq2_input")),
            "ecc_errors": _ecc_errors(unit),
            "throttle": _throttle(unit),
        }


def _processes() -> dict[int, dict[int, int | None]] | None:
    """KFD's id for a device -> PID -> bytes. ROCm SMI gives only a process's sum over all cards."""
    try:
        pids = list(filter(str.isdecimal, os.listdir(f"{KFD}/proc")))
    except OSError:
        return None
    holders: dict[int, dict[int, int | None]] = {}
    for pid in pids:
        folder = f"{KFD}/proc/{pid}"
        # A process has a counter for every card, whether it uses the card or not.
        counters = (name for name in listing(folder) if name.startswith("vram_") and name[5:].isdecimal())
        sizes = {int(name[5:]): read_number(f"{folder}/{name}") for name in counters}
        queued = {read_number(f"{folder}/queues/{queue}/gpuid") for queue in listing(f"{folder}/queues")}
        for gpu_id in {gpu_id for gpu_id, size in sizes.items() if size} | queued:
            if gpu_id is not None:
                holders.setdefault(gpu_id, {})[int(pid)] = sizes.get(gpu_id)
    return holders


def _ecc_errors(unit: Unit) -> dict[str, int]:
    """The memory controller's, which are the errors in VRAM."""
    lines = (line.split(": ") for line in (read_text(f"{unit.folder}/ras/umc_err_count") or "").split("\n"))
    counts = {line[0]: int(line[1]) for line in lines if len(line) == 2 and line[1].isdecimal()}
    return known(corrected=counts.get("ce"), uncorrected=counts.get("ue"))


def _throttle(unit: Unit) -> dict[str, bool]:
    table = read_bytes(f"{unit.folder}/gpu_metrics") or b""
    if table[2:4] != b"\x01\x03" or len(table) < _THROTTLE_AT.stop:
        return {}
    status = int.from_bytes(table[_THROTTLE_AT], "little")
    if status == 2**64 - 1:
        return {}
    if int.from_bytes(table[_HOTSPOT_CELSIUS_AT], "little") < _HOT_CELSIUS:
        status &= ~_HOTSPOT_BIT
    return {name: bool(status & bits) for name, bits in _THROTTLE_BITS.items()}
