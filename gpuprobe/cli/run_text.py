"""What `gpuprobe run` says around a job. All of it goes to standard error, since standard output is the job's."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import click

from gpuprobe.admit.need import HISTORY
from gpuprobe.admit.placement import Question
from gpuprobe.cli.output import progress_line, wrap, write_error
from gpuprobe.launch.admission import Attempt
from gpuprobe.launch.run import Report
from gpuprobe.launch.signals import name_of
from gpuprobe.leases.folder import folder_weakness, lease_folder
from gpuprobe.text import counted
from gpuprobe.units import format_size
from gpuprobe.verdict import Verdict

# How often a log is told that the wait goes on, when nothing about it has changed.
_REMINDER_SECONDS = 300
_EFFECTS = {
    "out_of_memory": "it ran out of memory, and later preflights will allow for that",
    "cut_short": "the run was cut short, so it teaches nothing",
}


def say(message: str) -> None:
    write_error(wrap(message, "gpuprobe: ", "  ").replace("gpuprobe:", click.style("gpuprobe:", bold=True), 1))


def format_duration(seconds: float) -> str:
    minutes, whole = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}h{minutes:02}m" if hours else f"{minutes}m{whole:02}s" if minutes else f"{whole}s"


@contextmanager
def waiting_line(since: float, patience: float | None) -> Iterator[Callable[[Attempt], None]]:
    """A line that is rewritten on a terminal. A log gets a new one when the place in the queue changes."""
    told: tuple[int, float] | None = None

    def show(attempt: Attempt) -> None:
        nonlocal told
        waited = time.monotonic() - since
        limit = f" of {format_duration(patience)}" if patience and patience != float("inf") else ""
        behind = f" behind {counted(attempt.ahead, 'job')}" if attempt.ahead else ""
        line = f"waiting {format_duration(waited)}{limit}{behind}: {_wanted(attempt.verdict)}"
        if os.isatty(2) or told is None or told[0] != attempt.ahead or waited - told[1] > _REMINDER_SECONDS:
            told = attempt.ahead, waited
            report(line)

    with progress_line(say) as report:
        yield show


def _wanted(verdict: Verdict) -> str:
    short = min(verdict.devices, key=lambda device: device.margin_bytes or 0, default=None)
    if short is None or (short.margin_bytes or 0) >= 0:
        return verdict.reasons[0].message
    if short.total_bytes is not None and short.total_bytes < short.required_bytes:
        return f"needs {format_size(short.required_bytes)}, and the GPUs of that size are busy"
    return f"needs {format_size(short.required_bytes)}, GPU {short.index} has {format_size(short.available_bytes)}"


def refusal(question: Question, attempt: Attempt, patience: float | None) -> None:
    from gpuprobe.admit.advice import advise
    from gpuprobe.cli.render import verdict_text

    job, verdict = question.job, attempt.verdict
    if not attempt.only_the_queue:
        if verdict.verdict == "rejected":
            with progress_line(say) as progress:
                verdict = advise(question, verdict, [attempt.snapshot], progress)
        write_error(verdict_text(verdict, job) + "\n")
    if question.footprint.unmodelled:
        why = "its need is unknown; declare it with --set memory=SIZE"
    elif attempt.hopeless:
        why = "it could never fit here, even with every other job gone"
    elif verdict.verdict == "unknown":
        why = "there is no telling whether it fits"
    elif patience is not None:
        why = f"gave up after waiting {format_duration(patience)}"
        why += f", with {counted(attempt.ahead, 'job')} still ahead" if attempt.ahead else ""
    elif attempt.only_the_queue:
        why = f"the memory is spoken for by {counted(attempt.ahead, 'job')} in the queue; --wait joins it"
    else:
        why = "it does not fit now; --wait queues it until it does"
    say(f"not launched: {why}")


def admitted(attempt: Attempt) -> None:
    verdict = attempt.verdict
    size = format_size(max(device.required_bytes for device in verdict.devices))
    first, *others = verdict.devices
    indices = ", ".join(str(device.index) for device in verdict.devices)
    where = f"each of GPUs {indices}" if others else f"GPU {indices} ({first.name})"
    if attempt.lease:
        say(f"leased {size} on {where}")
    else:
        say(f"warning: {lease_folder()} is full, so the job runs on {where} with no lease to keep others off")
    assumptions = verdict.estimate.assumptions if verdict.estimate else ()
    for note in (note for note in assumptions if note.startswith("history:")):
        say(note)
    for warning in filter(None, (*verdict.warnings, folder_weakness())):
        say(f"warning: {warning}")


def conclusion(report: Report, verdict: Verdict, status: int) -> None:
    if os.isatty(2):
        write_error("")  # A progress bar or a ^C leaves the cursor in mid-line.
    say(_measurement(report, verdict))
    for note in report.notes:
        say(note)
    if report.explanation is None:
        return
    ending = f"was killed by {name_of(-status)}" if status < 0 else f"failed with status {status}"
    if report.explanation.cause == "unknown":
        say(f"the job {ending}, and its output shows no GPU cause")
    else:
        from gpuprobe.cli.explain import explanation_text

        say(f"the job {ending}")
        write_error("\n" + explanation_text(report.explanation))


def _measurement(report: Report, verdict: Verdict) -> str:
    estimate, peak = verdict.estimate, report.usage.peak
    assert estimate is not None
    beside = f"{'declared' if estimate.method == 'declared' else 'estimated'} {format_size(estimate.required_bytes)}"
    if estimate.method == "declared" and HISTORY in estimate.breakdown:
        beside = f"leased {format_size(estimate.required_bytes)}"
    if peak is None:
        return f"peak unknown, {beside}: no GPU memory was traced to the job"
    change = f" ({peak / estimate.required_bytes - 1:+.0%})" if estimate.required_bytes else ""
    effect = _EFFECTS.get(report.outcome)
    if report.outcome == "untraced" and report.usage.doubt:
        effect = f"{report.usage.doubt}, so the run teaches nothing"
    return f"peak {format_size(peak)}, {beside}{change}{f'; {effect}' if effect else ''}"
