"""From a trace to peaks, through the allocator's model."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

from gpuprobe.estimator.core import allocator, peaks
from gpuprobe.estimator.core.convolution import Workspace, workspace_rules
from gpuprobe.estimator.core.states import Placement
from gpuprobe.estimator.core.timeline import WORKSPACES, Timeline
from gpuprobe.estimator.trace.messages import Trace
from gpuprobe.estimator.trace.placing import Placer

_CUBLAS = "cublas"
# Blocks that only a card before Ampere takes.
_UNFUSED = "unfused attention"


def timeline_of(
    trace: Trace, placement: Placement, *, workspace: Workspace | None = None, unfused: bool = False
) -> Timeline:
    sizes = [size if unfused or part != _UNFUSED else 0 for size, part in zip(trace.sizes, trace.parts, strict=True)]
    if workspace:
        for block, convolution in trace.convolutions:
            sizes[block] = workspace(convolution)
    timeline = Timeline()
    blocks: dict[int, int] = {}
    phases = dict(trace.phases)

    def copy(events: list[int]) -> None:
        for event in events:
            timeline.phase = phases.get(event, timeline.phase)
            if event < 0:
                timeline.free(blocks[~event])
            elif trace.parts[event] == _CUBLAS:
                timeline.allocate(peaks.CUBLAS_WORKSPACE, WORKSPACES)
            else:
                blocks[event] = timeline.allocate(sizes[event], trace.parts[event], trace.streams.get(event, 0))

    done = 0
    if trace.units:
        placer = Placer(timeline, trace, placement)
        for mark in trace.marks:
            copy(trace.events[done : mark.position])
            done = mark.position
            placer.follow(mark)
    copy(trace.events[done:])
    return timeline


def peaks_of(trace: Trace, placement: Placement, *, expandable: bool, need_only: bool) -> peaks.Peaks:
    """Counts cuDNN's workspaces in the peaks but not in the need: when one is refused, torch tries a leaner kernel."""
    lean = peaks.measure(timeline_of(trace, placement), expandable=expandable, need_only=need_only)
    if need_only or not trace.convolutions:
        return lean
    rules = workspace_rules(convolution for _, convolution in trace.convolutions)
    roomy = [timeline_of(trace, placement, workspace=rule) for rule in rules]
    # One workspace can move a replay by a tenth either way, so the mean over cuDNN's choices is steadier than any one.
    pools = [lean.pool or lean.need, *(max(allocator.replay(each, expandable=expandable), lean.need) for each in roomy)]
    return lean._replace(tensor=roomy[0].peak(allocator.block_size).size, pool=sum(pools) // len(pools))


def fallback_of(trace: Trace, placement: Placement, need: int, *, expandable: bool) -> Callable[[], int] | None:
    """What a card before Ampere adds to the need."""

    @cache
    def added() -> int:
        timeline = timeline_of(trace, placement, unfused=True)
        return peaks.measure(timeline, expandable=expandable, need_only=True).need - need

    return added if _UNFUSED in trace.parts else None
