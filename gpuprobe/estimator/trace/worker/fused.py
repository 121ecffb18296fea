"""CUDA's fused operations, put in the place of the ones that the CPU would choose.

Each stands in for its kernel by making the same allocations and keeping the same tensors for the backward pass.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch
from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

from . import autocast

aten = torch.ops.aten
_HALF_TYPES = (torch.float16, torch.bfloat16)
_LARGEST_FLASH_HEAD = 256
# The part of the blocks that only a card before Ampere takes.
UNFUSED = "unfused attention"
_EFFICIENT_SHARES_KEYS = torch.__version__ >= (2, 14)


def _device() -> Any:
    """The hollow device, which the job may have put modes of its own over."""
    return next((mode for mode in _get_current_dispatch_mode_stack() if hasattr(mode, "ledger")), None)


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def _fp32_scratch(like: Any, *shape: int) -> Any:
    return like.new_empty(shape, dtype=torch.float32)


def _sequence_major(like: Any, heads: int, width: int) -> Any:
    """The fused kernels write (batch, sequence, heads, width), and hand back a transposed view."""
    return like.new_empty(like.shape[0], like.shape[2], heads, width).transpose(1, 2)


def _unfused(like: Any, *sizes: int) -> list[Any]:
    """Stand-ins for blocks that only a card before Ampere takes, for as long as they are kept."""
    device = _device()
    return [device.ledger.stand_in(like.new_empty(1), size, UNFUSED) for size in sizes if size and device]


def _scores_before_ampere(query: Any, key: Any) -> int:
    """The scores that such a card writes out. It has no flash kernel, and no other fused one in bfloat16."""
    if query.dtype != torch.bfloat16 and (query.shape[1] == key.shape[1] or _EFFICIENT_SHARES_KEYS):
        return 0
    return int(prod(query.shape[:3]) * key.shape[2])


class _Attention(torch.autograd.Function):  # type: ignore[misc]
    """Flash and memory-efficient attention keep one number a row, and no scores or dropout mask."""

    @staticmethod
    def forward(ctx: Any, query: Any, key: Any, value: Any, bias: Any, flash: bool, drops: bool) -> Any:
        batch, heads, length, _ = query.shape
        output = _sequence_major(query, heads, value.shape[3])
        row_sums = _fp32_scratch(query, batch, heads, length if flash else round_up(length, 32))
        # The fallback works in float32. It keeps its operands, the probabilities, and dropout's mask and result.
        scores = _scores_before_ampere(query, key)
        operands = [4 * batch * heads * prod(each.shape[2:]) for each in (query, key, value) if scores]
        kept = _unfused(query, *operands, 4 * scores, scores * drops, 4 * scores * drops)
        # For a moment it holds the scores too, and which of them are masked.
        _unfused(query, 4 * scores, scores)
        ctx.save_for_backward(query, key, value, bias, output, row_sums, *kept)
        ctx.flash, ctx.drops = flash, drops
        return output

    @staticmethod
    def backward(ctx: Any, gradient: Any) -> Any:
        query, key, value, bias, output, *_kept = ctx.saved_tensors
        batch, heads, length, width = query.shape
        scratch = [gradient.transpose(1, 2).contiguous()]
        gradients = [_sequence_major(each, each.shape[1], each.shape[3]) for each in (query, key, value)]
        bias_gradient = bias.new_empty(bias.shape) if ctx.needs_input_grad[3] else None
        if query.dtype not in _HALF_TYPES:
            # Only the 16-bit kernels work this row term out for themselves.
            scratch.append((gradient * output).sum(-1))
        rows, columns = (128, 32) if ctx.flash else (64, 64)
        scratch.append(_fp32_scratch(query, batch, heads, round_up(length, rows), round_up(width, columns)))
        if key.shape[1] != heads:
            # Shared keys and values get a gradient for each query head, which is then summed.
            scratch += [_sequence_major(each, heads, width) for each in (key, value)]
        # Softmax's gradient, the product that it starts from, and the gradient that it is given. By then, what
        # dropout kept has made room for one of them.
        _unfused(query, *[4 * _scores_before_ampere(query, key)] * (3 - ctx.drops))
        return *gradients, bias_gradient, None, None


def flash_attention(query: Any, key: Any, value: Any) -> Any:
    return _Attention.apply(query, key, value, None, True, False)


def _attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **rest: Any,
) -> Any:
    """The choice that CUDA makes on Ampere and later: flash, else memory-efficient, else the full score matrix."""
    if device := _device():
        device.attends = True
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = torch.zeros_like(attn_mask, dtype=query.dtype).masked_fill_(~attn_mask, float("-inf"))
    if query.dim() == key.dim() == 4 and query.shape[0] == key.shape[0] and query.dtype == key.dtype == value.dtype:
        if _flash_serves(query, key, value, attn_mask, is_causal):
            width = query.shape[3]
            padded = [torch.nn.functional.pad(x, (0, -width % 8)) if width % 8 else x for x in (query, key, value)]
            output = _Attention.apply(*padded, None, True, dropout_p > 0)
            return output[..., :width] if width % 8 else output
        if _efficient_serves(query, key, value):
            return _Attention.apply(query, key, value, _aligned_bias(attn_mask, query, key), False, dropout_p > 0)
    return aten._scaled_dot_product_attention_math(query, key, value, attn_mask, dropout_p, is_causal, **rest)[0]


def _flash_serves(query: Any, key: Any, value: Any, mask: Any, is_causal: bool) -> bool:
    return bool(
        torch.backends.cuda.flash_sdp_enabled()
        and mask is None
        and query.dtype in _HALF_TYPES
        and query.shape[3] == value.shape[3] <= _LARGEST_FLASH_HEAD
        and (not is_causal or query.shape[2] == key.shape[2])
    )


def _efficient_serves(query: Any, key: Any, value: Any) -> bool:
    alignment = 16 // query.element_size()
    return bool(
        torch.backends.cuda.mem_efficient_sdp_enabled()
        and query.dtype != torch.float64
        and (query.shape[1] == key.shape[1] or _EFFICIENT_SHARES_KEYS)
        and query.shape[3] % alignment == value.shape[3] % alignment == 0
    )


def _aligned_bias(mask: Any, query: Any, key: Any) -> Any:
    if mask is None:
        return None
    if mask.stride(-1) != 1 or any(stride % 8 for stride in mask.stride()[:-1]):
        width = mask.shape[-1]
        mask = torch.nn.functional.pad(mask, (0, 8 - width % 8))[..., :width]
    return mask.expand(*query.shape[:3], key.shape[2])


def _dropout(source: Any, p: float, train: bool) -> Any:
    """CUDA keeps a mask of one byte an element, where the CPU keeps floats."""
    if not train or p == 0:
        return source
    return aten.native_dropout(source, p, True)[0]


def _softmax(kernel: Any, source: Any, dim: int, dtype: Any = None) -> Any:
    """CUDA reads float16 and writes float32 in one pass."""
    widens = source.dtype == torch.float16 and dtype == torch.float32
    return kernel(source if widens or dtype is None else source.to(dtype), dim, widens)


def _one_hot(indices: Any, num_classes: int = -1) -> Any:
    """The CPU reads the indices to check their range. CUDA leaves that to the kernel."""
    classes = num_classes if num_classes >= 0 else int(indices.max()) + 1
    return indices.new_zeros(*indices.shape, classes).scatter_(-1, indices.unsqueeze(-1), 1)


def _is_finite(source: Any) -> Any:
    """Said this way, a check for overflow finds none."""
    return ~(source.isnan() | source.isinf())


class _Opaque(torch.autograd.Function):  # type: ignore[misc]
    """A kernel known by its outputs' shapes, the bytes that it keeps, and the bytes that it works in."""

    @staticmethod
    def forward(ctx: Any, shapes: list[Any], kept: int, workspace: int, keeps_output: bool, *inputs: Any) -> Any:
        outputs = tuple(inputs[0].new_empty(shape) for shape in shapes)
        scratch = [inputs[0].new_empty(size, dtype=torch.uint8) for size in (workspace, kept)]
        ctx.save_for_backward(*inputs, scratch[1], outputs[0] if keeps_output else None)
        ctx.workspace = workspace
        return outputs

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        *inputs, kept, _output = ctx.saved_tensors
        wanted = ctx.needs_input_grad[4:]
        gradients = [each.new_empty(each.shape) if wanted[index] else None for index, each in enumerate(inputs)]
        kept.new_empty(ctx.workspace)
        return None, None, None, None, *gradients


def _rms_norm(source: Any, shape: list[int], weight: Any = None, eps: Any = None) -> Any:
    if not hasattr(aten, "_fused_rms_norm") or (weight is not None and weight.dtype != source.dtype):
        return aten.rms_norm.default.decompose(source, shape, weight, eps)
    inputs = [source] if weight is None else [source, weight]
    return _Opaque.apply([source.shape], 4 * source.numel() // prod(shape), 0, False, *inputs)[0]


def _recurrent(gates: int, source: Any, state: Any, weights: list[Any], *options: Any) -> Any:
    """cuDNN runs a whole stack at once. It does not publish its sizes, so these are what the backward pass needs:
    every gate, the cell and the output, for each position of each layer."""
    _, layers, dropout, train, bidirectional = options[:5]
    states = list(state) if isinstance(state, (tuple, list)) else [state]
    directions = 2 if bidirectional else 1
    if autocast.is_enabled() or source.dtype != weights[0].dtype:
        source, *weights = (each.to(torch.float16) for each in (source, *weights))
    layer_bytes = prod(source.shape[:-1]) * directions * states[-1].shape[2] * source.element_size()
    kept = layers * layer_bytes * (gates + 2 + bool(dropout)) if train else 0
    shapes = [(*source.shape[:-1], directions * states[0].shape[2]), *(each.shape for each in states)]
    return _Opaque.apply(shapes, kept, layers * layer_bytes * gates, True, source, *states, *weights)


def _packed_recurrent(gates: int, source: Any, batch_sizes: Any, *rest: Any) -> Any:
    return _recurrent(gates, source, *rest)


def _ctc_loss(log_probabilities: Any, targets: Any, input_lengths: Any, target_lengths: Any, *options: Any) -> Any:
    """The kernel keeps a table of every alignment, and fills a second in the backward pass."""
    frames, batch = len(log_probabilities), prod(log_probabilities.shape[1:-1])
    longest = targets.shape[1] if targets.dim() == 2 else int(max(target_lengths))
    table = batch * frames * (2 * longest + 1) * log_probabilities.element_size()
    losses = _Opaque.apply([log_probabilities.shape[1:-1]], table, table, False, log_probabilities)[0]
    # The options are the blank, the reduction (none is 0, and the default is the mean) and zero_infinity.
    return losses if options[1:2] == (0,) else losses.sum()


_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}

FUSED: dict[str, Callable[..., Any]] = {
    "scaled_dot_product_attention": _attention,
    "dropout": _dropout,
    "one_hot": _one_hot,
    "ctc_loss.IntList": _ctc_loss,
    "ctc_loss.Tensor": _ctc_loss,
    "isfinite": _is_finite,
    "softmax.int": partial(_softmax, aten._softmax),
    "log_softmax.int": partial(_softmax, aten._log_softmax),
    **({"rms_norm": _rms_norm} if hasattr(aten, "rms_norm") else {}),
    **{f"{name}.input": partial(_recurrent, gates) for name, gates in _GATES.items()},
    **{f"{name}.data": partial(_packed_recurrent, gates) for name, gates in _GATES.items()},
}
