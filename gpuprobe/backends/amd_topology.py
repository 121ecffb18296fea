"""AMD's devices as the kernel lists them, in the order in which ROCm numbers them."""

from __future__ import annotations

import os

from gpuprobe.backends import pci
from gpuprobe.backends.base import listing, read_number, read_numbers, read_text

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading

KFD = "/sys/class/kfd/kfd"
_NODES = f"{KFD}/topology/nodes"
_DRM = "/sys/class/drm"
_MARKETING_NAMES = "/usr/share/libdrm/amdgpu.ids"
_DEVICE_HEAPS = (1, 2)
# Mode -> partitions. CPX has one for each die, of which models have different numbers.
_DIVIDED = {"DPX": 2, "TPX": 3, "QPX": 4, "CPX": None}


class Unit:
    """What a job can be given: a whole card, or one partition of it."""

    def __init__(self, address: str, folder: str, node: str | None = None, facts: dict[str, int] | None = None) -> None:
        self.address = address
        # The card's folder in sysfs, which its partitions share.
        self.folder = folder
        self.facts = facts or {}
        self.gpu_id = read_number(f"{node}/gpu_id") if node else None
        # The memory that KFD offers to HIP.
        self.bank_bytes = _bank_bytes(node) if node else None
        self.computes = node is not None
        self.partition: int | None = None
        self.partitions = 1
        # The card is partitioned, and the kernel does not tell this process how.
        self.hides_partitions = False
        self.hwmon = pci.hwmon_folder(folder)
        self.may_sleep = pci.may_sleep(folder)
        self.identity: Reading = {}


def generation() -> object:
    """A value that changes when a card comes, goes or is partitioned anew."""
    return sorted(listing(_NODES)), sorted(listing(_DRM)), read_text(f"{KFD}/topology/generation_id")


def find_units(*, for_daemon: bool) -> list[Unit]:
    """The devices that this process may use. A daemon that may use none still lists the cards."""
    cards = _cards()
    nodes = [f"{_NODES}/{name}" for name in sorted(filter(str.isdecimal, listing(_NODES)), key=int)]
    units, withheld = [], False
    for node in nodes:
        # The kernel withholds the properties of a card that our cgroup may not use.
        facts = read_numbers(f"{node}/properties")
        withheld |= not facts
        if facts.get("drm_render_minor") and read_number(f"{node}/gpu_id") and (address := _address(facts, cards)):
            units.append(Unit(address, cards[address], node, facts))
    _number_partitions(units)
    computing = {unit.address for unit in units}
    unprivileged = withheld and for_daemon and not units
    if not withheld or unprivileged:
        units += (Unit(address, folder) for address, folder in cards.items() if address not in computing)
    for unit in units if unprivileged else ():
        unit.computes, unit.hides_partitions = True, _partition_mode(unit) in _DIVIDED
    # A container sees all of /sys, and only its own cards' files in /dev.
    units = [unit for unit in units if _has_device_file(unit)] or units
    _name(units)
    return units


def _cards() -> dict[str, str]:
    """PCI address -> folder, for each card that amdgpu drives."""
    folders = {os.path.realpath(f"{_DRM}/{name}/device") for name in listing(_DRM) if "-" not in name}
    return {
        os.path.basename(folder): folder
        for folder in sorted(folders)
        if read_number(f"{folder}/vendor", 16) == pci.AMD
        and not os.path.realpath(f"{folder}/driver").endswith("radeon")
    }


def _address(facts: dict[str, int], cards: dict[str, str]) -> str | None:
    own = os.path.basename(os.path.realpath(f"{_DRM}/renderD{facts['drm_render_minor']}/device"))
    # A further partition has a platform device of its own, and its number in place of the PCI function.
    location = facts.get("location_id", 0)
    shared = pci.address(facts.get("domain", 0), location >> 8 & 0xFF, location >> 3 & 0x1F)
    return next((address for address in (own, shared) if address in cards), None)


def _number_partitions(units: list[Unit]) -> None:
    by_card: dict[str, list[Unit]] = {}
    for unit in units:
        by_card.setdefault(unit.address, []).append(unit)
    for siblings in by_card.values():
        mode = _partition_mode(siblings[0])
        if len(siblings) > 1 or mode in _DIVIDED:
            locations = [unit.facts.get("location_id", 0) for unit in siblings]
            numbers = [location >> 28 & 0xF or location & 0x7 for location in locations]
            for position, (unit, number) in enumerate(zip(siblings, numbers, strict=True)):
                unit.partition = number if len(set(numbers)) == len(numbers) else position
                unit.partitions = _DIVIDED.get(mode) or len(siblings)


def _partition_mode(unit: Unit) -> str:
    return read_text(f"{unit.folder}/current_compute_partition") or ""


def _has_device_file(unit: Unit) -> bool:
    minor = unit.facts.get("drm_render_minor")
    names = [f"renderD{minor}"] if minor else listing(f"{unit.folder}/drm")
    return any(os.path.exists(f"/dev/dri/{name}") for name in names)


def _name(units: list[Unit]) -> None:
    driver_version = read_text("/sys/module/amdgpu/version") or os.uname().release
    # ROCm knows a device by KFD's id, which need not be the one in the card's folder. A divided card has only that.
    cards = {unit.address: read_number(f"{unit.folder}/unique_id", 16) for unit in units}
    serials = [unit.facts.get("unique_id") if unit.facts else cards[unit.address] for unit in units]
    for index, (unit, serial) in enumerate(zip(units, serials, strict=True)):
        uuid, card = _uuid(serial, serials), None
        if unit.partition is not None:
            card = _uuid(cards[unit.address], list(cards.values())) or f"AMD-{unit.address}"
            uuid = uuid if uuid not in (None, card) else f"{card}-p{unit.partition}"
        architecture = _architecture(unit)
        unit.identity = {
            "uuid": uuid or f"AMD-{unit.address}",
            "index": index,
            "name": read_text(f"{unit.folder}/product_name") or _marketing_name(unit) or f"AMD {architecture or 'GPU'}",
            "vendor": "amd",
            "pci_bus_id": unit.address,
            "architecture": architecture,
            "driver_version": driver_version,
            "parent_uuid": card,
            "card_share": card and 1 / unit.partitions,
        }


def _uuid(serial: int | None, others: list[int | None]) -> str | None:
    """Virtual cards report zero, or all the same number, and older kernels give every partition its card's."""
    return f"GPU-{serial:016x}" if serial and serial != 2**64 - 1 and others.count(serial) == 1 else None


def _architecture(unit: Unit) -> str | None:
    if target := unit.facts.get("gfx_target_version"):
        return f"gfx{target // 10000}{target // 100 % 100:x}{target % 100:x}"
    return None


def _marketing_name(unit: Unit) -> str | None:
    """From libdrm's table, whose lines are `DEVICE,\tREVISION,\tNAME`."""
    device, revision = (read_number(f"{unit.folder}/{name}", 16) for name in ("device", "revision"))
    if device is None or revision is None:
        return None
    start = f"{device:04X},\t{revision:02X},\t"
    try:
        with open(_MARKETING_NAMES, encoding="utf-8", errors="replace") as names:
            return next((line.removeprefix(start).strip() for line in names if line.startswith(start)), None)
    except OSError:
        return None


def _bank_bytes(node: str) -> int | None:
    banks = (read_numbers(f"{node}/mem_banks/{name}/properties") for name in listing(f"{node}/mem_banks"))
    return sum(bank.get("size_in_bytes", 0) for bank in banks if bank.get("heap_type") in _DEVICE_HEAPS) or None
