"""PyTorch on CUDA and HIP. Its out-of-memory message accounts for the whole card."""

from __future__ import annotations

import re
from typing import NamedTuple

from gpuprobe.explain.causes import BUG, DRIVER, FRAGMENTS, HOST, MEMORY, NEIGHBOUR, POOL, Cause
from gpuprobe.explain.findings import Finding, Hit, Log, Signature, Weight, present, says
from gpuprobe.explain.signatures import xpu
from gpuprobe.explain.signatures.pools import pool_user
from gpuprobe.explain.signatures.requests import CHECK_SHAPES, LARGEST_OVERHEAD, impossible, refused
from gpuprobe.explain.wording import amount
from gpuprobe.units import MIB, format_size

# The allocator asks the driver for segments of up to 20 MiB, and the driver keeps a little back.
UNUSABLE_FREE = 128 * MIB
# Shares of the card. A holder of less than the first is ordinary waste; from the last it is the cause.
NOTABLE, LARGE, DOMINANT = 0.08, 0.2, 0.3
# Partly filled segments always leave some slack. Above this it is worth winning back, on a card of any size.
ORDINARY_SLACK = 512 * MIB
# A context with the usual libraries loaded.
ORDINARY_OUTSIDE = 1536 * MIB

_EXPANDABLE = "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True (before torch 2.1, max_split_size_mb:128)."
_ALLOCATOR_VARIABLE = re.compile(r"PYTORCH_(?:[A-Z]+_)?ALLOC_CONF")


class _Card(NamedTuple):
    request: int
    total: int
    free: int
    tensors: int
    # Reserved by the allocator, and unused.
    slack: int
    # The whole process as the driver counts it, where the message says.
    process: int | None

    @property
    def shortfall(self) -> int:
        return self.request - self.free

    @property
    def outside(self) -> int:
        return max(0, self.total - self.free - self.tensors - self.slack)

    @property
    def others(self) -> int:
        """What other processes hold; where the message does not say, the least that a context cannot explain."""
        if self.process is None:
            return max(0, self.outside - LARGEST_OVERHEAD)
        return max(0, self.total - self.free - self.process)

    @property
    def foreign(self) -> int:
        """What this process holds outside PyTorch, beyond a context."""
        return max(0, (self.process or 0) - self.tensors - self.slack - LARGEST_OVERHEAD)


def _card(hit: Hit) -> _Card:
    found = hit.figures
    tensors = found["tensors"]
    slack = found["slack"] if "slack" in found else max(0, found["reserved"] - tensors)
    process = None
    if own := re.search(r"thisprocesshas([\d.\n]{1,20}[a-z]{1,5}?)memory", hit.squeezed):
        process = _size(own[1])
    elif listed := re.findall(r"process[\d\n]+has([\d.\n]{1,20}[a-z]{1,5}?)memory", hit.squeezed):
        # In a container PyTorch does not know its own PID. It is the smallest process that could hold its pool.
        process = min((size for size in map(_size, listed) if size and size >= tensors + slack), default=None)
    # NVML's figure is a sentinel where the driver cannot tell.
    process = process if process and process <= found["total"] else None
    return _Card(found["request"], found["total"], found["free"], tensors, slack, process)


def _size(text: str) -> int | None:
    try:
        return amount(text)
    except (ValueError, KeyError):
        return None


def _accounted(hit: Hit, log: Log) -> Finding | None:
    if _is_near(hit, log, xpu.OUT_OF_MEMORY):
        return None
    finding = _from_account(hit, log)
    # Each build names the variable that it reads.
    named = _ALLOCATOR_VARIABLE.search(hit.quote)
    return finding._replace(step=_ALLOCATOR_VARIABLE.sub(named[0], finding.step)) if named and finding.step else finding


def _is_near(hit: Hit, log: Log, signature: Signature) -> bool:
    return any(abs(other.line - hit.line) <= 1 for other in log.hits.get(signature, ()))


def _from_account(hit: Hit, log: Log) -> Finding:
    card = _card(hit)
    account = (
        f"PyTorch asked for {format_size(card.request)} with {format_size(card.free)} free of "
        f"{format_size(card.total)}, and its tensors held {format_size(card.tensors)}."
    )
    if absurd := impossible(card.request):
        return absurd
    if card.request > card.total:
        step = f"Lower the batch size or the input size. {CHECK_SHAPES}"
        return Finding(Weight.DECISIVE, (MEMORY,), f"{account} That one request is larger than the card.", step)
    if card.tensors + card.request > card.total:
        return Finding(Weight.DECISIVE, (MEMORY,), f"{account} Together they are more than the card holds.")
    if card.free > card.request + UNUSABLE_FREE:
        return _refused_with_room(card, hit.figures.get("allowed"), account)
    return _blame(card, account, pool_user(log))


def _refused_with_room(card: _Card, allowed: int | None, account: str) -> Finding:
    if allowed is not None and card.tensors + card.slack + card.request + UNUSABLE_FREE > allowed:
        meaning = f"{account} The card had room, but the process is capped at {format_size(allowed)}."
        step = "Raise or remove the cap set by torch.cuda.set_per_process_memory_fraction, or lower the batch size."
        return Finding(Weight.MEASURED, (POOL, MEMORY, FRAGMENTS), meaning, step)
    meaning = (
        f"{account} By these figures there was room. Windows and WSL refuse GPU memory that RAM and the page file "
        "cannot back; elsewhere the card may have been full a moment before."
    )
    step = "Watch the host's RAM while the job runs; on Windows or WSL, enlarge the page file or the swap."
    return Finding(Weight.MEASURED, (HOST, MEMORY, DRIVER, FRAGMENTS), meaning, step)


def _suspects(card: _Card) -> dict[Cause, int]:
    """Who else held enough to matter, largest first."""
    floors = {
        FRAGMENTS: (card.slack, min(ORDINARY_SLACK, NOTABLE * card.total)),
        NEIGHBOUR: (card.others, NOTABLE * card.total),
        POOL: (card.foreign, LARGE * card.total),
    }
    held = {cause: size for cause, (size, floor) in floors.items() if size >= floor}
    return dict(sorted(held.items(), key=lambda item: -item[1])) if sum(held.values()) >= card.shortfall else {}


def _blame(card: _Card, account: str, pool: Hit | None) -> Finding:
    suspects = _suspects(card)
    chief, held = next(iter(suspects.items()), (MEMORY, 0))
    splintered = chief == FRAGMENTS and held >= max(2 * ORDINARY_SLACK, card.request)
    if suspects and (splintered or held >= LARGE * card.total):
        alone = sum(suspects.values()) - held <= held / 3
        decides = alone and held >= max((LARGE if splintered else DOMINANT) * card.total, card.shortfall)
        return _held_by(card, (*suspects, MEMORY), Weight.DECISIVE if decides else Weight.MEASURED, account, pool)
    if suspects:
        meaning = (
            f"{account} It is a near miss: {format_size(card.slack)} was reserved and unused, and "
            f"{format_size(card.outside)} was held outside PyTorch."
        )
        step = f"{_EXPANDABLE} If that is not enough, lower the batch size." if chief == FRAGMENTS else None
        return Finding(Weight.MEASURED, (MEMORY, *suspects), meaning, step)
    if card.process is None and card.outside > max(ORDINARY_OUTSIDE, 2 * NOTABLE * card.total):
        meaning = f"{account} Another {format_size(card.outside)} went to the context, the desktop or other processes."
        return Finding(Weight.MEASURED, (MEMORY, NEIGHBOUR), meaning)
    return Finding(Weight.DECISIVE, (MEMORY,), f"{account} Little was cached or held by others.")


def _held_by(card: _Card, causes: tuple[Cause, ...], weight: Weight, account: str, pool: Hit | None) -> Finding:
    chief = causes[0]
    if chief == FRAGMENTS:
        meaning = f"{account} Another {format_size(card.slack)} was reserved and unused, with no piece large enough."
        return Finding(weight, causes, meaning, _EXPANDABLE)
    if chief == POOL:
        held = format_size(card.foreign + LARGEST_OVERHEAD)
        meaning = f"{account} The same process held {held} outside PyTorch, as TensorFlow's or JAX's pool would."
        return Finding(Weight.MEASURED, causes, meaning, support=present(pool))
    if card.process is not None:
        return Finding(weight, causes, f"{account} Other processes held {format_size(card.others)}.")
    meaning = (
        f"{account} {format_size(card.outside)} was held outside PyTorch, far more than a context takes: "
        "by another process, or by another framework in this one."
    )
    suspects = (POOL, NEIGHBOUR) if pool else (NEIGHBOUR, POOL)
    return Finding(Weight.MEASURED, (*suspects, *causes), meaning, support=present(pool))


def _without_account(hit: Hit, log: Log) -> Finding | None:
    if _is_near(hit, log, _ACCOUNTED) or _is_near(hit, log, xpu.OUT_OF_MEMORY):
        return None
    return refused("PyTorch", hit.figures["request"])


def _asynchronous(hit: Hit, log: Log) -> Finding:
    request, tensors, limit = (hit.figures[name] for name in ("request", "tensors", "limit"))
    if tensors + request <= limit:
        return refused("PyTorch", request)
    meaning = f"PyTorch held {format_size(tensors)} and asked for {format_size(request)} of {format_size(limit)}."
    return impossible(request) or Finding(Weight.DECISIVE, (MEMORY,), meaning)


_ACCOUNTED = says(
    _accounted,
    # From 2.1. Some releases misspell "capacity", and some print the GPU's number as a control character.
    r"Tried to allocate {request}\.? GPU \d* has a total capaci?ty of {total} of which {free} is free\."
    r".{0,4000}?(?:{allowed} allowed;)? Of the allocated memory {tensors} is allocated by PyTorch,"
    r"(?: with [^(]{1,40} \([^)]{1,40}\),)? and {slack} is reserved by PyTorch",
    # To 1.3 "cached" is the unused part alone; "reserved" includes the tensors.
    r"Tried to allocate {request} \(GPU \d+; {total} total capacity; {tensors} already allocated; {free} free;"
    r"(?: {allowed} allowed;)? (?:{slack} cached|{reserved} reserved)",
)

SIGNATURES = (
    _ACCOUNTED,
    says(_without_account, r"out of memory\. Tried to allocate {request}"),
    says(_asynchronous, r"Currently allocated : {tensors} Requested : {request} Device limit : {limit}"),
    says(
        Finding(Weight.MEASURED, (BUG, MEMORY), "One allocation asked for more than an exabyte.", CHECK_SHAPES),
        "Tried to allocate more than 1EB",
    ),
    says(
        Finding(Weight.POINTED, (MEMORY, NEIGHBOUR, FRAGMENTS), "PyTorch ran out of GPU memory, and gives no figures."),
        r"OutOfMemoryError: (?:CUDA|HIP|Allocation on device)",
        r"Error: (?:CUDA|HIP) out of memory",
        "No executable batch size found, reached zero",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (BUG,),
            "A kernel's own check failed, nearly always on an index or label that is out of range.",
            "Compare token ids and labels with the embedding's and the classifier's sizes. On the CPU the same step "
            "names the value.",
        ),
        "device-side assert triggered",
        "cudaErrorAssert",
        "CUDA_ERROR_ASSERT",
        r"thread: \[[\d,]+\] Assertion ~ failed",
    ),
    says(
        Finding(
            Weight.DECISIVE, (BUG,), "The program mixed devices, types or shapes.", "Fix the line in the traceback."
        ),
        "Expected all tensors to be on the same device",
        r"Input type \(~\) and (?:weight|bias) type \(~\) should be the same",
        "shapes cannot be multiplied",
        r"The size of tensor a \(\d+\) must match the size of tensor b",
    ),
    says(
        Finding(
            Weight.DECISIVE,
            (BUG,),
            "A forked process tried to use its parent's CUDA context.",
            "Start workers with the `spawn` method, or touch CUDA only after the fork.",
        ),
        "Cannot re-initialize CUDA in forked subprocess",
    ),
)
