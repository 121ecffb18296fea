"""What the PCI bus says of a card, which it does without a driver and without waking the card."""

from __future__ import annotations

import os

from gpuprobe.backends.base import listing, read_number, read_text

DEVICES = "/sys/bus/pci/devices"
NVIDIA, AMD, INTEL = 0x10DE, 0x1002, 0x8086
ASLEEP = "asleep, and not woken for a reading"

_DISPLAY_CLASS, _ACCELERATOR_CLASS = 0x03, 0x12


def address(domain: int, bus: int, device: int, function: int = 0) -> str:
    return f"{domain:04x}:{bus:02x}:{device:02x}.{function:x}"


def cards(vendor: int) -> dict[str, str | None]:
    """A vendor's GPUs: address -> the driver that holds it."""
    found = {}
    for name in sorted(listing(DEVICES)):
        folder = f"{DEVICES}/{name}"
        if read_number(f"{folder}/vendor", 16) != vendor:
            continue
        if (read_number(f"{folder}/class", 16) or 0) >> 16 in (_DISPLAY_CLASS, _ACCELERATOR_CLASS):
            link = f"{folder}/driver"
            found[name] = os.path.basename(os.readlink(link)) if os.path.islink(link) else None
    return found


def may_sleep(folder: str) -> bool:
    return read_text(f"{folder}/power/control") not in ("on", None) or is_asleep(folder)


def is_asleep(folder: str) -> bool:
    return read_text(f"{folder}/power/runtime_status") in ("suspended", "suspending")


def hwmon_folder(folder: str) -> str:
    """Where the card's sensors are. It need not exist."""
    return f"{folder}/hwmon/{min(listing(f'{folder}/hwmon'), default='')}"
