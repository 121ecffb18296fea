"""A graph of operations as eager PyTorch runs it, and the walk that turns one pass over it into allocations."""

from __future__ import annotations

from typing import Protocol

from msgspec import Struct

from gpuprobe.estimator.core.timeline import ACTIVATIONS, LOGITS, TEMPORARIES, Timeline


class Gradient(Struct, eq=False, gc=False):
    """A gradient's block. It has several holders when an addition hands it to both of its inputs."""

    block: int
    holders: int = 1


class Value(Struct, eq=False, gc=False):
    """A tensor. It lives until the last operation that reads it, holds it or has saved it is done."""

    count: int
    itemsize: int
    needs_gradient: bool = False
    part: str = ACTIVATIONS
    # The tensor that this is a view of.
    base: Value | None = None
    uses: int = 0
    # What follows changes during a walk.
    holders: int = 0
    block: int = -1
    gradient: Gradient | None = None

    @property
    def nbytes(self) -> int:
        return self.count * self.itemsize


class Parameter(Value, eq=False, gc=False):
    shape: tuple[int, ...] = ()
    # The blocks that hold it. A quantized weight has its scales beside it.
    stored: tuple[int, ...] = ()
    adapter: bool = False
    # Whether it has requires_grad set, though the pass may never reach it.
    trainable: bool = False
    quantized_on_load: bool = False


class Operation(Struct, eq=False, gc=False):
    outputs: tuple[Value, ...]
    # The storages whose use counts it lowers, its own outputs included.
    reads: list[Value]
    # The inputs that get a gradient, and the storages that are kept to work those out.
    differentiated: list[Value]
    saves: list[Value]
    # Sizes of its own tensors: those kept for the backward pass, and those that last only while it runs each way.
    keeps: tuple[int, ...] = ()
    scratch: tuple[int, ...] = ()
    backward_scratch: tuple[int, ...] = ()
    passes_gradient: bool = False
    kept_blocks: list[int] | None = None


class Stage(Struct, eq=False):
    """The embeddings, the head, or one layer that stands for all those at `indices`."""

    name: str
    type: str
    indices: tuple[int, ...] = ()
    ops: list[Operation] = []
    parameters: list[Parameter] = []
    buffers: list[int] = []
    output: Value | None = None
    shape: tuple[int, ...] = ()
    # Tensors that exist before the pass: its inputs, and the cache of earlier tokens.
    given: list[Value] = []
    # Tensors that outlive their last use: autocast's weights until the forward pass ends, outputs until the step does.
    cached: list[Value] = []
    returned: list[Value] = []
    # Tensors that the autograd graph itself holds, which last until the next forward pass has replaced the loss.
    in_graph: list[Value] = []

    @property
    def times(self) -> int:
        return len(self.indices) or 1


class Hooks(Protocol):
    """What a way of placing parameters does around each stage."""

    # The part that a parameter's gradient counts under until it is handed over.
    fresh_gradients: str

    def before(self, stage: Stage, backward: bool) -> None: ...
    def after(self, stage: Stage, backward: bool) -> None: ...
    def gradient_ready(self, stage: Stage, block: int) -> None: ...


class Walk:
    def __init__(self, timeline: Timeline, stages: list[Stage], hooks: Hooks, *, checkpointing: bool = False) -> None:
        self._timeline = timeline
        self._stages = stages
        self._hooks = hooks
        self._checkpointing = checkpointing
        self._boundaries: dict[Stage, list[Value]] = {}

    def forward(self) -> None:
        timeline = self._timeline
        for stage in self._stages:
            if stage.given:
                timeline.repeat(stage.times)
            for value in stage.given:
                value.block, value.holders = timeline.allocate(value.nbytes, value.part), value.uses
        for stage in self._stages:
            timeline.repeat(stage.times)
            self._hooks.before(stage, False)
            recomputed = self._checkpointing and bool(stage.indices)
            if recomputed:
                self._keep_inputs(stage)
            self._run(stage.ops, saving=not recomputed)
            self._hooks.after(stage, False)
        self._release_each([(stage, stage.cached) for stage in self._stages])

    def backward(self) -> None:
        loss = self._stages[-1].output
        assert loss is not None
        self._timeline.repeat(1)
        loss.gradient = Gradient(self._timeline.allocate(loss.nbytes, TEMPORARIES))
        for stage in reversed(self._stages):
            self._timeline.repeat(stage.times)
            self._hooks.before(stage, True)
            if stage in self._boundaries:
                self._run(stage.ops, saving=True, without=stage.output)
                self._release(stage.cached)
            for op in reversed(stage.ops):
                if op.differentiated:
                    self._differentiate(op, stage)
            self._release(self._boundaries.get(stage, []))
            for value in stage.given:
                if value.gradient:
                    self._drop(value.gradient)
            self._hooks.after(stage, True)

    def finish(self, stages: list[Stage]) -> None:
        """Frees the tensors that these stages returned."""
        self._release_each([(stage, stage.returned) for stage in stages])

    def drop_graph(self) -> None:
        self._release_each([(stage, stage.in_graph) for stage in self._stages])

    def _release_each(self, held: list[tuple[Stage, list[Value]]]) -> None:
        for stage, values in held:
            if values:
                self._timeline.repeat(stage.times)
                self._release(values)
        self._timeline.repeat(1)

    def _release(self, values: list[Value]) -> None:
        for value in values:
            value.holders -= 1
            if not value.holders:
                self._timeline.free(value.block)

    def _keep_inputs(self, stage: Stage) -> None:
        """A checkpoint reads its inputs a second time, and holds them until its backward pass is over."""
        own = {value for op in stage.ops for value in op.outputs}
        reads = [value for op in stage.ops for value in op.reads if value not in own]
        self._boundaries[stage] = list(dict.fromkeys(reads))
        for value in reads + self._boundaries[stage]:
            value.holders += 1

    def _run(self, ops: list[Operation], saving: bool, without: Value | None = None) -> None:
        """Runs `ops` forward. A recomputation does not allocate the layer's output, which it passes as `without`."""
        allocate, free = self._timeline.allocate, self._timeline.free
        for op in ops:
            kept = [allocate(size, ACTIVATIONS) for size in op.keeps] if op.keeps else None
            scratch = [allocate(size, TEMPORARIES) for size in op.scratch] if op.scratch else ()
            for value in op.outputs:
                if value.base is None and value is not without:
                    value.block, value.holders = allocate(value.count * value.itemsize, value.part), value.uses
            for block in scratch:
                free(block)
            if saving and op.differentiated:
                op.kept_blocks = kept
                for value in op.saves:
                    value.holders += 1
            elif kept:
                for block in kept:
                    free(block)
            for value in op.reads:
                if value is not without:
                    value.holders -= 1
                    if not value.holders:
                        free(value.block)

    def _differentiate(self, op: Operation, stage: Stage) -> None:
        allocate, free = self._timeline.allocate, self._timeline.free
        output = op.outputs[0]
        shared = output.gradient if op.passes_gradient else None
        scratch = [allocate(size, TEMPORARIES) for size in op.backward_scratch] if op.backward_scratch else []
        fresh = []
        for value in op.differentiated:
            is_parameter = type(value) is Parameter
            if shared and value.count == output.count and value.itemsize == output.itemsize and not is_parameter:
                shared.holders += 1
                fresh.append((value, shared))
            else:
                fresh.append((value, Gradient(allocate(value.count * value.itemsize, self._gradient_part(value)))))
        for block in scratch + op.kept_blocks if op.kept_blocks else scratch:
            free(block)
        for value in op.outputs:
            if value.gradient:
                self._drop(value.gradient)
                value.gradient = None
        self._release(op.saves)
        for value, gradient in fresh:
            self._accumulate(value, gradient, stage)

    def _accumulate(self, value: Value, gradient: Gradient, stage: Stage) -> None:
        if value.gradient:
            total = Gradient(self._timeline.allocate(value.nbytes, self._gradient_part(value)))
            self._drop(value.gradient)
            self._drop(gradient)
            gradient = total
        value.gradient = gradient
        if type(value) is Parameter:
            # A tied weight's gradient is whole only after its last use.
            value.holders += 1
            if value.holders == value.uses:
                self._hooks.gradient_ready(stage, gradient.block)

    def _gradient_part(self, value: Value) -> str:
        if type(value) is Parameter:
            return self._hooks.fresh_gradients
        return LOGITS if value.part == LOGITS else TEMPORARIES

    def _drop(self, gradient: Gradient) -> None:
        gradient.holders -= 1
        if not gradient.holders:
            self._timeline.free(gradient.block)
