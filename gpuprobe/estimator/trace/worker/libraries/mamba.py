"""Mamba and its convolution. The packages' own Python runs on rules for their native modules. The Hub's builds are
not downloaded, so Mamba-2's functions have rules of their own.

https://github.com/state-spaces/mamba/blob/e9594ce1c732d97440f0332fdc43170a2294dbfa/mamba_ssm/ops/triton/ssd_combined.py
https://github.com/state-spaces/mamba/blob/e9594ce1c732d97440f0332fdc43170a2294dbfa/csrc/selective_scan/selective_scan.cpp
https://github.com/Dao-AILab/causal-conv1d/blob/0d2252d161f25f7907bbd05985c08ab98d255874/causal_conv1d/cpp_functions.py
"""

from __future__ import annotations

from typing import Any

import torch

from ..script.session import Session
from .extensions import StandIn, allocates_nothing, replace

# Mamba-1's kernel keeps its state at the start of each run of this many tokens.
_SCAN_TOKENS = 2048


def install(session: Session) -> None:
    replace(StandIn("causal_conv1d_cuda", allocates_nothing), package="causal_conv1d")
    replace(StandIn("selective_scan_cuda", fwd=_scan_forward, bwd=_scan_backward), package="mamba_ssm")


def _scan_forward(u: Any, delta: Any, a: Any, _b: Any, _c: Any, _d: Any, z: Any, *_: Any) -> list[Any]:
    batch, width, length = u.shape
    states = a.new_empty(batch, width, -(-length // _SCAN_TOKENS), 2 * a.shape[1])
    return [torch.empty_like(delta), states, *([] if z is None else [torch.empty_like(z)])]


def _scan_backward(*args: Any) -> list[Any]:
    u, delta, a, b, c, d, z, bias, _, _, out, z_gradient, _, recomputes = args
    _sums = [torch.empty_like(each, dtype=torch.float32) for each in (b, c)]
    gradients = [None if each is None else torch.empty_like(each) for each in (u, delta, a, b, c, d, bias)]
    if z is not None:
        gradients.append(torch.empty_like(z) if z_gradient is None else z_gradient)
    return [*gradients, torch.empty_like(out)] if recomputes else gradients


def _gradients(ctx: Any, inputs: Any) -> list[Any]:
    return [torch.empty_like(each) if ctx.needs_input_grad[at] else None for at, each in enumerate(inputs)]


class _Convolution(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(ctx: Any, source: Any, weight: Any, bias: Any) -> Any:
        ctx.save_for_backward(source, weight, bias)
        return torch.empty_like(source)

    @staticmethod
    def backward(ctx: Any, _: Any) -> Any:
        return tuple(_gradients(ctx, ctx.saved_tensors))


def _chunks(x: Any, b: Any, chunk: int, *, backward: bool) -> list[Any]:
    """What a scan holds at once. `x` is (batch, tokens, heads, width), and `b` (batch, tokens, groups, state)."""
    batch, length, heads, width = x.shape
    count = -(-length // chunk)
    # Each chunk's state in float32 and in the input's type. The backward pass has a gradient of each too.
    states = [(batch, count, heads, width, b.shape[3])] * (1 + backward)
    steps, scores = (batch, heads, count, chunk), (batch, count, b.shape[2], chunk, chunk)
    wide = [x.new_empty(shape, dtype=torch.float32) for shape in (steps, steps, scores, *states)]
    return [*wide, *map(x.new_empty, states)]


def _last_state(x: Any, b: Any) -> Any:
    return x.new_empty(len(x), *x.shape[2:], b.shape[3], dtype=torch.float32)


class _ChunkScan(torch.autograd.Function):  # type: ignore[misc]
    """It keeps its operands and its output, and makes each chunk's state again."""

    @staticmethod
    def forward(ctx: Any, x: Any, b: Any, *others: Any) -> Any:
        *tensors, ctx.chunk = others
        _chunks(x, b, ctx.chunk, backward=False)
        ctx.save_for_backward(output := x.new_empty(x.shape), x, b, *tensors)
        return output, _last_state(x, b)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        _output, *inputs = ctx.saved_tensors
        _chunks(inputs[0], inputs[1], ctx.chunk, backward=True)
        return *_gradients(ctx, inputs), None


class _Mixer(torch.autograd.Function):  # type: ignore[misc]
    """The convolution, scan, gate, norm and projection in one. It keeps only its input and the scan's output."""

    @staticmethod
    def forward(ctx: Any, joined: Any, filters: Any, projection: Any, *others: Any) -> Any:
        *tensors, ctx.sizes = others
        x, b = _convolved(joined, filters, *ctx.sizes[:3])
        _states = _chunks(x, b, ctx.sizes[3], backward=False)[-1]
        ctx.save_for_backward(x.new_empty(x.shape), joined, filters, projection, *tensors)
        output = x.new_empty(x.shape).flatten(2)
        if projection is not None:
            output = output.new_empty(*output.shape[:2], len(projection))
        return output, _last_state(x, b)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        scanned, *inputs = ctx.saved_tensors
        x, b = _convolved(inputs[0], inputs[1], *ctx.sizes[:3])
        # The gradient of the convolution's output, the norm's output again, and the gradients on each side of the norm.
        _held = _convolved(inputs[0], inputs[1], *ctx.sizes[:3]), [torch.empty_like(scanned) for _ in range(3)]
        gradients = _gradients(ctx, inputs)
        _chunks(x, b, ctx.sizes[3], backward=True)
        return *gradients, None


def _convolved(joined: Any, filters: Any, heads: int, width: int, groups: int) -> tuple[Any, Any]:
    """x and B, as parts of the convolution's output, which also holds C."""
    output = joined.new_empty(*joined.shape[:2], len(filters))
    x, b, _ = output.split([heads * width, *[(len(filters) - heads * width) // 2] * 2], dim=-1)
    return x.unflatten(-1, (heads, width)), b.unflatten(-1, (groups, -1))


# Their callers name the arguments as the packages do.


def _convolve(x: Any, weight: Any, bias: Any = None, *_: Any, **__: Any) -> Any:
    return _Convolution.apply(x, weight, bias)


def _chunk_scan(x: Any, dt: Any, A: Any, B: Any, C: Any, chunk_size: int, **options: Any) -> Any:
    others = (options.get(name) for name in ("D", "z", "dt_bias", "initial_states"))
    outputs = _ChunkScan.apply(x, B, C, dt, A, *others, chunk_size)
    return outputs if options.get("return_final_states") else outputs[0]


def _mix(joined: Any, filters: Any, bias: Any, dt_bias: Any, A: Any, D: Any, chunk_size: int, **options: Any) -> Any:
    sizes = len(D), options.get("headdim") or D.shape[1], options.get("ngroups", 1), chunk_size
    others = (options.get(name) for name in ("rmsnorm_weight", "outproj_bias", "initial_states"))
    outputs = _Mixer.apply(joined, filters, options.get("outproj_weight"), bias, dt_bias, A, D, *others, sizes)
    return outputs if options.get("return_final_states") else outputs[0]


FUNCTIONS = {
    "causal_conv1d_fn": _convolve,
    "causal_conv1d_update": lambda x, *_, **__: torch.empty_like(x),
    "selective_state_update": lambda state, x, *_, **__: torch.empty_like(x),
    "mamba_chunk_scan_combined": _chunk_scan,
    "mamba_split_conv1d_scan_combined": _mix,
}
