"""The record of a trace: which blocks of memory are taken and given back, in order."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from .hollow import Layout, hollow


class Block:
    """One storage. `known` says whether it holds the values that a real run would; `index` is its place on record."""

    __slots__ = ("gpu", "index", "is_weight", "known", "nbytes", "watcher")

    def __init__(self, nbytes: int, known: bool) -> None:
        self.nbytes = nbytes
        self.known = known
        self.index: int | None = None
        # A weight's values stay unknown, whatever is written to it.
        self.is_weight = False
        # The GPU that a script has put it on.
        self.gpu: int | None = None
        self.watcher: Any = None


def address(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


class Ledger:
    def __init__(self) -> None:
        self.recording = False
        # What new blocks are counted as.
        self.part = "activations"
        self.sizes: list[int] = []
        self.parts: list[str] = []
        # Block n is taken at the event n, and given back at ~n.
        self.events: list[int] = []
        self.convolutions: list[tuple[int, dict[str, Any]]] = []
        self.marks: list[list[Any]] = []
        self._blocks: dict[int, Block] = {}
        self._residents: list[Any] = []
        self._last_sum: tuple[int, Block, Block] | None = None

    def take(self, nbytes: int, part: str | None = None) -> int:
        index = len(self.sizes)
        self.sizes.append(nbytes)
        self.parts.append(part or self.part)
        self.events.append(index)
        return index

    def give_back(self, index: int) -> None:
        self.events.append(~index)

    def convolve(self, convolution: dict[str, Any]) -> None:
        """Marks where cuDNN holds a workspace. Its size is worked out when the trace is replayed."""
        block = self.take(0, "workspaces")
        self.give_back(block)
        self.convolutions.append((block, convolution))

    def new_tensor(self, layout: Layout, *, known: bool = False, on_host: bool = False) -> Any:
        tensor, region = hollow(layout)
        start = address(tensor)
        block = self._blocks[start] = Block(layout.nbytes, known or not layout.nbytes)
        block.watcher = weakref.ref(region, lambda _: self._release(start, block))
        self._enter(block, on_host)
        return tensor

    def _enter(self, block: Block, on_host: bool) -> None:
        if on_host:
            block.nbytes = 0
        elif self.recording and block.nbytes:
            block.index = self.take(block.nbytes)

    def _release(self, start: int, block: Block) -> None:
        # The address may have been handed out again before this callback ran.
        if self._blocks.get(start) is block:
            del self._blocks[start]
        block.watcher = None
        if block.index is None or not self.recording:
            return
        if self._last_sum and self._last_sum[:2] == (len(self.events), block):
            total = self._last_sum[2]
            self._strike_last()
            total.index, self._last_sum = block.index, None
        else:
            self.give_back(block.index)

    def _strike_last(self) -> None:
        del self.sizes[-1], self.parts[-1], self.events[-1]

    def summed(self, first: Any, total: Any) -> None:
        """Autograd adds a gradient into one that nobody else holds, but not while it is being watched.

        So if `first` is given back next, the sum takes its place and is struck from the record.
        """
        old, new = self.block(first), self.block(total)
        if old.nbytes == new.nbytes and self.events and self.events[-1] == new.index:
            self._last_sum = len(self.events), old, new

    def block(self, tensor: Any) -> Block:
        if not tensor.numel():
            return Block(0, known=True)
        start = address(tensor)
        if start not in self._blocks:
            # Real data from outside. Holding it keeps its address from being reused.
            self._residents.append(tensor)
            self._blocks[start] = Block(tensor.untyped_storage().nbytes(), known=True)
        return self._blocks[start]

    def place(self, tensor: Any, part: str, nbytes: int | None = None) -> None:
        """Puts a tensor that was made before the record began on the device, unless it is there already."""
        block = self.block(tensor)
        if block.index is None and block.nbytes:
            block.index = self.take(block.nbytes if nbytes is None else nbytes, part)

    def stand_in(self, tensor: Any, nbytes: int, part: str) -> Any:
        """Enters a new tensor as another size."""
        if (index := self.block(tensor).index) is not None:
            self._restate(index, nbytes, part)
        return tensor

    def _restate(self, index: int, nbytes: int, part: str) -> None:
        self.sizes[index], self.parts[index] = nbytes, part

    def count_as(self, tensor: Any, part: str) -> None:
        if isinstance(tensor, torch.Tensor) and (index := self.block(tensor).index) is not None:
            self.parts[index] = part
