"""bitsandbytes: 4-bit and 8-bit layers, and 8-bit and paged optimizers.

Its Python makes every tensor and passes pointers to a C library, so a library that does nothing leaves the memory as
it is on the card. https://github.com/bitsandbytes-foundation/bitsandbytes/blob/0.50.2/bitsandbytes/backends/cuda/ops.py
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from ..script.external.patching import replaces
from ..script.imports import after_import
from ..script.session import Session
from .extensions import StandIn, allocates_nothing

# An allowance for the share of a layer's input columns that hold an outlier, and so stay in 16 bits.
_OUTLIER_SHARE = 0.001


def install(session: Session) -> None:
    # With no card to describe it loads its small CPU library, which cannot fail for want of CUDA's.
    after_import("bitsandbytes.cuda_specs", lambda module: setattr(module, "get_cuda_specs", lambda: None))
    after_import("bitsandbytes.cextension", _replace_library)
    after_import("bitsandbytes.functional", partial(_replace_functions, session))


def _replace_library(cextension: Any) -> None:
    cextension.lib = StandIn("libbitsandbytes", allocates_nothing, compiled_with_cuda=True)
    cextension.COMPILED_WITH_CUDA = True


def _replace_functions(session: Session, functional: Any) -> None:
    def get_paged(*shape: int, dtype: Any = torch.float32, device: Any = None) -> Any:
        session.assume("a paged optimizer's state is counted in host memory, where the driver moves it when it must")
        state = session.device.empty(shape, dtype)
        state.is_paged, state.page_deviceid = True, 0
        return state

    @replaces(functional, "quantize_4bit")
    def _(quantize: Any, *args: Any, **kwargs: Any) -> Any:
        packed, state = quantize(*args, **kwargs)
        for tensor in (packed, state.absmax):
            session.device.ledger.count_as(tensor, "weights")
        return packed, state

    functional.get_paged = get_paged
    replaces(functional, "int8_vectorwise_quant")(_quantize_rows)


def _quantize_rows(quantize: Any, source: Any, threshold: float = 0.0) -> Any:
    """LLM.int8() picks its outlier columns by value. A large model always has a few."""
    rows, statistics, columns = quantize(source, 0.0)
    if threshold > 0:
        _mask = source.abs() >= threshold
        columns = torch.arange(1 + int(_OUTLIER_SHARE * source.shape[-1]), device=source.device)
    return rows, statistics, columns
