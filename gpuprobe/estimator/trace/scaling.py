"""A trace at one batch size, from traces at others.

Nearly every size in a trace is a + b × batch. Where three traces take the same steps and lie exactly on such lines,
any batch size between them is read off the lines. Otherwise it is traced.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import msgspec

from gpuprobe.estimator.trace.messages import Trace

# A batch of one takes other paths: some copies become views, and batch norm may refuse it.
_SMALLEST = 2


class _NotLinear(Exception):
    pass


def interpolate(traces: Sequence[Trace], batch_size: int) -> Trace | None:
    ordered = sorted((trace for trace in traces if trace.batch_size >= _SMALLEST), key=lambda trace: trace.batch_size)
    for low, middle, high in combinations(ordered, 3):
        if low.batch_size < batch_size < high.batch_size and low.events == middle.events == high.events:
            ends, span = (msgspec.to_builtins(low), msgspec.to_builtins(high)), high.batch_size - low.batch_size
            try:
                if _interpolated(*ends, middle.batch_size - low.batch_size, span) == msgspec.to_builtins(middle):
                    return msgspec.convert(_interpolated(*ends, batch_size - low.batch_size, span), Trace)
            except _NotLinear:
                continue
    return None


def _interpolated(low: Any, high: Any, steps: int, span: int) -> Any:
    if low == high:
        return low
    if type(low) is type(high) is int and not (high - low) % span:
        return low + (high - low) // span * steps
    if isinstance(low, dict):
        return {name: _interpolated(value, high[name], steps, span) for name, value in low.items()}
    if isinstance(low, list | tuple) and len(low) == len(high):
        return (list if isinstance(low, list) else tuple)(
            _interpolated(*pair, steps, span) for pair in zip(low, high, strict=True)
        )
    raise _NotLinear
