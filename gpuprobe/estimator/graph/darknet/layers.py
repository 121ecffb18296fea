"""The layers of both Darknets: pjreddie's original, and AlexeyAB's fork."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from math import prod

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.model import Call, keeps_shape
from gpuprobe.estimator.graph.network import Shape, Tensor, Weight
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError

_KEEP_THEIR_INPUT = ("swish", "mish", "hard_mish")


class DarknetCall(Call):
    index: int
    earlier: list[Tensor]
    sections: list[Options]
    original: bool

    def weight_key(self, index: int) -> Hashable:
        return self.layer_at(self.options.signed("share_index")) if "share_index" in self.options else self.index, index

    def layer_at(self, reference: int) -> int:
        index = self.index + reference if reference < 0 else reference
        if index >= self.index:
            raise LayerError(f"refers to layer {index}, which does not come before it: a cycle")
        if index < 0:
            raise LayerError(f"refers to layer {reference}, which is before the first")
        return index

    def referenced(self, key: str) -> list[Tensor]:
        references = self.options.wholes(key) or (self.options.signed(key),)
        return [self.earlier[self.layer_at(reference)] for reference in references]

    def on(self, key: str) -> bool:
        return self.options.signed(key, 0) != 0

    @property
    def image(self) -> Shape:
        return _image(self.shape)

    @property
    def keeps_input(self) -> bool:
        return self.options.text("activation", "").lower() in _KEEP_THEIR_INPUT


def _image(shape: Shape) -> Shape:
    """To Darknet the output of a connected layer is an image of one pixel."""
    return (*shape, 1, 1)[:4]


def _strides(call: DarknetCall) -> tuple[int, int]:
    stride = call.options.whole("stride", 1)
    return call.options.whole("stride_y", stride), call.options.whole("stride_x", stride)


def _padding(call: DarknetCall, size: int) -> int:
    return 2 * (size // 2 if call.on("pad") else call.options.whole("padding", 0, least=0))


def _weights(call: DarknetCall, shape: Shape, units: int) -> list[Weight]:
    weights = call.affine(shape, units)
    if call.on("batch_normalize") or call.on("cbn"):
        weights += [call.weight(units), call.weight(units, trainable=False), call.weight(units, trainable=False)]
    return weights


def _convolve(call: DarknetCall, source: Tensor, filters: int, size: int, strides: tuple[int, int]) -> Tensor:
    batch, channels, *image = _image(source.shape)
    groups = call.options.whole("groups", 1)
    # The padding grows with the dilation, which so leaves the size alone.
    sides = [shapes.windows(side, size, step, _padding(call, size)) for side, step in zip(image, strides, strict=True)]
    weights = _weights(call, (filters, channels // groups, size, size), filters)
    return call.emit(
        "conv",
        (batch, filters, *sides),
        [source],
        weights,
        columns=prod(sides) * size * size * (channels // groups),
        batch_norm=len(weights) > 2,
        keeps_input=call.keeps_input,
        binary=call.on("binary") or call.on("xnor"),
        binary_input=call.on("xnor"),
    )


def _blurred(call: DarknetCall, source: Tensor) -> Tensor:
    """With antialiasing a layer runs at stride 1, and a fixed blur takes the stride."""
    size, padding = (2, 0) if call.options.signed("antialiasing") == 2 else (3, 2)
    batch, channels, *image = source.shape
    sides = [shapes.windows(side, size, step, padding) for side, step in zip(image, _strides(call), strict=True)]
    return call.emit("conv", (batch, channels, *sides), [source], blur=True)


def _convolutional(call: DarknetCall) -> Tensor:
    filters, size = call.options.whole("filters"), call.options.whole("size")
    if call.on("antialiasing"):
        return _blurred(call, _convolve(call, call.input(), filters, size, (1, 1)))
    return _convolve(call, call.input(), filters, size, _strides(call))


def _deconvolutional(call: DarknetCall) -> Tensor:
    batch, channels, *image = call.image
    filters, size = call.options.whole("filters"), call.options.whole("size")
    sides = [shapes.spread(side, size, call.options.whole("stride", 1), _padding(call, size)) for side in image]
    weights = _weights(call, (channels, filters, size, size), filters)
    columns = prod(image) * size * size * filters
    return call.emit("deconv", (batch, filters, *sides), weights=weights, columns=columns, batch_norm=len(weights) > 2)


def _local(call: DarknetCall) -> Tensor:
    batch, channels, *image = call.image
    filters, size = call.options.whole("filters"), call.options.whole("size")
    sides = [shapes.windows(side, 1 if call.on("pad") else size, call.options.whole("stride", 1)) for side in image]
    weights = call.affine((prod(sides), filters, channels, size, size), filters * prod(sides))
    return call.emit("linear", (batch, filters, *sides), weights=weights, columns=prod(sides) * size * size * channels)


def _connect(call: DarknetCall, source: Tensor, units: int) -> Tensor:
    weights = _weights(call, (units, prod(source.shape[1:])), units)
    return call.emit("linear", (source.shape[0], units), [source], weights, batch_norm=len(weights) > 2)


def _pool(call: DarknetCall, kind: str) -> Tensor:
    batch, channels, *image = call.image
    if call.on("maxpool_depth"):
        return call.emit(kind, (batch, call.options.whole("out_channels", 1), *image))
    size = call.options.whole("size", call.options.whole("stride", 1))
    padding = call.options.whole("padding", size - 1, least=0)
    strides = (1, 1) if call.on("antialiasing") else _strides(call)
    sides = [shapes.windows(side, size, stride, padding) for side, stride in zip(image, strides, strict=True)]
    output = call.emit(kind, (batch, channels, *sides), windowed=True)
    return _blurred(call, output) if call.on("antialiasing") else output


def _route(call: DarknetCall) -> Tensor:
    sources = call.referenced("layers")
    joined = shapes.concatenated([_image(source.shape) for source in sources], 1)
    return call.emit("copy", shapes.with_side(joined, 1, joined[1] // call.options.whole("groups", 1)), sources)


def _shortcut(call: DarknetCall) -> Tensor:
    sources = [call.input(), *call.referenced("from")]
    weighting = call.options.choice("weights_type", "none", "per_feature", "per_layer", "per_channel")
    each = call.image[1] if weighting == "per_channel" else 1
    weights = [] if weighting == "none" else [call.weight(len(sources) * each)]
    return call.emit("add", call.shape, sources, weights, keeps_input=call.keeps_input)


def _scaled(call: DarknetCall) -> Tensor:
    source = call.referenced("from")[0]
    return call.emit("mul", source.shape, [call.input(), source])


def _upsample(call: DarknetCall) -> Tensor:
    batch, channels, *image = call.image
    stride = call.options.signed("stride", 2)
    return call.emit("copy", (batch, channels, *(side // -stride if stride < 0 else side * stride for side in image)))


def _reorg(call: DarknetCall) -> Tensor:
    batch, channels, height, width = call.image
    stride = call.options.whole("stride", 1)
    if call.on("extra"):
        return call.emit("copy", (batch, channels * height * width + call.options.whole("extra")))
    if call.on("reverse"):
        return call.emit("copy", (batch, channels // stride**2, height * stride, width * stride))
    return call.emit("copy", (batch, channels * stride**2, height // stride, width // stride))


def _crop(call: DarknetCall) -> Tensor:
    sides = call.options.whole("crop_height"), call.options.whole("crop_width")
    return call.emit("data", (*call.image[:2], *sides))


def _batchnorm(call: DarknetCall) -> Tensor:
    weights = [call.weight(call.image[1], trainable=learnt) for learnt in (True, True, False, False)]
    return call.emit("batchnorm", weights=weights, batch_norm=True)


def _detector(call: DarknetCall, coordinates: int) -> Tensor:
    boxes = len(call.options.items("mask")) or call.options.whole("num", 1)
    classes = call.options.whole("classes", 20, least=0)
    wanted = boxes * (classes + call.options.whole("coords", coordinates) + 1)
    if call.image[1] != wanted:
        problem = f"{boxes} boxes of {classes} classes need filters={wanted} in the layer before"
        raise LayerError(f"{problem}, which has {call.image[1]}")
    return call.emit("loss", extra_outputs=int(call.label == "yolo" and not call.original))


def _contrastive(call: DarknetCall) -> Tensor:
    boxes = (
        call.sections[call.layer_at(call.options.signed("yolo_layer"))].whole("max", 200)
        if call.on("yolo_layer")
        else 0
    )
    # A record of seven words for each pair of boxes in the batch.
    return call.emit("loss", state=28 * (boxes * call.shape[0]) ** 2)


def _rnn(call: DarknetCall) -> Tensor:
    units = call.options.whole("output")
    hidden = units if call.original else call.options.whole("hidden", units)
    state = _connect(call, _connect(call, call.input(), hidden), hidden)
    # The fork keeps the state of every step and one more; the original keeps two.
    sequences, steps = (0, 2) if call.original else (1, 1)
    output = _connect(call, state, units)
    return call.emit("view", None, [output], state=sequences * state.nbytes, step_state=steps * state.nbytes)


def _gated(call: DarknetCall, gates: int, sequences: int, steps: int) -> Tensor:
    units = call.options.whole("output")
    for _ in range(gates):
        output = _connect(call, _connect(call, call.input(), units), units)
    return call.emit("rnn", None, [output], state=sequences * output.nbytes, step_state=steps * output.nbytes)


def _recurrent_convolution(call: DarknetCall, source: Tensor, filters: int) -> Tensor:
    if call.original:
        call.options = Options({**call.options.values, "pad": 1})
    return _convolve(call, source, filters, call.options.whole("size", 3), _strides(call))


def _crnn(call: DarknetCall) -> Tensor:
    suffix = "_filters" if call.original else ""
    hidden, filters = call.options.whole(f"hidden{suffix}"), call.options.whole(f"output{suffix}")
    state = _recurrent_convolution(call, _recurrent_convolution(call, call.input(), hidden), hidden)
    output = _recurrent_convolution(call, state, filters)
    return call.emit("view", None, [output], state=state.nbytes, step_state=state.nbytes)


def _conv_lstm(call: DarknetCall) -> Tensor:
    filters = call.options.whole("output")
    for _ in range(4):
        output = _recurrent_convolution(call, call.input(), filters)
    doubled = Tensor(shapes.with_side(output.shape, 1, 2 * filters))
    for source in ([doubled] if call.on("bottleneck") else [output] * 4) + [output] * 3 * call.on("peephole"):
        _recurrent_convolution(call, source, filters)
    steps = 17 + 4 * call.on("bottleneck")
    return call.emit("rnn", None, [output], state=output.nbytes, step_state=steps * output.nbytes)


def _history(call: DarknetCall) -> Tensor:
    return call.emit("copy", shapes.with_side(call.image, 1, call.image[1] * call.options.whole("history_size", 4)))


def _implicit(call: DarknetCall) -> Tensor:
    filters, atoms = call.options.whole("filters", 128), call.options.whole("atoms", 1)
    return call.emit("add", (call.shape[0], filters, atoms, 1), [], [call.weight(filters, atoms)])


RULES: dict[str, Callable[[DarknetCall], Tensor | list[Tensor]]] = {
    **dict.fromkeys(("convolutional", "conv"), _convolutional),
    **dict.fromkeys(("deconvolutional", "deconv"), _deconvolutional),
    **dict.fromkeys(("connected", "conn"), lambda call: _connect(call, call.input(), call.options.whole("output"))),
    **dict.fromkeys(("maxpool", "max"), lambda call: _pool(call, "maxpool")),
    **dict.fromkeys(("local_avgpool", "local_avg"), lambda call: _pool(call, "avgpool")),
    **dict.fromkeys(("avgpool", "avg"), lambda call: call.emit("avgpool", (*call.image[:2], 1, 1))),
    **dict.fromkeys(("softmax", "soft", "logistic"), keeps_shape("softmax", extra_outputs=1)),
    **dict.fromkeys(("normalization", "lrn"), keeps_shape("lrn", extra_outputs=2)),
    **dict.fromkeys(("reorg", "reorg3d"), _reorg),
    **dict.fromkeys(("scale_channels", "sam"), _scaled),
    **dict.fromkeys(("cost", "detection", "iseg"), keeps_shape("loss")),
    **dict.fromkeys(("empty", "silence"), keeps_shape("view")),
    **dict.fromkeys(("implicit", "implicit_add", "implicit_mul"), _implicit),
    **dict.fromkeys(("yolo", "region"), lambda call: _detector(call, 4)),
    "gaussian_yolo": lambda call: _detector(call, 8),
    "contrastive": _contrastive,
    "local": _local,
    "route": _route,
    "shortcut": _shortcut,
    "upsample": _upsample,
    "crop": _crop,
    "batchnorm": _batchnorm,
    "dropout": keeps_shape("dropout"),
    "activation": keeps_shape("activation"),
    "l2norm": keeps_shape("norm", extra_outputs=1),
    "rnn": _rnn,
    "gru": lambda call: _gated(call, gates=3, sequences=0, steps=7),
    "lstm": lambda call: _gated(call, gates=4, sequences=1, steps=13),
    "crnn": _crnn,
    "conv_lstm": _conv_lstm,
    "history": _history,
}
