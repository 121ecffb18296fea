"""What-if hosts, made of catalogue cards or of a generic card of a given size."""

from __future__ import annotations

import math
import re
import time

from msgspec.structs import replace

from gpuprobe.admit.cards import CARDS, Card
from gpuprobe.admit.decide import Policy, decide
from gpuprobe.backends.registry import vendor_of_architecture
from gpuprobe.errors import InputError
from gpuprobe.footprint import GENERIC_CARD, Footprint
from gpuprobe.job.spec import Job
from gpuprobe.probe.limits import documented_limits
from gpuprobe.snapshot import Device, HostMemory, Snapshot
from gpuprobe.text import did_you_mean, fold
from gpuprobe.units import GIB, MIB, format_size, parse_size

# Words of a driver's name for a card that say nothing of its memory.
_FILLER = (
    r"nvidia|geforce|tesla|amd|radeon|instinct|intel|generation|blackwell|(?:server|workstation) edition|max-q|"
    r"\((?:r|tm)\)|graphics|accelerator|gpu|sxm\d?(?=\b|_)|pcie|hbm\de?|oam|[rg]tx|rx|\b(?:vf|hf|ac)\b"
)


def what_if(name: str, count: int = 1, free: int | None = None, host_memory: int | None = None) -> Snapshot:
    """A host with `count` idle cards of this name or size, each with `free` bytes free."""
    ram = None if host_memory is None else HostMemory(available_bytes=host_memory)
    return host_of(device_of(_named_card(name) or _generic_card(name), free), count, ram)


def host_of(device: Device, count: int = 1, host_memory: HostMemory | None = None) -> Snapshot:
    """A made-up host with `count` copies of a device."""
    devices = tuple(replace(device, uuid=f"what-if-{index}", index=index, pci_bus_id=None) for index in range(count))
    return Snapshot(host="what-if", time=time.time(), origin="what-if", devices=devices, host_memory=host_memory)


def idle(device: Device) -> Device:
    """The device as it would be with every job gone."""
    free = device.runtime_total_bytes if device.free_bytes is not None else None
    if device.free_bytes is not None and device.used_bytes is not None:
        # What is neither free nor used is the driver's for good.
        free = min(device.free_bytes + device.used_bytes, device.total_bytes or device.free_bytes + device.used_bytes)
    return replace(device, free_bytes=free, used_bytes=0, leased_bytes=0, unclaimed_bytes=0, processes=())


def cards_holding(job: Job, footprint: Footprint) -> tuple[str, ...]:
    """The catalogue cards on which, when idle, the job fits. Smallest first."""
    one_rank = replace(job, gpus=1, nodes=1)
    cards = sorted(CARDS, key=lambda card: card.usable_gib)
    return tuple(card.name for card in cards if decide(one_rank, footprint, [host_of(device_of(card))], Policy()).fits)


def device_of(card: Card, free: int | None = None) -> Device:
    total = round(card.usable_gib * GIB)
    # A figure copied from a report is rounded, and may come from a driver that reserves less.
    if free is not None and free > total * 1.02 + MIB:
        raise InputError(
            f"{format_size(free)} is more than the {format_size(total)} usable on {card.name}", key="--free"
        )
    free = total if free is None else free
    total = max(total, free)
    vendor = vendor_of_architecture(card.architecture)
    return Device(
        uuid="what-if-0",
        index=0,
        name=card.name,
        vendor=vendor,
        architecture=card.architecture,
        total_bytes=total,
        free_bytes=free,
        used_bytes=total - free,
        unified_memory=card.unified,
        healthy=True,
        compute_mode="default",
        limits=documented_limits(vendor, card.architecture, total),
        processes=(),
    )


def _key(name: str) -> str:
    return re.sub(r"(?<=\d)gi?b$", "g", fold(re.sub(_FILLER, "", name.lower().replace("_", " "))))


def _named_card(name: str) -> Card | None:
    wanted = _key(name)
    for card in CARDS:
        for key in map(_key, (card.name, *card.aliases)):
            if wanted == key:
                return card
            # A nominal size may follow any name, if it is this card's: the reserve and ECC take up to a tenth.
            nominal = wanted.startswith(key) and re.fullmatch(r"([1-9]\d{0,2})g", wanted[len(key) :])
            if nominal and math.ceil(card.usable_gib) <= int(nominal[1]) <= card.usable_gib * 1.1:
                return card
    return None


def _generic_card(text: str) -> Card:
    try:
        size = parse_size(text)
    except ValueError as error:
        if re.fullmatch(r"-?[\d.]+", text.strip()) and len(text.strip()) < 4:
            raise InputError(str(error), key="--gpu") from None
        hint = did_you_mean(text, (card.name for card in CARDS)) or "; give its usable memory instead, such as 24GiB"
        raise InputError(f"{text!r} is not in the catalogue{hint}", key="--gpu") from None
    if not size:
        raise InputError("must be more than zero", key="--gpu")
    return Card(GENERIC_CARD.name, GENERIC_CARD.architecture or "", size / GIB)
