"""From what a dry run recorded to a footprint, through the allocator's model."""

from __future__ import annotations

from math import hypot

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.core.likely_error import allowance_error
from gpuprobe.estimator.core.peaks import LIKELY_ERROR
from gpuprobe.estimator.core.states import Placement, outside_pool
from gpuprobe.estimator.trace.command.messages import DryRun
from gpuprobe.estimator.trace.messages import Trace
from gpuprobe.estimator.trace.replay import fallback_of, peaks_of
from gpuprobe.footprint import Footprint, Refusal
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device
from gpuprobe.text import printable
from gpuprobe.units import GIB, format_size

# Any host that has a GPU has this much RAM for each, so less is not worth judging.
_NOTABLE_HOST_BYTES = 4 * GIB


def _trace_of(run: DryRun) -> Trace:
    return Trace(
        batch_size=run.batch_size or 1,
        sizes=run.sizes,
        parts=run.parts,
        events=run.events,
        convolutions=run.convolutions,
        units=[],
        marks=[],
        streams=run.streams,
        layers=(),
        parameters=run.parameters,
        trainable_parameters=run.trainable_parameters,
        versions=run.versions,
        assumptions=(),
        unmodelled=(),
        is_pretrained=False,
    )


def _refusals(run: DryRun, need: int, device: Device) -> tuple[Refusal, ...]:
    if not (run.memory_fraction and device.runtime_total_bytes):
        return ()
    allowed = int(run.memory_fraction * device.runtime_total_bytes)
    message = f"the script limits itself to {format_size(allowed)} of the card, and needs {format_size(need)}"
    return (Refusal("memory", message),) if need > allowed else ()


def footprint_of(job: Job, run: DryRun, device: Device, *, need_only: bool = False) -> Footprint:
    """A script that failed part of the way can be rejected for what it had taken by then, and never fits."""
    if not any(run.sizes):
        raise CannotTellError("the command ran to its end without putting a PyTorch tensor on the GPU")
    trace, placement = _trace_of(run), Placement()
    expandable = run.expandable_segments or job.allocator == "expandable"
    peaks = peaks_of(trace, placement, expandable=expandable, need_only=need_only)
    unmodelled = {printable(text): only_adds for text, only_adds in run.unmodelled.items()}
    if run.failure:
        unmodelled[f"the rest of the script, which stopped: {run.failure.account()}"] = True
    libraries = outside_pool(placement, *run.communicators)
    versions = ", ".join(f"{name} {version}" for name, version in run.versions.items())
    host_bytes = run.host_bytes * (run.gpus if run.communicators else 1)
    return Footprint(
        method="command",
        framework="transformers" if "transformers" in run.versions else "pytorch",
        versions=run.versions | job.versions,
        batch_size=run.batch_size,
        parameters=run.parameters or None,
        trainable_parameters=run.trainable_parameters if run.parameters else None,
        tensor_peak_bytes=peaks.tensor,
        pool_peak_bytes=peaks.pool,
        breakdown=peaks.breakdown,
        outside_pool=libraries,
        attention_fallback=fallback_of(trace, placement, peaks.need, expandable=expandable),
        largest_allocation_bytes=peaks.largest,
        # The doubts are of separate things, so they add as independent errors do.
        likely_error=peaks.likely_error(hypot(LIKELY_ERROR, *run.doubts.values())),
        allowance_error_bytes=allowance_error(peaks, libraries, 0),
        assumptions=(f"dry run with {versions}", *map(printable, run.assumptions)),
        unmodelled=tuple(unmodelled),
        only_adds=frozenset(text for text, only_adds in unmodelled.items() if only_adds),
        warnings=tuple(map(printable, run.warnings)),
        peak_at=run.peak_at,
        phases=run.phases,
        growth=run.growth,
        host_bytes=host_bytes if run.host_bytes > _NOTABLE_HOST_BYTES else None,
        gpus=run.gpus if run.gpus > (job.gpus or 1) else None,
        refusals=_refusals(run, peaks.need, device),
    )
