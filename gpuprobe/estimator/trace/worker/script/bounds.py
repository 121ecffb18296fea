"""Sizes that depend on unknown values: which calls take one, and the most that it can be."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import torch

from ..faults import calling_line
from ..hollow import Layout

# A whole number that is given to one of these sets the size of its result.
SIZED_BY_NUMBERS = {
    "empty", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "arange", "linspace", "eye",
    "new_empty", "new_zeros", "new_ones", "new_full", "view", "reshape", "unflatten", "expand", "broadcast_to",
    "repeat", "tile", "repeat_interleave", "narrow", "split", "split_with_sizes", "chunk", "tensor_split", "unfold",
    "topk", "multinomial", "one_hot", "pad", "interpolate", "resize_", "adaptive_avg_pool1d", "adaptive_avg_pool2d",
}  # fmt: skip
# Their size follows from their arguments in any run whose values are in range.
EXACT = {"bincount"}
# What a metric selects is counted and never given to a model, and a detector's settings limit what it selects.
METRICS, DETECTORS = "/torchmetrics/", "/torchvision/models/detection/"


def contiguous(shape: Sequence[int], dtype: Any) -> Layout:
    return Layout.of(torch.empty(tuple(shape), dtype=dtype, device="meta"))


def is_called_from(*folders: str) -> bool:
    """Whether code in one of these folders is running."""
    frame: Any = sys._getframe()
    while frame and not any(folder in frame.f_code.co_filename for folder in folders):
        frame = frame.f_back
    return bool(frame)


def assumption() -> str:
    line = calling_line()
    place = f" at {line[0]}:{line[1]}" if line else ""
    return f"a size that depends on unknown values{place} is taken to be the largest that it can be"


def largest_result(name: str, args: Any, kwargs: Any) -> Any:
    """The layouts of the largest result of an operation whose size depends on values. None where there is no limit."""
    source = args[0]
    count = source.numel()
    if name == "nonzero":
        return contiguous((count, source.dim()), torch.long)
    if name == "masked_select":
        return contiguous((torch.broadcast_shapes(source.shape, args[1].shape).numel(),), source.dtype)
    if name in ("_unique2", "unique_consecutive"):
        return (
            contiguous((count,), source.dtype),
            contiguous(source.shape, torch.long),
            contiguous((count,), torch.long),
        )
    if name == "bincount" and (bins := args[2] if len(args) > 2 else kwargs.get("minlength")):
        return contiguous((bins,), torch.long if args[1] is None else args[1].dtype)
    if name == "nms":
        return contiguous((len(source),), torch.long)
    return None
