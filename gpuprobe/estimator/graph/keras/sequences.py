"""Keras's recurrent and attention layers."""

from __future__ import annotations

from functools import partial
from math import prod

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.keras.call import KerasCall, KerasRule
from gpuprobe.estimator.graph.keras.layers import bias, slide
from gpuprobe.estimator.graph.network import Shape, Tensor, Weight
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError

# Cell -> its gates and its states.
_CELLS = {"SimpleRNN": (1, 1), "GRU": (3, 1), "LSTM": (4, 2)}


def _cells(label: str, options: Options) -> list[tuple[str, Options]]:
    if label not in ("RNN", "StackedRNNCells"):
        return [(label.removesuffix("Cell"), options)]
    inner = options.groups("cell" if label == "RNN" else "cells")
    return [each for cell in inner for each in _cells(cell.text("class_name"), cell.group("config"))]


def _results(call: KerasCall, sequence: Tensor, states: list[Shape]) -> list[Tensor]:
    last = (sequence.shape[0], *sequence.shape[2:])
    first = sequence if call.options.flag("return_sequences") else call.emit("copy", last, [sequence])
    return [first, *(call.emit("copy", shape, [sequence]) for shape in states if call.options.flag("return_state"))]


def _recurrent(call: KerasCall) -> list[Tensor]:
    batch, steps, _ = shapes.with_rank(call.shape, 3)
    sources = call.inputs
    states: list[Shape] = []
    for label, cell in _cells(call.label, call.options):
        if (name := label.removeprefix("CuDNN")) not in _CELLS:
            raise LayerError(f"its cell '{label[:60]}' is of an unknown type")
        (gates, count), units = _CELLS[name], cell.whole("units")
        biases = cell.flag("use_bias", True) * (2 if name != label or cell.flag("reset_after") else 1)
        weights = [call.weight(sources[0].shape[-1], gates * units)]
        weights += call.affine((units, gates * units), biases * gates * units)
        # Every step keeps its gates and its states for the backward pass.
        each = batch * steps * units
        attrs = {"gates": gates * each, "saved": (gates + count) * each}
        sources = [call.emit("rnn", (batch, steps, units), sources, weights, **attrs)]
        states += [(batch, units)] * count
    return _results(call, sources[0], states)


def _conv_lstm(axes: int, call: KerasCall) -> list[Tensor]:
    batch, steps, *frame = shapes.with_rank(call.shape, axes + 3)
    channels = frame.pop(0 if call.channels_first else -1)
    filters, kernel = call.options.whole("filters"), call.options.sides("kernel_size", axes)
    state = call.with_image(filters, slide(call, tuple(frame), kernel, call.options.sides("strides", axes, 1)))
    weights = [call.weight(4 * filters, channels, *kernel)]
    weights += call.affine((4 * filters, filters, *kernel), bias(call, 4 * filters))
    # No fused kernel serves it: each step keeps its gates, its states, and the products between them.
    sequence = call.emit("rnn", (batch, steps, *state[1:]), weights=weights, saved=8 * steps * prod(state))
    return _results(call, sequence, [state, state])


def _bidirectional(call: KerasCall) -> list[Tensor]:
    layer = call.options.group("layer")
    forward = call.wrap("forward", layer, call.inputs)
    other = call.options.group("backward_layer") if "backward_layer" in call.options else layer
    backward = call.wrap("backward", other, call.inputs)
    ends, mode = [forward[0], backward[0]], call.options.values.get("merge_mode", "concat")
    if mode == "concat":
        ends = [call.emit("copy", shapes.concatenated([end.shape for end in ends], -1), ends)]
    elif mode is not None:
        ends = [call.emit("mul" if mode == "mul" else "add", None, ends)]
    return [*ends, *forward[1:], *backward[1:]]


def _attend(call: KerasCall, scores: Tensor, value: Tensor, shape: Shape) -> tuple[Tensor, Tensor]:
    """The weighted values, and the weights."""
    weights = shares = call.emit("softmax", None, [scores])
    if call.options.number("dropout", 0) > 0:
        shares = call.emit("dropout", None, [weights])
    return call.emit("matmul", shape, [shares, value]), weights


def _with_scores(call: KerasCall, output: Tensor, scores: Tensor) -> list[Tensor]:
    return [output, scores] if call.arguments.named.get("return_attention_scores") else [output]


def _project(call: KerasCall, source: Tensor, axes: int, sides: Shape) -> Tensor:
    """A dense layer from the last `axes` of the source to `sides`."""
    weights = call.affine((*source.shape[-axes:], *sides), bias(call, prod(sides)))
    return call.emit("linear", (*source.shape[:-axes], *sides), [source], weights)


def _multi_head(call: KerasCall) -> list[Tensor]:
    options = call.options
    query, value = call.argument(0, "query"), call.argument(1, "value")
    key = call.argument(2, "key") or value
    if not all(isinstance(each, Tensor) for each in (query, key, value)):
        raise LayerError("needs a query and a value")
    rank = len(shapes.at_least(query.shape, 3))
    if "head_dim" in options:
        heads, shared_heads = options.whole("num_query_heads"), options.whole("num_key_value_heads")
        key_size = value_size = options.whole("head_dim")
    else:
        heads = shared_heads = options.whole("num_heads")
        key_size = options.whole("key_dim")
        value_size = options.whole("value_dim", key_size)
    attended = {shapes.axis_of(query.shape, axis) for axis in options.wholes("attention_axes")} or range(1, rank - 1)
    places = [shapes.with_rank(key.shape, rank)[axis] for axis in sorted(attended)]
    outer = [side for axis, side in enumerate(query.shape[:-1]) if axis not in attended]
    queries = _project(call, query, 1, (heads, key_size))
    keys = _project(call, key, 1, (shared_heads, key_size))
    values = _project(call, value, 1, (shared_heads, value_size))
    shape = (*outer, heads, *(query.shape[axis] for axis in sorted(attended)), *places)
    scores = call.emit("matmul", shape, [queries, keys])
    mixed, shares = _attend(call, scores, values, (*query.shape[:-1], heads, value_size))
    if options.flag("use_gate"):
        mixed = call.emit("mul", None, [mixed, _project(call, query, 1, (heads, value_size))])
    return _with_scores(call, _project(call, mixed, 2, options.wholes("output_shape", 1) or query.shape[-1:]), shares)


def _attention(call: KerasCall) -> list[Tensor]:
    query, value = call.input(), call.input(1)
    key = call.inputs[2] if len(call.inputs) > 2 else value
    shape = (*shapes.at_least(query.shape, 2)[:-1], shapes.at_least(key.shape, 2)[-2])
    additive = call.label == "AdditiveAttention"
    summed = additive or call.options.text("score_mode", "dot") == "concat"
    weights: list[Weight] = (
        [call.weight(*query.shape[-1:] * additive)] if call.options.flag("use_scale", additive) else []
    )
    weights += [call.weight()] if summed and not additive else []
    sources = [call.emit("saturating", (*shape, query.shape[-1]), [query, key])] if summed else [query, key]
    scores = call.emit("matmul", shape, sources, weights)
    return _with_scores(call, *_attend(call, scores, value, (*query.shape[:-1], *value.shape[-1:])))


RULES: dict[str, KerasRule] = {
    **dict.fromkeys(("RNN", "SimpleRNN", "GRU", "LSTM", "CuDNNGRU", "CuDNNLSTM"), _recurrent),
    **{f"ConvLSTM{axes}D": partial(_conv_lstm, axes) for axes in (1, 2, 3)},
    **dict.fromkeys(("MultiHeadAttention", "GroupedQueryAttention", "GroupQueryAttention"), _multi_head),
    **dict.fromkeys(("Attention", "AdditiveAttention"), _attention),
    "Bidirectional": _bidirectional,
}
