"""What CUDA's kernels do out of the dispatcher's sight: the layouts that they return and the copies that they make."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch._prims_common import suggest_memory_format


def convolution_format(source: Any, weight: Any) -> Any:
    """cuDNN works channels-last when either operand is."""
    formats = {suggest_memory_format(source), suggest_memory_format(weight)} - {torch.contiguous_format}
    return formats.pop() if formats else torch.contiguous_format


def _like(tensor: Any, memory_format: Any) -> Any:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta", memory_format=memory_format)


def _convolution(source: Any, weight: Any, bias: Any, *geometry: Any) -> Any:
    stride, padding, dilation, transposed, output_padding, groups = geometry
    channels = weight.shape[0] if transposed else weight.shape[1] * groups
    if source.dim() != weight.dim() or source.shape[1] != channels or source.dtype != weight.dtype:
        raise RuntimeError(
            f"a {weight.dtype} convolution over {channels} channels in {weight.dim() - 2} dimensions"
            f" was given a {source.dtype} input of shape {list(source.shape)}"
        )
    shape = [source.shape[0], weight.shape[1] * groups if transposed else weight.shape[0]]
    for axis, size in enumerate(source.shape[2:]):
        step, pad, gap, extra = (each[axis % len(each)] for each in (stride, padding, dilation, output_padding))
        reach = gap * (weight.shape[2 + axis] - 1) + 1
        shape.append(
            (size - 1) * step - 2 * pad + reach + extra if transposed else (size + 2 * pad - reach) // step + 1
        )
    if min(shape[2:]) < 1:
        raise RuntimeError(f"an input of shape {list(source.shape)} is smaller than the convolution's kernel")
    return torch.empty(shape, dtype=source.dtype, device="meta", memory_format=convolution_format(source, weight))


def _convolution_backward(gradient: Any, source: Any, weight: Any, *rest: Any) -> Any:
    memory_format = convolution_format(source, weight)
    outputs = _like(source, memory_format), _like(weight, memory_format), gradient.new_empty(gradient.shape[1])
    return _wanted(outputs, rest[-1])


def _wanted(outputs: tuple[Any, ...], mask: list[bool]) -> tuple[Any, ...]:
    return tuple(output if mask[index] else None for index, output in enumerate(outputs))


def _batch_norm(source: Any, *_: Any) -> Any:
    statistic = source.new_empty(source.shape[1], dtype=torch.float32)
    return _like(source, suggest_memory_format(source)), statistic, statistic


def _batch_norm_backward(gradient: Any, source: Any, weight: Any, *rest: Any) -> Any:
    return _wanted((_like(source, suggest_memory_format(source)), weight, weight), rest[-1])


def _layer_norm_backward(gradient: Any, source: Any, *rest: Any) -> Any:
    *_, weight, bias, mask = rest
    return _wanted((_like(source, torch.contiguous_format), weight, bias), mask)


def _grouped_mm(left: Any, right: Any, offsets: Any = None, *_: Any) -> Any:
    """The meta kernel takes bfloat16 alone; CUDA's takes every float type."""
    shape = [left.shape[-2], right.shape[-1]]
    if left.dim() == right.dim():
        shape.insert(0, len(left if offsets is None else offsets))
    return left.new_empty(shape)


def _same_as_first(source: Any, *_: Any, **__: Any) -> Any:
    return torch.empty_like(source)


def _norms(tensors: list[Any], order: Any = 2, dtype: Any = None) -> list[Any]:
    return [tensor.new_empty((), dtype=dtype) for tensor in tensors]


def _same_as_each(tensors: list[Any], *_: Any, **__: Any) -> list[Any]:
    return list(map(torch.empty_like, tensors))


# Where the meta kernel is missing, follows the CPU, or is slow enough to matter.
LAYOUT_RULES: dict[str, Callable[..., Any]] = {
    "convolution": _convolution,
    "convolution_backward": _convolution_backward,
    "native_batch_norm": _batch_norm,
    "native_batch_norm_backward": _batch_norm_backward,
    "native_layer_norm_backward": _layer_norm_backward,
    "_grouped_mm": _grouped_mm,
    "relu": _same_as_first,
    "_foreach_norm": _norms,
    **{f"_foreach_{name}": _same_as_each for name in ("sqrt", "neg", "abs", "sign", "reciprocal")},
}


def _not_contiguous(*tensors: Any) -> list[Any]:
    return [tensor for tensor in tensors if not tensor.is_contiguous()]


def _not_in_format(memory_format: Any, *tensors: Any) -> list[Any]:
    return [tensor for tensor in tensors if not tensor.is_contiguous(memory_format=memory_format)]


def _not_for_blas(*matrices: Any) -> list[Any]:
    """cuBLAS reads rows or columns at a fixed pitch, and nothing else."""

    def readable(matrix: Any) -> bool:
        (rows, columns), (row_step, column_step) = matrix.shape[-2:], matrix.stride()[-2:]
        by_rows = column_step == 1 and (row_step >= columns or rows == 1)
        return bool(by_rows or (row_step == 1 and (column_step >= rows or columns == 1)))

    return [matrix for matrix in matrices if not readable(matrix)]


def _pooling_backward(args: Any) -> list[Any]:
    return _not_in_format(suggest_memory_format(args[1]), *args[:2])


# Operation -> the arguments that it first copies into a layout that it can read.
COPIES: dict[str, Callable[[Any], list[Any]]] = {
    "convolution": lambda args: _not_in_format(convolution_format(*args[:2]), *args[:2]),
    "convolution_backward": lambda args: _not_in_format(convolution_format(*args[1:3]), *args[:3]),
    "native_batch_norm_backward": _pooling_backward,
    "max_pool2d_with_indices_backward": _pooling_backward,
    "avg_pool2d_backward": _pooling_backward,
    "native_layer_norm": lambda args: _not_contiguous(args[0]),
    "native_layer_norm_backward": lambda args: _not_contiguous(*args[:2]),
    "_softmax": lambda args: _not_contiguous(args[0]),
    "_log_softmax": lambda args: _not_contiguous(args[0]),
    "_softmax_backward_data": lambda args: _not_contiguous(*args[:2]),
    "_log_softmax_backward_data": lambda args: _not_contiguous(*args[:2]),
    "embedding_dense_backward": lambda args: _not_contiguous(args[0]),
    "mm": lambda args: _not_for_blas(*args[:2]),
    "bmm": lambda args: _not_for_blas(*args[:2]),
    "addmm": lambda args: _not_for_blas(*args[1:3]),
    "baddbmm": lambda args: _not_for_blas(*args[1:3]),
}


def hidden_bytes(name: str, args: tuple[Any, ...]) -> list[int]:
    """The temporaries that a kernel holds while it runs."""
    sizes = [tensor.numel() * tensor.element_size() for tensor in COPIES[name](args)] if name in COPIES else []
    if name == "_softmax_backward_data":
        # CUDA's kernel starts from the product of the gradient and the output.
        sizes.append(args[1].numel() * args[1].element_size())
    return sizes


def describe_convolution(source: Any, weight: Any, output: Any, geometry: tuple[Any, ...]) -> dict[str, Any]:
    """The fields of `gpuprobe.estimator.core.convolution.Convolution`."""
    stride, _, _, transposed, _, groups = geometry[:6]
    # A transposed convolution is an ordinary one, run the other way.
    wide, narrow = (output, source) if transposed else (source, output)
    return {
        "input": list(wide.shape),
        "output": list(narrow.shape),
        "kernel": list(weight.shape[2:]),
        "stride": max(stride),
        "groups": groups,
        "itemsize": source.element_size(),
        "channels_last": convolution_format(source, weight) != torch.contiguous_format,
        "searched": torch.backends.cudnn.benchmark,
    }
