"""What can be said of a refused allocation, whichever program asked for it."""

from __future__ import annotations

from gpuprobe.explain.causes import BUG, MEMORY, NEIGHBOUR
from gpuprobe.explain.findings import Finding, Weight
from gpuprobe.units import GIB, TIB, format_size

LARGEST_CARD = 288 * GIB
# What a context, its libraries' kernels and the driver's reserve can take together, outside any framework's pool.
LARGEST_OVERHEAD = 2 * GIB
# Where a log gives the room that a job had but not the card's size, less than this may be a neighbour's leavings.
PLAUSIBLY_WHOLE = 6 * GIB

NO_HOLDER_SHOWN = "The log does not show whether another process was on the card; `gpuprobe devices` does."
CHECK_SHAPES = "Check the shapes at the failing line: a wrong broadcast or an unbounded input asks for sizes like this."


def impossible(request: int) -> Finding | None:
    """A request that no card could meet, however empty."""
    if request <= LARGEST_CARD:
        return None
    meaning = f"One allocation asked for {format_size(request)}, which is more than any card holds."
    return Finding(Weight.MEASURED, (BUG, MEMORY) if request >= 16 * TIB else (MEMORY, BUG), meaning, CHECK_SHAPES)


def refused(who: str, request: int, step: str | None = None) -> Finding:
    """A request with nothing to compare it with."""
    meaning = f"{who} was refused {format_size(request)}. {NO_HOLDER_SHOWN}"
    return impossible(request) or Finding(Weight.POINTED, (MEMORY, NEIGHBOUR), meaning, step)
