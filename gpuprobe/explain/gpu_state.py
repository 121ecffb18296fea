"""What the GPU held when a job failed, and how that changes the reading of its log."""

from __future__ import annotations

import signal

from msgspec import Struct

from gpuprobe.explain.causes import BUG, DRIVER, FULL_CARD, HOST, MEMORY, NEIGHBOUR, POOL, UNKNOWN, Cause
from gpuprobe.explain.findings import Finding, Weight
from gpuprobe.units import format_size

NEARLY_FULL = 0.1
MOSTLY_FREE = 0.5
LARGE_SHARE = 0.25

_SIGNALS = {
    signal.SIGKILL: Finding(
        Weight.VAGUE, (HOST, UNKNOWN), "The job got SIGKILL: from the host's OOM killer, a scheduler or a person."
    ),
    signal.SIGBUS: Finding(Weight.ECHO, (HOST, BUG), "The job got SIGBUS, as happens when /dev/shm is full."),
    signal.SIGSEGV: Finding(Weight.ECHO, (BUG, DRIVER), "The job ended with a segmentation fault."),
}


class GpuState(Struct, frozen=True):
    """The last reading of the job's card before it ended. None is unknown."""

    total_bytes: int | None = None
    free_bytes: int | None = None
    own_bytes: int | None = None
    others_bytes: int | None = None
    # As a shell or as `subprocess` gives it: 137 and -9 are both SIGKILL.
    exit_status: int | None = None


def from_exit_status(state: GpuState) -> Finding | None:
    return next((finding for number, finding in _SIGNALS.items() if state.exit_status in (-number, 128 + number)), None)


def reordered(finding: Finding, state: GpuState) -> Finding:
    """Reorders the causes. A reading can be a moment too early, so it never makes one certain."""
    total, free = state.total_bytes, state.free_bytes
    if not total or free is None or finding.weight is Weight.DECISIVE or not set(finding.causes) & set(FULL_CARD):
        return finding
    causes = finding.causes
    crowded = (state.others_bytes or 0) >= LARGE_SHARE * total
    if crowded and (free < NEARLY_FULL * total or (causes[0] in FULL_CARD and finding.weight >= Weight.POINTED)):
        causes = _first(NEIGHBOUR, causes)
    elif free < NEARLY_FULL * total and causes[0] not in FULL_CARD:
        causes = _first(MEMORY, causes)
    elif free > MOSTLY_FREE * total and finding.weight <= Weight.VAGUE:
        causes = tuple(sorted(causes, key=FULL_CARD.__contains__))
    if state.others_bytes is not None and state.others_bytes < NEARLY_FULL * total / 2 and NEIGHBOUR in causes:
        # Memory that the framework cannot account for, and that no one else held, was the job's own.
        others = tuple(cause for cause in causes if cause != NEIGHBOUR)
        causes = others or (POOL, MEMORY)
    if causes[0] != finding.causes[0]:
        finding = finding._replace(weight=Weight.MEASURED, step=None)
    return finding._replace(causes=causes, meaning=f"{finding.meaning} {_described(state)}")


def _first(cause: Cause, causes: tuple[Cause, ...]) -> tuple[Cause, ...]:
    return tuple(dict.fromkeys((cause, *causes)))


def _described(state: GpuState) -> str:
    holders = {"the job": state.own_bytes, "other processes": state.others_bytes}
    held = "".join(f"; {who} held {format_size(size)}" for who, size in holders.items() if size is not None)
    return f"At the last reading {format_size(state.free_bytes)} of {format_size(state.total_bytes)} was free{held}."
