"""The verdict: a pure function of a job's footprint and the hosts' snapshots."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from gpuprobe.admit.kernels import Built
from gpuprobe.admit.placement import BEST_FIRST, Correct, DeviceFit, HostFit, Policy, Question, fit_host, outcome_of
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job
from gpuprobe.leases.records import sharing_memory
from gpuprobe.probe.visible import export_variables
from gpuprobe.snapshot import Snapshot
from gpuprobe.units import format_size
from gpuprobe.verdict import JudgedDevice, Placement, Reason, Verdict

__all__ = ["Policy", "decide"]


def decide(
    job: Job,
    footprint: Footprint,
    hosts: Sequence[Snapshot],
    policy: Policy,
    *,
    correct: Correct | None = None,
    built: Built | None = None,
) -> Verdict:
    """Judge the best hosts, as many as the job has nodes. One host alone answers only for its own share."""
    question = Question(job, footprint, policy, correct, built or {})
    fits = sorted((fit_host(question, host) for host in hosts), key=_host_rank)
    if not fits:
        return Verdict(verdict="unknown", reasons=(Reason("no_device", "no host has fresh readings"),))
    fleet = len(hosts) > 1 or hosts[0].origin == "prometheus"
    if (job.nodes or 1) > 1:
        fits = _of_best_runtime(fits, job.nodes or 1)
    judged = fits[: job.nodes or 1]
    chosen = [fit for host in judged for fit in host.chosen]

    reasons = [*_host_reasons(job, fits, judged)] if fleet else [*judged[0].reasons]
    fullest = min(chosen, key=lambda fit: (not fit.reasons, fit.margin or 0), default=None)
    unmodelled = (fullest.footprint if fullest else footprint).unmodelled
    reasons += (Reason("unmodelled", f"not modelled: {setting}") for setting in unmodelled)
    outcome = outcome_of(reasons)
    known = not unmodelled or (outcome == "rejected" and fullest is not None and fullest.estimate.lower_bound)
    margins = [fit.margin for fit in chosen if fit.margin is not None and known]
    tight = [fit for fit in chosen if fit.tight and known]
    return Verdict(
        verdict=outcome,
        margin_bytes=min(margins) if margins and len(margins) == len(chosen) else None,
        tight=bool(tight),
        estimate=fullest.estimate if fullest else None,
        origin=judged[0].snapshot.origin,
        devices=tuple(_judged_device(host, fit) for host in judged for fit in host.chosen),
        reasons=tuple(dict.fromkeys(reasons)),
        warnings=tuple(dict.fromkeys(_warnings(question, judged, tight if outcome == "fits" else [], fleet=fleet))),
        placements=tuple(_placement(host) for host in fits if _can_take(question, host)),
        export=_export(question, judged[0]) if len(judged) == 1 else {},
    )


def _host_rank(host: HostFit) -> tuple[bool, int, float]:
    worst = max((fit.rank[-1] for fit in host.chosen), default=0)
    return not host.chosen, BEST_FIRST.index(outcome_of(host.reasons)), worst


def _of_best_runtime(fits: Sequence[HostFit], nodes: int) -> list[HostFit]:
    """No job spans NCCL and RCCL, so its hosts share a runtime: the one whose last host fares best."""
    runtimes = dict.fromkeys(host.runtime for host in fits)
    groups = ([host for host in fits if host.runtime == runtime] for runtime in runtimes)
    return min(groups, key=lambda group: (len(group) < nodes, _host_rank(group[:nodes][-1])))


def _host_reasons(job: Job, fits: Sequence[HostFit], judged: Sequence[HostFit]) -> Iterator[Reason]:
    nodes, able = job.nodes or 1, sum(not host.reasons for host in fits)
    possible = sum(outcome_of(host.reasons) != "rejected" for host in fits if host.chosen)
    if nodes > 1 and possible < nodes and fits[0].chosen:
        hosts = f"{able} of the {len(fits)} that run {fits[0].runtime}"
        yield Reason("gpu_count", f"the job asks for {nodes} hosts, and {hosts} can take it now")
    for host in judged:
        yield from (Reason(reason.code, f"{host.snapshot.host}: {reason.message}") for reason in host.reasons)


def _warnings(
    question: Question, judged: Sequence[HostFit], tight: Sequence[DeviceFit], *, fleet: bool
) -> Iterator[str]:
    job, origin = question.job, judged[0].snapshot.origin
    yield from job.warnings
    for fit in judged[0].chosen[:1]:
        yield from fit.footprint.warnings
        if (
            fit.margin is not None
            and not fit.footprint.unmodelled
            and 0 < -fit.margin < fit.estimate.likely_error_bytes
        ):
            error = format_size(fit.estimate.likely_error_bytes)
            yield f"the shortfall is within the estimate's likely error of {error}, so the job might run all the same"
        if fit.estimate.host_bytes and judged[0].snapshot.host_memory is None:
            how = "--host-memory SIZE checks that" if origin == "what-if" else "this host does not report what it has"
            yield f"the job also needs {format_size(fit.estimate.host_bytes)} of host RAM; {how}"
    for fit in tight[:1]:
        error = format_size(fit.estimate.likely_error_bytes)
        yield f"tight: the margin is within the estimate's likely error of {error}; --strict rejects such a fit"
    if (job.nodes or 1) > 1 and not fleet and origin != "what-if":
        yield f"only one of the job's {job.nodes} hosts was judged; --prometheus judges them all"
    if origin == "what-if" and any(kernel.source for kernel in job.kernels):
        yield "no kernel can be built on a what-if card, and a kernel's own limits may be below the card's"
    for host in judged:
        yield from host.warnings
        for fit in host.chosen:
            limits = fit.device.limits.get(host.runtime)
            limit = limits.max_allocation_bytes if limits and host.runtime == "opencl" else None
            if limit and fit.estimate.largest_allocation_bytes is None and limit < fit.estimate.required_bytes:
                yield f"opencl allows {format_size(limit)} in one buffer; give `largest_allocation` to have it checked"
            yield from (f"{fit.device.label}: {warning}" for warning in fit.device.warnings)
            if fit.device.unified_memory:
                yield f"{fit.device.label} shares the host's memory, so the job's own host memory comes out of it too"


def _can_take(question: Question, host: HostFit) -> bool:
    doubted = any(fit.footprint.unmodelled for fit in host.usable) or (question.policy.choose_any and host.reasons)
    short_of_ram = any(reason.code == "host_memory" for reason in host.reasons)
    return not (doubted or short_of_ram) and len(host.usable) >= (question.job.gpus or 1)


def _placement(host: HostFit) -> Placement:
    devices = sorted((fit.device for fit in host.usable), key=lambda device: device.index)
    return Placement(
        host=host.snapshot.host,
        uuids=tuple(device.uuid for device in devices),
        indices=tuple(device.index for device in devices),
    )


def _export(question: Question, host: HostFit) -> dict[str, str]:
    needed = question.policy.choose_any or host.reasons
    if not needed or not _can_take(question, host) or host.snapshot.origin == "what-if":
        return {}
    best = [fit.device for fit in host.usable[: question.job.gpus or 1]]
    return export_variables(best, host.snapshot.devices, host.runtime)


def _judged_device(host: HostFit, fit: DeviceFit) -> JudgedDevice:
    device = fit.device
    sharing = sharing_memory(device, host.snapshot) if host.snapshot.leases else set()
    return JudgedDevice(
        host=host.snapshot.host,
        uuid=device.uuid,
        index=device.index,
        name=device.name,
        runtime=host.runtime,
        total_bytes=device.total_bytes,
        free_bytes=device.free_bytes,
        available_bytes=device.available_bytes,
        required_bytes=fit.estimate.required_bytes,
        margin_bytes=fit.margin,
        processes=device.processes,
        leases=tuple(lease for lease in host.snapshot.leases if lease.uuid in sharing),
    )
