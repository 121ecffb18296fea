"""ONNX Runtime. Weights take their exact size; all else comes from an arena that grows and never shrinks."""

from __future__ import annotations

from bisect import bisect_left, insort

from gpuprobe.estimator.core.peaks import FRAGMENTATION
from gpuprobe.estimator.core.timeline import Timeline
from gpuprobe.estimator.graph.miopen import search_buffer
from gpuprobe.estimator.graph.step import KERNELS, derive, record
from gpuprobe.estimator.graph.usage import GraphJob, Usage, persistent_tensors
from gpuprobe.units import GIB, MIB, round_up

# Its arithmetic operators never write over an input. Its activations do.
_KERNELS = {
    kind: kernel._replace(in_place=False) if kind in ("add", "mul", "softmax") else kernel
    for kind, kernel in KERNELS.items()
}
_ALIGNMENT = 256
_FIRST_REGION = MIB
_LARGEST_DOUBLING = GIB
# A chunk under twice the request is handed over whole, unless that would waste this much.
_MOST_WASTE = 128 * MIB
_LIKELY_ERROR = 0.15


class Arena:
    """Best fit with coalescing, over regions that double in size, or that are as large as asked."""

    def __init__(self, doubling: bool) -> None:
        self.size = 0
        self._doubling = doubling
        self._next_region = _FIRST_REGION
        self._end = 0
        self._free: list[tuple[int, int]] = []
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}

    def allocate(self, size: int) -> tuple[int, int]:
        """The chunk's start and size."""
        size = round_up(max(size, 1), _ALIGNMENT)
        if not self._free or self._free[-1][0] < size:
            self._extend(size)
        length, start = self._free[bisect_left(self._free, (size, 0))]
        self._take(start)
        if length < 2 * size and length - size < _MOST_WASTE:
            return start, length
        self._give(start + size, length - size)
        return start, size

    def free(self, start: int, size: int) -> None:
        if start + size in self._free_from:
            size += self._take(start + size)
        if start in self._free_until:
            start = self._free_until[start]
            size += self._take(start)
        self._give(start, size)

    def _extend(self, size: int) -> None:
        if self._doubling:
            grew = size > self._next_region
            while size > self._next_region:
                self._next_region *= 2
            size = self._next_region
            self._next_region = size if grew else min(2 * size, _LARGEST_DOUBLING)
        self._give(self._end, size)
        self.size += size
        # The gap keeps regions from merging.
        self._end += size + _ALIGNMENT

    def _give(self, start: int, size: int) -> None:
        insort(self._free, (size, start))
        self._free_from[start], self._free_until[start + size] = size, start

    def _take(self, start: int) -> int:
        size = self._free_from.pop(start)
        del self._free_until[start + size], self._free[bisect_left(self._free, (size, start))]
        return size


def replay(timeline: Timeline, doubling: bool) -> Arena:
    arena, chunks = Arena(doubling), {}
    for events in timeline.rounds():
        for event in events:
            if event >= 0:
                chunks[event] = arena.allocate(timeline.blocks[event][0])
            else:
                arena.free(*chunks.pop(~event))
    for chunk in chunks.values():
        arena.free(*chunk)
    return arena


def usage(run: GraphJob) -> Usage:
    used = Usage(_LIKELY_ERROR)
    for size, part in persistent_tensors(run):
        used.add(part, size)
    fixed = sum(used.parts.values())
    timeline = record(derive(run.model, run.training, _KERNELS), Timeline())
    used.add_peak(timeline)
    alive = sum(used.parts.values()) - fixed
    # When the card refuses a doubled region the arena asks for less, down to the size of the request.
    arena = replay(timeline, doubling=True)
    used.overhead = {FRAGMENTATION: min(arena.size, replay(timeline, doubling=False).size) - alive}
    # From the second run on it asks for one block to hold all that it saw, and does without if it cannot have it.
    arena.allocate(alive)
    used.pool_peak = fixed + arena.size
    used.outside_pool = search_buffer(run)
    used.assumptions.append("the graph runs as written; ONNX Runtime's fusions may save memory")
    return used
