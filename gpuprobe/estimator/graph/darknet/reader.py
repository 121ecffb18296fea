"""Darknet's cfg files."""

from __future__ import annotations

import re
from pathlib import Path

from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.darknet.layers import RULES, DarknetCall
from gpuprobe.estimator.graph.model import LARGEST_TEXT, Model, Net, about, unknown_layer
from gpuprobe.estimator.graph.network import Shape, Tensor
from gpuprobe.estimator.graph.options import Options, brief
from gpuprobe.estimator.graph.shapes import LayerError, show
from gpuprobe.job.spec import Job
from gpuprobe.text import read_text

_ORIGINAL_ONLY = {"deconvolutional", "deconv", "l2norm", "logistic", "iseg"}
# With random=1 the fork trains at up to 1.4 times the side, and one step more. The original goes up to 608.
_RANDOM_FACTOR = 1.4
_ORIGINAL_RANDOM_SIDE = 608
_NOISE = re.compile(r"[#;].*|[\s\ufeff\u200b\x1a]+")


class _Section(Struct):
    type: str
    line: int
    values: dict[str, list[str]]


def read(job: Job, path: Path, training: bool) -> Model:
    head, *layers = _sections(path)
    # The OpenCL ports descend from the original.
    only_original = any(layer.type in _ORIGINAL_ONLY or "output_filters" in layer.values for layer in layers)
    original = job.framework == "darknet-original" or job.runtime == "opencl" or only_original
    options = Options(head.values)
    try:
        batch, steps = job.batch_size or _batch(options), options.whole("time_steps", 1)
        shape = (batch * steps, *_sample(job, options))
        adam, lean = options.signed("adam", 0), options.whole("optimized_memory", 0, least=0)
        enlarged = _enlarged(shape, options, Options(layers[-1].values), original) if training else shape
        net = _build(job, path, layers, shape, original)
        largest = net if enlarged == shape else _build(job, path, layers, enlarged, original)
    except LayerError as error:
        raise InputError(f"[{head.type}]: {error}", file=path, line=head.line) from None
    model = Model(
        graph=net.graph(),
        rows=net.rows,
        batch_size=batch,
        optimizer="adam" if adam else "sgd-momentum",
        enlarged=largest.graph(),
        settings={"original": original, "time_steps": steps},
    )
    if enlarged != shape:
        model.assumptions.append(f"random resizing trains at up to {show(enlarged[2:])}, so memory is sized for that")
    if lean and training and not original:
        model.assumptions.append(f"the saving of optimized_memory={lean} is not counted")
    return model


def _sections(path: Path) -> list[_Section]:
    sections: list[_Section] = []
    for number, written in enumerate(read_text(path, LARGEST_TEXT).split("\n"), 1):
        # Darknet drops every space in a line.
        line = _NOISE.sub("", written).lower()
        key, equals, value = line.partition("=")
        if line.startswith("[") and line.endswith("]"):
            sections.append(_Section(line[1:-1], number, {}))
        elif equals and sections:
            # Of a repeated key Darknet takes the first.
            sections[-1].values.setdefault(key, [item for item in value.strip("\"'").split(",") if item])
        elif line:
            wanted = "a [section] or key=value; the file may be cut short" if sections else "the [net] section"
            raise InputError(f"found {brief(written.strip())}, not {wanted}", file=path, line=number)
    if not sections or sections[0].type not in ("net", "network"):
        raise InputError("does not start with a [net] section", file=path, line=sections[0].line if sections else None)
    if len(sections) == 1:
        raise InputError("has no layers; the file may be cut short", file=path)
    return sections


def _batch(net: Options) -> int:
    return max(1, net.whole("batch", 1) // net.whole("subdivisions", 1))


def _sample(job: Job, net: Options) -> Shape:
    if job.input_shape:
        if len(job.input_shape) not in (1, 3):
            raise job.error("input_shape", "Darknet takes [channels, height, width], or the one number of `inputs`")
        return job.input_shape
    if "inputs" in net and "height" not in net:
        return (net.whole("inputs"),)
    return net.whole("channels"), net.whole("height"), net.whole("width")


def _enlarged(shape: Shape, net: Options, last: Options, original: bool) -> Shape:
    # Only the last layer's setting counts.
    if not (random := last.number("random", 0)) or len(shape) != 4:
        return shape
    if original:
        return (*shape[:2], *(max(side, _ORIGINAL_RANDOM_SIDE) for side in shape[2:]))
    factor, step = _RANDOM_FACTOR if random == 1 else random, net.whole("resize_step", 32)
    return (*shape[:2], *(max(side, int(factor * side / step + 1.5) * step) for side in shape[2:]))


def _build(job: Job, path: Path, layers: list[_Section], shape: Shape, original: bool) -> Net:
    net = Net()
    outputs: list[Tensor] = []
    source, sections = net.input(shape), [Options(layer.values) for layer in layers]
    stops = [index for index, layer in enumerate(layers) if layer.values.get("stopbackward") == ["1"]]
    for index, layer in enumerate(layers):
        call = DarknetCall(net, str(index), layer.type, [source], sections[index])
        call.index, call.earlier, call.sections, call.original = index, outputs, sections, original
        call.trainable = not stops or index >= stops[-1]
        first = len(net.ops)
        try:
            [source] = call.finish((RULES.get(layer.type) or unknown_layer(job, layer.type, RULES))(call))
        except LayerError as error:
            raise InputError(about(f"{index} [{layer.type}]", error), file=path, line=layer.line) from None
        for op in net.ops[first:]:
            op.attrs["frozen"] = not call.trainable
        outputs.append(source)
    return net
