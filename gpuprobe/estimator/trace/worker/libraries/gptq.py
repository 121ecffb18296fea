"""GPTQ and AWQ layers, from GPTQModel and AutoAWQ. Their Triton and plain torch layers need no rule.

https://github.com/ModelCloud/GPTQModel/tree/v7.7.0/gptqmodel_ext
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..script.imports import after_import
from ..script.session import Session
from .extensions import StandIn, allocates_nothing, refuse, replace

# Marlin sums in float32, in one tile of at most this shape for each multiprocessor (marlin/marlin_scratch.cuh).
_MARLIN_TILE = 64, 256
_AWQ_WEIGHTS_PER_WORD = 8


def install(session: Session) -> None:
    after_import("gptqmodel.utils.cpp", _compile_nothing)
    replace(StandIn("awq_ext", gemm_forward_cuda=_awq_gemm, dequantize_weights_cuda=_awq_dequantize), package="awq_ext")


def _compile_nothing(cpp: Any) -> None:
    extension = cpp.TorchOpsJitExtension
    extension.load = lambda self: True
    extension.op = lambda self, name: _RULES.get(name) or partial(refuse, f"{self.namespace}::{name}")


def _repack(weight: Any, *_: Any) -> Any:
    return torch.empty_like(weight)


def _marlin_repack(weight: Any, *options: Any) -> Any:
    inputs = options[-3]
    return weight.new_empty(inputs // 16, weight.numel() * 16 // inputs)


def _marlin_gemm(source: Any, output: Any, *rest: Any) -> Any:
    order, (rows, columns) = rest[6], rest[9:11]
    output = source.new_empty(rows, columns) if output is None else output
    _sums = source.new_empty(
        torch.cuda.get_device_properties(0).multi_processor_count, *_MARLIN_TILE, dtype=torch.float
    )
    if order is not None and order.numel():
        # Weights in activation order need the input's columns in that order too.
        torch.empty_like(source)
    return output


def _machete_mm(source: Any, weight: Any, weight_type: int, dtype: Any, *_: Any) -> Any:
    return source.new_empty(len(source), weight.shape[1], dtype=dtype)


def _awq_dequantize(weight: Any, scales: Any, *_: Any) -> Any:
    return scales.new_empty(len(weight), weight.shape[1] * _AWQ_WEIGHTS_PER_WORD)


def _awq_gemm(source: Any, weight: Any, scales: Any, zeros: Any, splits: int, *_: Any) -> Any:
    return source.new_empty(splits, len(source), weight.shape[1] * _AWQ_WEIGHTS_PER_WORD).sum(0)


_RULES: dict[str, Callable[..., Any]] = {
    "gptq_marlin_repack": _marlin_repack,
    "awq_marlin_repack": _marlin_repack,
    "gptq_marlin_gemm_fp16": _marlin_gemm,
    "gptq_marlin_gemm_bf16": _marlin_gemm,
    "machete_prepack_B": _repack,
    "machete_mm": _machete_mm,
    "dequantize_weights": _awq_dequantize,
    "gemm_forward": _awq_gemm,
    # ExLlama works in scratch space and outputs that its Python makes.
    **dict.fromkeys(
        ("make_q_matrix", "make_q_matrix_awq", "gemm_half_q_half", "gemm_half_q_half_awq"), allocates_nothing
    ),
}
