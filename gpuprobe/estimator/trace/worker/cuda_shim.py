"""Makes the CPU stand in for a CUDA device: its fused operations, its autocast rules, and its name."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import autocast
from .fused import FUSED
from .hollow import leaves
from .values import UnknownNumber, refuse


@contextmanager
def as_cuda(device: Any) -> Iterator[None]:
    """Runs torch code on a `HollowDevice`."""
    _install()
    with _CudaIsCpu(device.read, device.send), device:
        yield


@cache
def use_cuda_kernels() -> Any:
    """Changes this process's dispatcher, for as long as the returned library is kept."""
    library = torch.library.Library("aten", "IMPL")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch warns that its kernels are being replaced.
        for name, kernel in FUSED.items():
            library.impl(name, kernel, "AutogradCPU")
        autocast.register(library)
    autocast.redirect()
    return library


@cache
def _install() -> None:
    use_cuda_kernels()
    _autocast_as_cuda()
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.set_device = lambda device: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_name = lambda device=None: "a traced GPU"
    torch.set_default_device = lambda device: None
    # A checkpoint that was saved on a GPU loads where it is read. torch's own rule for CUDA has priority 20.
    torch.serialization.register_package(
        19, lambda storage: None, lambda storage, location: storage if _names_cuda(location) else None
    )


def _autocast_as_cuda() -> None:
    """A callable's tensors say that they are on the CPU, so every autocast region is taken to be CUDA's."""
    start = torch.autocast.__init__

    def start_on_cuda(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start(self, "cuda", dtype or (torch.bfloat16 if device_type == "cpu" else None), *args, **kwargs)

    torch.autocast.__init__ = start_on_cuda
    # A checkpoint reads the CPU's settings, and enters them again to recompute.
    get_dtype = torch.get_autocast_gpu_dtype
    torch.is_autocast_enabled = torch.is_autocast_cpu_enabled = lambda device_type="cuda": autocast.is_enabled()
    torch.get_autocast_dtype = torch.get_autocast_cpu_dtype = lambda device_type="cuda": get_dtype()
    torch.cuda.is_bf16_supported = lambda including_emulation=True: True


def _names_cuda(value: Any) -> bool:
    return type(value) is int or (isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda")


class _CudaIsCpu(TorchFunctionMode):  # type: ignore[misc]
    """Keeps `.cuda()` and `device="cuda"` on the CPU, and reports the reads of values that skip the dispatcher."""

    _READS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
    _SIZED_BY_FLOATS = (torch.arange, torch.nn.functional.interpolate)
    _DECISIONS = (torch.Tensor.__bool__, torch.Tensor.__int__)

    def __init__(self, on_read: Callable[..., bool], on_sent: Callable[[Any], None]) -> None:
        super().__init__()
        self._on_read, self._on_sent = on_read, on_sent

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is torch.Tensor.cuda:
            self._on_sent(args[0])
        if func is torch.Tensor.cuda or func is torch.Tensor.pin_memory:
            return args[0]
        if func in self._SIZED_BY_FLOATS and any(leaves((args, kwargs), UnknownNumber)):
            refuse(func.__name__)
        if func is torch.Tensor.item and not self._on_read("item", args[0], guarded=True):
            return UnknownNumber()
        if func in self._DECISIONS and not self._on_read(func.__name__.strip("_"), args[0]):
            refuse(func.__name__.strip("_"))
        if func in self._READS:
            self._on_read(func.__name__, args[0])
        if func is torch.Tensor.to and len(args) > 1 and _names_cuda(args[1]):
            args = (args[0], "cpu", *args[2:])
        elif _names_cuda(kwargs.get("device")):
            kwargs = {**kwargs, "device": "cpu"}
        else:
            return func(*args, **kwargs)
        result = func(*args, **kwargs)
        for tensor in leaves(result):
            self._on_sent(tensor)
        return result
