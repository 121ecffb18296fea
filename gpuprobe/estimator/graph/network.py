"""The common form of every model: operations in execution order, over tensors and weights.

All of these compare by identity, so a tied weight is one object that two operations hold.
"""

from __future__ import annotations

from math import prod
from typing import Any

from msgspec import Struct

Shape = tuple[int, ...]


class Tensor(Struct, eq=False):
    shape: Shape
    itemsize: int = 4
    # Indices and masks carry no gradient, and keep their type under a lower precision.
    floating: bool = True

    @property
    def nbytes(self) -> int:
        return prod(self.shape) * self.itemsize


class Weight(Struct, eq=False):
    shape: Shape
    itemsize: int = 4
    trainable: bool = True
    floating: bool = True
    # False for a constant that takes memory but that the format does not count, such as a quantization scale.
    is_parameter: bool = True
    # Values that share one item, as 4-bit ones do a byte.
    packing: int = 1

    @property
    def count(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize // self.packing


class Op(Struct, eq=False):
    """One layer or operation. It works in place when an output is also one of its inputs."""

    name: str
    # What profiles have rules for: conv, linear, pool, ...
    kind: str
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    weights: tuple[Weight, ...] = ()
    # The format's own name for the layer type, for reports.
    label: str = ""
    attrs: dict[str, Any] = {}


class Graph(Struct, eq=False):
    inputs: tuple[Tensor, ...]
    ops: list[Op]

    def weights(self) -> list[Weight]:
        """Each weight once, however many operations hold it."""
        return list(dict.fromkeys(weight for op in self.ops for weight in op.weights))
