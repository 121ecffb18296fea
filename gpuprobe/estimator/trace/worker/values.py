"""Which values a trace knows.

Masks, positions and token ids are small and steer a model's code, so they are really computed. Whatever comes from
weights or noise is unknown, and code that turns on it cannot be traced.
"""

from __future__ import annotations

from math import prod
from typing import Any, NoReturn

import torch

from .faults import Untraceable
from .hollow import Layout

_MOST_FLOAT_BYTES = 2**22
_MOST_INTEGER_BYTES = 2**25

# Their result is no value that a real run would share.
NOISE = {
    "empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided",
    "randn", "randn_like", "normal", "normal_", "native_dropout",
}  # fmt: skip
# They read only their first argument's shape, or find nothing in the zeros of a hollow tensor, as in a healthy run.
BLIND = {
    "zeros_like", "ones_like", "full_like", "rand_like", "randint_like", "new_zeros", "new_ones", "new_full",
    "isnan", "isinf", "fill_", "zero_", "copy_", "random_",
}  # fmt: skip


def worth_computing(layout: Layout) -> bool:
    most = _MOST_FLOAT_BYTES if layout.dtype.is_floating_point else _MOST_INTEGER_BYTES
    return bool(prod(layout.shape) * layout.dtype.itemsize <= most)


def refuse(operation: str) -> NoReturn:
    raise Untraceable(operation, "a branch or a size depends on a tensor's values, which a trace does not have")


def even_choices(indices: Any, choices: int) -> None:
    """Fills `topk`'s indices in turn, as a balanced router of experts would."""
    indices.copy_((torch.arange(indices.numel()) % choices).view(indices.shape))


class UnknownNumber(float):
    """What `.item()` gives for an unknown value. It can be summed and logged, but nothing may be decided by it."""

    def _decide(self, *_: Any) -> NoReturn:
        refuse("item")

    def _combine(self, *_: Any) -> Any:
        return self

    __hash__ = float.__hash__


for _name in ("lt", "le", "gt", "ge", "eq", "ne", "bool", "int", "index", "trunc", "floor", "ceil"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._decide)
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._combine)
    setattr(UnknownNumber, f"__r{_name}__", UnknownNumber._combine)
for _name in ("neg", "abs", "round"):
    setattr(UnknownNumber, f"__{_name}__", UnknownNumber._combine)
