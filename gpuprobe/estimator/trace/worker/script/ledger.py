"""The ledger of a script, which knows of the host and of several GPUs, and where in the script each block was taken."""

from __future__ import annotations

import threading
from collections import defaultdict
from typing import Any

import torch

from ..faults import calling_line
from ..fused import UNFUSED
from ..ledger import Block, Ledger, address

# Where a tensor is, when it is on no GPU.
HOST = None
# CUDA's allocator rounds every block up to this.
_BLOCK = 512


class _Here(threading.local):
    """Where this thread's new blocks go."""

    gpu: int | None = 0
    stream = 0


class Entry:
    """What is known of a block on record, beside its size and part."""

    __slots__ = ("charge", "gpu", "line", "phase", "stream")

    def __init__(self, here: _Here, charge: int, phase: str, line: tuple[str, int] | None) -> None:
        self.gpu, self.stream = here.gpu, here.stream
        self.charge = charge
        self.phase = phase
        self.line = line


class ScriptLedger(Ledger):
    def __init__(self) -> None:
        super().__init__()
        self.recording = True
        self.phase, self.part = "load", "other tensors"
        self.here = _Here()
        # The line that began the backward pass that is under way, which spares a walk up the stack for each block.
        self.backward_line: tuple[str, int] | None = None
        self.entries: list[Entry] = []
        # The blocks that have not been given back.
        self.alive: set[int] = set()
        # GPU or HOST -> bytes. Of the host's tensors, only the hollow ones are here.
        self.used: dict[int | None, int] = defaultdict(int)
        self.peak: dict[int | None, int] = defaultdict(int)
        # Block -> the block that stands for what the iterations that were skipped would have added to it.
        self.extensions: dict[int, int] = {}
        self._lock = threading.RLock()

    def take(self, nbytes: int, part: str | None = None) -> int:
        entry = Entry(self.here, nbytes + -nbytes % _BLOCK, self.phase, self.backward_line or calling_line())
        with self._lock:
            index = super().take(nbytes, part)
            self.entries.append(entry)
            self.alive.add(index)
            used = self.used[entry.gpu] = self.used[entry.gpu] + entry.charge
            if used > self.peak[entry.gpu]:
                self.peak[entry.gpu] = used
        return index

    def give_back(self, index: int) -> None:
        with self._lock:
            super().give_back(index)
            self.alive.discard(index)
            self.used[self.entries[index].gpu] -= self.entries[index].charge
        if index in self.extensions:
            self.give_back(self.extensions.pop(index))

    def _enter(self, block: Block, on_host: bool) -> None:
        block.gpu = self.here.gpu
        if block.nbytes and not on_host:
            block.index = self.take(block.nbytes)

    def _strike_last(self) -> None:
        super()._strike_last()
        entry = self.entries.pop()
        self.alive.discard(len(self.entries))
        self.used[entry.gpu] -= entry.charge

    def _restate(self, index: int, nbytes: int, part: str) -> None:
        super()._restate(index, nbytes, part)
        entry = self.entries[index]
        charge = 0 if part == UNFUSED else nbytes
        self.used[entry.gpu] += charge - entry.charge
        entry.charge = charge

    def find(self, tensor: Any) -> Block | None:
        """The tensor's block. Real data on the host has none."""
        return self._blocks.get(address(tensor)) if tensor.layout == torch.strided else None

    def find_storage(self, storage: Any) -> Block | None:
        return self._blocks.get(storage.data_ptr())

    def count_as(self, tensor: Any, part: str) -> None:
        if isinstance(tensor, torch.Tensor):
            with torch._C.DisableTorchFunction():
                for block in map(self.find, plain_tensors(tensor)):
                    if block and block.index is not None:
                        self.parts[block.index] = part

    def take_on(self, gpu: int | None, nbytes: int, part: str) -> int:
        before, self.here.gpu = self.here.gpu, gpu
        index = self.take(nbytes, part)
        self.here.gpu = before
        return index

    def move(self, block: Block, gpu: int | None, nbytes: int) -> None:
        """Gives a block back, and takes it again in another place or at another size."""
        part = self.part if block.index is None else self.parts[block.index]
        if block.index is not None:
            self.give_back(block.index)
        block.gpu, block.nbytes = gpu, nbytes
        block.index = self.take_on(gpu, nbytes, part) if nbytes else None

    def extend(self, index: int, nbytes: int) -> None:
        """Takes `nbytes` more for as long as the block `index` lives."""
        if index in self.extensions:
            self.extend(self.extensions[index], nbytes)
        elif index in self.alive:
            self.extensions[index] = self.take_on(self.entries[index].gpu, nbytes, self.parts[index])

    def strike_temporaries(self, first: int) -> None:
        """Takes off the record the blocks from `first` on that have been given back."""
        for index in range(first, len(self.sizes)):
            if index not in self.alive:
                self.sizes[index] = self.entries[index].charge = 0
        self.convolutions = [each for each in self.convolutions if each[0] < first]

    @property
    def used_on_gpus(self) -> int:
        return sum(used for gpu, used in list(self.used.items()) if gpu is not HOST)


def is_wrapper(tensor: Any) -> bool:
    """Whether it is of a class, such as DTensor, that handles operations itself and has no data of its own."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def sparse_parts(tensor: Any) -> list[Any]:
    with torch._C._DisableTorchDispatch():
        return [tensor._indices(), tensor._values()]


def plain_tensors(tensor: Any) -> list[Any]:
    """The tensors that hold this one's data."""
    if torch._C._functorch.is_functorch_wrapped_tensor(tensor):
        return plain_tensors(torch._C._functorch.get_unwrapped(tensor))
    if not is_wrapper(tensor):
        return sparse_parts(tensor) if tensor.is_sparse else [tensor]
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else vars(tensor)
    inner = [getattr(tensor, name) for name in names]
    return [plain for each in inner if isinstance(each, torch.Tensor) for plain in plain_tensors(each)]
