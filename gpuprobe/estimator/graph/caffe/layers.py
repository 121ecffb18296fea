"""Caffe's layers, and those of the forks that published models come from (SSD, Faster R-CNN, SegNet, DeepLab)."""

from __future__ import annotations

from itertools import pairwise
from math import prod
from typing import Any

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.model import Call, Rule, keeps_shape
from gpuprobe.estimator.graph.network import Tensor
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError


def _sides(options: Options, key: str, axes: int, default: int | None, least: int = 1) -> tuple[int, ...]:
    stem = key.removesuffix("_size")
    if axes == 2 and (f"{stem}_h" in options or f"{stem}_w" in options):
        return options.whole(f"{stem}_h", default, least), options.whole(f"{stem}_w", default, least)
    return options.sides(key, axes, default, least)


def _convolution(call: Call, kind: str = "conv", depthwise: bool = False) -> list[Tensor]:
    options = call.options.group("convolution_param")
    shape = shapes.alike(call.shapes)
    axis = shapes.axis_of(shape, options.signed("axis", 1))
    channels, image = shape[axis], shape[axis + 1 :]
    filters = options.whole("num_output")
    groups = channels if depthwise else options.whole("group", 1)
    kernel = _sides(options, "kernel_size", len(image), None)
    strides = _sides(options, "stride", len(image), 1)
    pads = [2 * pad for pad in _sides(options, "pad", len(image), 0, least=0)]
    dilations = options.sides("dilation" if "dilation" in options else "hole", len(image), 1)
    sides = tuple(map(shapes.windows if kind == "conv" else shapes.spread, image, kernel, strides, pads, dilations))
    shapes.divided(filters, groups, "filters")
    wide, narrow = (channels, filters) if kind == "conv" else (filters, channels)
    bias = filters if options.flag("bias_term", True) else None
    weights = call.affine(shapes.filter_shape(wide, narrow, groups, kernel), bias)
    attrs: dict[str, Any] = {
        "groups": groups,
        # One image, unrolled so that the convolution is a matrix product.
        "columns": 0 if depthwise else wide * prod(kernel) * prod(sides if kind == "conv" else image),
        "pointwise": prod(kernel) * prod(strides) == 1 and not any(pads),
        "dilated": prod(dilations) > 1,
        "engine": options.choice("engine", "default", "caffe", "cudnn", "miopen"),
    }
    # Several bottoms go through the same filters, each to its own top.
    return call.emit_many(kind, [(*shape[:axis], filters, *sides)] * len(call.inputs), weights=weights, **attrs)


def _im2col(call: Call) -> Tensor:
    options = call.options.group("convolution_param")
    batch, channels, *image = shapes.at_least(call.shape, 3)
    kernel, strides = _sides(options, "kernel_size", len(image), None), _sides(options, "stride", len(image), 1)
    pads = [2 * pad for pad in _sides(options, "pad", len(image), 0, least=0)]
    sides = map(shapes.windows, image, kernel, strides, pads, options.sides("dilation", len(image), 1))
    return call.emit("copy", (batch, channels * prod(kernel), *sides))


def _pooled(side: int, kernel: int, stride: int, pad: int, ceil: bool, padded: bool) -> int:
    count = shapes.windows(side, kernel, stride, 2 * pad, ceil=ceil)
    # Caffe rounds up, then drops a last window that would start in the padding.
    return count - 1 if padded and (count - 1) * stride >= side + pad else count


def _pooling(call: Call) -> list[Tensor]:
    options = call.options.group("pooling_param")
    batch, channels, *image = shapes.at_least(call.shape, 3)
    if options.flag("global_pooling"):
        sides = [1] * len(image)
    else:
        ceil = options.choice("round_mode", "ceil", "floor") == "ceil" and options.flag("ceil_mode", True)
        ceil = ceil and not options.flag("torch_pooling")
        kernel, strides = _sides(options, "kernel_size", len(image), None), _sides(options, "stride", len(image), 1)
        pads = _sides(options, "pad", len(image), 0, least=0)
        sides = [_pooled(*axis, ceil, any(pads)) for axis in zip(image, kernel, strides, pads, strict=True)]
    kind = "avgpool" if options.text("pool", "max").lower() in ("ave", "1") else "maxpool"
    return call.emit_many(kind, [(batch, channels, *sides)] * _tops(call))


def _tops(call: Call) -> int:
    return max(1, len(call.options.items("top")))


def _inner_product(call: Call) -> Tensor:
    options = call.options.group("inner_product_param")
    axis, units = shapes.axis_of(call.shape, options.signed("axis", 1)), options.whole("num_output")
    weights = call.affine((units, prod(call.shape[axis:])), units if options.flag("bias_term", True) else None)
    return call.emit("linear", (*call.shape[:axis], units), weights=weights)


def _embed(call: Call) -> Tensor:
    options = call.options.group("embed_param")
    units = options.whole("num_output")
    weights = call.affine((options.whole("input_dim"), units), units if options.flag("bias_term", True) else None)
    return call.emit("embedding", (*call.shape, units), weights=weights)


def _recurrent(call: Call, lstm: bool) -> list[Tensor]:
    options = call.options.group("recurrent_param")
    steps, batch, *features = shapes.at_least(call.shape, 2)
    units = options.whole("num_output")
    gates = 4 * units if lstm else units
    weights = call.affine((gates, prod(features)), gates)
    hidden = (2 if lstm else 1) * options.flag("expose_hidden")
    if len(call.inputs) - hidden > 2:
        weights.append(call.weight(gates, prod(call.input(2).shape[1:])))
    weights.append(call.weight(gates, units))
    weights += [] if lstm else call.affine((units, units), units)
    # The layer unrolls into a net of its own, with this many blobs the size of the output.
    outputs = [(steps, batch, units), *[(1, batch, units)] * hidden]
    return call.emit_many("rnn", outputs, weights=weights, inner_blobs=19 if lstm else 8)


def _batch_norm(call: Call) -> Tensor:
    channels = call.shape[1] if len(call.shape) > 1 else 1
    weights = [call.weight(size, trainable=False) for size in (channels, channels, 1)]
    if call.options.group("batch_norm_param").flag("scale_bias"):
        weights += call.affine((channels,), channels)
    return call.emit("batchnorm", weights=weights)


def _fused_batch_norm(call: Call) -> Tensor:
    channels = shapes.at_least(call.shape, 2)[1]
    weights = call.affine((channels,), channels)
    # SegNet's layer has a `bn_mode` or a `scale_filler`, and keeps no statistics; PSPNet's keeps both.
    if not {"bn_mode", "scale_filler"} & call.options.group("bn_param").values.keys():
        weights += [call.weight(channels, trainable=False) for _ in range(2)]
    return call.emit("batchnorm", weights=weights)


def _scale(call: Call, group: str = "scale_param") -> Tensor:
    options = call.options.group(group)
    if len(call.inputs) > 1:
        shape, weights = call.input(1).shape, []
    else:
        count = options.whole("num_axes", 1, least=-1)
        shape = call.shape[shapes.axis_of(call.shape, options.signed("axis", 1)) :] if count else ()
        shape = shape if count < 0 else shape[:count]
        weights = [call.weight(*shape)]
    if options.flag("bias_term"):
        weights.append(call.weight(*shape))
    return call.emit(
        "mul" if group == "scale_param" else "add", weights=weights, copies_in_place=group == "scale_param"
    )


def _prelu(call: Call) -> Tensor:
    slopes = 1 if call.options.group("prelu_param").flag("channel_shared") else shapes.at_least(call.shape, 2)[1]
    return call.emit("activation", weights=[call.weight(slopes)], copies_in_place=True)


def _normalize(call: Call) -> Tensor:
    scales = 1 if call.options.group("norm_param").flag("channel_shared", True) else shapes.at_least(call.shape, 2)[1]
    return call.emit("norm", weights=[call.weight(scales)])


def _lrn(call: Call) -> Tensor:
    region = call.options.group("lrn_param").choice("norm_region", "across_channels", "within_channel")
    return call.emit("lrn", inner_blobs=3 if region == "within_channel" else 0)


def _eltwise(call: Call) -> Tensor:
    operation = call.options.group("eltwise_param").choice("operation", "sum", "prod", "max")
    return call.emit("add" if operation == "sum" else "mul", shapes.alike(call.shapes), indices=operation == "max")


def _concat(call: Call) -> Tensor:
    options = call.options.group("concat_param")
    axis = options.signed("concat_dim", options.signed("axis", 1))
    return call.emit("copy" if len(call.inputs) > 1 else "view", shapes.concatenated(call.shapes, axis))


def _slice(call: Call) -> list[Tensor]:
    options = call.options.group("slice_param")
    axis = shapes.axis_of(call.shape, options.signed("slice_dim", options.signed("axis", 1)))
    side, tops = call.shape[axis], _tops(call)
    if points := options.wholes("slice_point"):
        sides = [end - start for start, end in pairwise((0, *points, side))]
    else:
        sides = [shapes.divided(side, tops, "channels")] * tops
    return call.emit_many("copy" if tops > 1 else "view", [shapes.with_side(call.shape, axis, each) for each in sides])


def _flatten(call: Call) -> Tensor:
    options = call.options.group("flatten_param")
    return call.emit("view", shapes.flattened(call.shape, options.signed("axis", 1), options.signed("end_axis", -1)))


def _reshape(call: Call) -> Tensor:
    options, shape = call.options.group("reshape_param"), call.shape
    start = shapes.axis_of((*shape, 1), options.signed("axis", 0))
    count = options.whole("num_axes", -1, least=-1)
    sides = options.group("shape").wholes("dim", least=-1)
    middle = [side or shape[shapes.axis_of(shape, axis)] for axis, side in enumerate(sides, start)]
    rest = () if count < 0 else shape[start + count :]
    return call.emit("view", shapes.reshaped(shape, (*shape[:start], *middle, *rest)))


def _crop(call: Call) -> Tensor:
    options, like = call.options.group("crop_param"), shapes.with_rank(call.input(1).shape, len(call.shape))
    axis = shapes.axis_of(call.shape, options.signed("axis", 2))
    offsets = options.sides("offset", len(like) - axis, 0, least=0)
    if any(offset + want > side for offset, want, side in zip(offsets, like[axis:], call.shape[axis:], strict=True)):
        raise LayerError(f"cannot crop {shapes.show(like)} out of {shapes.show(call.shape)} at offset {offsets[0]}")
    return call.emit("copy", (*call.shape[:axis], *like[axis:]))


def _tile(call: Call) -> Tensor:
    options = call.options.group("tile_param")
    axis = shapes.axis_of(call.shape, options.signed("axis", 1))
    return call.emit("copy", shapes.with_side(call.shape, axis, call.shape[axis] * options.whole("tiles")))


def _reduction(call: Call) -> Tensor:
    axis = shapes.axis_of(call.shape, call.options.group("reduction_param").signed("axis", 0))
    return call.emit("copy", call.shape[:axis])


def _argmax(call: Call) -> Tensor:
    options = call.options.group("argmax_param")
    top = options.whole("top_k", 1)
    if "axis" in options:
        return call.emit("metric", shapes.with_side(call.shape, options.signed("axis"), top))
    batch, *rest = shapes.at_least(call.shape, 1)
    return call.emit("metric", (batch, 1 + options.flag("out_max_val"), top, *[1] * (len(rest) - 2)))


def _spp(call: Call) -> Tensor:
    batch, channels, _, _ = shapes.with_rank(call.shape, 4)
    height = min(call.options.group("spp_param").whole("pyramid_height"), shapes.MOST_AXES)
    return call.emit("maxpool", (batch, channels * (4**height - 1) // 3) if height > 1 else (batch, channels, 1, 1))


def _parameter(call: Call) -> Tensor:
    shape = call.options.group("parameter_param").group("shape").wholes("dim")
    return call.emit("view", shape, weights=[call.weight(*shape)])


def _permute(call: Call) -> Tensor:
    order = call.options.group("permute_param").wholes("order")
    rest = [axis for axis in range(len(call.shape)) if axis not in order]
    return call.emit("copy", shapes.permuted(call.shape, (*order, *rest)))


def _prior_box(call: Call) -> Tensor:
    options = call.options.group("prior_box_param")
    ratios = {1.0}
    for item in options.items("aspect_ratio"):
        ratio = Options({"aspect_ratio": item}).number("aspect_ratio")
        ratios |= {round(ratio, 5), round(1 / ratio, 5)} if ratio and options.flag("flip", True) else {round(ratio, 5)}
    priors = len(ratios) * len(options.items("min_size")) + len(options.items("max_size"))
    return call.emit("metric", (1, 2, 4 * priors * prod(call.shape[2:])))


def _roi_pooling(call: Call) -> Tensor:
    options, channels = call.options.group("roi_pooling_param"), shapes.with_rank(call.shape, 4)[1]
    regions = shapes.at_least(call.input(1).shape, 1)[0]
    return call.emit("maxpool", (regions, channels, options.whole("pooled_h"), options.whole("pooled_w")))


def _interp(call: Call) -> Tensor:
    options, (batch, channels, *image) = call.options.group("interp_param"), shapes.with_rank(call.shape, 4)
    if len(call.inputs) > 1:
        return call.emit("copy", (batch, channels, *call.input(1).shape[2:]))
    if "height" in options and "shrink_factor" not in options and "zoom_factor" not in options:
        return call.emit("copy", (batch, channels, options.whole("height"), options.whole("width")))
    padding = options.signed("pad_beg", 0) + options.signed("pad_end", 0)
    shrink, zoom = options.whole("shrink_factor", 1), options.whole("zoom_factor", 1)
    return call.emit("copy", (batch, channels, *((side + padding - 1) // shrink * zoom + 1 for side in image)))


def _upsample(call: Call) -> Tensor:
    options, (batch, channels, *image) = call.options.group("upsample_param"), shapes.with_rank(call.shape, 4)
    sides = []
    for side, axis in zip(image, "hw", strict=True):
        scaled = side * options.whole(f"scale_{axis}", options.whole("scale", 2)) - options.flag(f"pad_out_{axis}")
        sides.append(options.whole(f"upsample_{axis}", scaled))
    return call.emit("copy", (batch, channels, *sides))


def _loss(call: Call) -> list[Tensor]:
    return call.emit_many("loss", [(), call.shape][: _tops(call)])


def _accuracy(call: Call) -> list[Tensor]:
    return call.emit_many("metric", [(), call.shape[1:2]][: _tops(call)], borrows_diff=True)


_ELEMENT_WISE = "AbsVal BNLL Clip ELU Exp Log Power ReLU ReLU6 Sigmoid TanH Threshold HardSigmoid HardSwish Mish"
_LOSSES = (
    "SoftmaxWithLoss SOFTMAX_LOSS EuclideanLoss HingeLoss InfogainLoss MultinomialLogisticLoss ContrastiveLoss "
    "SigmoidCrossEntropyLoss SmoothL1Loss MultiBoxLoss FocalLoss"
)
RULES: dict[str, Rule] = {
    **dict.fromkeys(_ELEMENT_WISE.split(), keeps_shape("activation")),
    **dict.fromkeys(_LOSSES.split(), _loss),
    "Convolution": _convolution,
    "Deconvolution": lambda call: _convolution(call, "deconv"),
    "DepthwiseConvolution": lambda call: _convolution(call, depthwise=True),
    "ConvolutionDepthwise": lambda call: _convolution(call, depthwise=True),
    "Im2col": _im2col,
    "Pooling": _pooling,
    "InnerProduct": _inner_product,
    "Embed": _embed,
    "LSTM": lambda call: _recurrent(call, lstm=True),
    "RNN": lambda call: _recurrent(call, lstm=False),
    "BatchNorm": _batch_norm,
    "BN": _fused_batch_norm,
    "Scale": _scale,
    "Bias": lambda call: _scale(call, "bias_param"),
    "PReLU": _prelu,
    "Swish": keeps_shape("activation", inner_blobs=1),
    "MVN": keeps_shape("norm"),
    "Normalize": _normalize,
    "LRN": _lrn,
    "Dropout": keeps_shape("dropout"),
    "Softmax": keeps_shape("softmax"),
    "Eltwise": _eltwise,
    "Axpy": lambda call: call.emit("mul", call.input(1).shape),
    "Concat": _concat,
    "Slice": _slice,
    "Split": lambda call: call.emit_many("view", [call.shape] * _tops(call)),
    "Flatten": _flatten,
    "Reshape": _reshape,
    "Crop": _crop,
    "Tile": _tile,
    "Reduction": _reduction,
    "ArgMax": _argmax,
    "SPP": _spp,
    "Parameter": _parameter,
    "BatchReindex": lambda call: call.emit("copy", (*call.input(1).shape[:1], *call.shape[1:])),
    "Filter": lambda call: call.emit_many("copy", call.shapes[:-1]),
    "Permute": _permute,
    "ShuffleChannel": keeps_shape("copy"),
    "PriorBox": _prior_box,
    "DetectionOutput": lambda call: call.emit("metric", (1, 1, 1, 7)),
    "DetectionEvaluate": lambda call: call.emit("metric", (1, 1, 1, 5)),
    "ROIPooling": _roi_pooling,
    "Interp": _interp,
    "Upsample": _upsample,
    "Accuracy": _accuracy,
    "Silence": lambda call: call.emit_many("metric", []),
    "HDF5Output": lambda call: call.emit_many("metric", []),
}
