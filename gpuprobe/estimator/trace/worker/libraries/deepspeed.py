"""DeepSpeed. ZeRO is Python, and runs on the fake process group. Its native operations are never compiled.

https://github.com/deepspeedai/DeepSpeed/blob/v0.20.3/op_builder/builder.py
"""

from __future__ import annotations

from typing import Any

import torch
from torch._utils import _flatten_dense_tensors, _unflatten_dense_tensors

from ..script.imports import after_import
from ..script.session import Session
from .extensions import StandIn, allocates_nothing

# Each updates, in place, the weights and the state that its Python made.
_OPTIMIZERS = ("fused_adam", "fused_lion", "cpu_adam", "cpu_lion", "cpu_adagrad")


def install(session: Session) -> None:
    after_import("deepspeed.ops.op_builder.builder", _compile_nothing)


def _compile_nothing(builder: Any) -> None:
    builder.OpBuilder.load = builder.OpBuilder.jit_load = _load
    # On import it asks nvcc for its version, and compiles test programs, to list what it could build.
    builder.OpBuilder.has_function = lambda *_, **__: False
    builder.installed_cuda_version = lambda *_: tuple(map(int, (torch.version.cuda or "0.0").split(".")[:2]))


def _load(builder: Any, verbose: bool = False) -> StandIn:
    name = f"deepspeed.ops.{builder.name}"
    if builder.name == "utils":
        return StandIn(name, flatten=_flatten_dense_tensors, unflatten=_unflatten_dense_tensors)
    if builder.name not in _OPTIMIZERS:
        return StandIn(name)
    # A build for x86 or Arm scales and copies in its kernel, which works on blocks of any size.
    abilities = dict.fromkeys(("adam_copy_supported", "adam_grad_scale_supported", "adam_block_numel"), lambda: 1)
    return StandIn(name, allocates_nothing, **abilities)
