"""What would make a rejected job fit. Every suggestion has been estimated and judged like the job itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuprobe.admit.kernels import Built, Launch
from gpuprobe.admit.more_cards import more_cards
from gpuprobe.admit.need import HISTORY
from gpuprobe.admit.placement import Question
from gpuprobe.admit.remedies import Change
from gpuprobe.admit.search import Outcome, Search, Variants
from gpuprobe.admit.smaller_job import SmallerJob
from gpuprobe.estimator import dispatch
from gpuprobe.footprint import Progress
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Runtime, Snapshot
from gpuprobe.verdict import ABOUT_SIZE, Reason, Suggestion, Verdict

_NO_CHANGE = Change({}, "")


def advise(
    question: Question, verdict: Verdict, hosts: Sequence[Snapshot], progress: Progress | None = None
) -> Verdict:
    """The verdict with its suggestions, where a change to the job could answer every reason."""
    codes = {reason.code for reason in verdict.reasons}
    if verdict.verdict != "rejected" or not verdict.devices or codes - {*ABOUT_SIZE, "work_group"}:
        return verdict
    if codes == {"growth"}:  # A smaller job would only fail later. The reason names the line to change.
        return verdict
    fullest = min(verdict.devices, key=lambda device: device.margin_bytes or 0)
    judged = [host for host in hosts if host.host in {device.host for device in verdict.devices}]
    host = next(host for host in judged if host.host == fullest.host)
    device = next(device for device in host.devices if device.uuid == fullest.uuid)
    missed = verdict.estimate.breakdown.get(HISTORY, 0) if verdict.estimate else 0
    variants = Variants(question.job, question.footprint, device, progress)
    search = Search(variants, question, device, lambda _: judged, missed_bytes=missed)

    base = (
        _legal_kernels(question.job, device, fullest.runtime, question.built) if "work_group" in codes else _NO_CHANGE
    )
    if base is None:
        return verdict
    if codes == {"work_group"}:
        return replace(verdict, suggestions=tuple(_suggestions(search, [base])))
    smaller = SmallerJob(search, verdict, base)
    found = [*_suggestions(search, smaller.changes()), *_alternatives(search)]
    # Each try of a command is a dry run, and one with no launcher cannot be spread.
    passed_over = variants.slow and (question.job.world_size == 1 or smaller.largest_batch(base))
    if not passed_over and (spread := more_cards(search, host, base)):
        found += _suggestions(spread.search, [spread.change])
    suggestions = tuple({repr(each.command or each.set): each for each in found}.values())
    return replace(verdict, suggestions=suggestions, reasons=_with_remark(verdict.reasons, smaller.remark_on_batch()))


def _suggestions(search: Search, changes: Sequence[Change]) -> Iterator[Suggestion]:
    for change in changes:
        yield from _if_it_fits(search.variants.job, search.run(change.settings, whole=True), change)


def _alternatives(search: Search) -> Iterator[Suggestion]:
    job = search.variants.job
    for changed, summary in dispatch.alternatives(job, search.variants.footprint, search.device):
        keys = [key for key in KEYS if key != "command" and getattr(changed, key, None) != getattr(job, key, None)]
        settings = {key: msgspec.to_builtins(getattr(changed, key)) for key in keys}
        yield from _if_it_fits(job, search.judge(changed), Change(settings, summary))


def _if_it_fits(job: Job, outcome: Outcome | None, change: Change) -> Iterator[Suggestion]:
    if outcome and outcome.verdict.fits and outcome.verdict.estimate:
        yield Suggestion(
            set=change.settings,
            required_bytes=outcome.verdict.estimate.required_bytes,
            tight=outcome.verdict.tight,
            summary=change.summary,
            command=outcome.job.command if outcome.job.is_command else None,
            files=_file_edits(job, change),
        )


def _file_edits(job: Job, change: Change) -> dict[str, dict[str, Any]] | None:
    if not job.recipe:
        return None
    from gpuprobe.job.foreign.edits import file_edits

    return file_edits(job, change.settings)


def _with_remark(reasons: Sequence[Reason], remark: str | None) -> tuple[Reason, ...]:
    first = next(reason for reason in reasons if reason.code in ABOUT_SIZE)
    return tuple(replace(r, message=f"{r.message}; {remark}") if remark and r is first else r for r in reasons)


def _legal_kernels(job: Job, device: Device, runtime: Runtime, built: Built) -> Change | None:
    kernels = []
    for kernel in job.kernels:
        launch = Launch(kernel, device, runtime, built)
        if any(reason.code == "work_group" for reason in launch.reasons(can_build=False)):
            if (legal := launch.legal_size()) is None:
                return None
            kernel = replace(kernel, local_size=legal)
        written = msgspec.json.decode(msgspec.json.encode(kernel))
        kernels.append({key: value for key, value in written.items() if value is not None})
    return Change({"kernels": kernels}, "launch with legal work-group sizes")
