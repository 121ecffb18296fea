"""The layers of Keras 2 and 3, except those over sequences."""

from __future__ import annotations

from functools import partial
from math import prod

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.keras.call import KerasCall, KerasRule
from gpuprobe.estimator.graph.model import keeps_shape
from gpuprobe.estimator.graph.network import Shape, Tensor
from gpuprobe.estimator.graph.options import Options, items_of, whole_number
from gpuprobe.estimator.graph.shapes import LayerError


def slide(call: KerasCall, image: Shape, kernel: Shape, strides: Shape) -> list[int]:
    if call.options.choice("padding", "valid", "same", "causal") != "valid":
        return list(map(shapes.same_windows, image, strides))
    dilations = call.options.sides("dilation_rate", len(image), 1)
    return list(map(shapes.windows, image, kernel, strides, [0] * len(image), dilations))


def bias(call: KerasCall, size: int) -> int | None:
    return size if call.options.flag("use_bias", True) else None


def _window(call: KerasCall, axes: int) -> tuple[int, Shape, list[int]]:
    """The input's channels, the kernel, and the output's sides."""
    (channels, image), kernel = call.image(axes), call.options.sides("kernel_size", axes)
    return channels, kernel, slide(call, image, kernel, call.options.sides("strides", axes, 1))


def _conv(axes: int, call: KerasCall) -> Tensor:
    (channels, kernel, sides), filters = _window(call, axes), call.options.whole("filters")
    shape = shapes.filter_shape(channels, filters, call.options.whole("groups", 1), kernel)
    weights = call.affine(shape, bias(call, filters))
    output = call.emit("conv", call.with_image(filters, sides), weights=weights, channels_last=not call.channels_first)
    return call.activated(output)


def _depthwise(axes: int, call: KerasCall, separable: bool = False) -> Tensor:
    channels, kernel, sides = _window(call, axes)
    channels *= call.options.whole("depth_multiplier", 1)
    weights = call.affine((channels, 1, *kernel), None if separable else bias(call, channels))
    output = call.emit("conv", call.with_image(channels, sides), weights=weights)
    if separable:
        filters = call.options.whole("filters")
        weights = call.affine((filters, channels), bias(call, filters))
        output = call.emit("conv", call.with_image(filters, sides), [output], weights)
    return call.activated(output)


def _transposed(axes: int, call: KerasCall) -> Tensor:
    options, (channels, image) = call.options, call.image(axes)
    filters, kernel = options.whole("filters"), options.sides("kernel_size", axes)
    same = options.choice("padding", "valid", "same") == "same"
    steps = options.sides("strides", axes, 1), options.sides("dilation_rate", axes, 1)
    sides = []
    for side, size, stride, dilation, extra in zip(
        image, kernel, *steps, options.sides("output_padding", axes, 0, least=0), strict=True
    ):
        span = dilation * (size - 1) + 1
        if "output_padding" in options:
            sides.append(shapes.spread(side, span, stride, span // 2 * 2 * same) + extra)
        else:
            sides.append(side * stride if same else shapes.spread(side, max(span, stride), stride))
    weights = call.affine((channels, filters, *kernel), bias(call, filters))
    shape = call.with_image(filters, sides)
    return call.activated(call.emit("deconv", shape, weights=weights, channels_last=not call.channels_first))


def _locally_connected(axes: int, call: KerasCall) -> Tensor:
    (channels, kernel, sides), filters = _window(call, axes), call.options.whole("filters")
    weights = call.affine((prod(sides), channels * prod(kernel), filters), bias(call, filters * prod(sides)))
    return call.activated(call.emit("linear", call.with_image(filters, sides), weights=weights))


def _pool(kind: str, axes: int, call: KerasCall) -> Tensor:
    (channels, image), size = call.image(axes), call.options.sides("pool_size", axes, 2)
    strides = call.options.sides("strides", axes) if "strides" in call.options else size
    return call.emit(kind, call.with_image(channels, slide(call, image, size, strides)))


def _global_pool(kind: str, axes: int, call: KerasCall) -> Tensor:
    return call.emit(kind, call.with_image(call.image(axes)[0], [1] * axes * call.options.flag("keepdims")))


def _adaptive_pool(kind: str, axes: int, call: KerasCall) -> Tensor:
    return call.emit(kind, call.with_image(call.image(axes)[0], call.options.sides("output_size", axes)))


def _margins(key: str, sign: int, axes: int, call: KerasCall) -> Tensor:
    (channels, image), given = call.image(axes), call.options.items(key)
    pairs = [given] if axes == 1 else given * axes if len(given) == 1 else given
    if len(pairs) != axes:
        raise LayerError(f"{key} needs a value for each of {axes} axes")
    margins = [sum(Options({key: pair}).sides(key, 2, least=0)) for pair in pairs]
    sides = [side + sign * margin for side, margin in zip(image, margins, strict=True)]
    return call.emit("copy", call.with_image(channels, sides))


def _upsampling(axes: int, call: KerasCall) -> Tensor:
    channels, image = call.image(axes)
    sides = [side * factor for side, factor in zip(image, call.options.sides("size", axes, 2), strict=True)]
    return call.emit("copy", call.with_image(channels, sides))


def _resizing(call: KerasCall) -> Tensor:
    return call.emit(
        "copy", call.with_image(call.image(2)[0], [call.options.whole(key) for key in ("height", "width")])
    )


def _dense(call: KerasCall) -> Tensor:
    units = call.options.whole("units")
    weights = call.affine((shapes.at_least(call.shape, 2)[-1], units), bias(call, units))
    return call.activated(call.emit("linear", shapes.with_side(call.shape, -1, units), weights=weights))


def _einsum_dense(call: KerasCall) -> Tensor:
    equation = call.options.text("equation")
    operands, _, result = equation.replace("...", ".").partition("->")
    source, _, kernel = operands.partition(",")
    before, dots, after = source.partition(".")
    skipped = call.shape[len(before) : len(call.shape) - len(after)] if dots else ()
    named = shapes.with_rank(call.shape, len(before + after) + len(skipped))
    sizes = dict(zip(before + after, named[: len(before)] + named[len(named) - len(after) :], strict=True))
    letters = result.replace(".", "")
    for letter, side in zip(letters[::-1], call.options.items("output_shape")[::-1], strict=False):
        if side is not None:
            sizes.setdefault(letter, whole_number(side, "output_shape", 1))
    bias_axes = call.options.text("bias_axes", "")
    if not kernel or not sizes.keys() >= set(kernel + letters + bias_axes):
        raise LayerError(f"the equation '{equation[:40]}' has an axis that neither the input nor output_shape sizes")
    weights = call.affine(
        tuple(sizes[axis] for axis in kernel), prod(map(sizes.__getitem__, bias_axes)) * bool(bias_axes)
    )
    shape = [side for axis in result for side in (skipped if axis == "." else [sizes[axis]])]
    return call.activated(call.emit("linear", shape, weights=weights))


def _embedding(call: KerasCall) -> Tensor:
    table = call.weight(call.options.whole("input_dim"), call.options.whole("output_dim"))
    return call.emit("embedding", (*call.shape, table.shape[-1]), weights=[table])


def _reversible_embedding(call: KerasCall) -> Tensor:
    words, width = call.options.whole("input_dim"), call.options.whole("output_dim")
    tables = [call.weight(words, width) for _ in range(2 - call.options.flag("tie_weights", True))]
    if call.arguments.named.get("reverse"):
        return call.emit("linear", shapes.with_side(call.shape, -1, words), weights=tables)
    return call.emit("embedding", (*call.shape, width), weights=tables)


def _along_axes(call: KerasCall, default: tuple[int, ...] = (-1,)) -> int:
    axes = call.options.wholes("axis") if "axis" in call.options.values else default
    return prod(call.shape[shapes.axis_of(call.shape, axis)] for axis in axes)


def _normalizer(kind: str, call: KerasCall, statistics: int = 0) -> Tensor:
    options, size = call.options, _along_axes(call)
    learnt = 1 if options.flag("rms_scaling") else options.flag("scale", True) + options.flag("center", True)
    weights = [call.weight(size) for _ in range(learnt)]
    weights += [call.weight(size, trainable=False) for _ in range(statistics + 3 * options.flag("renorm"))]
    return call.emit(kind, weights=weights)


def _normalization(call: KerasCall) -> Tensor:
    sizes = () if call.options.values.get("mean") is not None else (_along_axes(call), _along_axes(call), 1)
    return call.emit("add", weights=[call.weight(size, trainable=False) for size in sizes])


def _prelu(call: KerasCall) -> Tensor:
    slopes = shapes.reduced(call.shape, (0, *call.options.wholes("shared_axes")), keep=False)
    return call.emit("activation", weights=[call.weight(*slopes)])


def _merge(kind: str, call: KerasCall) -> Tensor:
    # Inputs of fewer axes gain them after the batch, not before it.
    rank = max(map(len, call.shapes))
    padded = [(*shape[:1], *[1] * (rank - len(shape)), *shape[1:]) for shape in call.shapes]
    return call.emit(kind, shapes.broadcast(padded))


def _dot(call: KerasCall) -> Tensor:
    left, right = shapes.at_least(call.shape, 2), shapes.at_least(call.input(1).shape, 2)
    first, second = call.options.sides("axes", 2, least=-shapes.MOST_AXES)
    if left[shapes.axis_of(left, first)] != right[shapes.axis_of(right, second)]:
        raise LayerError(f"cannot multiply {shapes.show(left)} by {shapes.show(right)}")
    sides = shapes.reduced(left, [0, first], False) + shapes.reduced(right, [0, second], False)
    return call.emit("matmul", (left[0], *(sides or (1,))))


def _time_distributed(call: KerasCall) -> list[Tensor]:
    batch, steps, *_ = shapes.at_least(call.shape, 3)
    folded = [call.emit("view", shapes.flattened(each.shape, 0, 1), [each]) for each in call.inputs]
    outputs = call.wrap("layer", call.options.group("layer"), folded)
    return [call.emit("view", (batch, steps, *each.shape[1:]), [each]) for each in outputs]


def _spectral_normalization(call: KerasCall) -> Tensor:
    output = call.wrap("layer", call.options.group("layer"), call.inputs)[0]
    return call.emit("view", None, [output], [call.weight(output.shape[-1], trainable=False)])


def _pipeline(call: KerasCall) -> list[Tensor]:
    outputs = call.inputs
    for index, layer in enumerate(call.options.groups("layers")):
        outputs = call.wrap(str(index), layer, outputs)
    return outputs


def _category_encoding(call: KerasCall) -> Tensor:
    each = call.options.text("output_mode", "multi_hot") == "one_hot" and call.shape[-1:] != (1,)
    return call.emit("metric", (*(call.shape if each else call.shape[:-1]), call.options.whole("num_tokens")))


def _indices(call: KerasCall) -> Tensor:
    if call.options.text("output_mode", "int") != "int":
        raise LayerError("its output's size depends on a vocabulary; size the model that follows it")
    return call.emit("metric")


def _text_vectorization(call: KerasCall) -> Tensor:
    sequence = call.options.text("output_mode", "int") == "int"
    return call.emit(
        "metric", (*call.shape[:1], call.options.whole("output_sequence_length" if sequence else "max_tokens"))
    )


def _activation(call: KerasCall) -> Tensor:
    output = call.activated(call.input())
    return call.emit("view") if output is call.input() else output


def _reshape(call: KerasCall) -> Tensor:
    target = [-1 if side is None else whole_number(side, "target_shape") for side in call.options.items("target_shape")]
    return call.emit("view", (*call.shape[:1], *shapes.reshaped(call.shape[1:], target)))


def declared_lambda(call: KerasCall) -> Tensor | None:
    """What a Lambda says of its output. Its code is never run."""
    declared = call.options.values.get("output_shape")
    sides = items_of(declared)
    if declared is None or not all(side is None or isinstance(side, int) for side in sides):
        return None
    if len(sides) == len(call.shape) and sides[0] is None:
        sides = sides[1:]
    if None in sides:
        given = shapes.with_rank(call.shape, len(sides) + 1)[1:]
        sides = [side or like for side, like in zip(sides, given, strict=True)]
    return call.emit("activation", (*call.shape[:1], *sides))


_AUGMENTATIONS = (
    "AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization MixUp Mosaic RandAugment "
    "RandomBrightness RandomColorDegeneration RandomColorJitter RandomContrast RandomElasticTransform RandomErasing "
    "RandomFlip RandomGaussianBlur RandomGrayscale RandomHue RandomInvert RandomPerspective RandomPosterization "
    "RandomRotation RandomSaturation RandomSharpness RandomShear RandomTranslation RandomZoom Solarization"
)
_DROPOUTS = "Dropout SpatialDropout1D SpatialDropout2D SpatialDropout3D AlphaDropout GaussianDropout StochasticDepth"
RULES: dict[str, KerasRule] = {
    **dict.fromkeys(_AUGMENTATIONS.split(), keeps_shape("copy")),
    **dict.fromkeys(_DROPOUTS.split(), keeps_shape("dropout")),
    **dict.fromkeys(("GaussianNoise", "Rescaling", "Masking"), keeps_shape("add")),
    **dict.fromkeys(("Identity", "ActivityRegularization", "Layer", "AddLoss", "AddMetric"), keeps_shape("view")),
    **dict.fromkeys(("ReLU", "LeakyReLU", "ELU", "ThresholdedReLU"), keeps_shape("relu")),
    **dict.fromkeys(("Add", "Subtract", "Average", "CustomScaleLayer"), partial(_merge, "add")),
    **dict.fromkeys(("Multiply", "Maximum", "Minimum"), partial(_merge, "mul")),
    **dict.fromkeys(("Resizing", "CenterCrop", "RandomCrop"), _resizing),
    **dict.fromkeys(("Hashing", "Discretization", "IntegerLookup", "StringLookup"), _indices),
    **dict.fromkeys(
        ("BatchNormalization", "BatchNormalizationV1", "SyncBatchNormalization"),
        partial(_normalizer, "batchnorm", statistics=2),
    ),
    **dict.fromkeys(
        ("LayerNormalization", "GroupNormalization", "InstanceNormalization"), partial(_normalizer, "norm")
    ),
    # LayerScale, StochasticDepth and CustomScaleLayer are those of keras.applications.
    **dict.fromkeys(
        ("RMSNormalization", "LayerScale"), lambda call: call.emit("norm", weights=[call.weight(_along_axes(call))])
    ),
    "UnitNormalization": keeps_shape("norm"),
    "Normalization": _normalization,
    "Activation": _activation,
    "Softmax": keeps_shape("softmax"),
    "PReLU": _prelu,
    "Dense": _dense,
    "EinsumDense": _einsum_dense,
    "Embedding": _embedding,
    "ReversibleEmbedding": _reversible_embedding,
    "Flatten": lambda call: call.emit("view", shapes.flattened(call.shape)),
    "Reshape": _reshape,
    "Permute": lambda call: call.emit("copy", shapes.permuted(call.shape, (0, *call.options.wholes("dims")))),
    "RepeatVector": lambda call: call.emit("copy", shapes.inserted(call.shape, 1, call.options.whole("n"))),
    "Concatenate": lambda call: call.emit("copy", shapes.concatenated(call.shapes, call.options.signed("axis", -1))),
    "Dot": _dot,
    "TimeDistributed": _time_distributed,
    "SpectralNormalization": _spectral_normalization,
    "Pipeline": _pipeline,
    "CategoryEncoding": _category_encoding,
    "TextVectorization": _text_vectorization,
}
for _axes in (1, 2, 3):
    RULES |= {
        f"Conv{_axes}D": partial(_conv, _axes),
        f"Conv{_axes}DTranspose": partial(_transposed, _axes),
        f"DepthwiseConv{_axes}D": partial(_depthwise, _axes),
        f"SeparableConv{_axes}D": partial(_depthwise, _axes, separable=True),
        f"LocallyConnected{_axes}D": partial(_locally_connected, _axes),
        f"ZeroPadding{_axes}D": partial(_margins, "padding", 1, _axes),
        f"Cropping{_axes}D": partial(_margins, "cropping", -1, _axes),
        f"UpSampling{_axes}D": partial(_upsampling, _axes),
    }
    for _name, _kind in (("Max", "maxpool"), ("Average", "avgpool")):
        RULES |= {
            f"{_name}Pooling{_axes}D": partial(_pool, _kind, _axes),
            f"Global{_name}Pooling{_axes}D": partial(_global_pool, _kind, _axes),
            f"Adaptive{_name}Pooling{_axes}D": partial(_adaptive_pool, _kind, _axes),
        }
