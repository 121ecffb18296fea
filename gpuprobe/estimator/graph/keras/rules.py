"""Keras's backends. TensorFlow and JAX take a pool at start, and the libraries under them allocate outside it."""

from __future__ import annotations

from collections.abc import Sequence

from gpuprobe.estimator.core import peaks
from gpuprobe.estimator.core.timeline import GRADIENTS, WORKSPACES, Timeline
from gpuprobe.estimator.graph.miopen import search_buffer
from gpuprobe.estimator.graph.network import Op
from gpuprobe.estimator.graph.step import KERNELS, Kernel, derive, record
from gpuprobe.estimator.graph.usage import GraphJob, Usage, persistent_tensors
from gpuprobe.footprint import Pool
from gpuprobe.units import MIB

_JAX_SHARE = 0.75
# Left to itself, TensorFlow takes what is free less a reserve: once a share, now a size by compute capability.
_TENSORFLOW_1_SHARE = 0.95
_TENSORFLOW_RESERVE = {0: 500 * MIB, 70: 1050 * MIB, 80: 1536 * MIB, 90: 1800 * MIB}
# Graph optimizers fuse and reorder kernels, and the pool fragments; none of that is followed.
_LIKELY_ERROR = 0.2
_TENSORFLOW_KERNELS = {**KERNELS, "activation": KERNELS["activation"]._replace(fused=False)}
# PyTorch overwrites nothing unless told to, and its max pooling keeps 64-bit indices.
_TORCH_KERNELS = {
    **{kind: kernel._replace(in_place=False, backward_in_place=False) for kind, kernel in KERNELS.items()},
    "maxpool": Kernel(keeps_inputs=True, mask=8),
    "avgpool": Kernel(keeps_inputs=True),
}


def usage(run: GraphJob) -> Usage:
    used, timeline = Usage(_LIKELY_ERROR), Timeline()
    for size, part in persistent_tensors(run):
        timeline.allocate(size, part)
    kernels = {"tensorflow": _TENSORFLOW_KERNELS, "pytorch": _TORCH_KERNELS}.get(run.framework, KERNELS)
    step = derive(run.model, run.training, kernels, _scratch)
    if run.job.world_size > 1 or (run.job.gradient_accumulation or 1) > 1:
        # All-reduce packs the gradients into buffers of its own, and accumulation keeps their sum.
        for buffer in step.results:
            timeline.allocate(buffer.size * (buffer.part == GRADIENTS), GRADIENTS)
    if run.framework == "pytorch":
        timeline.allocate(peaks.CUBLAS_WORKSPACE * (1 + run.training), WORKSPACES)
    used.add_peak(record(step, timeline))
    if run.framework == "pytorch":
        measured = peaks.measure(timeline, expandable=run.job.allocator == "expandable")
        used.overhead = {peaks.FRAGMENTATION: sum(measured.breakdown.values()) - sum(used.parts.values())}
        used.pool_peak = measured.pool
        used.likely_error = measured.likely_error(_LIKELY_ERROR)
    else:
        used.pool = _pool(run, used.assumptions)
    used.outside_pool = search_buffer(run)
    return used


def _scratch(op: Op) -> Sequence[int]:
    """What a kernel holds only while it runs. cuDNN's workspace is not here, since it gives way."""
    if op.kind == "activation":
        # Swish and its kin, and their gradients, take two terms of a formula at a time.
        return op.outputs[0].nbytes, op.outputs[0].nbytes
    if op.attrs.get("channels_last"):
        # The convolution may run on channels-first copies.
        return op.inputs[0].nbytes, op.outputs[0].nbytes, op.weights[0].nbytes
    return (op.attrs["gates"] * op.outputs[0].itemsize,) if "gates" in op.attrs else ()


def _pool(run: GraphJob, assumptions: list[str]) -> Pool:
    if run.job.memory_fraction:
        return Pool(fraction=run.job.memory_fraction, of="total")
    if run.framework == "jax":
        assumptions.append(f"memory_fraction {_JAX_SHARE}, JAX's default")
        return Pool(fraction=_JAX_SHARE, of="total")
    assumptions.append("no memory_fraction, so TensorFlow takes nearly all that is free")
    if run.plan.before("tensorflow", (2,)) or (
        # MIOpen 1 is older than TensorFlow 2.
        "tensorflow" not in run.plan.versions and run.plan.before("miopen", (2,))
    ):
        return Pool(fraction=_TENSORFLOW_1_SHARE, of="free")
    return Pool(fraction=1.0, of="free", reserve=_TENSORFLOW_RESERVE)
