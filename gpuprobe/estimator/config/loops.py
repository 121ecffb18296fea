"""The loops that people run, as timelines: training steps, and passes with no gradients."""

from __future__ import annotations

from gpuprobe.estimator.core.autograd import Stage, Walk
from gpuprobe.estimator.core.peaks import CUBLAS_WORKSPACE
from gpuprobe.estimator.core.states import ModelStates, Placement
from gpuprobe.estimator.core.timeline import WORKSPACES, Timeline
from gpuprobe.footprint import Phase


def load(timeline: Timeline, stages: list[Stage], placement: Placement) -> ModelStates:
    states = ModelStates(timeline, stages, placement)
    states.load()
    timeline.allocate(CUBLAS_WORKSPACE, WORKSPACES)
    return states


def train(
    timeline: Timeline, stages: list[Stage], placement: Placement, *, checkpointing: bool, in_flight: int = 1
) -> None:
    """Two steps of forward, backward, step and zero_grad. The second runs beside the optimizer's state.

    A pipeline stage runs `in_flight` forward passes before its first backward pass.
    """
    states = load(timeline, stages, placement)
    states.training = True
    states.prepare_training()
    timeline.allocate(CUBLAS_WORKSPACE, WORKSPACES)
    walk = Walk(timeline, stages, states, checkpointing=checkpointing)

    timeline.phase = "forward"
    forward = timeline.repeat(1)
    walk.forward()
    timeline.again(forward, timeline.repeat(1), in_flight - 1)
    backward = timeline.repeat(1)
    timeline.phase = "backward"
    walk.backward()
    walk.finish(stages[:-1])
    timeline.again(backward, timeline.repeat(1), in_flight - 1)
    first_update = timeline.repeat(1)
    timeline.phase = "optimizer"
    states.create_optimizer_state()
    update = timeline.repeat(1)
    states.step()
    states.clear_gradients()
    end = timeline.repeat(1)

    timeline.again(forward, backward)
    # Only now does `outputs = model(...)` let go of the first step's logits.
    rebinding = timeline.repeat(1)
    walk.finish(stages[-1:])
    walk.drop_graph()
    rebound = timeline.repeat(1)
    timeline.again(backward, first_update)
    timeline.again(update, end)
    timeline.again(rebinding, rebound)
    states.finish_training()


def infer(timeline: Timeline, stages: list[Stage], placement: Placement, phase: Phase) -> None:
    """One pass over a model that is already loaded."""
    timeline.phase = phase
    walk = Walk(timeline, stages, ModelStates(timeline, stages, placement))
    walk.forward()
    walk.finish(stages)
