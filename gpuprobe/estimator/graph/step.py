"""One step of a dataflow framework: the forward pass, then the backward pass that it derives.

The result says which buffers each kernel reads and writes. Where those live is up to the framework's allocator.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from gpuprobe.estimator.core.timeline import ACTIVATIONS, GRADIENTS, TEMPORARIES, Timeline
from gpuprobe.estimator.graph.model import Model
from gpuprobe.estimator.graph.network import Op, Tensor, Weight
from gpuprobe.estimator.graph.usage import ACTIVATION_GRADIENTS


class Kernel(NamedTuple):
    """How a framework runs one kind of operation."""

    # What the backward pass reads.
    keeps_inputs: bool = False
    keeps_output: bool = False
    # Bytes that it writes for the backward pass alone, for each element of the output. None: as many as the output.
    mask: int | None = 0
    always_masks: bool = False
    # Whether a formula of several operations runs as one, and so keeps no intermediate results.
    fused: bool = True
    # Whether the output may overwrite an input, and the input's gradient the output's.
    in_place: bool = False
    backward_in_place: bool = False


KERNELS: Mapping[str, Kernel] = {
    **dict.fromkeys(("conv", "deconv", "linear", "matmul", "embedding", "batchnorm"), Kernel(keeps_inputs=True)),
    **dict.fromkeys(("maxpool", "lrn", "rnn"), Kernel(keeps_inputs=True, keeps_output=True)),
    **dict.fromkeys(
        ("relu", "saturating", "softmax"), Kernel(keeps_output=True, in_place=True, backward_in_place=True)
    ),
    **dict.fromkeys(("activation", "mul"), Kernel(keeps_inputs=True, in_place=True, backward_in_place=True)),
    "norm": Kernel(keeps_inputs=True, mask=None),
    "dropout": Kernel(mask=1, in_place=True, backward_in_place=True),
    "add": Kernel(in_place=True),
    "loss": Kernel(keeps_output=True, in_place=True),
}


class Buffer(Struct, eq=False):
    size: int
    part: str


class Node(Struct):
    reads: Sequence[Buffer]
    writes: Sequence[Buffer]
    may_overwrite: Sequence[Buffer] = ()
    scratch: Sequence[int] = ()


class Step(Struct):
    inputs: list[Buffer]
    nodes: list[Node]
    # What outlives the step: its outputs, and the gradients of the weights.
    results: list[Buffer]

    def readers(self) -> Counter[Buffer]:
        readers = Counter(buffer for node in self.nodes for buffer in node.reads)
        readers.update(self.inputs + self.results)
        return readers


Scratch = Callable[[Op], Sequence[int]]


def derive(model: Model, training: bool, kernels: Mapping[str, Kernel], scratch: Scratch = lambda op: ()) -> Step:
    buffers = {tensor: Buffer(tensor.nbytes, ACTIVATIONS) for tensor in model.graph.inputs}
    step = Step(list(buffers.values()), [], [])
    kept: dict[Op, list[Buffer]] = {}
    learning: set[Tensor] = set()
    for op in model.graph.ops:
        kernel, reads = kernels.get(op.kind, Kernel()), [buffers[tensor] for tensor in op.inputs]
        learns = any(weight.trainable for weight in op.weights) or not learning.isdisjoint(op.inputs)
        learns = learns and training and op.kind != "metric"
        learning.update(tensor for tensor in op.outputs if learns and tensor.floating)
        if reads and _passes_through(op, training):
            buffers.update(dict.fromkeys(op.outputs, reads[0]))
            kept |= {op: []} if learns else {}
            continue
        writes = [Buffer(tensor.nbytes, ACTIVATIONS) for tensor in op.outputs]
        buffers.update(zip(op.outputs, writes, strict=True))
        saved = _saved(op, kernel) if learns or kernel.always_masks else []
        step.nodes.append(Node(reads, writes + saved, reads * kernel.in_place, scratch(op)))
        if learns:
            kept[op] = saved + reads * kernel.keeps_inputs + writes[:1] * kernel.keeps_output
    step.results += [buffers[tensor] for tensor in model.outputs]
    if training:
        _Backward(step, learning, kernels, scratch).run(model.outputs, kept)
    return step


def _passes_through(op: Op, training: bool) -> bool:
    return op.kind == "view" or (op.kind == "dropout" and not training)


def _saved(op: Op, kernel: Kernel) -> list[Buffer]:
    output = op.outputs[0]
    size = output.nbytes if kernel.mask is None else output.nbytes // output.itemsize * kernel.mask
    size += op.attrs.get("saved", 0) * output.itemsize
    sizes = [size, *[output.nbytes] * (0 if kernel.fused else op.attrs.get("intermediates", 0))]
    return [Buffer(each, ACTIVATIONS) for each in sizes if each]


class _Backward:
    def __init__(self, step: Step, learning: set[Tensor], kernels: Mapping[str, Kernel], scratch: Scratch) -> None:
        self.step = step
        self.learning = learning
        self.kernels = kernels
        self.scratch = scratch
        self.arriving: dict[Tensor, list[Buffer]] = {}
        self.trained: set[Weight] = set()

    def run(self, outputs: Sequence[Tensor], kept: dict[Op, list[Buffer]]) -> None:
        ends = {tensor for op in kept if op.kind == "loss" for tensor in op.outputs}
        for output in outputs:
            if output in ends:
                self.arriving[output] = []
            elif output in self.learning:
                self.arriving[output] = [Buffer(output.nbytes, ACTIVATION_GRADIENTS)]
                self.step.nodes.append(Node((), list(self.arriving[output])))
        for op, saved in reversed(kept.items()):
            if any(output in self.arriving for output in op.outputs):
                self._differentiate(op, saved)

    def _summed(self, tensor: Tensor) -> list[Buffer]:
        terms = self.arriving.pop(tensor, [])
        if len(terms) < 2:
            return terms
        total = Buffer(tensor.nbytes, ACTIVATION_GRADIENTS)
        self.step.nodes.append(Node(terms, [total], terms[:1]))
        return [total]

    def _differentiate(self, op: Op, saved: list[Buffer]) -> None:
        incoming = [buffer for output in op.outputs for buffer in self._summed(output)]
        writes = []
        for tensor in op.inputs:
            if tensor not in self.learning:
                continue
            if op.kind in ("add", "view") and len(incoming) == 1 and incoming[0].size == tensor.nbytes:
                self.arriving.setdefault(tensor, []).append(incoming[0])
            else:
                writes.append(Buffer(tensor.nbytes, ACTIVATION_GRADIENTS))
                self.arriving.setdefault(tensor, []).append(writes[-1])
        for weight in op.weights:
            if weight.trainable and weight not in self.trained:
                self.trained.add(weight)
                writes.append(Buffer(weight.nbytes, GRADIENTS))
                self.step.results.append(writes[-1])
        if writes:
            in_place = self.kernels.get(op.kind, Kernel()).backward_in_place and writes[0].part == ACTIVATION_GRADIENTS
            self.step.nodes.append(Node(incoming + saved, writes, incoming * in_place, self.scratch(op)))


def overwritten(node: Node, readers: Counter[Buffer]) -> Buffer | None:
    """The input whose place a node's first output can take, since nothing else will read it."""
    return next((each for each in node.may_overwrite if readers[each] == 1 and each.size == node.writes[0].size), None)


def record(step: Step, timeline: Timeline) -> Timeline:
    """The step under reference counting: a buffer is freed when its last reader has run."""
    readers = step.readers()
    blocks = {buffer: timeline.allocate(buffer.size, buffer.part) for buffer in step.inputs}
    for node in step.nodes:
        if source := overwritten(node, readers):
            blocks[node.writes[0]] = blocks.pop(source)
        for buffer in node.writes:
            if buffer not in blocks:
                blocks[buffer] = timeline.allocate(buffer.size, buffer.part)
        timeline.scratch(*node.scratch, part=TEMPORARIES)
        readers.subtract(node.reads)
        for buffer in (*node.reads, *node.writes):
            if not readers[buffer] and buffer in blocks:
                timeline.free(blocks.pop(buffer))
    return timeline
