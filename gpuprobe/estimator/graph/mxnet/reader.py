"""MXNet's symbol JSON, from a Module's checkpoint or Gluon's export."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

import msgspec

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.json_file import JsonFile
from gpuprobe.estimator.graph.model import LARGEST_TEXT, Model, Net, batch_of, unknown_layer
from gpuprobe.estimator.graph.mxnet.layers import ITEMSIZES, RULES, MxnetCall, Variable
from gpuprobe.estimator.graph.network import Tensor
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError
from gpuprobe.job.spec import Job
from gpuprobe.text import read_text

_PARAMETER_NAME = re.compile(r"(weight|bias|gamma|beta|mean|var|alpha|scale|parameters|const)\d*$")
_CASTS = ("Cast", "cast", "amp_cast")


class _Node(msgspec.Struct):
    op: str
    name: str
    inputs: list[list[int]] = []
    # The one table of options, as successive releases have named it.
    param: dict[str, Any] = {}
    attr: dict[str, Any] = {}
    attrs: dict[str, Any] = {}

    def options(self) -> Options:
        return Options({key: _items(value) for key, value in (self.param | self.attr | self.attrs).items()})


class _Symbol(msgspec.Struct):
    nodes: list[_Node]
    heads: list[list[int]]


def _items(value: Any) -> Any:
    """Options are Python's `str` of their values."""
    if not isinstance(value, str):
        return value
    if not value.startswith(("(", "[")):
        return None if value == "None" else value
    return [None if item == "None" else item for item in re.findall(r"[^\s,()\[\]]+", value)]


def read(job: Job, path: Path, training: bool) -> Model:
    file = JsonFile(read_text(path, LARGEST_TEXT), path)
    try:
        symbol = msgspec.convert(file.document, _Symbol, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"is not an MXNet symbol: {error}", file=path) from None
    net = Net()
    made: list[list[Tensor] | Variable] = []
    batch = None
    packed = _packed_weights(symbol.nodes)
    for index, node in enumerate(symbol.nodes):
        try:
            if index in packed:
                made.append(Variable(node.name, None, is_parameter=True))
            elif node.op != "null":
                sources = [_entry(made, entry) for entry in node.inputs]
                if node.op in _CASTS and sources and isinstance(sources[0], Variable):
                    # The operator that reads the cast works out the variable's shape.
                    made.append(sources[0])
                    continue
                call = MxnetCall(net, node.name, node.op, sources, node.options())
                made.append(call.finish((RULES.get(node.op) or unknown_layer(job, node.op, RULES))(call)))
            elif batch is None and not _PARAMETER_NAME.search(node.name):
                made.append([_data(job, net, node.options())])
                batch = net.inputs[0].shape[0]
            else:
                made.append(_variable(net, node, batch))
        except LayerError as error:
            raise file.error(node.name, error) from None
    try:
        heads = [_entry(made, entry) for entry in symbol.heads]
    except LayerError as error:
        raise InputError(f"heads: {error}", file=path) from None
    if batch is None or not net.ops:
        raise InputError("has no input, or no operator", file=path)
    outputs = tuple(head for head in heads if isinstance(head, Tensor))
    return Model(graph=net.graph(), rows=net.rows, batch_size=batch, outputs=outputs)


def _packed_weights(nodes: list[_Node]) -> set[int]:
    """The nodes with which Gluon flattens and joins an RNN's weights. The RNN operator counts those as one."""
    joins = {index: node for index, node in enumerate(nodes) if node.op == "_rnn_param_concat"}
    return {*joins, *(entry[0] for node in joins.values() for entry in node.inputs if entry)}


def _entry(made: list[list[Tensor] | Variable], entry: list[int]) -> Tensor | Variable:
    node, output, *_ = *entry, -1, -1
    if not 0 <= node < len(made):
        raise LayerError(f"reads node {node}, which does not come before it: a cycle, or a damaged file")
    if isinstance(source := made[node], Variable):
        return source
    if not 0 <= output < len(source):
        raise LayerError(f"reads output {output} of node {node}, which has {len(source)}")
    return source[output]


def _data(job: Job, net: Net, options: Options) -> Tensor:
    # A side of 0 or -1 is unknown.
    batch, *sample = options.wholes("__shape__") or (0,)
    if not job.input_shape and (not sample or min(sample) < 1):
        raise job.error("input_shape", "is needed, since an MXNet symbol does not hold it; write it like [3, 224, 224]")
    shape = (batch_of(job, max(batch, 0)), *(job.input_shape or sample))
    return net.input(shape, ITEMSIZES.get(options.text("__dtype__", ""), 4))


def _variable(net: Net, node: _Node, batch: int | None) -> list[Tensor] | Variable:
    options = node.options()
    shape = options.wholes("__shape__")
    is_parameter = bool(_PARAMETER_NAME.search(node.name)) or "__lr_mult__" in options
    if shape and shape[0] < 1 and not is_parameter:
        shape = (batch or 0, *shape[1:])
    known = bool(shape) and min(shape) > 0
    if known and not is_parameter:
        return [net.input(shape)]
    return Variable(node.name, shape if known else None, is_parameter)
