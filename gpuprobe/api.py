"""What the commands do, for Python callers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from typing import Any

from msgspec.structs import replace

from gpuprobe.admit.decide import Policy, decide
from gpuprobe.admit.kernels import build_all
from gpuprobe.admit.need import estimate_on
from gpuprobe.admit.sizing import Progress, footprint_of
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.footprint import Estimate, Footprint
from gpuprobe.job.load import job_from_mapping, load_job
from gpuprobe.job.spec import Job
from gpuprobe.launch.learning import corrector
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.access import Access
from gpuprobe.probe.host import DEFAULT_TIMEOUT, HostProbe, probe_host
from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.units import parse_size
from gpuprobe.verdict import Reason, Verdict

JobLike = str | os.PathLike[str] | Mapping[str, Any] | Job

# Prometheus takes several seconds to answer for a thousand hosts.
_FLEET_TIMEOUT = 30.0


def devices(*, backends: Sequence[str] | None = None, timeout: float = DEFAULT_TIMEOUT) -> Snapshot:
    """This host's devices now, with their leases, and each backend's state."""
    return with_leases(probe_host(backends, timeout))


def estimate(
    job: JobLike, *, gpu: str | None = None, layers: bool = False, progress: Progress | None = None
) -> Estimate:
    """What a job (a file's path, or a mapping of its keys) needs on `gpu`, or on a generic CUDA card.

    Raises InputError for a bad job, and CannotTellError for a model that cannot be sized.
    """
    from gpuprobe.admit.catalogue import cards_holding, generic_device, what_if

    job = _as_job(job)
    device = what_if(gpu).devices[0] if gpu is not None else generic_device()
    footprint = footprint_of(job, layers=layers, progress=progress)
    return replace(_estimate_on(job, footprint, device), cards=cards_holding(job, footprint))


def preflight(
    job: JobLike,
    *,
    gpu: str | None = None,
    free: int | str | None = None,
    snapshot: Snapshot | str | os.PathLike[str] | None = None,
    server: str | None = None,
    prometheus: str | None = None,
    choose_any: bool = False,
    strict: bool = False,
    layers: bool = False,
    backends: Sequence[str] | None = None,
    timeout: float | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
    probe: HostProbe | None = None,
) -> Verdict:
    """Whether a job fits this host now, or the one other source of devices that is named.

    The verdict is true only when the job fits. Raises InputError for a bad job; any other failure is `unknown`.
    A `probe` that is already open stands in for `backends` and `timeout`.
    """
    job = _as_job(job)
    sources = {"--gpu": gpu, "--snapshot": snapshot, "--server": server, "--prometheus": prometheus}
    if len(named := [name for name, source in sources.items() if source is not None]) > 1:
        raise InputError(f"{' and '.join(named)} each name the devices to judge; give one")
    if free is not None and gpu is None:
        raise InputError("describes a what-if card, so it needs --gpu", key="--free")
    timeout = timeout or (_FLEET_TIMEOUT if prometheus else DEFAULT_TIMEOUT)
    stored = _stored_host(job, gpu, free, snapshot)
    # The caller's visible-device variables say nothing of a made-up card, or of a fleet.
    environ = {} if gpu or prometheus else os.environ
    policy = Policy(choose_any=choose_any or prometheus is not None, strict=strict, environ=environ)

    notes: list[str] = []

    def read_hosts() -> Sequence[Snapshot]:
        if stored:
            return [stored]
        if server is None and prometheus is None:
            return [_this_host(job, backends, timeout, probe)]
        return _remote_hosts(job, server, prometheus, replace(access or Access(), timeout=timeout), notes.append)

    verdict = _judge(job, read_hosts, policy, layers=layers, timeout=timeout, progress=progress)
    return replace(verdict, warnings=(*verdict.warnings, *notes))


def _judge(
    job: Job,
    read_hosts: Callable[[], Sequence[Snapshot]],
    policy: Policy,
    *,
    layers: bool,
    timeout: float,
    progress: Progress | None,
) -> Verdict:
    try:
        footprint = footprint_of(job, layers=layers, progress=progress)
    except CannotTellError as error:
        return Verdict(verdict="unknown", reasons=(Reason("unmodelled", str(error)),))
    try:
        hosts = read_hosts()  # After the estimate, which may be slow, so that the readings are fresh.
    except CannotTellError as error:
        verdict = Verdict(verdict="unknown", reasons=(Reason("no_device", str(error)),))
    else:
        built = build_all(job, hosts[0], timeout) if hosts else {}
        verdict = decide(job, footprint, hosts, policy, correct=corrector(job), built=built)
        if verdict.verdict == "rejected":
            from gpuprobe.admit.advice import advise

            verdict = advise(job, footprint, verdict, hosts, policy, built=built, progress=progress)
    if verdict.estimate is None:
        from gpuprobe.admit.catalogue import generic_device

        verdict = replace(verdict, estimate=_estimate_on(job, footprint, generic_device()))
    return verdict


def _as_job(job: JobLike) -> Job:
    if isinstance(job, Job):
        return job
    return job_from_mapping(job) if isinstance(job, Mapping) else load_job(job)


def _estimate_on(job: Job, footprint: Footprint, device: Device) -> Estimate:
    figures = estimate_on(footprint, device, job.runtime or device.native_runtime)
    correct = corrector(job)
    return correct(figures, device) if correct else figures


def _stored_host(
    job: Job, gpu: str | None, free: int | str | None, snapshot: Snapshot | str | os.PathLike[str] | None
) -> Snapshot | None:
    if gpu is not None:
        from gpuprobe.admit.catalogue import what_if

        try:
            free_bytes = parse_size(free) if isinstance(free, str) else free
        except ValueError as error:
            raise InputError(str(error), key="--free") from None
        return what_if(gpu, job.gpus or 1, free_bytes)
    if snapshot is None or isinstance(snapshot, Snapshot):
        return snapshot
    from gpuprobe.probe.saved import read_snapshot

    return read_snapshot(snapshot)


def _this_host(job: Job, backends: Sequence[str] | None, timeout: float, probe: HostProbe | None) -> Snapshot:
    with nullcontext(probe) if probe else HostProbe(backends, timeout) as opened:
        return with_leases(opened.snapshot(job.runtime))


def _remote_hosts(
    job: Job, server: str | None, prometheus: str | None, access: Access, warn: Callable[[str], None]
) -> list[Snapshot]:
    if server is not None:
        from gpuprobe.probe.remote import server_snapshot

        return [server_snapshot(server, access)]
    from gpuprobe.probe.fleet import fleet_snapshots

    assert prometheus is not None
    return fleet_snapshots(prometheus, access, kernels=bool(job.kernels), warn=warn)
