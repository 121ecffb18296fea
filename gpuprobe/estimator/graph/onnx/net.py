"""Walks an ONNX graph node by node. The onnx package infers each shape, given the small values known so far."""

from __future__ import annotations

import warnings
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from msgspec import Struct
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.model import Net, Row, about, unknown_layer
from gpuprobe.estimator.graph.network import Op, Shape, Tensor, Weight
from gpuprobe.estimator.graph.onnx.operators import BOUNDED, CONTRIBUTED, FOLDED, FUSED, KINDS, NOT_PARAMETERS
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError, checked, reshaped, show
from gpuprobe.job.spec import Job
from gpuprobe.text import printable

# Values are followed up to this many elements: enough for any shape, and never a layer's data.
_SMALL = 64
_PACKED = ("INT4", "UINT4", "FLOAT4E2M1")
_QUANTIZED = (TensorProto.INT8, TensorProto.UINT8, TensorProto.INT32)
# What the onnx package raises on a malformed node.
_REFUSALS = (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError, TypeError, RuntimeError)

Typed = tuple[int, Shape]


class _Value(Struct):
    type: int
    shape: Shape
    # A weight or an activation. A small constant is neither.
    held: Tensor | Weight | None = None
    known: Any = None


def _type_name(number: int) -> str:
    if not number or number not in TensorProto.DataType.values():
        raise LayerError("has a value that is not a tensor of a known type")
    return str(TensorProto.DataType.Name(number))


def _storage(number: int, shape: Shape) -> tuple[Shape, int, bool]:
    """The shape, the bytes of an element, and whether it is floating-point."""
    name = _type_name(number)
    itemsize = helper.tensor_dtype_to_np_dtype(number).itemsize
    checked(side or 1 for side in shape)
    return shape, itemsize, name in ("FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16")


class OnnxNet(Net):
    def __init__(self, job: Job, model: ModelProto, path: Path, dimensions: dict[str, int]) -> None:
        super().__init__()
        self.job = job
        self.path = path
        self.dimensions = dimensions
        self.assumptions: list[str] = []
        self.left_out: list[str] = []
        self._opsets = {"" if each.domain == "ai.onnx" else each.domain: each.version for each in model.opset_import}
        self._values: dict[str, _Value] = {}
        self._declared: dict[str, ValueInfoProto] = {}
        # The sizes that the file states no longer hold once the job changes one that it fixes.
        self._resized = False
        self._listed: set[Weight] = set()

    def feed(self, value: ValueInfoProto, sides: list[int]) -> None:
        number, shape = value.type.tensor_type.elem_type, tuple(sides)
        fixed = [each.dim_value for each in value.type.tensor_type.shape.dim]
        self._resized |= any(0 < old != new for old, new in zip(fixed, sides, strict=False))
        self.inputs.append(Tensor(*_storage(number, shape)))
        self._values[value.name] = _Value(number, shape, self.inputs[-1])

    def run(self, graph: GraphProto) -> list[Tensor]:
        """Adds the graph's nodes, and gives its outputs."""
        self._declared |= {value.name: value for value in (*graph.value_info, *graph.output)}
        self._values |= {tensor.name: _constant(tensor) for tensor in graph.initializer}
        for index, node in enumerate(graph.node):
            name = node.name or next(iter(node.output), f"node {index}")
            try:
                self._add(node, str(name), graph, index)
            except LayerError as error:
                raise InputError(f"node {index}, {about(name, error)}", file=self.path) from None
        ends = [self._value(value.name, graph, len(graph.node)).held for value in graph.output]
        return [end for end in ends if isinstance(end, Tensor)]

    def _value(self, name: str, graph: GraphProto, index: int) -> _Value:
        if name in self._values:
            return self._values[name]
        if any(name in later.output for later in graph.node[index:]):
            raise LayerError(f"reads '{name}', which is not made until this node or a later one: a cycle")
        raise LayerError(f"nothing makes '{name}'; the file may be cut short")

    def _add(self, node: NodeProto, name: str, graph: GraphProto, index: int) -> None:
        sources = [self._value(each, graph, index) if each else None for each in node.input]
        given = [source for source in sources if source]
        if node.op_type == "If" and given:
            self._branch(node, given[0])
            return
        if node.op_type == "Constant" and node.output and node.attribute and node.attribute[0].name == "value":
            self._values[node.output[0]] = _constant(node.attribute[0].t)
            return
        if node.op_type == "Identity" and given and node.output and not isinstance(given[0].held, Tensor):
            self._values[node.output[0]] = given[0]
            return
        if node.op_type in ("Loop", "Scan", "SequenceMap"):
            self.left_out.append(f"the body of the model's {node.op_type}")
        results = [_Value(*each) if each else None for each in self._infer(node, sources)]
        made = [result for result in results if result]
        if not made:
            raise LayerError("has no output")
        if KINDS.get(node.op_type) == "view" and all(made[0].shape):
            reshaped(given[0].shape, made[0].shape)
        self._fold(node, sources, results)
        self._values |= {output: result for output, result in zip(node.output, results, strict=True) if result}
        if made[0].known is None or any(isinstance(source.held, Weight) and source.shape for source in given):
            self._emit(node, name, sources, made)

    def _emit(self, node: NodeProto, name: str, sources: list[_Value | None], made: list[_Value]) -> None:
        weights = []
        for position, source in enumerate(sources):
            if source and isinstance(source.held, Weight):
                weights.append(source.held)
                if position in NOT_PARAMETERS.get(node.op_type, ()):
                    source.held.is_parameter = source.held.trainable = False
        outputs = [Tensor(*_storage(value.type, value.shape)) for value in made]
        for value, output in zip(made, outputs, strict=True):
            value.held = output
        inputs = tuple(source.held for source in sources if source and isinstance(source.held, Tensor))
        kind = "embedding" if node.op_type == "Gather" and weights else KINDS.get(node.op_type, "copy")
        self.ops.append(Op(name, kind, inputs, tuple(outputs), tuple(weights), node.op_type))
        new = [weight for weight in dict.fromkeys(weights) if weight not in self._listed]
        self._listed.update(new)
        self.rows.append(Row(name, str(node.op_type), outputs[0], new))

    def _branch(self, node: NodeProto, condition: _Value) -> None:
        if condition.known is None:
            raise LayerError("takes a branch that depends on the data; export one branch as a model of its own")
        taken = "then_branch" if condition.known.any() else "else_branch"
        branch = next((each.g for each in node.attribute if each.name == taken), GraphProto())
        self.run(branch)
        self._values |= {
            outer: self._values[inner.name] for outer, inner in zip(node.output, branch.output, strict=False)
        }

    def _infer(self, node: NodeProto, sources: list[_Value | None]) -> list[Typed | None]:
        """The type and shape of each output, or None for one that the node leaves out."""
        given = [source for source in sources if source]
        domain = "" if node.domain == "ai.onnx" or node.op_type in FUSED else node.domain
        operator = FUSED.get(node.op_type, node.op_type)
        schema = _schema(operator, self._opsets.get(domain, 1), domain)
        inferred: dict[str, Typed | None] = {}
        if schema is not None:
            inferred = self._by_schema(schema, node, sources)
        rule = BOUNDED.get(operator) if schema else CONTRIBUTED.get(operator)
        if rule and given and None in map(inferred.get, filter(None, node.output)):
            attributes = Options({each.name: each.i for each in node.attribute})
            shapes = rule([each.shape for each in given], attributes, [each and each.known for each in sources])
            number = TensorProto.INT64 if schema else given[0].type
            inferred = {output: (number, shape) for output, shape in zip(node.output, shapes, strict=False)}
            self.assumptions += [f"{operator} gives the most results that it can"] if schema else []
        return [
            (inferred.get(each) or self._stated(node, each, given, schema)) if each else None for each in node.output
        ]

    def _by_schema(self, schema: Any, node: NodeProto, sources: list[_Value | None]) -> dict[str, Typed | None]:
        if node.op_type in FUSED:
            kept = [each for each in node.attribute if each.name in schema.attributes]
            node = NodeProto(op_type=schema.name, input=node.input[:3], output=node.output, attribute=kept)
        named = {name: source for name, source in zip(node.input, sources, strict=False) if source}
        try:
            types = {name: helper.make_tensor_type_proto(each.type, each.shape) for name, each in named.items()}
            data = {name: numpy_helper.from_array(each.known) for name, each in named.items() if each.known is not None}
            opsets = [helper.make_opsetid(*each) for each in self._opsets.items()]
            results = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=opsets)
        except (*_REFUSALS, IndexError, KeyError) as error:
            problem = str(error).strip().rpartition("] ")[2].partition("\n")[0][:200]
            gets = ", ".join(show(each.shape) for each in named.values())
            raise LayerError(f"{node.op_type} cannot take {gets or 'no input'}: {problem}") from None
        return {name: self._typed(result, {}) for name, result in results.items()}

    def _stated(self, node: NodeProto, output: str, given: list[_Value], schema: Any) -> Typed:
        """What the file itself says of an output that cannot be inferred."""
        if node.op_type == "Dropout" and given:
            return TensorProto.BOOL, given[0].shape
        if schema is None and node.domain != "com.microsoft":
            unknown_layer(self.job, str(node.op_type))
        declared = None if self._resized else self._declared.get(output)
        if declared and (typed := self._typed(declared.type, self.dimensions)):
            self.assumptions.append(f"{printable(str(node.op_type))} makes what the file says, with no workspace")
            return typed
        if schema is not None or not given:
            raise LayerError(
                f"the size of what {node.op_type} makes depends on the data, and the file does not state it"
            )
        unknown_layer(self.job, str(node.op_type))
        return given[0].type, given[0].shape

    def _typed(self, proto: onnx.TypeProto, dimensions: dict[str, int]) -> Typed | None:
        tensor = proto.tensor_type
        sides = [
            each.dim_value if each.HasField("dim_value") else dimensions.get(each.dim_param)
            for each in tensor.shape.dim
        ]
        if not tensor.HasField("shape") or None in sides:
            return None
        shape = tuple(side or 0 for side in sides)
        checked(side or 1 for side in shape)
        return tensor.elem_type, shape

    def _fold(self, node: NodeProto, sources: list[_Value | None], results: list[_Value | None]) -> None:
        given, made = [each for each in sources if each], [each for each in results if each]
        if node.op_type in ("Shape", "Size") and given:
            bounds = {each.name: each.i for each in node.attribute}
            sides = given[0].shape[bounds.get("start") : bounds.get("end")]
            made[0].known = np.array(sides if node.op_type == "Shape" else prod(sides), np.int64)
        elif (
            (node.op_type in FOLDED or node.op_type == "Constant")
            and all(each.known is not None for each in given)
            and all(prod(each.shape) <= _SMALL for each in made)
        ):
            feeds = {name: each.known for name, each in zip(node.input, sources, strict=True) if each}
            for value, known in zip(made, _evaluate(node, feeds, self._opsets), strict=False):
                value.known = known if known.shape == value.shape else None
        elif KINDS.get(node.op_type) in ("conv", "maxpool", "avgpool") and all(all(each.shape) for each in given):
            checked(made[0].shape)


def _schema(operator: str, version: int, domain: str) -> Any:
    try:
        return onnx.defs.get_schema(operator, version, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _evaluate(node: NodeProto, feeds: dict[str, Any], opsets: dict[str, int]) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    inputs, outputs = ([ValueInfoProto(name=name) for name in names if name] for names in (feeds, node.output))
    try:
        with warnings.catch_warnings(), np.errstate(all="ignore"):
            warnings.simplefilter("ignore")
            graph = GraphProto(node=[node], input=inputs, output=outputs)
            return [np.asarray(each) for each in ReferenceEvaluator(graph, opsets=opsets).run(None, feeds)]
    except (*_REFUSALS, LookupError, ArithmeticError, AttributeError, AssertionError):
        # The value stays unknown. A node that needs it will say so.
        return []


def _constant(tensor: TensorProto) -> _Value:
    shape = tuple(tensor.dims)
    _, itemsize, floating = _storage(tensor.data_type, shape)
    packed = _type_name(tensor.data_type) in _PACKED
    value = _Value(tensor.data_type, shape)
    if prod(shape) <= _SMALL and tensor.data_location != TensorProto.EXTERNAL:
        try:
            value.known = numpy_helper.to_array(tensor)
        except (ValueError, TypeError, KeyError):
            raise LayerError(f"the constant '{tensor.name}' does not hold {show(shape)} values") from None
    quantized = packed or (tensor.data_type in _QUANTIZED and value.known is None)
    if shape and (floating or quantized or value.known is None):
        counts = floating or quantized or "FLOAT8" in _type_name(tensor.data_type)
        value.held = Weight(shape, itemsize, floating, floating, is_parameter=counts, packing=1 + packed)
    return value
