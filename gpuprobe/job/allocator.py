"""PyTorch's allocator settings, from the variables that the job will start with.

https://github.com/pytorch/pytorch/blob/v2.9.0/c10/core/AllocatorConfig.cpp
https://github.com/pytorch/pytorch/blob/v2.9.0/c10/cuda/CUDAAllocatorConfig.h
"""

from __future__ import annotations

import re
from collections.abc import Mapping

from msgspec.structs import replace

from gpuprobe.job.spec import Job
from gpuprobe.versions import is_before

CUDA_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF"
GENERIC_VARIABLE = "PYTORCH_ALLOC_CONF"
# PyTorch reads the first of these that is set, even to nothing, and none of the others.
VARIABLES = (CUDA_VARIABLE, "PYTORCH_HIP_ALLOC_CONF", GENERIC_VARIABLE)
EXPANDABLE = "expandable_segments:True"
_GENERIC_SINCE = (2, 9)
# With this many steps between powers of two, a block grows by a sixteenth on average, which the stated error covers.
_FINE_DIVISIONS = 8


def reads_generic_variable(torch: str | None) -> bool:
    return not is_before(torch, _GENERIC_SINCE)


def with_allocator(job: Job, environ: Mapping[str, str], origins: Mapping[str, str] | None = None) -> Job:
    """The job with the allocator that `environ` selects, unless it names its own, and with notes on other settings.

    `origins` says, for a variable that a tool or a file sets, which one does.
    """
    known = VARIABLES if reads_generic_variable(job.versions.get("torch")) else VARIABLES[:-1]
    name = next((name for name in known if name in environ), None)
    settings = _settings(environ[name]) if name else {}
    origin = (origins or {}).get(name or "", name)
    notes, warnings, added = [], [], []
    for other in VARIABLES:
        if other != name and other in environ and not _settings(environ[other]).items() <= settings.items():
            why = f"PyTorch reads only {name}" if name else "this release of PyTorch does not read it"
            notes.append(f"{other} is not used: {why}")
    if settings.get("backend", "native") != "native":
        warnings.append(f"{origin} selects the driver's allocator, which is sized as PyTorch's own and may hold more")
    elif settings.get("expandable_segments") == "True" and job.allocator is None:
        job = replace(job, allocator="expandable")
        notes.append(f"allocator expandable under PyTorch, from {origin}")
    if divisions := _fewest_divisions(settings.get("roundup_power2_divisions", "")):
        rounding = f"roundup_power2_divisions in {origin}, which enlarges each block by as much as 1/{divisions}"
        if divisions < _FINE_DIVISIONS:
            added.append(rounding)
        else:
            warnings.append(f"{rounding}, is not counted")
    if re.fullmatch(r"0?\.\d+", share := settings.get("per_process_memory_fraction", "")):
        added.append(f"per_process_memory_fraction in {origin}, which leaves the job {share[:10]} of the card")
    for key in ("max_split_size_mb", "garbage_collection_threshold"):
        if key in settings:
            notes.append(f"{key} in {origin} changes what the allocator keeps cached, which is not counted")
    return replace(
        job,
        assumptions=(*job.assumptions, *notes),
        warnings=(*job.warnings, *warnings),
        unmodelled=(*job.unmodelled, *added),
        only_adds=job.only_adds | frozenset(added),
    )


def _settings(text: str) -> dict[str, str]:
    return dict(re.findall(r"(?<!\w)(\w+):(\[[^\[\]]*\]|[^,]*)", "".join(text.split())))


def _fewest_divisions(value: str) -> int | None:
    """Of one number, or of a list such as `[256:1,512:2,>:8]`. Below 2, nothing is rounded."""
    counts = map(int, re.findall(r"(?:^|:)(\d{1,6})(?=[,\]]|$)", value))
    return min((count for count in counts if count > 1), default=None)
