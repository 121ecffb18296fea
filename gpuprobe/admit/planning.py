"""For each kind of card: the fewest that hold a job, and its largest batch and longest sequence."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from msgspec.structs import asdict, replace

from gpuprobe.admit.catalogue import host_of, what_if
from gpuprobe.admit.need import HISTORY, estimate_on
from gpuprobe.admit.placement import Correct, Policy, Question, fit_host, unsized
from gpuprobe.admit.remedies import Settings
from gpuprobe.admit.scale_out import GPUS_PER_HOST, fewest_gpus
from gpuprobe.admit.search import Search, Variants
from gpuprobe.admit.sizing import footprint_of, with_gpus_used
from gpuprobe.capacity import CapacityPlan, CardPlan, Limits
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.footprint import Footprint, Progress
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, HostMemory, Snapshot
from gpuprobe.units import format_size

COMMON_CARDS = ("RTX 4090", "RTX 5090", "L4", "L40S", "A100-80GB", "H100", "H200", "MI300X")
# Every figure of a command costs dry runs, so its table is shorter.
_FEW_CARDS = ("RTX 4090", "H100")
_STARTS = {"batch_size": 1, "seq_len": 2048}


def plan_job(
    job: Job,
    names: Sequence[str],
    host: Snapshot | None,
    ram: HostMemory | None,
    policy: Policy,
    progress: Progress | None,
    corrector: Callable[[Job], Correct | None],
) -> CapacityPlan:
    """The cards are those named, or else the host's, or else common ones. Raises CannotTellError.

    `corrector` gives what the history of a job's runs says of its estimate.
    """
    kinds = _kinds_on(job, host, policy) if host else []
    notes = ["this host's cards are judged by what is free now on the emptiest of each kind"] if kinds else []
    ram = ram or (host.host_memory if host and kinds else None)
    kinds = kinds or [(what_if(name).devices[0], 1) for name in names or COMMON_CARDS]
    first = kinds[0][0]
    job, footprint = _sized(job, first, progress)
    if unmodelled := footprint.on(first).unmodelled:
        raise CannotTellError(f"not modelled: {'; '.join(unmodelled)}")
    variants = Variants(job, footprint, first, progress)
    if variants.slow and not (names or notes):
        kinds = [kind for kind in kinds if kind[0].name in _FEW_CARDS]
    question = Question(job, footprint, Policy(strict=policy.strict), corrector(job), {})
    cards = tuple(_plan_card(variants, question, device, count, ram) for device, count in kinds)
    warnings = [*job.warnings, *footprint.warnings]
    for device, _ in kinds:
        if missed := _missed_bytes(question, device):
            warnings.append(
                f"it has run out of memory on {device.name}, so each need there has {format_size(missed)} added"
            )
    if footprint.host_bytes and ram is None:
        warnings.append("the job needs host RAM too, which these figures leave out; --host-memory SIZE counts it")
    if job.trains and "sharding" in variants.keys and not all(card.min_gpus for card in cards):
        smaller = "try a smaller batch or sequence, or gradient_checkpointing"
        warnings.append(f"where no number of cards is given, one GPU's share of a step is itself too large; {smaller}")
    if not policy.strict and footprint.method != "declared":
        warnings.append("a figure at the very edge is a tight fit; --strict leaves room for the estimate's error")
    return CapacityPlan(cards=cards, assumptions=(*notes, *footprint.assumptions), warnings=tuple(warnings))


def _sized(job: Job, device: Device, progress: Progress | None) -> tuple[Job, Footprint]:
    """People ask for a plan before they have chosen a batch or a length, so those get a start where one is needed."""
    while True:
        try:
            footprint = footprint_of(job, card=lambda: device, progress=progress)
        except InputError as error:
            if error.key not in _STARTS or getattr(job, error.key) is not None:
                raise
            note = f"{error.key} {_STARTS[error.key]}, since none is given"
            job = replace(job, assumptions=(*job.assumptions, note), **{error.key: _STARTS[error.key]})
        else:
            return with_gpus_used(job, footprint), footprint


def _kinds_on(job: Job, host: Snapshot, policy: Policy) -> list[tuple[Device, int]]:
    """Of each kind of card that the job could get on this host: the one with the most free, and how many there are."""
    usable = fit_host(unsized(job, policy), host).usable
    kinds: dict[str, list[Device]] = {}
    for fit in usable:
        kinds.setdefault(fit.device.name, []).append(fit.device)
    return [(devices[0], len(devices)) for devices in kinds.values()]


def _missed_bytes(question: Question, device: Device) -> int:
    """By how much a run on this kind of card showed the estimate to be too low."""
    if question.correct is None:
        return 0
    estimate = estimate_on(question.footprint, device, question.job.runtime or device.native_runtime)
    return question.correct(estimate, device).breakdown.get(HISTORY, 0)


def _plan_card(variants: Variants, question: Question, device: Device, count: int, ram: HostMemory | None) -> CardPlan:
    """`count` is how many such cards a host is known to hold."""
    job = variants.job

    def hosts_for(changed: Job) -> Sequence[Snapshot]:
        return [host_of(device, changed.gpus or 1, ram)]

    search = Search(variants, question, device, hosts_for, missed_bytes=_missed_bytes(question, device))
    limits = asdict(_limits(search, {}))
    # The slices of a card cannot be joined.
    most = 1 if device.parent_uuid else math.inf
    layout = fewest_gpus(search, max(count, job.gpus or 1, GPUS_PER_HOST), at_most=most, every_split=True)
    if layout is None:
        return CardPlan(name=device.name, free_bytes=device.available_bytes, **limits)
    changed = variants.changed(layout.settings)
    return CardPlan(
        name=device.name,
        free_bytes=device.available_bytes,
        min_gpus=layout.total,
        nodes=layout.nodes,
        sharding=layout.split,
        set=layout.settings,
        command=changed.command if changed and changed.is_command else None,
        on_min_gpus=None if search.fits({}) else _limits(search, layout.settings),
        **limits,
    )


def _limits(search: Search, layout: Settings) -> Limits:
    job, footprint = search.variants.job, search.variants.footprint
    outcome = search.run(layout)
    if footprint.method == "serving":
        serving = outcome.verdict.estimate.serving if outcome and outcome.verdict.estimate else None
        at_once = serving.max_concurrency if serving and outcome and outcome.verdict.fits else None
        longest = _longest_context(search, layout, serving.max_context if serving else None)
        return Limits(max_seq_len=longest, max_concurrency=None if at_once is None else int(at_once))
    length = job.seq_len or footprint.seq_len
    return Limits(
        max_batch_size=_largest(search, layout, "batch_size", footprint.batch_size or job.batch_size),
        max_seq_len=_largest(search, layout, "seq_len", length) if length else None,
    )


def _longest_context(search: Search, layout: Settings, stated: int | None) -> int | None:
    """An engine may start with a context that its cache cannot hold, so what it can serve caps the result."""
    if not stated:
        return _largest(search, layout, "seq_len", search.variants.job.seq_len)
    found = _largest(search, layout, "seq_len", stated)
    outcome = search.run(layout | {"seq_len": found}) if found else None
    serving = outcome.verdict.estimate.serving if outcome and outcome.verdict.estimate else None
    return min(found, serving.max_context) if found and serving and serving.max_context else found


def _largest(search: Search, layout: Settings, key: str, start: int | None) -> int | None:
    if key not in search.variants.keys:
        return None

    def at(value: int) -> Settings:
        return layout | {key: value}

    if start and search.fits(at(start)):
        return search.largest(at, start)
    least = search.smallest(at)
    return search.largest(at, least, start) if least != start and search.fits(at(least)) else None
