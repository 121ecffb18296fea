"""What a vendor's module must say about its cards, and the helpers that those modules share."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from gpuprobe.backends import pci

if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading
    from gpuprobe.snapshot import Device, Runtime

KERNEL_LOG = "Look in `sudo dmesg` for the driver's messages"
ASK_FOR_ACCESS = "Ask the scheduler for a GPU, or give this user and its cgroup access to the cards' files in /dev."
_LONGEST_QUOTE = 100

# Level, message and fix.
Diagnosis = tuple[Literal["note", "problem"], str, str | None]


class Allowance(NamedTuple):
    """Bytes set aside for something that is not modelled, and the doubt in that figure."""

    size: int
    error: int


class Condition(NamedTuple):
    """A state that a reader can report. A card with a fault gets no job, and one with a warning still does."""

    level: Literal["fault", "warning", "note"]
    message: str
    fix: str


RESET = f"{KERNEL_LOG}. Stop its jobs and any exporter, then reset the card or reboot."
SHARED_CONDITIONS = {
    "sensors_failed": Condition("fault", "none of its sensors answers", RESET),
    "uncorrected_errors": Condition("fault", "it has had uncorrected ECC errors since its last reset", RESET),
}


class Visible(NamedTuple):
    devices: tuple[Device, ...]
    # False when the runtime may number them otherwise, so that an index could mean another card.
    order_certain: bool = True
    # What the variables did, when they hide a device or hold a mistake.
    note: str | None = None


class Vendor(ABC):
    """One maker's GPUs. Each method takes only that maker's devices, in order of index."""

    name: str  # as in `Device.vendor`
    title: str
    pci_id: int
    runtime: Runtime
    # Modules of this package that have a `Reader`. Where two see one card, the first one's figures are kept.
    backends: tuple[str, ...]
    # How its architectures' names start.
    architecture_prefix: str
    variables: tuple[str, ...]
    kernel_drivers: tuple[str, ...]
    container_fix: str
    conditions: Mapping[str, Condition] = {}

    @abstractmethod
    def watched_paths(self) -> Sequence[str]:
        """Files whose change may mean that its driver or library has come or gone."""

    @abstractmethod
    def limits(self, architecture: str, total_bytes: int | None) -> dict[Runtime, Reading]:
        """The documented limits of such a card under each runtime, keyed like the fields of `Limits`."""

    @abstractmethod
    def context(self, device: Device, runtime: Runtime) -> Allowance:
        """What a process holds on the card before it loads a library or allocates anything."""

    @abstractmethod
    def visible(self, gpus: Sequence[Device], runtime: Runtime, environ: Mapping[str, str]) -> Visible:
        """The devices that the runtime shows a job under `environ`, in the job's order."""

    @abstractmethod
    def export(self, chosen: Sequence[Device], gpus: Sequence[Device], runtime: Runtime) -> dict[str, str]:
        """The variables under which a job sees just `chosen`, whatever it would have inherited."""

    def runtime_of(self, device: Device) -> Runtime:
        """The runtime that a job on this device uses unless it says otherwise."""
        return self.runtime

    def ruled_out(self) -> str | None:
        """Why its backends certainly have nothing to read, so that no worker need start."""
        return None

    def diagnose(self, detail: str) -> Diagnosis:
        """Why a backend sees nothing, from its `detail` and from the PCI bus."""
        drivers = set(pci.cards(self.pci_id).values())
        if not drivers:
            return "note", f"no {self.title} card is on the PCI bus ({detail})", None
        if drivers & set(self.kernel_drivers):
            return "problem", detail, self.container_fix if in_container() else self.access_fix(detail)
        if others := sorted(filter(None, drivers)):
            fix = f"Install {self.title}'s driver and blacklist nouveau." if "nouveau" in others else None
            return "note", f"the {self.title} card is held by {', '.join(others)}", fix
        load = f"Install its driver and run `sudo modprobe {self.kernel_drivers[0]}`"
        fix = f"{load}. {KERNEL_LOG}: missing firmware, or an unsigned module under Secure Boot, is a common cause."
        return "problem", f"an {self.title} card has no driver ({detail})", fix

    def access_fix(self, detail: str) -> str:
        """The fix when the kernel drives the card and a backend still cannot read it."""
        return ASK_FOR_ACCESS


def in_container() -> bool:
    return "KUBERNETES_SERVICE_HOST" in os.environ or any(map(os.path.exists, ("/.dockerenv", "/run/.containerenv")))


def entries(value: str) -> list[str]:
    value = value.strip().removesuffix(",")
    return [entry.strip() for entry in value.split(",")] if value else []


def named(prefix: str, names: Mapping[str, list[Device]]) -> list[Device]:
    """The devices under the one name that starts with `prefix`, or none."""
    found = [devices for uuid, devices in names.items() if uuid.lower().startswith(prefix.lower())]
    return found[0] if len(found) == 1 and prefix else []


def ends_at(entry: str) -> str:
    return f"ends at {entry[:_LONGEST_QUOTE]!r}, which names no single further device"


def variable_note(variable: str, value: str, shown: int, present: int, mistake: str | None) -> str | None:
    if not value.strip():
        return f"{variable} is empty, which hides every device"
    setting = f"{variable}={value[:_LONGEST_QUOTE]}"
    if mistake:
        return f"{setting} {mistake}"
    return f"{setting} shows {shown} of {present} devices" if shown < present else None


def joined(notes: Iterable[str | None]) -> str | None:
    return "; ".join(filter(None, notes)) or None
