"""Which of one host's devices a job would get, and how each of them fares."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.admit import checks
from gpuprobe.admit.kernels import Built, Launch
from gpuprobe.admit.need import estimate_on
from gpuprobe.backends.registry import BACKENDS_OF
from gpuprobe.footprint import GENERIC_CARD, Estimate, Footprint
from gpuprobe.job.spec import Job
from gpuprobe.probe.visible import visible_devices
from gpuprobe.snapshot import Device, Runtime, Snapshot
from gpuprobe.units import format_size
from gpuprobe.verdict import ABOUT_SIZE, DOUBTS, Outcome, Reason

Correct = Callable[[Estimate, Device], Estimate]

BEST_FIRST: tuple[Outcome, ...] = ("fits", "unknown", "rejected")


class Policy(Struct, frozen=True, kw_only=True):
    # Choose among all visible devices, instead of judging the first ones.
    choose_any: bool = False
    strict: bool = False
    # Where the visible-device variables are read from.
    environ: Mapping[str, str] = {}


class Question(Struct, frozen=True):
    job: Job
    footprint: Footprint
    policy: Policy
    correct: Correct | None
    built: Built


class DeviceFit(Struct, frozen=True):
    device: Device
    # As it is on this device.
    footprint: Footprint
    estimate: Estimate
    reasons: tuple[Reason, ...]
    margin: int | None
    tight: bool

    @property
    def rank(self) -> tuple[int, bool, float]:
        """Lower is better: what fits, then a GPU before a CPU, then the most room."""
        room = -float("inf") if self.margin is None else self.margin
        return BEST_FIRST.index(outcome_of(self.reasons)), self.device.type == "cpu", -room


class HostFit(Struct, frozen=True):
    snapshot: Snapshot
    runtime: Runtime
    chosen: Sequence[DeviceFit]
    # Every device that could take a rank, best first, visible or not unless the policy chooses.
    usable: Sequence[DeviceFit]
    reasons: tuple[Reason, ...]
    warnings: tuple[str, ...] = ()


def outcome_of(reasons: Iterable[Reason]) -> Outcome:
    codes = {reason.code for reason in reasons}
    return "rejected" if codes - DOUBTS else "unknown" if codes else "fits"


def fit_host(question: Question, snapshot: Snapshot) -> HostFit:
    job, policy = question.job, question.policy
    count = job.gpus or 1
    runtime, warnings = _runtime(job, snapshot)
    eligible = [device for device in snapshot.devices if device.type != "cpu" or job.runtime == "opencl"]
    visible = visible_devices(eligible, runtime, policy.environ)
    pool = (
        visible.devices if policy.choose_any or not policy.environ else visible_devices(eligible, runtime, {}).devices
    )
    candidates = {device.uuid: device for device in (*pool, *visible.devices)}
    fits = {uuid: _fit_device(question, snapshot, device, runtime) for uuid, device in candidates.items()}
    ranked = sorted(fits.values(), key=lambda fit: fit.rank)
    usable = _alike_first([fit for fit in ranked if not fit.reasons], count)

    if policy.choose_any:
        chosen = usable[:count] if len(usable) >= count else ranked[:count]
    else:
        chosen = [fits[device.uuid] for device in visible.devices[:count]]
    reasons = list(_without_repeats(chosen))
    if chosen and not chosen[0].footprint.may_be_less:
        reasons += checks.host_memory_reasons(chosen[0].estimate, [fit.device for fit in chosen], snapshot)
    if not policy.choose_any and not visible.order_certain and 0 < len(usable) < len(ranked):
        order = f"{runtime} may number these cards in another order, and only some of them can take the job"
        reasons = [Reason("no_device", f"{order}; name the ones to use by UUID")]

    if failure := _failure(snapshot, runtime) or (runtime == "opencl" and _vanished(snapshot)):
        reasons.insert(0, Reason("no_device", failure))
    elif not chosen:
        reasons.append(Reason("no_device", _nothing_visible(snapshot, runtime, visible.note)))
    elif len(chosen) < count:
        because = f" ({visible.note})" if visible.note else ""
        reasons.append(Reason("gpu_count", f"the job asks for {count} GPUs, but {runtime} sees {len(chosen)}{because}"))
    elif visible.note and reasons:
        warnings.append(visible.note)
    return HostFit(snapshot, runtime, chosen, usable, tuple(reasons), tuple(warnings))


def _without_repeats(chosen: Sequence[DeviceFit]) -> Iterator[Reason]:
    """Cards that fail alike, in all but their number, are reported through the first of them."""
    alike: dict[tuple[str, str], list[Reason]] = {}
    for fit in chosen:
        for reason in fit.reasons:
            message = reason.message.replace(fit.device.label, "") if reason.code in ABOUT_SIZE else reason.message
            alike.setdefault((reason.code, message), []).append(reason)
    for first, *others in alike.values():
        more = f" (and so for {len(others)} more of its GPUs)" if any(other != first for other in others) else ""
        yield replace(first, message=first.message + more)


def unsized(job: Job, policy: Policy) -> Question:
    """The question of a job whose size is not known yet, which tells the devices that it could get."""
    return Question(replace(job, kernels=()), Footprint(method="declared", breakdown={}), policy, None, {})


def with_all_gpus(job: Job, read_hosts: Callable[[], Sequence[Snapshot]], policy: Policy) -> Job:
    """The job with a real host's GPU count, where its launcher starts a process for each GPU that it finds."""
    if not job.is_command or job.gpus is not None:
        return job
    from gpuprobe.job.command import command_of

    if not command_of(job).all_gpus:
        return job
    question = unsized(job, replace(policy, choose_any=True))
    count = max((len(fit_host(question, host).usable) for host in read_hosts()), default=0)
    return replace(job, gpus=count) if count > 1 else job


def likely_device(job: Job, hosts: Sequence[Snapshot], policy: Policy) -> Device:
    """The card that the job would be judged on, before its size is known: of those that it could get, the roomiest."""
    firsts = [fit for host in hosts for fit in fit_host(unsized(job, policy), host).chosen[:1]]
    return min(firsts, key=lambda fit: fit.rank).device if firsts else GENERIC_CARD


def _fit_device(question: Question, snapshot: Snapshot, device: Device, runtime: Runtime) -> DeviceFit:
    job, footprint = question.job, question.footprint.on(device)
    estimate = estimate_on(footprint, device, runtime)
    if question.correct:
        estimate = question.correct(estimate, device)
    reasons = [
        *checks.state_reasons(job, device),
        *checks.memory_reasons(job, footprint, estimate, device),
        *checks.allocation_reasons(job, estimate, device, runtime),
    ]
    for kernel in job.kernels:
        reasons += Launch(kernel, device, runtime, question.built).reasons(can_build=snapshot.origin != "what-if")
    margin = checks.margin_on(job, estimate, device)
    if footprint.may_be_less:  # The figures bound nothing, so they can neither reject the job nor give a margin.
        return DeviceFit(
            device, footprint, estimate, tuple(r for r in reasons if r.code not in ABOUT_SIZE), margin, False
        )
    room = checks.room_to_grow(footprint, device, margin)
    tight = not reasons and room is not None and room < estimate.likely_error_bytes
    if tight and question.policy.strict:
        error = format_size(estimate.likely_error_bytes)
        reasons.append(Reason("memory", f"the fit on {device.label} is within the estimate's likely error of {error}"))
    return DeviceFit(device, footprint, estimate, tuple(reasons), margin, tight)


def _alike_first(usable: list[DeviceFit], count: int) -> list[DeviceFit]:
    """Ranks wait for the slowest, so lead with the best kind of card of which there are enough."""
    names = [fit.device.name for fit in usable]
    best = next((name for name in names if names.count(name) >= count), None)
    return sorted(usable, key=lambda fit: fit.device.name != best)


def _runtime(job: Job, snapshot: Snapshot) -> tuple[Runtime, list[str]]:
    if job.runtime:
        return job.runtime, []
    native = {device.native_runtime for device in snapshot.devices if device.type != "cpu"}
    # A runtime whose probe failed may well be the job's, so it is not passed over for another.
    present = [runtime for runtime in BACKENDS_OF if runtime in native or _failure(snapshot, runtime)]
    if "cuda" in present and "hip" in present:
        return "cuda", ["this host has NVIDIA and AMD cards, and cuda was assumed; set `runtime: hip` for the others"]
    return (present[0] if present else "cuda"), []


def _failure(snapshot: Snapshot, runtime: Runtime) -> str | None:
    backends = [backend for backend in snapshot.backends if backend.name in BACKENDS_OF[runtime]]
    down = [backend for backend in backends if backend.state == "down"]
    if not down or any(backend.state == "up" for backend in backends):
        return None
    return "; ".join(f"the {backend.name} probe failed: {backend.detail or 'no answer'}" for backend in down)


def _vanished(snapshot: Snapshot) -> str | None:
    """A daemon leaves out the cards of a backend that has gone down, but OpenCL would still give them to the job."""
    listed = {device.native_runtime for device in snapshot.devices}
    once_up = {backend.name for backend in snapshot.backends if backend.last_success}
    lost = (runtime for runtime, names in BACKENDS_OF.items() if runtime not in listed and once_up & {*names})
    return next(filter(None, (_failure(snapshot, runtime) for runtime in lost)), None)


def _nothing_visible(snapshot: Snapshot, runtime: Runtime, note: str | None) -> str:
    if note:
        return f"no device is visible to {runtime}: {note}"
    if any(device.type != "cpu" for device in snapshot.devices):
        return f"none of the devices on {snapshot.host} runs {runtime}"
    cpu = (
        ", only a CPU device, which takes jobs with `runtime: opencl`"
        if snapshot.devices and runtime != "opencl"
        else ""
    )
    return (
        f"no GPU was found on {snapshot.host}{cpu}; `gpuprobe doctor` says why, and `--gpu NAME` tries a what-if card"
    )
