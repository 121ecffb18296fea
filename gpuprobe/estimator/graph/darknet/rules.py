"""Darknet. Each layer allocates all of its arrays when the net is built, and one workspace serves them all."""

from __future__ import annotations

from gpuprobe.estimator.core.timeline import ACTIVATIONS, GRADIENTS, OPTIMIZER, WEIGHTS, WORKSPACES
from gpuprobe.estimator.graph.network import Graph, Op
from gpuprobe.estimator.graph.usage import ACTIVATION_GRADIENTS, LAYER_BUFFERS, GraphJob, Usage

BATCH_NORM = "batch-norm copies"
HALF = "16-bit copies"

_FLOAT = 4
_LIKELY_ERROR = 0.05


def usage(run: GraphJob) -> Usage:
    used, settings = Usage(_LIKELY_ERROR), run.model.settings
    graph = run.model.enlarged or run.model.graph
    adam = run.optimizer in ("adam", "adamw")
    counted = set()
    for op in graph.ops:
        # The original allocates for training whatever the task. The fork leaves that out of some layers.
        lean = op.kind in ("conv", "batchnorm", "add") or op.attrs.get("windowed", False)
        trains = settings["original"] or not lean or (run.training and not op.attrs["frozen"])
        for weight in op.weights:
            if weight not in counted:
                counted.add(weight)
                used.add(WEIGHTS, weight.nbytes)
                # Momentum lives in the array of updates, so SGD has no state of its own.
                used.add(GRADIENTS, weight.nbytes, trains)
                used.add(OPTIMIZER, weight.nbytes, 2 * (adam and (settings["original"] or op.kind == "conv")))
        _add_layer(used, op, trains, settings["time_steps"])
    used.add(ACTIVATIONS, graph.inputs[0].nbytes)
    used.add(WORKSPACES, max(op.attrs.get("columns", 0) for op in graph.ops) * _FLOAT)
    if run.job.precision not in (None, "fp32"):
        _add_half(used, graph, run.training)
    fork = "the original Darknet" if settings["original"] else "AlexeyAB's Darknet"
    used.assumptions.append(
        f"{fork}, without cuDNN (which keeps half the batch-norm copies, but may take more workspace)"
    )
    if not settings["original"] and not run.training:
        used.assumptions.append(
            "the original Darknet needs about twice as much; for it, give framework darknet-original"
        )
    return used


def _add_layer(used: Usage, op: Op, trains: bool, time_steps: int) -> None:
    size, attrs = op.outputs[0].nbytes, op.attrs
    used.add(LAYER_BUFFERS, attrs.get("state", 0))
    used.add(LAYER_BUFFERS, attrs.get("step_state", 0) // time_steps)
    if op.kind in ("view", "dropout"):
        used.add(LAYER_BUFFERS, size, op.kind == "dropout")
        return
    used.add(ACTIVATIONS, size)
    used.add(ACTIVATION_GRADIENTS, size, trains and op.kind != "data")
    used.add(BATCH_NORM, size, 2 * (trains and attrs.get("batch_norm", False)))
    used.add(LAYER_BUFFERS, size, attrs.get("extra_outputs", 0) + (trains and op.kind == "maxpool"))
    used.add(LAYER_BUFFERS, size, attrs.get("keeps_input", False) and (trains or op.kind == "add"))
    if attrs.get("binary"):
        used.add(WEIGHTS, op.weights[0].nbytes)
    if attrs.get("binary_input") or attrs.get("blur"):
        used.add(LAYER_BUFFERS, op.inputs[0].nbytes)


def _add_half(used: Usage, graph: Graph, training: bool) -> None:
    """A CUDNN_HALF build keeps everything in fp32, and converts each convolution's operands as it runs."""
    for op in graph.ops:
        if op.kind == "conv" and op.weights:
            used.add(HALF, op.weights[0].nbytes // 2, 1 + training)
    used.add(HALF, max((tensor.nbytes for op in graph.ops for tensor in op.inputs), default=0) // 2)
    used.add(HALF, max(op.outputs[0].nbytes for op in graph.ops) // 2)
