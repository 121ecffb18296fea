"""CUDA's autocast, run under the CPU's autocast key."""

from __future__ import annotations

import threading
from functools import partial
from typing import Any

import torch

from .hollow import convert, leaves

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


class _State(threading.local):
    """The type is kept here because the CPU's autocast refuses float16 before torch 2.2."""

    dtype = torch.float16
    # What a script has set for the host, where it has no effect.
    host_enabled = False
    host_dtype = torch.bfloat16


_state = _State()


def is_enabled() -> bool:
    return not torch._C._dispatch_tls_is_dispatch_key_excluded(torch._C.DispatchKey.AutocastCPU)


def _enable(enabled: bool) -> None:
    torch._C._dispatch_tls_set_dispatch_key_excluded(torch._C.DispatchKey.AutocastCPU, not enabled)


def register(library: Any) -> None:
    """Gives the CPU's autocast key the rules of CUDA's."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    for qualified in torch._C._dispatch_get_all_op_names():
        namespace, _, name = qualified.partition("::")
        if namespace == "aten" and has_kernel(qualified, "AutocastCUDA"):
            library.impl(name, partial(_autocast, name), "AutocastCPU")
        elif namespace == "aten" and has_kernel(qualified, "AutocastCPU"):
            library.impl(name, torch.library.fallthrough_kernel, "AutocastCPU")


def redirect() -> None:
    """Makes torch's autocast settings for CUDA drive these rules, and leaves those for the CPU without effect."""

    def get_enabled(device_type: str = "cuda") -> bool:
        return is_enabled() if device_type == "cuda" else _state.host_enabled

    def set_enabled(*arguments: Any) -> None:
        if arguments[:-1] in ((), ("cuda",)):
            _enable(arguments[-1])
        else:
            _state.host_enabled = arguments[-1]

    def get_dtype(device_type: str) -> Any:
        return _state.dtype if device_type == "cuda" else _state.host_dtype

    def set_dtype(device_type: str, dtype: Any) -> None:
        setattr(_state, "dtype" if device_type == "cuda" else "host_dtype", dtype)

    replacements = {
        "is_autocast_enabled": get_enabled,
        "set_autocast_enabled": set_enabled,
        "get_autocast_dtype": get_dtype,
        "set_autocast_dtype": set_dtype,
        "is_autocast_cpu_enabled": partial(get_enabled, "cpu"),
        "set_autocast_cpu_enabled": partial(set_enabled, "cpu"),
        "get_autocast_cpu_dtype": partial(get_dtype, "cpu"),
        "set_autocast_cpu_dtype": partial(set_dtype, "cpu"),
        "get_autocast_gpu_dtype": partial(get_dtype, "cuda"),
        "set_autocast_gpu_dtype": partial(set_dtype, "cuda"),
        "clear_autocast_cache": _lowered_weights.clear,
    }
    for name, function in replacements.items():
        if hasattr(torch, name):
            setattr(torch, name, function)
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False


def _autocast(name: str, *args: Any, **kwargs: Any) -> Any:
    base, _, overload = name.partition(".")
    op = getattr(getattr(torch.ops.aten, base), overload or "default")
    lowered = _state.dtype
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
