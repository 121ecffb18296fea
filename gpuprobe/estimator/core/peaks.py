"""From a timeline to the figures of a footprint, under PyTorch's allocator.

The pool's peak is replayed. The need is not read off a replay, because one jumps by a whole segment when a size moves
by a byte, and a need must not fall as a job grows. It charges each block for what it strands, and a replay under
that limit checks it.
"""

from __future__ import annotations

from typing import NamedTuple

from gpuprobe.estimator.core import allocator
from gpuprobe.estimator.core.timeline import (
    CHECKPOINTS,
    GRADIENTS,
    OPTIMIZER,
    PROMPT_CACHE,
    WEIGHTS,
    WORKSPACES,
    Peak,
    Timeline,
)
from gpuprobe.footprint import PeakAt, Phase
from gpuprobe.units import KIB

FRAGMENTATION = "fragmentation"
# PyTorch's default before Hopper, :4096:2:16:8, for each thread that calls cuBLAS. The backward pass has its own.
CUBLAS_WORKSPACE = (2 * 4096 + 8 * 16) * KIB

# An allowance, for an estimate whose settings have measurements behind them.
LIKELY_ERROR = 0.05

# These are cut from the segments that an MLP has just freed, and outlast them. What does not make up a whole block is
# stranded: at most a third, if the MLP is three times as wide. An allowance, so it also widens the error.
_CUT_FROM_TEMPORARIES = (CHECKPOINTS, PROMPT_CACHE)
_STRANDED_SHARE = 3
_PERMANENT = (WEIGHTS, OPTIMIZER, WORKSPACES)
# A deep model is replayed with fewer layers, so that depth costs no time.
_MOST_EVENTS = 4000
_FEWEST_ROUNDS = 5
# An overrun of less than this share of the need is within any estimate's likely error, and is not looked for.
_SLIGHT = 0.03


class Peaks(NamedTuple):
    tensor: int
    # None when only the need was asked for.
    pool: int | None
    # Part -> bytes, summing to the least pool that the job runs in.
    breakdown: dict[str, int]
    largest: int
    # How far a replay under that limit went beyond it.
    overrun: int = 0
    phase: Phase | None = None

    @property
    def at(self) -> PeakAt | None:
        return PeakAt(phase=self.phase) if self.phase else None

    @property
    def changing(self) -> int:
        """The bytes of the need that come and go within a step."""
        return sum(size for part, size in self.breakdown.items() if part not in (*_PERMANENT, GRADIENTS))

    @property
    def allowance(self) -> int:
        """The bytes of the need that stand for stranded segments."""
        return sum(self.breakdown.get(part, 0) for part in _CUT_FROM_TEMPORARIES) // _STRANDED_SHARE

    @property
    def need(self) -> int:
        return sum(self.breakdown.values())

    def likely_error(self, usual: float) -> float:
        """`usual`, plus the share of the need by which a replay overran it."""
        return usual + self.overrun / self.need


def measure(timeline: Timeline, *, expandable: bool = False, need_only: bool = False) -> Peaks:
    tensors = timeline.peak(allocator.block_size)
    need = tensors.size + allocator.SHARED_SEGMENT + allocator.SMALL_SEGMENT if expandable else _need(timeline)
    breakdown = tensors.parts | {FRAGMENTATION: need - tensors.size}
    largest = max(timeline.blocks, default=(0,))[0]
    if need_only:
        return Peaks(tensors.size, None, breakdown, largest, phase=tensors.phase)

    short = timeline.shortened(_MOST_EVENTS, _FEWEST_ROUNDS)
    short_tensors = tensors if short is timeline else short.peak(allocator.block_size)
    scale = _changing(tensors) / _changing(short_tensors)
    short_pool = allocator.replay(short, expandable=expandable)
    pool = tensors.size + round((short_pool - short_tensors.size) * scale)
    overrun = 0
    if pool > need * (1 + _SLIGHT) and not expandable:
        least = need if short is timeline else _need(short)
        # More room can be worse: cached segments are released later, by when a small block may have pinned one.
        for limit in (least, round(least * (1 + LIKELY_ERROR))):
            if limit < short_pool and overrun <= need * LIKELY_ERROR:
                reached = allocator.replay(short, limit=limit)
                overrun = max(overrun, min(pool - need, round((reached - least) * scale)) if reached > limit else 0)
    return Peaks(tensors.size, max(pool, need), breakdown, largest, overrun, tensors.phase)


def _changing(peak: Peak) -> int:
    """The bytes at the peak that are not permanent. Only those cause fragmentation."""
    return max(1, sum(size for part, size in peak.parts.items() if part not in _PERMANENT))


def _need(timeline: Timeline) -> int:
    shares = {size: allocator.segment_share(size) for size in {block[0] for block in timeline.blocks}}
    charges = [
        shares[size] + size // _STRANDED_SHARE if part in _CUT_FROM_TEMPORARIES else shares[size]
        for size, part, _ in timeline.blocks
    ]
    # The optimizer's state is cut from the first step's segments, and pins them for good. From then on, a request
    # may find the segment that it used last time taken, and need another as large.
    pinned = any(part == OPTIMIZER and size > allocator.LARGEST_SMALL for size, part, _ in timeline.blocks)
    spares = [0 if part in _PERMANENT else size for size, part, _ in timeline.blocks] if pinned else None
    # The last segment of each pool is part empty.
    return timeline.highest(charges, spares) + allocator.SHARED_SEGMENT + allocator.SMALL_SEGMENT
