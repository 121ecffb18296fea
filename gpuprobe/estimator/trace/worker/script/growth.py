"""Memory that each turn of a loop keeps for good, and the line that keeps it."""

from __future__ import annotations

import gc
import sys
from collections import deque
from collections.abc import Sequence
from itertools import islice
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
    """The state at the end of a turn."""

    turns: int
    blocks: int
    used: int
    operations: int
    passes: int
    backwards: int
    steps: int


class Growth:
    def __init__(self, bytes_per_turn: int, oldest: int, newest: int, line: Line | None, capacity: int | None) -> None:
        self.bytes_per_turn = bytes_per_turn
        # Two of the blocks that are kept.
        self.oldest, self.newest = oldest, newest
        self.line = line
        # The most turns that the container holds.
        self.capacity = capacity
        self.turns_seen = 0
        self.turns: int | None = None


class Keepers:
    """Where the script has put tensors into containers and running totals."""

    def __init__(self, ledger: ScriptLedger) -> None:
        self._ledger = ledger
        self._places: dict[int, tuple[Line, int | None]] = {}
        self._last_graph: Line | None = None

    def note(self, value: Any, container: Any = None) -> Any:
        """Returns `value`, which the calling line is about to keep."""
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
        return value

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
        sizes = [self._bytes(blocks) // (stop.turns - start.turns) for blocks, (start, stop) in zip(kept, stretches)]  # noqa: B905
        if all(sizes):
            return self._growth(median_low(sizes), kept[0], kept[-1])
        # A tensor that is joined to more in each turn leaves no old block behind.
        sizes = [(stop.used - start.used) // (stop.turns - start.turns) for start, stop in stretches]
        latest = self._survivors(*stretches[-1])
        if len(sizes) < _STRETCHES or min(sizes) <= 0 or collected or not latest:
            return None
        before = set(self._ledger.sizes[stretches[-2][0].blocks : stretches[-1][0].blocks])
        grown = [index for index in latest if self._ledger.sizes[index] not in before] or latest
        return self._growth(median_low(sizes), grown, grown)

    def _growth(self, size: int, oldest: list[int], newest: list[int]) -> Growth:
        sizes = self._ledger.sizes
        largest = max(newest, key=sizes.__getitem__)
        noted = max((index for index in newest if index in self._places), key=sizes.__getitem__, default=None)
        if noted is not None:
            line, capacity = self._places[noted]
            return Growth(size, max(oldest, key=sizes.__getitem__), largest, line, capacity)
        found = self._last_graph if oldest is not newest and self._last_graph else self._ledger.entries[largest].line
        return Growth(size, max(oldest, key=sizes.__getitem__), largest, found, None)
