"""Switches the hollow device on, and extends it to what torch's modes do not see."""

from __future__ import annotations

import threading
from typing import Any

import torch
from torch.utils import _python_dispatch

from .device import UNNAMED, ScriptDevice
from .ledger import HOST
from .placement import Placement


def install(device: ScriptDevice) -> None:
    """From here on, torch runs on `device`, in every thread."""
    placement = Placement(device)
    placement.__enter__()
    device.__enter__()
    _follow_threads(device, placement)
    _follow_parameters(device)
    _follow_storages(device)
    _follow_wrappers(placement)
    _follow_saved_tensors(placement)
    # It scatters into an empty tensor, which would leave a packed sequence's order unknown.
    torch.nn.utils.rnn.invert_permutation = lambda order: None if order is None else order.argsort()
    torch.Tensor.record_stream = lambda tensor, stream: None


def _follow_threads(device: ScriptDevice, placement: Placement) -> None:
    """torch's modes belong to one thread."""
    start = threading.Thread.start

    def start_on_device(thread: Any) -> None:
        run = thread.run

        def run_on_device() -> None:
            torch._C._push_on_torch_function_stack(placement)
            _python_dispatch._push_mode(device)
            try:
                run()
            finally:
                _python_dispatch._pop_mode()
                torch._C._pop_torch_function_stack()
                del thread.run

        thread.run = run_on_device
        start(thread)

    threading.Thread.start = start_on_device  # type: ignore[method-assign, assignment]


def _follow_parameters(device: ScriptDevice) -> None:
    new = torch.nn.Parameter.__new__

    def new_weight(cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
        return new(cls, device.as_weight(data) if isinstance(data, torch.Tensor) else data, requires_grad)

    torch.nn.Parameter.__new__ = staticmethod(new_weight)


def _follow_storages(device: ScriptDevice) -> None:
    """FSDP frees a tensor by resizing its storage to nothing. The address space stays, and the ledger is told."""
    ledger, storage_class = device.ledger, torch.UntypedStorage
    resize, nbytes = storage_class.resize_, storage_class.nbytes

    def resize_block(storage: Any, size: int) -> Any:
        if not (block := ledger.find_storage(storage)):
            return resize(storage, size)
        if size != block.nbytes:
            block.known = False
            ledger.move(block, block.gpu, size)
        return storage

    def size_of(storage: Any) -> int:
        block = ledger.find_storage(storage) if storage.device.type == "cpu" else None
        return int(block.nbytes if block else nbytes(storage))

    storage_class.resize_ = resize_block
    storage_class.nbytes = storage_class.size = storage_class.__len__ = size_of


def _follow_saved_tensors(placement: Placement) -> None:
    """Checkpointing and offloading are hooks that run inside an operation, and that ask where tensors are."""
    push = torch._C._autograd._push_saved_tensors_default_hooks

    def push_active(*hooks: Any) -> None:
        push(*(placement.active()(hook) for hook in hooks))

    torch._C._autograd._push_saved_tensors_default_hooks = push_active


def _follow_wrappers(placement: Placement) -> None:
    make = torch.Tensor._make_wrapper_subclass

    def make_on_cpu(*args: Any, **kwargs: Any) -> Any:
        gpu = placement.target_of(kwargs.get("device") or "cpu")
        if gpu is HOST or gpu is UNNAMED:
            return make(*args, **kwargs)
        wrapper = make(*args, **{**kwargs, "device": torch.device("cpu")})
        wrapper._gpuprobe_gpu = gpu
        return wrapper

    torch.Tensor._make_wrapper_subclass = staticmethod(make_on_cpu)
