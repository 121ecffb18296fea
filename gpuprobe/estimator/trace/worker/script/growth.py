"""Memory that each iteration of a loop keeps for good, and the line that keeps it."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil
from statistics import median_low
from typing import Any, NamedTuple

import torch

from ..hollow import leaves
from .ledger import HOST, ScriptLedger, plain_tensors

Line = tuple[str, int]
# Growth is read from this many stretches of a loop. The first and the latest are not among them.
_STRETCHES = 4
_MOST_ITEMS = 64


class Mark(NamedTuple):
    """The state at the end of an iteration."""

    iterations: int
    blocks: int
    used: int
    operations: int
    passes: int
    backwards: int
    steps: int


class Branch(NamedTuple):
    """The lines that run once in each period of a counter."""

    path: str
    lines: range
    period: int


@dataclass
class Growth:
    bytes_per_iteration: int
    # One of the first blocks that were kept, and those of the latest iteration.
    oldest: int
    newest: list[int]
    line: Line | None
    # The most iterations that the container holds.
    capacity: int | None = None
    iterations_seen: int = 0
    iterations: int | None = None


class Keepers:
    """Where the script has put tensors into containers and running totals."""

    def __init__(self, ledger: ScriptLedger) -> None:
        self._ledger = ledger
        self._places: dict[int, tuple[Line, int | None]] = {}
        # Block -> how many more items its container took, where a condition limits that.
        self._rooms: dict[int, int] = {}
        self._last_graph: Line | None = None

    def note(self, value: Any, container: Any = None, count: Any = None, limit: Any = None) -> Any:
        """Returns `value`, which the calling line is about to keep, as it will while `count` is below `limit`."""
        if self._ledger.phase != "load" and isinstance(value, (torch.Tensor, tuple, list, dict)):
            frame = sys._getframe(1)
            line = frame.f_code.co_filename, frame.f_lineno
            items = [value] if isinstance(value, torch.Tensor) else value.values() if isinstance(value, dict) else value
            with torch._C.DisableTorchFunction():
                for tensor in leaves(list(islice(items, _MOST_ITEMS))):
                    self._last_graph = line if tensor.grad_fn else self._last_graph
                    for block in map(self._ledger.find, plain_tensors(tensor)):
                        if block and block.index is not None:
                            self._places[block.index] = line, container.maxlen if type(container) is deque else None
                            if type(count) is type(limit) is int:
                                self._rooms[block.index] = limit - count
        return value

    def kept_by(self, branch: Branch, blocks: Iterable[int] | None = None) -> int:
        """The bytes that a branch's lines have kept and that are still alive, of these blocks or of all."""
        places = {index: self._places[index][0] for index in blocks or list(self._places) if index in self._places}
        inside = [index for index, (path, line) in places.items() if path == branch.path and line in branch.lines]
        return self._bytes([index for index in inside if index in self._ledger.alive])

    def spread(self, growth: Growth, branch: Branch) -> None:
        """Corrects growth that was measured with a branch taken in every iteration."""
        inside = self.kept_by(branch, growth.newest)
        if inside and inside == self._bytes([index for index in growth.newest if index in self._places]):
            inside = growth.bytes_per_iteration
            growth.capacity = growth.capacity and growth.capacity * branch.period
        inside = min(inside, growth.bytes_per_iteration)
        growth.bytes_per_iteration += ceil(inside / branch.period) - inside

    def _survivors(self, start: Mark, stop: Mark) -> list[int]:
        ledger = self._ledger
        blocks = range(start.blocks, min(stop.blocks, len(ledger.entries)))
        return [index for index in blocks if index in ledger.alive and ledger.entries[index].gpu is not HOST]

    def _bytes(self, blocks: list[int]) -> int:
        return sum(self._ledger.entries[index].charge for index in blocks)

    def suspects(self, marks: Sequence[Mark]) -> bool:
        """Whether the last stretches of a loop hint at growth."""
        if len(marks) < 4:
            return False
        rises = marks[-3].used < marks[-2].used < marks[-1].used
        return rises or bool(self._bytes(self._survivors(marks[-3], marks[-2])))

    def has_enough(self, marks: Sequence[Mark]) -> bool:
        return len(marks) >= _STRETCHES + 3

    def measure(self, marks: Sequence[Mark]) -> Growth | None:
        """What every one of a loop's last stretches has added."""
        if not self.suspects(marks):
            return None
        # Garbage in cycles is not kept for good.
        collected = self._ledger.used_on_gpus
        gc.collect()
        collected -= self._ledger.used_on_gpus
        marks = marks[1:][-_STRETCHES - 2 :]
        stretches = list(zip(marks, marks[1:]))  # noqa: B905, RUF007
        kept = [self._survivors(start, stop) for start, stop in stretches[:-1]]
        sizes = [
            self._bytes(blocks) // (stop.iterations - start.iterations)
            for blocks, (start, stop) in zip(kept, stretches)  # noqa: B905
        ]
        # What one iteration alone has kept was taken once, as DDP takes its buckets again in the second.
        if len(sizes) > 1 and all(sizes):
            growth = self._growth(median_low(sizes), kept[0], kept[-1])
            growth.capacity = growth.capacity or self._full_after(kept, stretches[0][1], stretches[-2][1])
            return growth
        # A tensor that is joined to more in each iteration leaves no old block behind.
        sizes = [(stop.used - start.used) // (stop.iterations - start.iterations) for start, stop in stretches]
        latest = self._survivors(*stretches[-1])
        if len(sizes) < _STRETCHES or min(sizes) <= 0 or collected or not latest:
            return None
        before = set(self._ledger.sizes[stretches[-2][0].blocks : stretches[-1][0].blocks])
        grown = [index for index in latest if self._ledger.sizes[index] not in before] or latest
        return self._growth(median_low(sizes), grown, grown)

    def _full_after(self, kept: list[list[int]], first: Mark, last: Mark) -> int | None:
        """The iterations after which a pool takes no more, if all that is noted as kept goes into such pools."""
        rooms = [
            [self._rooms.get(index) for index in blocks if index in self._places] for blocks in (kept[0], kept[-1])
        ]
        if not all(rooms) or None in rooms[0] + rooms[1]:
            return None
        before, left = (max(filter(None, each), default=0) for each in rooms)
        if left >= before:
            return None
        return last.iterations + 1 + left * (last.iterations - first.iterations) // (before - left)

    def _growth(self, size: int, oldest: list[int], newest: list[int]) -> Growth:
        size_of = self._ledger.sizes.__getitem__
        growth = Growth(size, max(oldest, key=size_of), newest, self._ledger.entries[max(newest, key=size_of)].line)
        if noted := [index for index in newest if index in self._places]:
            growth.line, growth.capacity = self._places[max(noted, key=size_of)]
        elif oldest is not newest and self._last_graph:
            growth.line = self._last_graph
        return growth

    def project(self, growth: Growth, iterations: int) -> None:
        """Puts on record what that many more iterations would keep, shared among the latest one's blocks."""
        sizes = self._ledger.sizes
        total = sum(sizes[index] for index in growth.newest)
        for index in growth.newest:
            self._ledger.extend(index, growth.bytes_per_iteration * iterations * sizes[index] // max(1, total))
