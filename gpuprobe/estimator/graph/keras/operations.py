"""Plain operations in a functional model: Keras 3's `keras.ops`, and the TensorFlow calls that Keras 2 wraps."""

from __future__ import annotations

from functools import partial
from itertools import pairwise
from typing import Any

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.keras.call import ITEMSIZES, KerasCall, KerasRule
from gpuprobe.estimator.graph.model import keeps_shape
from gpuprobe.estimator.graph.network import Shape, Tensor
from gpuprobe.estimator.graph.options import Options, items_of, whole_number
from gpuprobe.estimator.graph.shapes import LayerError
from gpuprobe.text import fold

_MOST_PIECES = 10_000


def operation_name(label: str, options: Options, module: str) -> str | None:
    """The operation's key in RULES, or None for a layer."""
    if label in ("TFOpLambda", "SlicingOpLambda"):
        return fold(options.text("function").rpartition(".")[2])
    if label == "TensorFlowOpLayer":
        return fold(options.group("node_def").text("op"))
    return fold(label) if ".ops" in module else None


def _settings(call: KerasCall) -> Options:
    """Keras 3 keeps an operation's settings in its config, and Keras 2 among its arguments."""
    return Options({**call.options.values, **call.arguments.named})


def _shape_of(value: Any) -> Shape:
    if isinstance(value, Tensor):
        return value.shape
    if isinstance(value, dict) and value.get("class_name") in ("__tensor__", "__numpy__"):
        value = Options(value).group("config").values.get("value")
    return (len(value), *_shape_of(value[0])) if isinstance(value, list) and value else ()


def _element_wise(kind: str, call: KerasCall) -> Tensor:
    operands = [*call.arguments.positional, *(call.arguments.named.get(name) for name in ("x", "y", "x1", "x2"))]
    # A product with a constant needs nothing kept for its gradient.
    kind = "add" if kind == "mul" and len(call.inputs) == 1 else kind
    return call.emit(kind, shapes.broadcast([*call.shapes, *map(_shape_of, operands)]))


def _reduce(kind: str, call: KerasCall) -> Tensor:
    settings = _settings(call)
    return call.emit(kind, shapes.reduced(call.shape, settings.wholes("axis") or None, settings.flag("keepdims")))


def _reshape(call: KerasCall) -> Tensor:
    settings = _settings(call)
    target = settings.items("newshape") or settings.items("shape")
    if any(isinstance(side, Tensor) for side in target):
        raise LayerError("reshapes to a size that is only known when the model runs")
    sides = [-1 if side is None else whole_number(side, "shape") for side in target]
    return call.emit("view", shapes.reshaped(call.shape, sides))


def _transpose(call: KerasCall) -> Tensor:
    order = _settings(call).wholes("axes") or _settings(call).wholes("perm") or range(len(call.shape))[::-1]
    return call.emit("copy", shapes.permuted(call.shape, order))


def _swap_axes(call: KerasCall) -> Tensor:
    order = list(range(len(call.shape)))
    first, second = (shapes.axis_of(call.shape, _settings(call).signed(key)) for key in ("axis1", "axis2"))
    order[first], order[second] = second, first
    return call.emit("copy", shapes.permuted(call.shape, order))


def _expand_dims(call: KerasCall) -> Tensor:
    shape = call.shape
    for axis in _settings(call).wholes("axis"):
        shape = shapes.inserted(shape, axis)
    return call.emit("view", shape)


def _stack(call: KerasCall) -> Tensor:
    shape = shapes.inserted(shapes.alike(call.shapes), _settings(call).signed("axis", 0), len(call.inputs))
    return call.emit("copy", shape)


def _split(call: KerasCall) -> list[Tensor]:
    settings = _settings(call)
    axis = shapes.axis_of(call.shape, settings.signed("axis", 0))
    side, key = call.shape[axis], "indices_or_sections" if "indices_or_sections" in settings else "num_or_size_splits"
    if isinstance(settings.values.get(key), int):
        pieces = settings.whole(key)
        sides = [shapes.divided(side, pieces, "elements")] * min(pieces, _MOST_PIECES)
    elif key == "indices_or_sections":
        sides = [end - start for start, end in pairwise((0, *settings.wholes(key), side))]
    else:
        sides = [side - sum(settings.wholes(key)) - 1 if each == -1 else each for each in settings.wholes(key)]
    return call.emit_many("copy", [shapes.with_side(call.shape, axis, each) for each in sides or [side]])


def _matmul(call: KerasCall) -> Tensor:
    left, right = _shape_of(call.argument(0, "a", "x1")), _shape_of(call.argument(1, "b", "x2"))
    left, right = (
        shapes.transposed(shape) if _settings(call).flag(key) else shape
        for shape, key in ((left, "transpose_a"), (right, "transpose_b"))
    )
    return call.emit("matmul", shapes.multiplied(left, right))


def _get_item(call: KerasCall) -> Tensor:
    index = call.argument(1, "key", "slice_spec")
    items = [None] if index is None else items_of(index)
    rest, sides = list(call.shape), []
    for position, item in enumerate(items):
        if item is None:
            sides.append(1)
        elif isinstance(item, dict) and item.get("class_name") == "__ellipsis__":
            skipped = len(rest) - sum(later is not None for later in items[position + 1 :])
            sides, rest = sides + rest[:skipped], rest[skipped:]
        elif not rest or not isinstance(item, dict | int):
            raise LayerError("takes an index that is not a number or a slice of its input")
        elif isinstance(item, dict):
            bounds = Options(item.get("config", item))
            start, stop, step = (bounds.signed(key) if key in bounds else None for key in ("start", "stop", "step"))
            sides.append(shapes.sliced(rest.pop(0), start, stop, step))
        else:
            rest.pop(0)
    return call.emit("copy", (*sides, *rest))


def _pad(call: KerasCall) -> Tensor:
    pairs = _settings(call).items("pad_width") or _settings(call).items("paddings")
    pairs = pairs * len(call.shape) if len(pairs) == 1 else pairs
    margins = [sum(Options({"padding": pair}).sides("padding", 2, least=0)) for pair in pairs]
    return call.emit("copy", map(sum, zip(shapes.with_rank(call.shape, len(margins)), margins, strict=True)))


def _resize(call: KerasCall) -> Tensor:
    return call.emit("copy", call.with_image(call.image(2)[0], _settings(call).sides("size", 2)))


def _cast(call: KerasCall) -> Tensor:
    dtype = str(_settings(call).one("dtype", "float32"))
    call.itemsize = ITEMSIZES.get(dtype, 4)
    return call.emit("copy" if "float" in dtype else "metric")


def _each(names: str, rule: KerasRule) -> dict[str, KerasRule]:
    return dict.fromkeys(names.split(), rule)


RULES: dict[str, KerasRule] = {
    **_each("add addv2 biasadd subtract sub negative neg", partial(_element_wise, "add")),
    **_each("multiply mul divide truedivide truediv realdiv", partial(_element_wise, "mul")),
    **_each("maximum minimum power pow where squareddifference", partial(_element_wise, "activation")),
    **_each(
        "equal notequal eq ne less greater lessequal greaterequal logicaland logicalor logicalnot",
        partial(_element_wise, "metric"),
    ),
    **_each("relu relu6 leakyrelu elu selu sigmoid tanh exp sqrt rsqrt", keeps_shape("saturating")),
    **_each(
        "gelu silu swish hardsigmoid hardsilu hardswish softplus softsign abs absolute square log sin cos erf clip "
        "clipbyvalue normalize l2normalize",
        keeps_shape("activation"),
    ),
    **_each("softmax logsoftmax", keeps_shape("softmax")),
    **_each("stopgradient zeroslike oneslike", keeps_shape("metric")),
    **_each("identity converttotensor", keeps_shape("view")),
    **_each("flip roll cumsum copy", keeps_shape("copy")),
    **_each("mean sum reducemean reducesum", partial(_reduce, "copy")),
    **_each("max min amax amin prod std var reducemax reducemin reduceprod reducestd", partial(_reduce, "maxpool")),
    **_each("any all reduceany reduceall", partial(_reduce, "metric")),
    **_each(
        "concatenate concat",
        lambda call: call.emit("copy", shapes.concatenated(call.shapes, _settings(call).signed("axis", 0))),
    ),
    "squeeze": lambda call: call.emit("view", shapes.squeezed(call.shape, _settings(call).wholes("axis"))),
    "reshape": _reshape,
    "transpose": _transpose,
    "swapaxes": _swap_axes,
    "expanddims": _expand_dims,
    "stack": _stack,
    "split": _split,
    "matmul": _matmul,
    "getitem": _get_item,
    "pad": _pad,
    "resize": _resize,
    "cast": _cast,
}
