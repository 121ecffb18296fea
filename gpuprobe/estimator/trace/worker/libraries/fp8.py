"""The Hub's kernels for transformers' FP8 layers. With block scales they quantize their input as they read it.

https://github.com/huggingface/kernels-community/tree/40d4194f48b6775c4be4776ed08035fabb0e758f/finegrained-fp8
"""

from __future__ import annotations

from typing import Any

from .extensions import StandIn


def kernels(name: str) -> StandIn:
    return StandIn(name, matmul_2d=_matmul, matmul_batched=_matmul, matmul_grouped=_matmul)


def _matmul(source: Any, weight: Any, scales: Any, block_size: Any = None, *_: Any, **__: Any) -> Any:
    """`weight` is (outputs, inputs), after the experts if there are any."""
    _quantized = source.new_empty(source.shape, dtype=weight.dtype) if block_size is None else None
    return source.new_empty(*source.shape[:-1], weight.shape[-2])
