"""What passes between gpuprobe and its worker, and what the cache keeps."""

from __future__ import annotations

from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gpuprobe.estimator.core.convolution import Convolution
from gpuprobe.footprint import Layer, Phase
from gpuprobe.text import printable

TIMEOUT_VARIABLE = "GPUPROBE_TRACE_TIMEOUT"
# As the worker words it.
OUT_OF_TIME = "it ran out of time"


class Recipe(Struct, frozen=True, kw_only=True):
    """All of a job that changes its trace, but for the batch size."""

    model: str | None
    config: dict[str, Any] | None
    model_args: dict[str, Any]
    inputs: str | None
    step: str | None
    input_shape: tuple[int, ...] | None
    seq_len: int | None
    new_tokens: int | None
    train: bool
    # Names in torch. A weight type of None leaves the model as it was built.
    weight_type: str | None
    autocast_type: str | None
    # Whether weights, gradients and optimizer state are left out of the trace, to be placed when it is replayed.
    marks_states: bool
    # A class of torch.optim and its arguments.
    optimizer: tuple[str, dict[str, Any]] | None
    accumulates: bool
    eval_batch_size: int | None
    # Evaluation at the training batch size, whatever that is.
    evaluates_alike: bool
    checkpointing: bool
    attention: str | None
    loss: str | None
    lora: dict[str, Any] | None
    before_torch_2: bool

    @property
    def sources(self) -> set[str]:
        """The modules and files that hold the job's callables."""
        return {each.rpartition(":")[0] for each in (self.model, self.inputs, self.step) if each}


class Weight(NamedTuple):
    shape: tuple[int, ...]
    itemsize: int
    trainable: bool


class Mark(NamedTuple):
    # How many events come before it.
    position: int
    # A pass begins, reaches or leaves a unit, yields a gradient or ends; the optimizer steps; the gradients are
    # cleared; evaluation begins.
    moment: Literal["forward", "backward", "unit", "leave", "gradient", "end", "step", "clear", "evaluation"]
    unit: int
    nbytes: int


class Trace(Struct, frozen=True, kw_only=True):
    batch_size: int
    # Block n has sizes[n] bytes and counts as parts[n]. It is taken at the event n, and given back at ~n.
    sizes: list[int]
    parts: list[str]
    events: list[int]
    # The blocks that are cuDNN's workspaces, each with its convolution.
    convolutions: list[tuple[int, Convolution]]
    # Empty unless the recipe marks states. Unit 0 is all that is in no repeated block.
    units: list[list[Weight]]
    marks: list[Mark]
    # Block -> its stream, where that is not the default one.
    streams: dict[int, int] = {}
    # The first block of each phase.
    phases: list[tuple[int, Phase]] = []
    layers: tuple[Layer, ...]
    parameters: int
    trainable_parameters: int
    versions: dict[str, str]
    assumptions: tuple[str, ...]
    unmodelled: tuple[str, ...]
    # What is not modelled either, but can only add to the need.
    left_out: tuple[str, ...] = ()
    is_pretrained: bool


class Dependencies(Struct, frozen=True):
    """The files and environment variables that a trace read. Relative paths are from the job's folder."""

    own: list[str]
    installed: list[str]
    variables: list[str]


class Stage(Struct, tag=True):
    stage: str


class Traced(Struct, tag=True):
    trace: Trace
    dependencies: Dependencies


class Failure(Struct, tag=True):
    problem: str
    stage: str
    # Set when a key of the job is at fault, and not its code.
    key: str | None = None
    operation: str | None = None
    file: str | None = None
    line: int | None = None
    code: str | None = None

    def account(self, limit_seconds: float | None = None) -> str:
        """The problem, and when and where it arose."""
        text = self.problem
        if text == OUT_OF_TIME and limit_seconds:
            text = f"it took more than {limit_seconds:g} s; {TIMEOUT_VARIABLE} sets the limit"
        text += f" (during {self.stage})"
        if self.operation:
            text += f"; operation: {self.operation}"
        if self.file:
            text += f"; at {self.file}:{self.line}" + (f": {self.code[:200]}" if self.code else "")
        return printable(text)


class Crash(Struct, tag=True):
    # Negative for a signal.
    status: int


Reply = Stage | Traced | Failure | Crash
