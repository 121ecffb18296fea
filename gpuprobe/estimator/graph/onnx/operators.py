"""What ONNX's operators are to the framework profiles, and the shapes that the onnx package cannot infer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from gpuprobe.estimator.graph import shapes
from gpuprobe.estimator.graph.network import Shape
from gpuprobe.estimator.graph.options import Options

_KINDS = {
    "conv": "Conv FusedConv ConvInteger QLinearConv DeformConv",
    "deconv": "ConvTranspose",
    "matmul": "MatMul Gemm Einsum MatMulInteger QLinearMatMul FusedMatMul FusedGemm MatMulNBits Attention",
    "rnn": "RNN GRU LSTM",
    "maxpool": "MaxPool GlobalMaxPool LpPool GlobalLpPool ReduceMax ReduceMin ReduceL2 ReduceProd",
    "avgpool": "AveragePool GlobalAveragePool",
    "batchnorm": "BatchNormalization",
    "norm": "LayerNormalization InstanceNormalization GroupNormalization RMSNormalization LpNormalization "
    "SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization",
    "lrn": "LRN",
    "dropout": "Dropout",
    "softmax": "Softmax LogSoftmax",
    "relu": "Relu LeakyRelu",
    "saturating": "Sigmoid Tanh Elu Selu Exp Sqrt",
    "activation": "Gelu FastGelu BiasGelu QuickGelu HardSigmoid HardSwish Softplus Softsign Mish Swish Clip PRelu",
    "add": "Add Sub Sum Mean Neg",
    "mul": "Mul Div Pow Max Min Erf Log Abs Reciprocal Sin Cos",
    "view": "Reshape Flatten Squeeze Unsqueeze Identity",
    "loss": "SoftmaxCrossEntropyLoss NegativeLogLikelihoodLoss",
    "metric": "Shape Size",
}
KINDS = {operator: kind for kind, operators in _KINDS.items() for operator in operators.split()}

# Exporters compute shapes with these, so their small results are worked out.
_FOLDED = (
    "Add Sub Mul Div Mod Neg Abs Min Max Pow Sqrt Floor Ceil Round Reciprocal Clip Cast CastLike Equal Less Greater "
    "LessOrEqual GreaterOrEqual Not And Or Where Concat Gather Slice Split Squeeze Unsqueeze Reshape Flatten Transpose "
    "Identity Expand Tile Range ConstantOfShape ReduceProd ReduceSum ReduceMin ReduceMax ScatterND Pad"
)
FOLDED = frozenset(_FOLDED.split())
# Operator -> the inputs that are settings or running statistics, not parameters.
NOT_PARAMETERS = {
    "BatchNormalization": (3, 4),
    **dict.fromkeys(("Resize", "Upsample", "Clip", "Dropout", "Pad", "Pow"), (1, 2, 3)),
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), (1, 2)),
    **dict.fromkeys(("MatMulInteger", "ConvInteger", "MatMulNBits"), (2, 3)),
    **dict.fromkeys(("QLinearConv", "QLinearMatMul"), (1, 2, 4, 5, 6, 7)),
    **dict.fromkeys(("NonMaxSuppression", "RotaryEmbedding"), (1, 2, 3, 4)),
}
# ONNX Runtime's fused operators, by the standard one whose shape they have.
FUSED = {"FusedConv": "Conv", "FusedGemm": "Gemm"}

Rule = Callable[[Sequence[Shape], Options, Sequence[Any]], list[Shape]]


def _fused_matmul(given: Sequence[Shape], options: Options, values: Sequence[Any]) -> list[Shape]:
    left, right = (
        shapes.transposed(shape) if options.flag(key) else shape
        for shape, key in ((given[0], "transA"), (given[-1], "transB"))
    )
    return [shapes.multiplied(left, right)]


def _most_boxes(given: Sequence[Shape], options: Options, values: Sequence[Any]) -> list[Shape]:
    batch, classes, boxes = shapes.with_rank(given[1], 3)
    limit = int(values[2].max(initial=0)) if len(values) > 2 and values[2] is not None else boxes
    return [(batch * classes * min(boxes, limit), 3)]


_KEEP_SHAPE = (
    "Gelu FastGelu BiasGelu QuickGelu BiasSoftmax RotaryEmbedding SimplifiedLayerNormalization LayerNormalization "
    "SkipLayerNormalization SkipSimplifiedLayerNormalization"
)
# Operators of ONNX Runtime's own, whose outputs have the type of the first input.
CONTRIBUTED: dict[str, Rule] = {
    **dict.fromkeys(
        _KEEP_SHAPE.split(),
        lambda given, options, values: [given[0], (), (), given[0]],
    ),
    "FusedMatMul": _fused_matmul,
    "MatMulNBits": lambda given, options, values: [shapes.with_side(given[0], -1, options.whole("N"))],
}
# Operators whose size depends on the data, at the most that it can be. Their outputs are indices.
BOUNDED: dict[str, Rule] = {
    "NonZero": lambda given, options, values: [(len(given[0]), prod(given[0]))],
    "NonMaxSuppression": _most_boxes,
}
