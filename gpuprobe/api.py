"""What the commands do, for Python callers."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from gpuprobe.admit.decide import decide
from gpuprobe.admit.kernels import build_all
from gpuprobe.admit.need import estimate_on
from gpuprobe.admit.placement import Policy, Question, likely_device, with_all_gpus
from gpuprobe.admit.sizing import footprint_of, resolved, with_gpus_used
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.footprint import GENERIC_CARD, Estimate, Footprint, Progress
from gpuprobe.job.load import job_from_mapping, load_job
from gpuprobe.job.spec import Job
from gpuprobe.launch.learning import corrector
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.access import Access
from gpuprobe.probe.host import DEFAULT_TIMEOUT, HostProbe, probe_host
from gpuprobe.snapshot import Device, HostMemory, Snapshot
from gpuprobe.units import parse_size
from gpuprobe.verdict import Reason, Verdict

if TYPE_CHECKING:
    from gpuprobe.capacity import CapacityPlan

JobLike = str | os.PathLike[str] | Mapping[str, Any] | Job

# Prometheus takes several seconds to answer for a thousand hosts.
_FLEET_TIMEOUT = 30.0


def devices(*, backends: Sequence[str] | None = None, timeout: float = DEFAULT_TIMEOUT) -> Snapshot:
    """This host's devices now, with their leases, and each backend's state.

    Args:
        backends: Probe only these backends.
        timeout: Seconds to wait for a driver.
    """
    return with_leases(probe_host(backends, timeout))


def estimate(
    job: JobLike,
    *,
    gpu: str | None = None,
    layers: bool = False,
    allow_network: bool = False,
    sandbox: bool = True,
    progress: Progress | None = None,
) -> Estimate:
    """What a job needs. Raises InputError for a bad job, and CannotTellError for one that cannot be sized.

    Args:
        job: A job file, a model, or a mapping of job keys, such as `{"command": ["python", "train.py"]}`.
        gpu: A card's name, or its usable memory. The default is a generic CUDA card.
        layers: Add the table of layers.
        allow_network: Let a dry run reach the network.
        sandbox: False lets a dry run go ahead where the kernel cannot isolate it.
        progress: Called with a line of text about slow work.
    """
    from gpuprobe.admit.catalogue import cards_holding, what_if

    job = _as_job(job, allow_network, sandbox)
    device = what_if(gpu).devices[0] if gpu is not None else GENERIC_CARD
    footprint = footprint_of(job, card=lambda: device, layers=layers, progress=progress)
    figures = _estimate_on(job, footprint, device)
    warnings = (*job.warnings, *footprint.on(device).warnings)
    return replace(figures, cards=cards_holding(job, footprint), assumptions=(*figures.assumptions, *warnings))


def preflight(
    job: JobLike,
    *,
    gpu: str | None = None,
    free: int | str | None = None,
    host_memory: int | str | None = None,
    snapshot: Snapshot | str | os.PathLike[str] | None = None,
    server: str | None = None,
    prometheus: str | None = None,
    choose_any: bool = False,
    strict: bool = False,
    layers: bool = False,
    allow_network: bool = False,
    sandbox: bool = True,
    backends: Sequence[str] | None = None,
    timeout: float | None = None,
    access: Access | None = None,
    progress: Progress | None = None,
    probe: HostProbe | None = None,
) -> Verdict:
    """Whether a job fits this host now, or the one other source of devices that is named.

    The verdict is true only when the job fits. Raises InputError for a bad job; any other failure is `unknown`.

    Args:
        job: A job file, a model, or a mapping of job keys, such as `{"command": ["python", "train.py"]}`.
        gpu: A what-if card, by its name or its usable memory. `plan` takes several.
        free: The free memory of each what-if card, in bytes or as text such as `"12GiB"`.
        host_memory: The what-if host's RAM.
        snapshot: Judge this snapshot, or the file that holds one.
        server: Judge the host of the daemon at this URL.
        prometheus: Judge every host that the Prometheus at this URL scrapes.
        choose_any: Choose among all visible devices, instead of judging the first ones.
        strict: Reject a tight fit.
        layers: Add the table of layers.
        allow_network: Let a dry run reach the network.
        sandbox: False lets a dry run go ahead where the kernel cannot isolate it.
        backends: Probe only these backends.
        timeout: Seconds to wait for a driver or a server.
        access: An `Access` with the credentials and certificates for a URL.
        progress: Called with a line of text about slow work.
        probe: A probe that is already open, in place of `backends` and `timeout`.
    """
    job = _as_job(job, allow_network, sandbox)
    sources = {"--gpu": gpu, "--snapshot": snapshot, "--server": server, "--prometheus": prometheus}
    if len(named := [name for name, source in sources.items() if source is not None]) > 1:
        raise InputError(f"{' and '.join(named)} each name the devices to judge; give one")
    for key, value in (("--free", free), ("--host-memory", host_memory)):
        if value is not None and gpu is None:
            raise InputError("describes a what-if card, so it needs --gpu", key=key)
    timeout = timeout or (_FLEET_TIMEOUT if prometheus else DEFAULT_TIMEOUT)
    stored = _stored_host(gpu, _size(free, "--free"), _size(host_memory, "--host-memory"), snapshot)
    # The caller's visible-device variables say nothing of a made-up card, or of a fleet.
    environ = {} if gpu or prometheus else _environment_of(job)
    policy = Policy(choose_any=choose_any or prometheus is not None, strict=strict, environ=environ)

    notes: dict[str, None] = {}

    def read_hosts(job: Job) -> Sequence[Snapshot]:
        if stored and gpu is not None:
            from gpuprobe.admit.catalogue import host_of

            return [host_of(stored.devices[0], job.gpus or 1, stored.host_memory)]
        if stored:
            return [stored]
        if server is None and prometheus is None:
            return [_this_host(job, backends, timeout, probe)]
        return _remote_hosts(job, server, prometheus, replace(access or Access(), timeout=timeout), notes.setdefault)

    verdict = _judge(job, read_hosts, policy, layers=layers, timeout=timeout, progress=progress)
    return replace(verdict, warnings=(*verdict.warnings, *notes))


def plan(
    job: JobLike,
    *,
    gpu: str | Sequence[str] = (),
    host_memory: int | str | None = None,
    strict: bool = False,
    allow_network: bool = False,
    sandbox: bool = True,
    backends: Sequence[str] | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
) -> CapacityPlan:
    """For each kind of card: the fewest GPUs, the largest batch, the longest sequence, and a server's requests.

    Raises InputError for a bad job, and CannotTellError for one that cannot be sized.

    Args:
        job: A job file, a model, or a mapping of job keys, such as `{"command": ["python", "train.py"]}`.
        gpu: One or more cards. The default is this host's, or else a short list of common ones.
        host_memory: The RAM of each host, in bytes or as text such as `"256GiB"`.
        strict: Count a tight fit as no fit.
        allow_network: Let a dry run reach the network.
        sandbox: False lets a dry run go ahead where the kernel cannot isolate it.
        backends: Probe only these backends.
        timeout: Seconds to wait for a driver.
        progress: Called with a line of text about slow work.
    """
    from gpuprobe.admit.planning import plan_job

    job, names = _as_job(job, allow_network, sandbox), [gpu] if isinstance(gpu, str) else gpu
    size = _size(host_memory, "--host-memory")
    host = None if names else _this_host(job, backends, timeout, None)
    ram = None if size is None else HostMemory(available_bytes=size)
    return plan_job(
        job, names, host, ram, Policy(choose_any=True, strict=strict, environ=os.environ), progress, corrector
    )


def _judge(
    job: Job,
    read_hosts: Callable[[Job], Sequence[Snapshot]],
    policy: Policy,
    *,
    layers: bool,
    timeout: float,
    progress: Progress | None,
) -> Verdict:
    with suppress(CannotTellError):  # The last reading reports it.
        job = with_all_gpus(job, partial(read_hosts, job), policy)
    try:
        footprint = footprint_of(job, card=partial(_card, job, read_hosts, policy), layers=layers, progress=progress)
    except CannotTellError as error:
        return Verdict(verdict="unknown", reasons=(Reason("unmodelled", str(error)),))
    job = with_gpus_used(job, footprint)
    try:
        hosts = read_hosts(job)  # After the estimate, which may be slow, so that the readings are fresh.
    except CannotTellError as error:
        verdict = Verdict(verdict="unknown", reasons=(Reason("no_device", str(error)),))
    else:
        question = Question(job, footprint, policy, corrector(job), build_all(job, hosts[0], timeout) if hosts else {})
        verdict = decide(job, footprint, hosts, policy, correct=question.correct, built=question.built)
        if verdict.verdict == "rejected":
            from gpuprobe.admit.advice import advise

            verdict = advise(question, verdict, hosts, progress)
    if verdict.estimate is None:
        verdict = replace(verdict, estimate=_estimate_on(job, footprint, GENERIC_CARD))
    return verdict


def _card(job: Job, read_hosts: Callable[[Job], Sequence[Snapshot]], policy: Policy) -> Device:
    with suppress(CannotTellError):  # The last reading reports it.
        return likely_device(job, read_hosts(job), policy)
    return GENERIC_CARD


def _as_job(job: JobLike, allow_network: bool, sandbox: bool) -> Job:
    if not isinstance(job, Job):
        job = job_from_mapping(job) if isinstance(job, Mapping) else load_job(job)
    return resolved(replace(job, allow_network=allow_network, sandbox=sandbox))


def _environment_of(job: Job) -> Mapping[str, str]:
    """Ours, as the command's own prefixes change it: `CUDA_VISIBLE_DEVICES=1 python train.py` gets GPU 1."""
    if job.command:
        from gpuprobe.launch.command import own_choice_of_devices

        if (chosen := own_choice_of_devices(job.command)) is not None:
            return chosen
    return os.environ


def _estimate_on(job: Job, footprint: Footprint, device: Device) -> Estimate:
    figures = estimate_on(footprint, device, job.runtime or device.native_runtime)
    correct = corrector(job)
    return correct(figures, device) if correct else figures


def _size(size: int | str | None, key: str) -> int | None:
    try:
        return parse_size(size) if isinstance(size, str) else size
    except ValueError as error:
        raise InputError(str(error), key=key) from None


def _stored_host(
    gpu: str | None, free: int | None, host_memory: int | None, snapshot: Snapshot | str | os.PathLike[str] | None
) -> Snapshot | None:
    if gpu is not None:
        from gpuprobe.admit.catalogue import what_if

        return what_if(gpu, 1, free, host_memory)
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
