"""A model of PyTorch's CUDA caching allocator.

The constants are those of https://github.com/pytorch/pytorch/blob/v2.13.0/c10/core/AllocatorConfig.h.
"""

from __future__ import annotations

from bisect import bisect_left, insort
from collections import defaultdict

from gpuprobe.estimator.core.timeline import Timeline
from gpuprobe.units import MIB, round_up

BLOCK = 512
LARGEST_SMALL = MIB
SMALL_SEGMENT = 2 * MIB
# Requests below OWN_SEGMENT share segments of SHARED_SEGMENT. Expandable segments grow by the same step.
SHARED_SEGMENT = 20 * MIB
OWN_SEGMENT = 10 * MIB
PAGE = 2 * MIB

_ADDRESS_BITS = 160
_ADDRESS_MASK = (1 << _ADDRESS_BITS) - 1
_POOL_BITS = 150

# A pool's sorted free list, an address and a size.
Block = tuple[list[int], int, int]


def block_size(size: int) -> int:
    return -(-size // BLOCK) * BLOCK


def segment_size(size: int) -> int:
    """What the driver is asked for when no cached block holds `size`."""
    if size <= LARGEST_SMALL:
        return SMALL_SEGMENT
    return SHARED_SEGMENT if size < OWN_SEGMENT else round_up(size, PAGE)


def segment_share(size: int) -> int:
    """What a block takes of its segment, among others of its size."""
    size = block_size(size)
    if size <= LARGEST_SMALL:
        return size
    return segment_size(size) // (segment_size(size) // size)


class CachingAllocator:
    """Best fit over cached segments, which are split on demand, and returned only whole and only under pressure.

    Where the real one would run out of memory, this one raises `limit` and goes on.
    """

    def __init__(self, *, limit: int | None = None, expandable: bool = False) -> None:
        self.limit = limit
        self.reserved = self.peak_reserved = 0
        self._expandable = expandable
        # (stream, small) -> free blocks, each as its size and address in one number, so that they sort quickly.
        self._pools: dict[tuple[int, bool], list[int]] = defaultdict(list)
        self._free_from: dict[int, int] = {}
        self._free_until: dict[int, int] = {}
        self._segments: dict[int, int] = {}
        self._ends: dict[tuple[int, bool], int] = {}

    def allocate(self, size: int, stream: int = 0) -> Block:
        size = -(-size // BLOCK) * BLOCK
        small = size <= LARGEST_SMALL
        pool = self._pools[stream, small]
        index = bisect_left(pool, size << _ADDRESS_BITS)
        if index < len(pool):
            entry = pool.pop(index)
            address, found = entry & _ADDRESS_MASK, entry >> _ADDRESS_BITS
            del self._free_from[address], self._free_until[address + found]
        else:
            address, found = self._grow(size, (stream, small))
        rest = found - size
        if rest <= (0 if small or self._expandable else LARGEST_SMALL):
            return pool, address, found
        self._free_from[address + size] = rest
        self._free_until[address + found] = rest
        insort(pool, rest << _ADDRESS_BITS | address + size)
        return pool, address, size

    def free(self, block: Block) -> None:
        pool, address, size = block
        if before := self._free_until.get(address):
            address -= before
            size += before
            self._take(pool, address, before)
        if after := self._free_from.get(address + size):
            self._take(pool, address + size, after)
            size += after
        self._free_from[address] = self._free_until[address + size] = size
        insort(pool, size << _ADDRESS_BITS | address)

    def release(self) -> None:
        """Return every wholly free segment to the driver."""
        for pool in self._pools.values():
            for entry in pool[:]:
                address, size = entry & _ADDRESS_MASK, entry >> _ADDRESS_BITS
                if self._segments.get(address) == size:
                    self._take(pool, address, size)
                    self.reserved -= self._segments.pop(address)

    def _take(self, pool: list[int], address: int, size: int) -> None:
        del pool[bisect_left(pool, size << _ADDRESS_BITS | address)]
        del self._free_from[address], self._free_until[address + size]

    def _grow(self, size: int, key: tuple[int, bool]) -> tuple[int, int]:
        end = self._ends.setdefault(key, len(self._ends) << _POOL_BITS)
        if self._expandable:
            if tail := self._free_until.get(end, 0):
                self._take(self._pools[key], end - tail, tail)
            address, added = end - tail, round_up(size - tail, SMALL_SEGMENT if key[1] else SHARED_SEGMENT)
            found = tail + added
        else:
            # The gap keeps the blocks of two segments from merging.
            address = end + BLOCK
            found = added = segment_size(size)
            if self.limit is not None and self.reserved + added > self.limit:
                self.release()
                self.limit = max(self.limit, self.reserved + added)
            self._segments[address] = added
        self._ends[key] = address + found
        self.reserved += added
        self.peak_reserved = max(self.peak_reserved, self.reserved)
        return address, found


def replay(timeline: Timeline, *, limit: int | None = None, expandable: bool = False) -> int:
    """The most that the allocator reserves. Above `limit` means that the job would have run out of memory."""
    allocator = CachingAllocator(limit=limit, expandable=expandable)
    allocate, free, requests = allocator.allocate, allocator.free, timeline.blocks
    older: dict[tuple[int, str, int], list[Block]] = defaultdict(list)
    for events in timeline.rounds():
        live: dict[int, Block] = {}
        for event in events:
            if event >= 0:
                size, _, stream = requests[event]
                if size:
                    live[event] = allocate(size, stream)
            elif block := live.pop(~event, None):
                free(block)
            elif stock := older[requests[~event]]:
                free(stock.pop())
        for number, block in live.items():
            older[requests[number]].append(block)
    return allocator.peak_reserved
