"""Caffe and hipCaffe. A blob goes to the card when it is first used there, and is never freed."""

from __future__ import annotations

from collections import Counter

from gpuprobe.estimator.core.optimizers import OPTIMIZERS
from gpuprobe.estimator.core.timeline import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS, WORKSPACES
from gpuprobe.estimator.graph.miopen import search_buffer
from gpuprobe.estimator.graph.network import Graph, Op, Tensor
from gpuprobe.estimator.graph.usage import ACTIVATION_GRADIENTS, LAYER_BUFFERS, GraphJob, Usage
from gpuprobe.units import MIB

COLUMNS = "column buffers"
PREFETCHED = "prefetched batches"
TEST_NET = "resident test net"

# Each group of a convolution has three streams, and each stream a workspace.
_STREAMS = 3
_CUDNN_WORKSPACE_LIMIT = 8 * MIB
_FLOAT = 4
_LIKELY_ERROR = 0.05


def usage(run: GraphJob) -> Usage:
    used, model = Usage(_LIKELY_ERROR), run.model
    # The solver gives every weight a diff and a history, even at a learning rate or momentum of 0.
    histories = 0 if run.optimizer == "none" else max(1, OPTIMIZERS[run.optimizer].states) + model.weight_copies
    for weight in model.graph.weights():
        used.add(WEIGHTS, weight.nbytes)
        used.add(GRADIENTS, weight.nbytes, run.training)
        used.add(OPTIMIZER, weight.nbytes, histories)
    _add_net(used, model.graph, run, run.training)
    for graph in model.resident:
        test = Usage(_LIKELY_ERROR)
        _add_net(test, graph, run, training=False)
        used.parts[TEST_NET] = used.parts.get(TEST_NET, 0) + sum(test.parts.values())
        used.largest = max(used.largest, test.largest)
    if run.framework == "hipcaffe":
        used.outside_pool = search_buffer(run)
    else:
        used.assumptions.append("Caffe's own kernels, not cuDNN, wherever the net names no engine")
    return used


def _add_net(used: Usage, graph: Graph, run: GraphJob, training: bool) -> None:
    hip = run.framework == "hipcaffe"
    backward, diffs = _backward_pass(graph, run.model.settings["force_backward"]) if training else (set(), Counter())
    touched: set[Tensor] = set()
    for tensor in graph.inputs:
        used.add(ACTIVATIONS, tensor.nbytes)
    for op in graph.ops:
        for output in op.outputs:
            used.add(ACTIVATIONS, output.nbytes, op.kind != "view" and output not in op.inputs)
            used.add(PREFETCHED, output.nbytes, op.attrs.get("batches", 1) - 1)
        if op.kind in ("conv", "deconv"):
            _add_convolution(used, op, hip, op in backward and op.inputs[0] in diffs)
        elif op.inputs and op.outputs:
            used.add(LAYER_BUFFERS, *_layer_buffers(op, training, op in backward))
        # These use diffs as scratch, even in a net that only runs forward.
        if hip and _through_miopen(op):
            touched.update(op.inputs + op.outputs)
            used.add(GRADIENTS, op.weights[0].nbytes, not training)
        elif op.kind in ("conv", "deconv") and op in backward and op.attrs["engine"] != "cudnn":
            # Caffe's own convolution takes its bottom's diff even when nothing is propagated to it.
            touched.update(op.inputs)
        elif op.kind == "loss" or op.attrs.get("borrows_diff"):
            touched.update(op.inputs[:1])
    for tensor in touched | diffs.keys():
        used.add(ACTIVATION_GRADIENTS, tensor.nbytes, max(diffs[tensor], tensor in touched))


def _backward_pass(graph: Graph, forced: bool) -> tuple[set[Op], Counter[Tensor]]:
    """The layers that lie between a trained weight and a loss, and how many diffs each blob has for them."""
    after_weight: set[Op] = set()
    learning = {*graph.inputs} if forced else set()
    for op in graph.ops:
        if forced or any(weight.trainable for weight in op.weights) or not learning.isdisjoint(op.inputs):
            after_weight.add(op)
            learning.update(op.outputs)
    # A net with no loss layer, such as one given to `caffe time`, runs backward from wherever it ends.
    everywhere = forced or not any(op.attrs["is_loss"] for op in graph.ops)
    backward: set[Op] = set()
    diffs: Counter[Tensor] = Counter()
    readers: Counter[Tensor] = Counter()
    for op in reversed(graph.ops):
        counts = [readers.pop(output, 0) + op.attrs["is_loss"] for output in op.outputs]
        if op not in after_weight or op.kind == "metric" or not (everywhere or any(counts)):
            continue
        backward.add(op)
        for output, count in zip(op.outputs, counts, strict=True):
            # A view shares its bottom's diff. Several readers get a Split layer, with one more diff for each.
            own = output not in op.inputs and (op.kind != "view" or len(op.outputs) > 1)
            diffs[output] += own + (count if count > 1 else 0)
        readers.update(op.inputs)
    diffs.update(graph.inputs if forced else ())
    return backward, diffs


def _through_miopen(op: Op) -> bool:
    return op.kind == "conv" and not op.attrs["dilated"] and op.attrs["engine"] != "caffe"


def _add_convolution(used: Usage, op: Op, hip: bool, propagates: bool) -> None:
    columns, groups = op.attrs["columns"] * _FLOAT, op.attrs["groups"]
    if hip and _through_miopen(op):
        # MIOpen asks for the unrolled image even of a 1×1 filter, and no layer shares its workspace.
        used.add(WORKSPACES, columns * _STREAMS)
    elif op.attrs["engine"] == "cudnn":
        used.add(WORKSPACES, min(columns // groups, _CUDNN_WORKSPACE_LIMIT) * groups * _STREAMS)
    elif propagates or not op.attrs["pointwise"]:
        # A 1×1 filter needs no unrolling, but the backward pass touches the buffer all the same.
        used.add(COLUMNS, columns)


def _layer_buffers(op: Op, training: bool, backward: bool) -> tuple[int, int]:
    """The size and number of the blobs that a layer keeps for itself."""
    output = op.outputs[0]
    in_place = output in op.inputs
    if op.kind == "loss":
        return op.inputs[0].nbytes, 1
    # Indices, masks and scales take four bytes an element, as data does.
    count = {
        "maxpool": len(op.outputs) == 1,
        "dropout": training,
        "lrn": 1,
        "norm": 1,
        "batchnorm": 2 + (in_place and backward),
    }.get(op.kind, 0)
    count += op.attrs.get("indices", False) + (in_place and op.attrs.get("copies_in_place", False))
    return output.nbytes, count + op.attrs.get("inner_blobs", 0) * (1 + backward)
