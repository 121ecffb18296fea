"""Puts one rank's weights, gradients and optimizer state into a trace that was taken without them."""

from __future__ import annotations

from math import prod

from gpuprobe.estimator.core.autograd import Parameter, Stage
from gpuprobe.estimator.core.states import ModelStates, Placement
from gpuprobe.estimator.core.timeline import GRADIENTS, Timeline
from gpuprobe.estimator.trace.messages import Mark, Trace, Weight


def _parameter(weight: Weight, training: bool) -> Parameter:
    count = prod(weight.shape)
    return Parameter(
        count, weight.itemsize, training and weight.trainable, shape=weight.shape, stored=(count * weight.itemsize,)
    )


def stages_of(trace: Trace) -> list[Stage]:
    """The trace's units. An empty last stage stands for the end of a pass."""
    training = any(mark.moment == "backward" for mark in trace.marks)
    stages = [
        Stage(str(unit), "", (unit,) if unit else (), parameters=[_parameter(each, training) for each in weights])
        for unit, weights in enumerate(trace.units)
    ]
    return [*stages, Stage("end", "")]


class Placer:
    """Follows a trace's marks as a walk would call its hooks."""

    def __init__(self, timeline: Timeline, trace: Trace, placement: Placement) -> None:
        self._timeline, self._stages = timeline, stages_of(trace)
        self._states = ModelStates(timeline, self._stages, placement)
        self._states.load()
        if any(mark.moment == "backward" for mark in trace.marks):
            self._states.training = True
            self._states.prepare_training()
        self._stepped = self._backward = False
        self._current: Stage | None = None
        self._waiting: dict[Stage, None] = {}

    def follow(self, mark: Mark) -> None:
        states, stages = self._states, self._stages
        if mark.moment in ("forward", "backward"):
            self._backward = mark.moment == "backward"
            self._waiting = dict.fromkeys(reversed(stages) if self._backward else stages)
            self._enter(next(iter(self._waiting)))
        elif mark.moment == "unit" and stages[mark.unit] in self._waiting:
            self._enter(stages[mark.unit])
        elif mark.moment == "leave" and self._current is stages[mark.unit]:
            self._enter(None)
        elif mark.moment == "gradient":
            states.gradient_ready(stages[mark.unit], self._timeline.allocate(mark.nbytes, GRADIENTS))
        elif mark.moment == "end":
            for stage in [*self._waiting, None]:
                self._enter(stage)
        elif mark.moment == "step":
            self._timeline.phase = "optimizer"
            if not self._stepped:
                states.create_optimizer_state()
            self._stepped = True
            states.step()
        elif mark.moment == "clear":
            states.clear_gradients()
        elif mark.moment == "evaluation":
            states.finish_training()

    def _enter(self, stage: Stage | None) -> None:
        if self._current:
            self._states.after(self._current, self._backward)
        self._current = stage
        if stage:
            del self._waiting[stage]
            self._states.before(stage, self._backward)
