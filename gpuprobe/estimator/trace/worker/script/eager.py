"""Switches torch's compilers off, so that every operation is seen, and says so when the script asks for one."""

from __future__ import annotations

from functools import wraps
from typing import Any

import torch

from ..fused import flash_attention
from .imports import after_import
from .session import Session

# Allowance: fused kernels keep fewer activations, and recompiling or CUDA graphs can hold more.
_COMPILED_ERROR = 0.15
_ASSUMPTION = "torch.compile was run eagerly; compiled code usually needs less, and with CUDA graphs may need more"


def install(session: Session) -> None:
    def compile_nothing(model: Any = None, **options: Any) -> Any:
        if model is None:
            return lambda later: compile_nothing(later, **options)
        if options.get("disable"):
            return model
        if isinstance(model, torch.nn.Module):
            session.assume(_ASSUMPTION, error=_COMPILED_ERROR)
            from torch._dynamo.eval_frame import OptimizedModule

            # Scripts and libraries look for this wrapper, and for the prefix that it gives to the weights' names.
            return OptimizedModule(model, lambda forward: forward)

        # Libraries compile functions as they are imported, and may never call them.
        @wraps(model)
        def eager(*args: Any, **kwargs: Any) -> Any:
            session.assume(_ASSUMPTION, error=_COMPILED_ERROR)
            return model(*args, **kwargs)

        return eager

    torch.compile = compile_nothing
    torch.jit._state.disable()
    after_import("torch.nn.attention.flex_attention", _fuse_flex_attention)


def _fuse_flex_attention(module: Any) -> None:
    """It exists to be compiled, and then allocates as flash attention does."""

    def flex_attention(query: Any, key: Any, value: Any, *_: Any, **options: Any) -> Any:
        output = flash_attention(query, key, value)
        if not (options.get("return_lse") or options.get("return_aux")):
            return output
        row_sums = query.new_empty(query.shape[:3], dtype=torch.float32)
        return output, module.AuxOutput(row_sums, row_sums) if options.get("return_aux") else row_sums

    module.flex_attention = flex_attention
