"""The Xid reports that NVIDIA's driver writes to the kernel log."""

from __future__ import annotations

from gpuprobe.explain.causes import BUG, DRIVER, HARDWARE, UNKNOWN
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, says

_OFF_THE_BUS = Finding(
    Weight.DECISIVE,
    (HARDWARE,),
    "The card stopped answering on the PCIe bus.",
    "Power-cycle the host. If it happens again, check the card's power, cooling and seating.",
)
_SANITIZE = "Run the job under compute-sanitizer. If other programs fail on this card too, have it tested."
_FIRMWARE = Finding(
    Weight.POINTED,
    (DRIVER, HARDWARE),
    "The card's firmware failed, or did not answer the driver.",
    "Reboot the host and update the driver. If it stays with one card, have that card tested.",
)
_BAD_MEMORY = Finding(Weight.DECISIVE, (HARDWARE,), "The card's memory had an error that ECC could not correct.")
_WORN_MEMORY = Finding(Weight.VAGUE, (HARDWARE,), "The card's memory is wearing; this alone does not stop a job.")
_LINK = Finding(Weight.POINTED, (HARDWARE, DRIVER), "An NVLink failed, here or at its other end.")
_AFTERMATH = Finding(Weight.ECHO, (UNKNOWN,), "The driver cleaned up after an earlier error, or after a killed job.")

_XIDS = {
    8: Finding(Weight.VAGUE, (DRIVER, BUG, HARDWARE), "The GPU stopped making progress."),
    13: Finding(Weight.POINTED, (BUG, DRIVER, HARDWARE), "A kernel did something illegal.", _SANITIZE),
    31: Finding(Weight.POINTED, (BUG, DRIVER, HARDWARE), "A kernel used an address that is not mapped.", _SANITIZE),
    32: Finding(Weight.POINTED, (HARDWARE, DRIVER), "Commands were damaged on their way over PCIe."),
    43: Finding(Weight.VAGUE, (BUG, DRIVER), "The driver stopped a program after a fault of its own.", _SANITIZE),
    45: _AFTERMATH,
    48: _BAD_MEMORY,
    61: _FIRMWARE,
    62: _FIRMWARE._replace(causes=(HARDWARE, DRIVER)),
    63: _WORN_MEMORY,
    64: Finding(Weight.DECISIVE, (HARDWARE,), "The card could not retire a damaged part of its memory."),
    69: Finding(Weight.VAGUE, (DRIVER, BUG, HARDWARE), "The graphics engine was given an illegal command."),
    74: _LINK,
    79: _OFF_THE_BUS,
    92: _WORN_MEMORY,
    94: _BAD_MEMORY,
    95: _BAD_MEMORY,
    109: Finding(Weight.VAGUE, (DRIVER, BUG, HARDWARE), "A context switch timed out."),
    119: _FIRMWARE,
    120: _FIRMWARE,
    140: _BAD_MEMORY,
    **dict.fromkeys(range(144, 151), _LINK),
    154: _AFTERMATH,
}
_OTHER = Finding(Weight.VAGUE, (DRIVER, HARDWARE, BUG), "The driver reported a fault; see NVIDIA's Xid catalogue.")


def _by_number(hit: Hit, log: Log) -> Finding:
    finding = _XIDS.get(hit.figures["xid"], _OTHER)
    return finding._replace(meaning=f"Xid {hit.figures['xid']}: {finding.meaning}")


SIGNATURES = (
    says(_by_number, r"Xid \((?:PCI:)?[\da-f:.\n]{5,16}(?:GPU-[\w:-]{1,40})?\): {#xid}"),
    says(_by_number, "caused by previous Xid {#xid}"),
    says(_OFF_THE_BUS, "fallen off the bus"),
)
