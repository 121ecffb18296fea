"""flash-attn. Version 2's native module is replaced; versions 3 and 4, and the Hub's builds, are sized as it is.

https://github.com/Dao-AILab/flash-attention/blob/v2.8.3/csrc/flash_attn/flash_api.cpp
"""

from __future__ import annotations

from typing import Any

import torch

from ..fused import round_up
from ..script.imports import after_import
from ..script.session import Session
from .extensions import StandIn, replace

# The backward pass pads each sequence's rows to a whole block.
_BLOCK_ROWS = 128
# An allowance for the other versions' different padding and accumulators.
_OTHER_VERSION_ERROR = 0.01
# Where `deterministic` stands among the arguments of `bwd` and `varlen_bwd`.
_DETERMINISTIC_FROM_END = -3


def install(session: Session) -> None:
    native = StandIn(
        "flash_attn_2_cuda",
        fwd=_native_forward,
        varlen_fwd=_native_forward,
        fwd_kvcache=lambda *args: _native_forward(*args)[:2],
        bwd=lambda *args: _native_backward(args, sequences=len(args[1])),
        varlen_bwd=lambda *args: _native_backward(args, sequences=len(args[9]) - 1),
    )
    replace(native, package="flash_attn")
    for name in ("flash_attn_interface", "flash_attn.cute"):
        after_import(name, lambda module: module.__dict__.update(public_functions(session)))


def public_functions(session: Session) -> dict[str, Any]:
    """The functions that every version exports, for one that has no rule of its own."""

    def attend(q: Any, k: Any, v: Any, sequences: int, deterministic: bool, return_lse: bool) -> Any:
        session.assume("this build of flash attention is sized as flash-attn 2", error=_OTHER_VERSION_ERROR)
        _check(q)
        outputs = Attention.apply(q, k, v, None, sequences, deterministic)
        return outputs if return_lse else outputs[0]

    # transformers passes only the options that a signature names.
    def flash_attn_func(
        q: Any, k: Any, v: Any, *_: Any, deterministic: bool = False, return_lse: bool = False, **__: Any
    ) -> Any:
        return attend(q, k, v, len(q), deterministic, return_lse)

    def flash_attn_varlen_func(
        q: Any,
        k: Any,
        v: Any,
        cu_seqlens_q: Any,
        *_: Any,
        deterministic: bool = False,
        return_lse: bool = False,
        **__: Any,
    ) -> Any:
        return attend(q, k, v, len(cu_seqlens_q) - 1, deterministic, return_lse)

    return {
        "flash_attn_func": flash_attn_func,
        "flash_attn_varlen_func": flash_attn_varlen_func,
        "flash_attn_with_kvcache": flash_attn_func,
    }


class Attention(torch.autograd.Function):  # type: ignore[misc]
    """Attention on (..., rows, heads, width) that keeps its operands, its output and one number a row."""

    @staticmethod
    def forward(ctx: Any, q: Any, k: Any, v: Any, bias: Any, sequences: int, deterministic: bool) -> Any:
        output, row_sums = _outputs(q, v)
        ctx.save_for_backward(q, k, v, bias, output, row_sums)
        ctx.mark_non_differentiable(row_sums)
        ctx.options = sequences, deterministic
        return output, row_sums

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        *inputs, _output, _row_sums = ctx.saved_tensors
        wanted = (True, True, True, ctx.needs_input_grad[3])
        gradients = [each.new_empty(each.shape) if wanted[index] else None for index, each in enumerate(inputs)]
        _backward_scratch(inputs[0], inputs[1], *ctx.options)
        return *gradients, None, None


def _check(q: Any) -> None:
    """The errors that the real kernel raises."""
    if not torch.version.hip and torch.cuda.get_device_capability()[0] < 8:
        raise RuntimeError("flash-attn needs an Ampere GPU or a newer one")
    if q.element_size() > 2:
        raise RuntimeError(f"flash-attn takes float16 or bfloat16, and was given {q.dtype}")


def _outputs(q: Any, v: Any) -> tuple[Any, Any]:
    *batch, rows, heads, _ = q.shape
    return q.new_empty(*q.shape[:-1], v.shape[-1]), q.new_empty(*batch, heads, rows, dtype=torch.float32)


def _native_forward(q: Any, k: Any, v: Any, *_: Any) -> Any:
    _check(q)
    return *_outputs(q, v), q.new_empty(0), q.new_empty(2, dtype=torch.int64)


def _native_backward(args: tuple[Any, ...], sequences: int) -> Any:
    inputs, given = args[1:4], args[6:9]
    gradients = [torch.empty_like(inputs[index]) if each is None else each for index, each in enumerate(given)]
    return *gradients, _backward_scratch(args[1], args[2], sequences, args[_DETERMINISTIC_FROM_END] is True)


def _backward_scratch(q: Any, k: Any, sequences: int, deterministic: bool) -> Any:
    """Takes the backward pass's temporaries, and returns the one that outlives it."""
    length, heads, width = q.shape[-3:]
    rows = length + _BLOCK_ROWS * sequences if q.dim() == 3 else sequences * round_up(length, _BLOCK_ROWS)
    # To be deterministic, each group of multiprocessors sums into a copy of its own.
    copies = (
        -(-torch.cuda.get_device_properties(0).multi_processor_count // (sequences * heads)) if deterministic else 1
    )
    row_terms = q.new_empty(heads, rows, dtype=torch.float32)
    scratch = [q.new_empty(copies, rows, heads, round_up(width, 32 if width <= 128 else 64), dtype=torch.float32)]
    if k.shape[-2] != heads:
        # Shared keys and values get a gradient for each query head, which is then summed.
        scratch += [k.new_empty(*k.shape[:-2], heads, width) for _ in range(2)]
    return row_terms
