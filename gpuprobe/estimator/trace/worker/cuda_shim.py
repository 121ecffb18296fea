"""Makes the CPU stand in for a CUDA device: its fused operations, its autocast rules, and its name."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from .fused import FUSED
from .hollow import convert, leaves
from .values import UnknownNumber, refuse

# CUDA's autocast policies, from ATen/autocast_mode.h. Every other operation that it lists runs in float32.
_LOWERED = {
    "_convolution", "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d", "convolution", "prelu", "addmm", "addmv", "addr", "matmul", "einsum", "mm", "mv",
    "linalg_vecdot", "linear", "addbmm", "baddbmm", "bmm", "chain_matmul", "linalg_multi_dot", "lstm_cell",
    "gru_cell", "rnn_tanh_cell", "rnn_relu_cell", "scaled_dot_product_attention",
}  # fmt: skip
_ACCUMULATED_IN_FP32 = {
    "prod", "softmax", "log_softmax", "cumprod", "cumsum", "linalg_vector_norm", "linalg_matrix_norm", "sum",
}  # fmt: skip
_WIDEST = {
    "addcdiv", "addcmul", "atan2", "bilinear", "cross", "dot", "vdot", "grid_sampler", "index_put", "tensordot",
    "scatter_add",
}  # fmt: skip
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_NO_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)

# Autocast lowers each trainable weight once for a whole region.
_lowered_weights: dict[Any, Any] = {}


@contextmanager
def as_cuda(device: Any) -> Iterator[None]:
    """Runs torch code on a `HollowDevice`."""
    _install()
    with _CudaIsCpu(device.read, device.send), device:
        yield


@cache
def _install() -> Any:
    """Changes this process's dispatcher, for as long as the returned library is kept."""
    library = torch.library.Library("aten", "IMPL")
    for name, kernel in FUSED.items():
        library.impl(name, kernel, "AutogradCPU")
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and has_kernel(qualified, "AutocastCUDA"):
            library.impl(name, partial(_autocast, name), "AutocastCPU")
        elif namespace == "aten" and has_kernel(qualified, "AutocastCPU"):
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")
    _redirect_autocast()
    torch.cuda.synchronize = lambda device=None: None
    torch.cuda.set_device = lambda device: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.get_device_name = lambda device=None: "a traced GPU"
    torch.set_default_device = lambda device: None
    # A checkpoint that was saved on a GPU loads where it is read. torch's own rule for CUDA has priority 20.
    torch.serialization.register_package(
        19, lambda storage: None, lambda storage, location: storage if _names_cuda(location) else None
    )
    return library


def _autocast(name: str, *args: Any, **kwargs: Any) -> Any:
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    lowered = torch.get_autocast_cpu_dtype()
    with torch._C._ExcludeDispatchKeyGuard(_NO_AUTOCAST):
        if base in _ACCUMULATED_IN_FP32:
            has_type = any(leaves((args, kwargs), torch.dtype)) or args[0].dtype not in _CASTABLE
            return op(*args, **kwargs) if has_type else op(*args, **{**kwargs, "dtype": torch.float32})
        stays_low = base in _WIDEST and all(tensor.dtype != torch.float32 for tensor in leaves(args))
        dtype = lowered if base in _LOWERED or stays_low else torch.float32
        args, kwargs = convert((args, kwargs), torch.Tensor, partial(_cast, dtype))
        return op(*args, **kwargs)


def _cast(dtype: Any, tensor: Any) -> Any:
    if tensor.dtype == dtype or tensor.dtype not in _CASTABLE:
        return tensor
    is_weight = tensor.dtype == torch.float32 and tensor.requires_grad and tensor.is_leaf and not tensor._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return tensor.to(dtype)
    if tensor not in _lowered_weights:
        _lowered_weights[tensor] = tensor.to(dtype)
    return _lowered_weights[tensor]


def _redirect_autocast() -> None:
    """Without this, the job's own `torch.autocast("cuda")` would do nothing."""
    start = torch.autocast.__init__

    def start_on_cpu(self: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any) -> None:
        start(self, "cpu", torch.bfloat16, *args, **kwargs)
        self.fast_dtype = dtype or (torch.float16 if device_type == "cuda" else torch.get_autocast_cpu_dtype())

    torch.autocast.__init__ = start_on_cpu
    torch.clear_autocast_cache = _lowered_weights.clear
    if torch.__version__ < (2, 2):
        # Its CPU autocast refuses float16, so the type is kept here.
        state = {"dtype": torch.bfloat16}
        torch.get_autocast_cpu_dtype = lambda: state["dtype"]
        torch.set_autocast_cpu_dtype = lambda dtype: state.update(dtype=dtype)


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
