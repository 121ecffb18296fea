"""One call of a Keras layer: its arguments, its types, and the layers that it wraps."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from msgspec import Struct

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.model import Call
from gpuprobe.estimator.graph.network import Shape, Tensor
from gpuprobe.estimator.graph.options import Options

ITEMSIZES = {"float64": 8, "int64": 8, "float16": 2, "bfloat16": 2, "int16": 2, "uint8": 1, "int8": 1, "bool": 1}
_SATURATING = ("sigmoid", "tanh", "elu", "selu", "exponential", "relu6", "leaky_relu")
# Activations that are written as several operations -> the results between those, which the gradient needs.
_INTERMEDIATES = {"gelu": 3, "mish": 2, "hard_silu": 2, "hard_swish": 2}


class Arguments(Struct):
    positional: list[Any]
    named: dict[str, Any] = {}
    # The shapes that Keras 3 wrote down for the first input and the first output, where it did.
    recorded: tuple[Any, Any] = (None, None)

    def tensors(self) -> list[Tensor]:
        data = [value for name, value in self.named.items() if not name.endswith("mask")]
        return list(leaves([self.positional, data], Tensor))


def leaves(value: Any, kind: type) -> Iterator[Any]:
    if isinstance(value, kind):
        yield value
    elif isinstance(value, list | dict):
        # Keras flattens a dict in the order of its keys.
        for item in value if isinstance(value, list) else map(value.get, sorted(value)):
            yield from leaves(item, kind)


class KerasCall(Call):
    arguments: Arguments
    # What tells this layer from all others. A layer that is called twice has the same.
    identity: Hashable
    # Runs a wrapped layer or model as a part of this one.
    wrap: Callable[[str, Options, Sequence[Tensor]], list[Tensor]]

    def weight_key(self, index: int) -> Hashable:
        return self.identity, index

    def argument(self, position: int, *names: str) -> Any:
        if position < len(self.arguments.positional):
            return self.arguments.positional[position]
        return next((self.arguments.named[name] for name in names if name in self.arguments.named), None)

    @property
    def channels_first(self) -> bool:
        return self.options.text("data_format", "channels_last") == "channels_first"

    def image(self, axes: int) -> tuple[int, Shape]:
        """The channels, and the other sides of one sample."""
        shape = shapes.with_rank(self.shape, axes + 2)
        return (shape[1], shape[2:]) if self.channels_first else (shape[-1], shape[1:-1])

    def with_image(self, channels: int, sides: Sequence[int]) -> Shape:
        return shapes.inserted((self.shape[0], *sides), 1 if self.channels_first else -1, channels)

    def activated(self, source: Tensor) -> Tensor:
        name = self.options.one("activation", "linear")
        if name == "linear":
            return source
        if name == "glu":
            return self.emit("activation", shapes.with_side(source.shape, -1, source.shape[-1] // 2), [source])
        kind = name if name in ("relu", "softmax") else "saturating" if name in _SATURATING else "activation"
        return self.emit(kind, None, [source], intermediates=_INTERMEDIATES.get(str(name), 0))


KerasRule = Callable[[KerasCall], Tensor | list[Tensor]]
