"""The input and the result of each framework's rules."""

from __future__ import annotations

from collections.abc import Iterable
from math import prod

from msgspec import Struct

from gpuprobe.estimator.core.optimizers import OPTIMIZERS
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.estimator.core.timeline import OPTIMIZER, WEIGHTS, Timeline
from gpuprobe.estimator.graph.model import Model
from gpuprobe.estimator.graph.network import Weight
from gpuprobe.footprint import Pool
from gpuprobe.job.spec import Job, Optimizer

# The parts of a breakdown that several profiles have, beyond those of every model.
ACTIVATION_GRADIENTS = "activation gradients"
LAYER_BUFFERS = "layer buffers"


class GraphJob(Struct, frozen=True, kw_only=True):
    """A model file, with the framework that runs it and the job's plan."""

    plan: Plan
    model: Model
    framework: str

    @property
    def job(self) -> Job:
        return self.plan.job

    @property
    def training(self) -> bool:
        return self.plan.training

    @property
    def optimizer(self) -> Optimizer:
        return self.plan.placement.optimizer


class Usage:
    """Buffers that stay for the whole job, or that are alive at its peak."""

    def __init__(self, likely_error: float) -> None:
        self.likely_error = likely_error
        self.parts: dict[str, int] = {}
        self.largest = 0
        # What the allocator needs beyond the tensors, and what it grows to on an empty card.
        self.overhead: dict[str, int] = {}
        self.pool_peak: int | None = None
        self.pool: Pool | None = None
        self.outside_pool: dict[str, int] = {}
        self.assumptions: list[str] = []

    def add(self, part: str, size: int, times: int = 1) -> None:
        if size and times:
            self.parts[part] = self.parts.get(part, 0) + size * times
            self.largest = max(self.largest, size)

    def add_peak(self, timeline: Timeline) -> None:
        for part, size in timeline.peak().parts.items():
            self.parts[part] = self.parts.get(part, 0) + size
        self.largest = max([self.largest, *(block[0] for block in timeline.blocks)])


def persistent_tensors(run: GraphJob) -> Iterable[tuple[int, str]]:
    """The size and part of each weight, and of the optimizer's state for those that are trained."""
    for weight in run.model.graph.weights():
        yield weight.nbytes, WEIGHTS
        if run.training and weight.trainable:
            for size in _state(weight, run.optimizer) + [weight.nbytes] * run.model.weight_copies:
                yield size, OPTIMIZER


def _state(weight: Weight, optimizer: Optimizer) -> list[int]:
    if optimizer != "adafactor":
        return [weight.nbytes] * OPTIMIZERS[optimizer].states
    # Keras's Adafactor keeps the sums of rows and columns, and a whole second moment beside them.
    sums = [prod(weight.shape) // side * weight.itemsize for side in weight.shape[-2:] if len(weight.shape) > 1]
    return [weight.nbytes, *sums]
