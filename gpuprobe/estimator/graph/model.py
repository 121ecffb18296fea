"""What a reader yields, and the builder that its layer rules write to.

The kinds of operation, which are all that the framework profiles know of a layer:

    conv, deconv, linear, matmul, embedding, rnn    weights and products
    maxpool, avgpool, batchnorm, norm, lrn, dropout, softmax
    relu, saturating, activation    the gradient needs the output (in the first two) or the input
    add, mul    element-wise; the gradient of `add` needs nothing, that of `mul` the inputs
    view, copy    the same data in another shape; data moved, joined, cut or summed
    data, loss, metric    a source, a start of the backward pass, a result with no gradient
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

from msgspec import Struct

from gpuprobe.estimator.graph.network import Graph, Op, Shape, Tensor, Weight
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError, checked, show
from gpuprobe.job.spec import Job, Optimizer
from gpuprobe.text import did_you_mean, printable
from gpuprobe.units import MIB

LARGEST_TEXT = 64 * MIB
MOST_OPS = 300_000
# The entry of `model_args` that lists the user's own layer types which keep their shape and have no weights.
KEEP_SHAPE = "keep_shape"


class Row(Struct):
    """One layer as the file has it, which may be several operations. A shared weight is in its first row only."""

    name: str
    type: str
    output: Tensor | None
    weights: list[Weight]


class Model(Struct, kw_only=True):
    graph: Graph
    rows: list[Row]
    batch_size: int
    outputs: tuple[Tensor, ...] = ()
    # The optimizer that the file asks for.
    optimizer: Optimizer | None = None
    # Further copies of the weights that its settings keep, such as a moving average.
    weight_copies: int = 0
    # Nets that stay on the card beside this one and share its weights: Caffe's test nets.
    resident: tuple[Graph, ...] = ()
    # The net at the largest size that training takes it to, where that differs.
    enlarged: Graph | None = None
    # Settings of the whole net that only its own framework's profile reads.
    settings: dict[str, Any] = {}
    assumptions: list[str] = []
    unmodelled: list[str] = []
    # What is not modelled either, but can only add to the need.
    left_out: list[str] = []


class Net:
    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.rows: list[Row] = []
        self.inputs: list[Tensor] = []
        self.weights: dict[Hashable, Weight] = {}

    def graph(self) -> Graph:
        return Graph(tuple(self.inputs), self.ops)

    def input(self, shape: Iterable[int], itemsize: int = 4, floating: bool = True) -> Tensor:
        self.inputs.append(Tensor(checked(shape), itemsize, floating))
        return self.inputs[-1]


class Call:
    """One use of a layer. A rule reads its inputs and options, and emits its operations."""

    def __init__(self, net: Net, name: str, label: str, inputs: Sequence[Tensor], options: Options) -> None:
        self.net = net
        self.name = name
        self.label = label
        self.inputs = list(inputs)
        self.options = options
        self.itemsize = self.weight_itemsize = 4
        self.trainable = True
        self._weights_made = 0
        self.own_weights: list[Weight] = []

    def input(self, index: int = 0) -> Tensor:
        if index >= len(self.inputs):
            raise LayerError(f"needs at least {index + 1} input{'s' * bool(index)}, but has {len(self.inputs)}")
        return self.inputs[index]

    @property
    def shape(self) -> Shape:
        return self.input().shape

    @property
    def shapes(self) -> list[Shape]:
        return [self.shape, *(tensor.shape for tensor in self.inputs[1:])]

    def weight_key(self, index: int) -> Hashable:
        """The key of this layer's `index`th weight. Layers that give the same key share the weight."""
        return self, index

    def weight(self, *shape: int, trainable: bool = True) -> Weight:
        made = Weight(checked(shape), self.weight_itemsize, trainable and self.trainable)
        weight = self.net.weights.setdefault(self.weight_key(self._weights_made), made)
        self._weights_made += 1
        if weight is made:
            self.own_weights.append(weight)
        elif weight.count != made.count:
            raise LayerError(f"shares a weight of {show(weight.shape)}, but needs one of {show(shape)}")
        return weight

    def affine(self, shape: Shape, bias: int | None) -> list[Weight]:
        """A weight, and a bias of that many values."""
        return [self.weight(*shape), *([self.weight(bias)] if bias else [])]

    def emit_many(
        self,
        kind: str,
        shapes: Iterable[Iterable[int]],
        inputs: Sequence[Tensor] | None = None,
        weights: Iterable[Weight] = (),
        **attrs: Any,
    ) -> list[Tensor]:
        if len(self.net.ops) >= MOST_OPS:
            raise LayerError(f"takes the model past the limit of {MOST_OPS:,} operations")
        sources = tuple(self.inputs if inputs is None else inputs)
        outputs = [Tensor(checked(shape), self.itemsize) for shape in shapes]
        if kind == "view" and sources:
            outputs[0].itemsize, outputs[0].floating = sources[0].itemsize, sources[0].floating
        self.net.ops.append(Op(self.name, kind, sources, tuple(outputs), tuple(weights), self.label, attrs))
        return outputs

    def emit(
        self,
        kind: str,
        shape: Iterable[int] | None = None,
        inputs: Sequence[Tensor] | None = None,
        weights: Iterable[Weight] = (),
        **attrs: Any,
    ) -> Tensor:
        """One operation. It reads the layer's inputs and keeps the shape of the first, unless told otherwise."""
        if shape is None:
            shape = inputs[0].shape if inputs else self.shape
        return self.emit_many(kind, [shape], inputs, weights, **attrs)[0]

    def finish(self, result: Tensor | list[Tensor]) -> list[Tensor]:
        outputs = result if isinstance(result, list) else [result]
        self.net.rows.append(Row(self.name, self.label, outputs[0] if outputs else None, self.own_weights))
        return outputs


Rule = Callable[[Call], Tensor | list[Tensor]]


def keeps_shape(kind: str, **attrs: Any) -> Rule:
    return lambda call: call.emit(kind, **attrs)


def unknown_layer(job: Job, label: str, known: Iterable[str] = ()) -> Rule:
    """The rule for an unknown type of layer. Raises LayerError unless the job lists it in `keep_shape`."""
    vouched = job.model_args.get(KEEP_SHAPE, ())
    if label in (vouched if isinstance(vouched, list | tuple) else [vouched]):
        return keeps_shape("activation")
    shown = printable(label[:60])
    hint = f"; if it keeps its input's shape and has no weights, add `model_args: {{{KEEP_SHAPE}: [{shown}]}}`"
    raise LayerError(f"'{shown}' is an unknown layer type{did_you_mean(label, known) or hint}")


def about(name: object, error: LayerError) -> str:
    return f"layer '{printable(str(name)[:80])}': {printable(str(error))}"


def batch_of(job: Job, in_file: int | None) -> int:
    if batch := job.batch_size or in_file:
        return batch
    raise job.error("batch_size", "is needed, since the model file does not fix one")
