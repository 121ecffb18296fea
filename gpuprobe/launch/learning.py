"""What earlier runs of a job prove about its need, and the estimate corrected by that."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING

from msgspec.structs import replace

from gpuprobe.admit.need import HISTORY
from gpuprobe.errors import InputError
from gpuprobe.footprint import Estimate
from gpuprobe.job.spec import Job
from gpuprobe.launch.history_file import history_path
from gpuprobe.snapshot import Device
from gpuprobe.text import fold
from gpuprobe.units import GIB, MIB, format_size

if TYPE_CHECKING:
    from gpuprobe.launch.history import Run

# Samples can miss a spike, so a peak is taken to be enough only with this share added.
SPIKE_ALLOWANCE = 0.10
# The least that a job can have been short by: drivers hand out memory in pages of this size.
_PAGE = 2 * MIB


def corrector(job: Job) -> Callable[[Estimate, Device], Estimate] | None:
    """Corrects this job's estimate on a device by the user's history; None when no run there was conclusive."""
    if not os.path.exists(history_path()):
        return None
    from gpuprobe.launch.history import read_history
    from gpuprobe.launch.identity import command_digest, job_digest, last_edit

    try:
        runs = read_history(job_digest(job)).runs
        edited = last_edit(job.command) if runs and job.command else 0
    except OSError:
        return None
    command = command_digest(job.command) if runs and job.command else None
    runs_here = [run for run in runs if run.gpus == (job.gpus or 1) and command in (None, run.command)]
    conclusive = [run for run in runs_here if run.outcome in ("finished", "out_of_memory")]
    highest = max((run.peak_bytes or 0 for run in runs), default=0)
    return partial(_corrected, job, conclusive, highest, edited) if conclusive else None


def _corrected(
    job: Job, conclusive: Sequence[Run], highest: int, edited: float, estimate: Estimate, device: Device
) -> Estimate:
    """`highest` is the largest peak of any run of the job, whatever its command, card and outcome.

    `edited` is when a file that the command may read last changed.
    """
    if estimate.serving:  # Its cache fills whatever is left, so neither a peak nor a failure tells its need.
        return estimate
    runs = [run for run in conclusive if run.parameters == estimate.parameters and _same_kind(run, device)]
    if too_little := _too_little(runs):
        estimate = _raised(estimate, too_little, "it" if job.command else "one of its commands")
    peaks = [run.peak_bytes for run in runs if run.outcome == "finished" and run.peak_bytes]
    if not peaks:
        return estimate
    if not job.command:  # The finished run may have been a smoke test of the same job file.
        note = f"history: one of its commands finished on this kind of card with a peak of {format_size(max(peaks))}"
        return replace(estimate, assumptions=(*estimate.assumptions, f"{note}; name it after -- to have that count"))
    # A changed estimate means that a file behind the job has changed, and perhaps its need with it.
    current = (run for run in runs if run.outcome == "finished" and run.time + run.seconds >= edited)
    unchanged = any(run.estimated_bytes == estimate.required_bytes for run in current)
    enough = max(round(highest * (1 + SPIKE_ALLOWANCE)), too_little + _PAGE)
    # Another node's ranks may hold more than those that were sampled here.
    may_lower = job.memory is None and not estimate.unmodelled and (job.nodes or 1) == 1
    if may_lower and unchanged and enough < estimate.required_bytes:
        return _lowered(estimate, max(peaks), highest, enough)
    return _confirmed(estimate, max(peaks), highest)


def _same_kind(run: Run, device: Device) -> bool:
    if device.uuid.startswith("what-if"):
        return _catalogue_name(run.device) == device.name
    # What is usable of one model of card varies a little with the driver.
    close = abs((run.total_bytes or 0) - (device.total_bytes or 0)) < GIB
    return close and fold(run.device) == fold(device.name)


def _catalogue_name(driver_name: str) -> str | None:
    from gpuprobe.admit.catalogue import what_if

    try:
        return what_if(driver_name).devices[0].name
    except InputError:
        return None


def _too_little(runs: Sequence[Run]) -> int:
    """The most memory that the job ran out of, leaving aside failures that its command has since outdone."""
    rooms: dict[str, list[int]] = {}
    for run in runs:
        known = rooms.setdefault(run.command, [])
        if run.room_bytes:
            known.append(run.room_bytes)
        elif run.peak_bytes:
            known[:] = [room for room in known if room < run.peak_bytes * (1 + SPIKE_ALLOWANCE)]
    return max((room for known in rooms.values() for room in known), default=0)


def _raised(estimate: Estimate, room: int, subject: str) -> Estimate:
    note = f"history: {subject} ran out of memory on this kind of card with {format_size(room)} to use"
    if room < estimate.required_bytes:
        return replace(estimate, assumptions=(*estimate.assumptions, f"{note}, which is less than this need"))
    required = room + _PAGE
    effect = "so the need is raised to just above that, and may be more; `gpuprobe history JOB --forget` undoes this"
    return replace(
        estimate,
        required_bytes=required,
        expected_bytes=max(estimate.expected_bytes, required),
        # How much more it needs is unknown, and the estimate has been wrong by this much already.
        likely_error_bytes=max(estimate.likely_error_bytes, required - estimate.required_bytes, required // 10),
        breakdown=estimate.breakdown | {HISTORY: required - estimate.required_bytes},
        assumptions=(*estimate.assumptions, f"{note}, {effect}"),
    )


def _lowered(estimate: Estimate, peak: int, highest: int, required: int) -> Estimate:
    # A run does not show which part was too large, so each shrinks alike.
    breakdown = {part: size * required // estimate.required_bytes for part, size in estimate.breakdown.items()}
    breakdown[max(breakdown, key=breakdown.__getitem__)] += required - sum(breakdown.values())
    note = (
        f"history: it finished on this kind of card with {_peaks(peak, highest)}, so the need is lowered from "
        f"{format_size(estimate.required_bytes)}, leaving {SPIKE_ALLOWANCE:.0%} for spikes between samples; "
        "the parts are scaled to match"
    )
    return replace(
        estimate,
        required_bytes=required,
        expected_bytes=required,
        breakdown=breakdown,
        assumptions=(*estimate.assumptions, note),
    )


def _peaks(finished: int, highest: int) -> str:
    other = f" (another run reached {format_size(highest)})" if highest > finished else ""
    return f"a peak of {format_size(finished)}{other}"


def _confirmed(estimate: Estimate, peak: int, highest: int) -> Estimate:
    """Use is not need: a higher peak may be an allocator growing into free memory, so it only widens the doubt."""
    above = peak - estimate.required_bytes
    effect = "it may need less than it took, so the need stands" if above > 0 else "the need stands"
    note = f"history: it finished on this kind of card with {_peaks(peak, highest)}; {effect}"
    return replace(
        estimate,
        expected_bytes=max(peak, estimate.required_bytes),
        likely_error_bytes=max(estimate.likely_error_bytes, above),
        assumptions=(*estimate.assumptions, note),
    )
