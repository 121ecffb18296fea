"""MXNet's symbolic executor, which plans one fixed set of buffers for the whole step when it binds a graph."""

from __future__ import annotations

from bisect import bisect_left, insort
from itertools import count

from gpuprobe.estimator.core.timeline import ACTIVATIONS, GRADIENTS, WORKSPACES
from gpuprobe.estimator.graph.step import KERNELS, Buffer, Kernel, Step, derive, overwritten
from gpuprobe.estimator.graph.usage import GraphJob, Usage, persistent_tensors
from gpuprobe.units import MIB

_KERNELS = {
    **KERNELS,
    "avgpool": KERNELS["maxpool"],
    "saturating": KERNELS["saturating"]._replace(keeps_inputs=True),
    "lrn": Kernel(keeps_inputs=True, mask=None, always_masks=True),
    "norm": Kernel(keeps_inputs=True),
    "dropout": KERNELS["dropout"]._replace(mask=None),
}
# A free buffer serves a request of up to this many times its size, growing to fit, or as many times less.
_MATCH_RANGE = 16
_LIKELY_ERROR = 0.08


def usage(run: GraphJob) -> Usage:
    used = Usage(_LIKELY_ERROR)
    for size, part in persistent_tensors(run):
        used.add(part, size)
    step = derive(run.model, run.training, _KERNELS)
    for buffer in step.inputs:
        used.add(ACTIVATIONS, buffer.size)
    for buffer in step.results:
        # With several GPUs, the store that sums the gradients keeps a buffer for each.
        used.add(GRADIENTS, buffer.size, (buffer.part == GRADIENTS) * (1 + (run.job.world_size > 1)))
    for size in plan(step):
        used.add(ACTIVATIONS, size)
    used.add(WORKSPACES, _workspace(run))
    return used


def plan(step: Step) -> list[int]:
    """The sizes of the buffers that the planner settles on. Inputs and the weights' gradients are not among them."""
    readers = step.readers()
    sizes: list[int] = []
    slots: dict[Buffer, int] = {}
    free: list[tuple[int, int, int]] = []
    clock = count()

    def request(size: int) -> int:
        above = bisect_left(free, (size,))
        if above < len(free) and free[above][0] <= size * _MATCH_RANGE:
            return free.pop(above)[2]
        if above and free[above - 1][0] >= size // _MATCH_RANGE:
            slot = free.pop(above - 1)[2]
            sizes[slot] = size
            return slot
        sizes.append(size)
        return len(sizes) - 1

    for node in step.nodes:
        if (source := overwritten(node, readers)) in slots:
            slots[node.writes[0]] = slots.pop(source)
        for buffer in sorted(node.writes, key=lambda buffer: -buffer.size):
            if buffer not in slots and buffer.part != GRADIENTS:
                slots[buffer] = request(buffer.size)
        readers.subtract(node.reads)
        for buffer in (*node.reads, *node.writes):
            if not readers[buffer] and buffer in slots:
                slot = slots.pop(buffer)
                insort(free, (sizes[slot], next(clock), slot))
    return sizes


def _workspace(run: GraphJob) -> int:
    """One scratch space serves all layers. cuDNN's fastest algorithm within a layer's `workspace` limit sets its size.

    That choice is cuDNN's, so this takes the most that one of its GEMM algorithms asks for: the whole batch, unrolled.
    """
    convolutions = [op for op in run.model.graph.ops if "columns" in op.attrs]
    return max(
        (min(op.attrs["columns"] * op.outputs[0].itemsize, op.attrs["workspace"] * MIB) for op in convolutions),
        default=0,
    )
