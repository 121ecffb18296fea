"""MXNet's operators. Their weights are inputs whose shapes the operator works out."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from itertools import zip_longest
from math import prod

from msgspec import Struct

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.model import Call, Net, keeps_shape
from gpuprobe.estimator.graph.network import Shape, Tensor, Weight
from gpuprobe.estimator.graph.options import Options, whole_number
from gpuprobe.estimator.graph.shapes import LayerError

# A type by its name, or by its number in a variable's `__dtype__`.
ITEMSIZES = {"float64": 8, "float16": 2, "bfloat16": 2, "uint8": 1, "int8": 1, "int64": 8, "bool": 1}
ITEMSIZES |= {"1": 8, "2": 2, "3": 1, "5": 1, "6": 8}
_GATES = {"lstm": 4, "gru": 3, "rnn_relu": 1, "rnn_tanh": 1}
_MOST_OUTPUTS = 10_000


class Variable(Struct, eq=False):
    """A weight, or a label or further input of no stated shape."""

    name: str
    shape: Shape | None
    is_parameter: bool


def _unsized(variable: Variable) -> LayerError:
    return LayerError(f"the shape of its input '{variable.name[:80]}' is unknown; give the variable a `shape`")


class MxnetCall(Call):
    def __init__(self, net: Net, name: str, label: str, sources: Sequence[Tensor | Variable], options: Options) -> None:
        super().__init__(net, name, label, [each for each in sources if isinstance(each, Tensor)], options)
        self.sources = sources
        self.variables = [each for each in sources if isinstance(each, Variable)]
        if self.inputs:
            self.itemsize = self.weight_itemsize = self.inputs[0].itemsize

    def input(self, index: int = 0) -> Tensor:
        if index < len(self.sources) and isinstance(source := self.sources[index], Variable):
            raise _unsized(source)
        return super().input(index)

    def weight_key(self, index: int) -> Hashable:
        # Before MXNet 0.9 the running statistics were not listed as inputs.
        return self.variables[index] if index < len(self.variables) else (self, index)

    def operands(self, otherwise: Shape | None = None) -> tuple[list[Shape], list[Weight]]:
        """The shape of each input of an operator that has no weights of its own, and those that are weights."""
        found, weights = [], []
        for source in self.sources:
            shape = source.shape if source.shape is not None else otherwise
            if isinstance(source, Variable) and shape is None:
                raise _unsized(source)
            assert shape is not None
            found.append(shapes.checked(shape))
            if isinstance(source, Variable) and source.is_parameter:
                weights.append(self.weight(*shape))
            elif isinstance(source, Variable):
                self._weights_made += 1
                self.inputs.append(self.net.input(shape, self.itemsize))
        if not found:
            raise LayerError("has no input")
        return found, weights

    def channel_axis(self) -> int:
        return len(self.shape) - 1 if self.options.text("layout", "").endswith("C") else 1

    def image(self) -> Shape:
        shape = shapes.at_least(self.shape, 3)
        return shape[2:] if self.channel_axis() == 1 else shape[1:-1]

    def with_image(self, channels: int, sides: Sequence[int]) -> Shape:
        return shapes.inserted((self.shape[0], *sides), self.channel_axis(), channels)

    def window(self) -> tuple[Shape, Shape, Shape, list[int]]:
        """The image, and the kernel, stride and padding along each of its axes."""
        axes, options = len(self.image()), self.options
        pads = [2 * pad for pad in options.sides("pad", axes, 0, least=0)]
        return self.image(), options.sides("kernel", axes), options.sides("stride", axes, 1), pads


_Rule = Callable[[MxnetCall], Tensor | list[Tensor]]


def _convolution(call: MxnetCall, kind: str = "conv") -> Tensor:
    options, (image, kernel, strides, pads) = call.options, call.window()
    channels, filters = call.shape[call.channel_axis()], options.whole("num_filter")
    rule = shapes.windows if kind == "conv" else shapes.spread
    sides = list(map(rule, image, kernel, strides, pads, options.sides("dilate", len(image), 1)))
    if kind == "deconv":
        sides = [side + more for side, more in zip(sides, options.sides("adj", len(image), 0, least=0), strict=True)]
        sides = list(options.sides("target_shape", len(image))) if any(options.wholes("target_shape")) else sides
    wide, narrow = (channels, filters) if kind == "conv" else (filters, channels)
    bias = None if options.flag("no_bias", kind == "deconv") else filters
    weights = call.affine(shapes.filter_shape(wide, narrow, options.whole("num_group", 1), kernel), bias)
    columns = call.shape[0] * prod(weights[0].shape[1:]) * prod(sides if kind == "conv" else image)
    workspace = options.whole("workspace", 1024 if kind == "conv" else 512, least=0)
    return call.emit(kind, call.with_image(filters, sides), weights=weights, columns=columns, workspace=workspace)


def _pooling(call: MxnetCall) -> Tensor:
    convention = call.options.choice("pooling_convention", "valid", "full", "same")
    if call.options.flag("global_pool"):
        sides = [1] * len(call.image())
    elif convention == "same":
        sides = [shapes.same_windows(side + pad, stride) for side, _, stride, pad in zip(*call.window(), strict=True)]
    else:
        sides = [shapes.windows(*axis, ceil=convention == "full") for axis in zip(*call.window(), strict=True)]
    kind = "maxpool" if call.options.text("pool_type", "max") == "max" else "avgpool"
    return call.emit(kind, call.with_image(call.shape[call.channel_axis()], sides))


def _fully_connected(call: MxnetCall) -> Tensor:
    units = call.options.whole("num_hidden")
    *outer, features = (
        shapes.flattened(call.shape) if call.options.flag("flatten", True) else shapes.at_least(call.shape, 1)
    )
    weights = call.affine((units, features), None if call.options.flag("no_bias") else units)
    return call.emit("linear", (*outer, units), weights=weights)


def _normalization(call: MxnetCall, kind: str, axis: int, statistics: int = 0) -> Tensor:
    channels = call.shape[shapes.axis_of(call.shape, call.options.signed("axis", axis))]
    # Batch norm keeps its parameters in fp32 over 16-bit data.
    call.weight_itemsize = 4 if statistics else call.weight_itemsize
    weights = call.affine((channels,), channels) + [call.weight(channels, trainable=False) for _ in range(statistics)]
    return call.emit(kind, weights=weights)


def _group_norm(call: MxnetCall) -> Tensor:
    size = prod(call.variables[0].shape or ()) if call.variables and call.variables[0].shape else None
    size = size or call.options.whole("num_groups", 1)
    return call.emit("norm", weights=call.affine((size,), size))


def _leaky_relu(call: MxnetCall) -> Tensor:
    slopes = call.variables[0].shape if call.variables else None
    weights = [call.weight(*(slopes or call.shape[1:2]))] if call.options.text("act_type", "") == "prelu" else []
    return call.emit("saturating", weights=weights)


def _embedding(call: MxnetCall) -> Tensor:
    call.itemsize = call.weight_itemsize = ITEMSIZES.get(call.options.text("dtype", ""), 4)
    table = call.weight(call.options.whole("input_dim"), call.options.whole("output_dim"))
    return call.emit("embedding", (*call.shape, table.shape[-1]), weights=[table])


def _rnn(call: MxnetCall) -> list[Tensor]:
    options, (steps, batch, features) = call.options, shapes.with_rank(call.shape, 3)
    mode, units, depth = options.choice("mode", *_GATES), options.whole("state_size"), options.whole("num_layers")
    ways = 1 + options.flag("bidirectional")
    rows = _GATES[mode] * units * ways
    count = rows * (features + units + 2) + (depth - 1) * rows * (ways * units + units + 2)
    states = [(depth * ways, batch, units)] * (1 + (mode == "lstm")) * options.flag("state_outputs")
    saved = steps * batch * depth * (rows + ways * units)
    outputs = [(steps, batch, ways * units), *states]
    return call.emit_many("rnn", outputs, call.inputs[:1], [call.weight(count)], saved=saved)


def _combined(kind: str) -> _Rule:
    def rule(call: MxnetCall) -> Tensor:
        exact = call.inputs and not call.label.startswith("broadcast")
        operands, weights = call.operands(call.inputs[0].shape if exact else None)
        return call.emit(kind, shapes.broadcast(operands), weights=weights)

    return rule


def _concat(call: MxnetCall) -> Tensor:
    operands, weights = call.operands()
    axis = call.options.signed("dim", call.options.signed("axis", 1))
    return call.emit("copy", shapes.concatenated(operands, axis), weights=weights)


def _stack(call: MxnetCall) -> Tensor:
    shape = shapes.inserted(shapes.alike(call.shapes), call.options.signed("axis", 0), len(call.inputs))
    return call.emit("copy", shape)


def _split(call: MxnetCall) -> list[Tensor]:
    axis, parts = shapes.axis_of(call.shape, call.options.signed("axis", 1)), call.options.whole("num_outputs")
    if parts > _MOST_OUTPUTS:
        raise LayerError(f"has {parts} outputs; the limit is {_MOST_OUTPUTS:,}")
    shape = shapes.with_side(call.shape, axis, shapes.divided(call.shape[axis], parts, "elements"))
    return call.emit_many(
        "copy", [shapes.squeezed(shape, [axis]) if call.options.flag("squeeze_axis") else shape] * parts
    )


def _reshape_codes(shape: Shape, codes: Sequence[int]) -> list[int]:
    """0 copies a side, -1 infers one, -2 copies the rest, -3 merges two, and -4 splits one into the next two codes."""
    rest, pending = list(shape), list(codes)
    target: list[int] = []
    while pending:
        code = pending.pop(0)
        width = {-2: len(rest), -3: 2}.get(code, 1)
        taken, rest = rest[:width], rest[width:]
        if code in (0, -3, -4) and len(taken) < width:
            raise LayerError(f"cannot reshape {shapes.show(shape)} by {list(codes)}")
        if code == -4:
            target += shapes.reshaped(tuple(taken), pending[:2])
            del pending[:2]
        else:
            target += {0: taken, -2: taken, -3: [prod(taken)]}.get(code, [code])
    return target


def _reshape(shape: Shape, options: Options) -> Shape:
    if "shape" not in options:
        return shapes.reshaped(shape, [side or -1 for side in options.wholes("target_shape")])
    way = -1 if options.flag("reverse") else 1
    return shapes.reshaped(shape, _reshape_codes(shape[::way], options.wholes("shape")[::way])[::way])


def _bound(value: object) -> int | None:
    return None if value is None else whole_number(value, "a bound")


def _slice(shape: Shape, options: Options) -> Shape:
    bounds = zip_longest(*(map(_bound, options.items(key)) for key in ("begin", "end", "step")))
    sides = [shapes.sliced(side, *each) for side, each in zip(shape, bounds, strict=False)]
    return (*sides, *shape[len(sides) :])


def _slice_axis(shape: Shape, options: Options) -> Shape:
    axis = shapes.axis_of(shape, options.signed("axis"))
    end = options.signed("end", shape[axis])
    return shapes.with_side(shape, axis, shapes.sliced(shape[axis], options.signed("begin"), end))


def _reduce(shape: Shape, options: Options) -> Shape:
    axes = {shapes.axis_of(shape, axis) for axis in options.wholes("axis")} or None
    if axes and options.flag("exclude"):
        axes = set(range(len(shape))) - axes
    return shapes.reduced(shape, axes, options.flag("keepdims")) or (1,)


def _swap_axes(shape: Shape, options: Options) -> Shape:
    first, second = (shapes.axis_of(shape, options.signed(key, 0)) for key in ("dim1", "dim2"))
    return shapes.with_side(shapes.with_side(shape, first, shape[second]), second, shape[first])


def _pad(shape: Shape, options: Options) -> Shape:
    widths = options.sides("pad_width", 2 * len(shape), least=0)
    return tuple(side + sum(widths[2 * axis : 2 * axis + 2]) for axis, side in enumerate(shape))


def _tile(shape: Shape, options: Options) -> Shape:
    pairs = zip_longest(shape[::-1], options.wholes("reps")[::-1], fillvalue=1)
    return tuple(side * times for side, times in pairs)[::-1]


def _repeat(shape: Shape, options: Options) -> Shape:
    shape = shape if "axis" in options else (prod(shape),)
    axis = shapes.axis_of(shape, options.signed("axis", 0))
    return shapes.with_side(shape, axis, shape[axis] * options.whole("repeats"))


def _broadcast_axis(shape: Shape, options: Options) -> Shape:
    for axis, side in zip(options.wholes("axis"), options.wholes("size"), strict=False):
        shape = shapes.with_side(shape, axis, side)
    return shape


def _broadcast_to(shape: Shape, options: Options) -> Shape:
    return tuple(new or old for new, old in zip(options.sides("shape", len(shape), least=0), shape, strict=True))


def _resize(shape: Shape, options: Options) -> Shape:
    batch, channels, *image = shapes.with_rank(shape, 4)
    sides = [
        int(side * options.number(f"scale_{key}")) if f"scale_{key}" in options else options.whole(key, 1)
        for side, key in zip(image, ("height", "width"), strict=True)
    ]
    return (batch, channels, *sides)


def _blocks(shape: Shape, options: Options, gather: bool) -> Shape:
    (batch, channels, height, width), size = shapes.with_rank(shape, 4), options.whole("block_size")
    if gather:
        return batch, channels * size**2, height // size, width // size
    return batch, channels // size**2, height * size, width * size


def _shaped(kind: str, rule: Callable[[Shape, Options], Sequence[int]]) -> _Rule:
    def apply(call: MxnetCall) -> Tensor:
        # A label is often reshaped on its way to the loss. It is taken to hold one value a sample.
        if call.variables and not call.inputs and call.variables[0].name.endswith("label"):
            return call.emit("data", call.net.inputs[0].shape[:1] if call.net.inputs else ())
        operands, weights = call.operands()
        # The planner cannot write over an input of the graph, so a view of that is a copy.
        copies = kind == "view" and call.net.inputs[:1] == call.inputs[:1]
        return call.emit("copy" if copies else kind, rule(operands[0], call.options), weights=weights)

    return apply


def _upsampling(call: MxnetCall) -> Tensor:
    (batch, channels, *image), scale = shapes.with_rank(call.shape, 4), call.options.whole("scale")
    sides = [side * scale for side in image]
    if call.options.text("sample_type") == "bilinear":
        kernel = 2 * scale - scale % 2
        return call.emit("deconv", (batch, channels, *sides), weights=[call.weight(channels, 1, kernel, kernel)])
    if call.options.text("multi_input_mode", "concat") == "concat":
        channels = sum(shapes.with_rank(shape, 4)[1] for shape in call.shapes)
    return call.emit("copy", (batch, channels, *sides))


def _crop(call: MxnetCall) -> Tensor:
    sides = call.input(1).shape[2:] if len(call.inputs) > 1 else call.options.sides("h_w", 2)
    return call.emit("copy", (*call.shape[:2], *sides))


def _slice_like(call: MxnetCall) -> Tensor:
    ((shape, *_), weights), like = call.operands(), call.sources[-1].shape or ()
    for axis in call.options.wholes("axes") or range(len(shape)):
        shape = shapes.with_side(shape, axis, like[shapes.axis_of(like, axis)])
    return call.emit("copy", shape, call.inputs[:-1], weights)


def _dot(call: MxnetCall) -> Tensor:
    operands, weights = call.operands()
    left, right = (
        shapes.transposed(shape) if call.options.flag(key) else shape
        for shape, key in ((operands[0], "transpose_a"), (operands[-1], "transpose_b"))
    )
    shape = shapes.multiplied(left, right) if call.label == "batch_dot" else (*left[:-1], *right[1:]) or (1,)
    return call.emit("matmul", shape, weights=weights)


def _cast(call: MxnetCall) -> Tensor:
    call.itemsize = ITEMSIZES.get(call.options.text("dtype"), 4)
    return call.emit("copy")


def _region_pooling(call: MxnetCall) -> Tensor:
    regions, sides = call.operands()[0][-1][:1], call.options.sides("pooled_size", 2)
    return call.emit("maxpool", (*regions, *call.shape[1:2], *sides))


def _prior_boxes(call: MxnetCall) -> Tensor:
    boxes = sum(len(call.options.items(key)) or 1 for key in ("sizes", "ratios")) - 1
    return call.emit("metric", (1, boxes * prod(call.shape[2:]), 4))


def _box_targets(call: MxnetCall) -> list[Tensor]:
    batch, anchors = shapes.with_rank(call.inputs[-1].shape if call.inputs else (), 3)[::2]
    return call.emit_many("metric", [(batch, 4 * anchors), (batch, 4 * anchors), (batch, anchors)])


def _filled(call: MxnetCall) -> Tensor:
    # A side of 0 stands for the batch, as in an RNN's first state.
    batch = call.net.inputs[0].shape[0] if call.net.inputs else 1
    return call.emit("data", [side or batch for side in call.options.wholes("shape", least=0)])


def _each(names: str, rule: _Rule) -> dict[str, _Rule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, _Rule] = {
    **_each("Convolution Convolution_v1 _contrib_DeformableConvolution", _convolution),
    **_each("Pooling Pooling_v1", _pooling),
    **_each(
        "BatchNorm BatchNorm_v1 CuDNNBatchNorm _contrib_SyncBatchNorm _contrib_BatchNormWithReLU",
        lambda call: _normalization(call, "batchnorm", 1, statistics=2),
    ),
    **_each("SoftmaxOutput Softmax SVMOutput MakeLoss make_loss", keeps_shape("loss")),
    **_each("LinearRegressionOutput LogisticRegressionOutput MAERegressionOutput", keeps_shape("loss")),
    **_each("softmax log_softmax softmin SoftmaxActivation", keeps_shape("softmax")),
    **_each("sigmoid tanh exp sqrt", keeps_shape("relu")),
    **_each(
        "clip abs square log log1p erf rsqrt sin cos hard_sigmoid softsign reciprocal smooth_l1 _power_scalar "
        "_rdiv_scalar _maximum_scalar _minimum_scalar SequenceMask",
        _shaped("activation", lambda shape, _: shape),
    ),
    **_each(
        "_plus_scalar _minus_scalar _rminus_scalar _mul_scalar _div_scalar _PlusScalar _MinusScalar _MulScalar "
        "_DivScalar negative _contrib_div_sqrt_dim",
        _shaped("add", lambda shape, _: shape),
    ),
    **_each(
        "elemwise_add elemwise_sub _Plus _plus _add _Minus _minus _sub add_n ElementWiseSum broadcast_add "
        "broadcast_plus broadcast_sub broadcast_minus",
        _combined("add"),
    ),
    **_each(
        "elemwise_mul elemwise_div _Mul _mul _Div _div _maximum _minimum _Maximum _Minimum _power where "
        "broadcast_mul broadcast_div broadcast_maximum broadcast_minimum broadcast_power",
        _combined("mul"),
    ),
    **_each(
        "BlockGrad stop_gradient zeros_like ones_like sign round floor ceil _greater_scalar _lesser_scalar "
        "_greater_equal_scalar _lesser_equal_scalar _equal_scalar _not_equal_scalar _contrib_box_nms",
        _shaped("metric", lambda shape, _: shape),
    ),
    **_each("_copy identity", _shaped("view", lambda shape, _: shape)),
    **_each("Concat concat", _concat),
    **_each("SliceChannel split", _split),
    **_each("Flatten flatten", _shaped("view", lambda shape, _: shapes.flattened(shape))),
    **_each("Reshape reshape", _shaped("view", _reshape)),
    **_each("slice crop", _shaped("copy", _slice)),
    **_each("sum mean prod sum_axis", _shaped("copy", _reduce)),
    **_each("max min norm", _shaped("maxpool", _reduce)),
    **_each("argmax argmin", _shaped("metric", _reduce)),
    **_each("SwapAxis swapaxes", _shaped("copy", _swap_axes)),
    **_each("Pad pad", _shaped("copy", _pad)),
    **_each("broadcast_axis broadcast_axes", _shaped("copy", _broadcast_axis)),
    **_each("reverse flip SequenceReverse", keeps_shape("copy")),
    **_each("dot batch_dot", _dot),
    **_each("Cast cast amp_cast", _cast),
    **_each("ROIPooling _contrib_ROIAlign", _region_pooling),
    **_each("_zeros _ones _full", _filled),
    "Deconvolution": lambda call: _convolution(call, "deconv"),
    "FullyConnected": _fully_connected,
    "LayerNorm": lambda call: _normalization(call, "norm", -1),
    "InstanceNorm": lambda call: _normalization(call, "norm", 1),
    "GroupNorm": _group_norm,
    "L2Normalization": keeps_shape("softmax"),
    "LRN": keeps_shape("lrn"),
    "Activation": lambda call: call.emit("relu" if call.options.text("act_type") == "relu" else "saturating"),
    "relu": keeps_shape("relu"),
    "LeakyReLU": _leaky_relu,
    "Dropout": keeps_shape("dropout"),
    "Embedding": _embedding,
    "RNN": _rnn,
    "stack": _stack,
    "slice_axis": _shaped("copy", _slice_axis),
    "slice_like": _slice_like,
    "reshape_like": lambda call: call.emit("view", shapes.reshaped(call.shape, call.input(1).shape), call.inputs[:1]),
    "broadcast_like": lambda call: call.emit("copy", call.input(1).shape, call.inputs[:1]),
    "broadcast_to": _shaped("copy", _broadcast_to),
    "expand_dims": _shaped("view", lambda shape, options: shapes.inserted(shape, options.signed("axis"))),
    "squeeze": _shaped("view", lambda shape, options: shapes.squeezed(shape, options.wholes("axis")) or (1,)),
    "transpose": _shaped(
        "copy", lambda shape, options: shapes.permuted(shape, options.wholes("axes") or range(len(shape))[::-1])
    ),
    "tile": _shaped("copy", _tile),
    "repeat": _shaped("copy", _repeat),
    "SequenceLast": _shaped("copy", lambda shape, _: shape[1:]),
    "UpSampling": _upsampling,
    "Crop": _crop,
    "space_to_depth": _shaped("copy", lambda shape, options: _blocks(shape, options, gather=True)),
    "depth_to_space": _shaped("copy", lambda shape, options: _blocks(shape, options, gather=False)),
    "_contrib_BilinearResize2D": _shaped("copy", _resize),
    "_contrib_AdaptiveAvgPooling2D": _shaped(
        "copy", lambda shape, options: (*shape[:2], *options.sides("output_size", 2, 1))
    ),
    "_contrib_MultiBoxPrior": _prior_boxes,
    "_contrib_MultiBoxTarget": _box_targets,
    "_contrib_MultiBoxDetection": lambda call: call.emit("metric", (*shapes.with_rank(call.shape, 3)[::2], 6)),
}
