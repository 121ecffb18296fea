"""xformers' `memory_efficient_attention`. Its flash and CUTLASS kernels both keep one number a row, and no scores.

https://github.com/facebookresearch/xformers/blob/v0.0.34/xformers/ops/fmha/__init__.py
"""

from __future__ import annotations

from typing import Any

import torch

from ..script.imports import after_import
from ..script.session import Session
from .flash_attn import Attention


def install(session: Session) -> None:
    # Later releases export the same code from the package mslk.
    for name in ("xformers.ops.fmha", "mslk.attention.fmha"):
        after_import(name, _replace_kernels)


def _replace_kernels(fmha: Any) -> None:
    fmha._memory_efficient_attention = fmha._memory_efficient_attention_forward = _attend


def _attend(inputs: Any, op: Any = None) -> Any:
    inputs.validate_inputs()
    shape = inputs.normalize_bmhk()
    operands = [inputs.query, inputs.key, inputs.value]
    if inputs.query.dim() == 5:
        # Groups of heads are more batches. Shared keys are expanded, so no view can flatten them.
        operands = [each.transpose(1, 2) for each in operands]
    bias = inputs.attn_bias if isinstance(inputs.attn_bias, torch.Tensor) else None
    return Attention.apply(*operands, bias, operands[0].shape[:-3].numel(), False)[0].reshape(shape)
