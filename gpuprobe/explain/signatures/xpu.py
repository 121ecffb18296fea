"""PyTorch and oneAPI on Intel's cards. Those of the Arc A series refuse a buffer of 4 GiB, whatever is free."""

from __future__ import annotations

from gpuprobe.explain.causes import BUFFER, MEMORY, NEIGHBOUR
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, says
from gpuprobe.explain.signatures.requests import impossible, refused
from gpuprobe.units import GIB, MIB, format_size

# The limit is just under 4 GiB, and the message rounds a request to two decimals.
LARGE_BUFFER = 4 * GIB - 6 * MIB

_SMALLER_BUFFERS = (
    "Keep each tensor under 4 GiB, with a smaller batch or attention in slices. Some drivers lift the limit with "
    "UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS=1."
)


def _out_of_memory(hit: Hit, log: Log) -> Finding:
    request, total, tensors = (hit.figures[name] for name in ("request", "total", "tensors"))
    meaning = f"PyTorch held {format_size(tensors)} of {format_size(total)}, and asked for {format_size(request)}."
    if tensors + request > total:
        return impossible(request) or Finding(Weight.DECISIVE, (MEMORY,), f"{meaning} The card does not hold both.")
    if request < LARGE_BUFFER or hit.figures.get("free", total) < request:
        return refused("PyTorch", request)
    meaning += " That would fit, but many Intel cards refuse any one buffer of 4 GiB or more."
    return Finding(Weight.MEASURED, (BUFFER, NEIGHBOUR, MEMORY), meaning, _SMALLER_BUFFERS)


OUT_OF_MEMORY = says(
    _out_of_memory,
    r"XPU out of memory\. Tried to allocate {request}\. GPU \d+ has a total capacity of {total}"
    r"(?: of which {free} is free)?\. Of the allocated memory {tensors} is allocated",
    r"XPU out of memory\. Tried to allocate {request} \(GPU \d+; {total} total capacity; {tensors} already allocated",
)

SIGNATURES = (
    OUT_OF_MEMORY,
    says(
        Finding(Weight.DECISIVE, (BUFFER,), "This Intel card refuses any one buffer over 4 GB.", _SMALLER_BUFFERS),
        "can NOT allocate memory block with size larger than 4GB",
    ),
    says(
        Finding(Weight.POINTED, (BUFFER, MEMORY), "Level Zero refused a buffer's size.", _SMALLER_BUFFERS),
        "ZE_RESULT_ERROR_UNSUPPORTED_SIZE",
    ),
    says(
        Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, BUFFER), "The Intel card had no memory for a buffer."),
        "(?:UR|ZE)_RESULT_ERROR_OUT_OF_DEVICE_MEMORY",
    ),
)
