"""AMD cards and their partitions, from sysfs and KFD alone."""

from __future__ import annotations

import errno
import os

from gpuprobe.backends import amd_topology, pci
from gpuprobe.backends.amd_metrics import Metrics, pcie_generation
from gpuprobe.backends.amd_topology import KFD, Unit
from gpuprobe.backends.base import (
    AbsentError,
    SlowReading,
    first_number,
    known,
    listing,
    meminfo,
    read_number,
    read_numbers,
    read_text,
    scaled,
)
from gpuprobe.backends.process_owners import ProcessOwners

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request

_APUS = ("gfx902", "gfx909", "gfx90c", "gfx1033", "gfx1035", "gfx1036", "gfx1037", "gfx1103", "gfx115")
# KFD's figure for a discrete card is its VRAM, less a small reserve.
_SAME_SIZE = 0.05
_SENSOR_FILES = ("temp1_input", "temp2_input", "power1_average", "power1_input")
# A virtual card can have the files without the sensors.
_NO_SUCH_SENSOR = (errno.ENOENT, errno.EACCES, errno.EINVAL, errno.EOPNOTSUPP)


class Reader:
    def __init__(self, request: Request) -> None:
        self._watching = request.get("watch", False)
        self._owners = ProcessOwners()
        self._generation: object = None
        # By PCI address.
        self._units: dict[str, list[Unit]] = {}
        self._kept: dict[str, tuple[Metrics, SlowReading]] = {}

    def answer(self, request: Request) -> Reading:
        if (generation := amd_topology.generation()) != self._generation:
            self._generation, self._units, self._kept = generation, {}, {}
            for unit in amd_topology.find_units(for_daemon=self._watching):
                self._units.setdefault(unit.address, []).append(unit)
            self._cards_changed()
        if not self._units:
            raise AbsentError("amdgpu drives no card that this process may use", may_arrive=True)
        self._owners.next_poll()
        held = _processes()
        found = [self._read_card(units, held, request) for units in self._units.values()]
        return {
            "devices": sorted((device for _, devices in found for device in devices), key=lambda each: each["index"]),
            "cards": [card for card, _ in found if card],
            "display_only": [unit.identity["uuid"] for unit, *_ in self._units.values() if not unit.computes],
        }

    def _cards_changed(self) -> None:
        pass

    def _read_card(
        self, units: list[Unit], held: dict[int, dict[int, int | None]] | None, request: Request
    ) -> tuple[Reading | None, list[Reading]]:
        """The whole card if it is partitioned, and its devices."""
        first = units[0]
        kept = self._kept.pop(first.address, None)
        if read_number(f"{first.folder}/vendor", 16) != pci.AMD:
            lost = {"up": False, "healthy": False, "problems": ["lost: it has left the bus"]}
            return None, [unit.identity | lost for unit in units]
        devices = [self._read_unit(unit, held) for unit in units]
        whole: Reading = {}
        conditions = self._access(first)
        # Its memory counters are the driver's, and reading them does not wake it.
        if first.may_sleep and pci.is_asleep(first.folder) and self._watching:
            devices = [device | {"problems": [*device.get("problems", ()), pci.ASLEEP]} for device in devices]
        else:
            metrics, slow = self._kept[first.address] = kept or (
                Metrics(first.folder),
                SlowReading(devices[0]["index"]),
            )
            whole = dict(slow.get(request, lambda _: _errors(first)))
            conditions |= whole.pop("conditions") | {"sensors_failed": _sensors_fail(first)}
            if request.get("sensors"):
                whole |= _pcie(first) | metrics.read() | self._sensors(first)
                if "interconnect_bytes" in whole or whole["interconnect_errors"]:
                    whole["interconnect"] = "xgmi"
            for unit, device in zip(units, devices, strict=True):
                if unit.partition is not None:
                    device["utilization_ratio"] = metrics.utilization(unit.partition, unit.partitions)
        devices = [device | {"conditions": conditions} for device in devices]
        if first.partition is None:
            return None, [devices[0] | whole]
        card = {"uuid": first.identity["parent_uuid"], "parent_uuid": None, "card_share": None}
        return first.identity | card | whole, devices

    def _access(self, unit: Unit) -> dict[str, bool]:
        """A daemon's own rights say nothing of its callers', so there it is only noted."""
        denied = not os.access("/dev/kfd", os.R_OK | os.W_OK) or os.path.isdir("/dev/kfd")
        return {"kfd_hidden" if self._watching else "kfd_denied": denied} if unit.computes else {}

    def _read_unit(self, unit: Unit, every: dict[int, dict[int, int | None]] | None) -> Reading:
        held = None if every is None or unit.gpu_id is None else every.get(unit.gpu_id, {})
        device = unit.identity | self._memory(unit, held)
        if held is not None:
            device["processes"] = [self._owners.process(pid, size) for pid, size in sorted(held.items())]
        return device

    def _memory(self, unit: Unit, held: dict[int, int | None] | None) -> Reading:
        total, used = self._pool(unit, "vram")
        sizes = None if held is None or None in held.values() else sum(filter(None, held.values()))
        bank, unified = unit.bank_bytes, _takes_host_memory(unit, total)
        if unified:
            total, used = bank, self._pool(unit, "gtt")[1]
            used = sizes if used is None else used
        # HIP gets no more than KFD offers. Use above the card's own total is left as it is, to be found impossible.
        if total and bank and unit.partition is None and (unified or (used or 0) <= total):
            total = min(total, bank)
            used = used and min(used, total)
        free = None if total is None or used is None else total - used
        if unit.partition is not None:
            # The card's counters cover every partition, so one's own use is the sum of its processes'.
            free = (
                None if free is None or bank is None or sizes is None else min(bank if unified else free, bank - sizes)
            )
            total, used, free = bank, sizes and min(sizes, bank or sizes), free and max(0, free)
        if unified and free is not None:
            available = meminfo()[1]
            free = None if available is None else min(free, available)
        figures = {"total_bytes": total, "free_bytes": free, "used_bytes": used, "unified_memory": unified}
        if unit.hides_partitions:
            return figures | {"free_bytes": None, "problems": ["it is partitioned, and its partitions cannot be read"]}
        return figures | ({"problems": ["its memory counters cannot be read"]} if free is None else {"healthy": True})

    def _pool(self, unit: Unit, pool: str) -> tuple[int | None, int | None]:
        """The total and the used bytes of `vram` or `gtt`."""
        prefix = f"{unit.folder}/mem_info_{pool}"
        return read_number(f"{prefix}_total"), read_number(f"{prefix}_used")

    def _sensors(self, unit: Unit) -> Reading:
        """Those that answer."""
        hwmon = unit.hwmon
        return known(
            utilization_ratio=scaled(read_number(f"{unit.folder}/gpu_busy_percent"), 100),
            memory_utilization_ratio=scaled(read_number(f"{unit.folder}/mem_busy_percent"), 100),
            # The edge sensor, or the junction's on cards that have none.
            temperature_celsius=scaled(first_number(hwmon, "temp1_input", "temp2_input"), 1000),
            memory_temperature_celsius=scaled(first_number(hwmon, "temp3_input"), 1000),
            power_watts=scaled(first_number(hwmon, "power1_average", "power1_input"), 10**6),
            power_limit_watts=scaled(first_number(hwmon, "power1_cap"), 10**6),
            energy_joules=scaled(first_number(hwmon, "energy1_input"), 10**6),
            clocks_hertz=known(graphics=first_number(hwmon, "freq1_input"), memory=first_number(hwmon, "freq2_input")),
        )


def _takes_host_memory(unit: Unit, vram: int | None) -> bool:
    """Whether KFD offers HIP the host's memory (GTT) in place of the VRAM, which on an APU is set aside at boot."""
    if not unit.bank_bytes:
        return False
    if vram is None:
        # Newer kernels give MI300A, which has no VRAM, none of the files.
        return not any(name.startswith("mem_info_vram_") for name in listing(unit.folder))
    # Kernels up to 6.15 offer GTT even where the VRAM is larger.
    smaller = unit.bank_bytes < vram * (1 - _SAME_SIZE) and (unit.identity["architecture"] or "").startswith(_APUS)
    return smaller or unit.bank_bytes > vram * (1 + _SAME_SIZE)


def _processes() -> dict[int, dict[int, int | None]] | None:
    """KFD's id for a device -> PID -> bytes. ROCm SMI gives only a process's sum over all cards."""
    try:
        pids = list(filter(str.isdecimal, os.listdir(f"{KFD}/proc")))
    except OSError:
        return None
    held: dict[int, dict[int, int | None]] = {}
    for pid in pids:
        folder = f"{KFD}/proc/{pid}"
        # A process has a counter for every card, whether it uses the card or not.
        counters = (name for name in listing(folder) if name.startswith("vram_") and name[5:].isdecimal())
        sizes = {int(name[5:]): read_number(f"{folder}/{name}") for name in counters}
        queued = {read_number(f"{folder}/queues/{queue}/gpuid") for queue in listing(f"{folder}/queues")}
        for gpu_id in {gpu_id for gpu_id, size in sizes.items() if size} | queued:
            if gpu_id is not None:
                held.setdefault(gpu_id, {})[int(pid)] = sizes.get(gpu_id)
    return held


def _errors(unit: Unit) -> Reading:
    """The error counts of every block of the card. Reading them asks its firmware, which is slow."""
    folder = f"{unit.folder}/ras"
    # MI300 may name a block's file aca_BLOCK, beside or in place of BLOCK_err_count.
    names = (name for name in sorted(listing(folder)) if name.endswith("_err_count") or name.startswith("aca_"))
    files = {name.removeprefix("aca_").removesuffix("_err_count"): name for name in names}
    blocks = {block: counts for block, name in files.items() if "ue" in (counts := read_numbers(f"{folder}/{name}"))}

    def summed(counts: list[dict[str, int]]) -> dict[str, int]:
        kinds = {"corrected": "ce", "uncorrected": "ue"} if counts else {}
        return {kind: sum(each.get(key, 0) for each in counts) for kind, key in kinds.items()}

    everywhere = summed(list(blocks.values()))
    return {
        "conditions": {"uncorrected_errors": everywhere["uncorrected"] > 0} if blocks else {},
        "ecc_errors": everywhere,
        "interconnect_errors": summed([counts for block, counts in blocks.items() if block.startswith("xgmi")]),
        "pcie_replays": read_number(f"{unit.folder}/pcie_replay_count"),
    }


def _pcie(unit: Unit) -> Reading:
    speed = (read_text(f"{unit.folder}/current_link_speed") or "").partition(" ")[0]
    return {
        "pcie_link_width": read_number(f"{unit.folder}/current_link_width"),
        "pcie_max_link_width": read_number(f"{unit.folder}/max_link_width"),
        "pcie_generation": pcie_generation(float(speed)) if speed.replace(".", "", 1).isdecimal() else None,
    }


def _sensors_fail(unit: Unit) -> bool:
    """Whether it has sensors and none can be read, as during a reset. A sleeping card may refuse too."""
    failed = False
    for name in _SENSOR_FILES:
        try:
            with open(f"{unit.hwmon}/{name}", "rb", buffering=0) as sensor:
                int(sensor.read(32))
        except (OSError, ValueError) as error:
            failed |= getattr(error, "errno", None) not in _NO_SUCH_SENSOR
        else:
            return False
    return failed and not pci.is_asleep(unit.folder)
