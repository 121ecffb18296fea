"""What would make a rejected job fit. Every suggestion has been estimated and judged like the job itself."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Collection, Iterator, Sequence

import msgspec
from msgspec.structs import replace

from gpuprobe.admit.checks import headroom_on
from gpuprobe.admit.decide import Policy
from gpuprobe.admit.kernels import Built, Launch
from gpuprobe.admit.need import UNUSED_POOL, inside_pool
from gpuprobe.admit.remedies import Change, Settings, remedies
from gpuprobe.admit.search import Trial, Trials
from gpuprobe.admit.sizing import Progress, footprint_of
from gpuprobe.footprint import Footprint, Layer
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.units import format_size
from gpuprobe.verdict import Reason, Suggestion, Verdict

_NO_CHANGE = Change({}, "")
_ABOUT_SIZE = ("memory", "preallocation", "max_allocation")
# A layer is named as the trouble when it holds at least this share of the parameters.
_DOMINANT_SHARE = 0.25


def advise(
    job: Job,
    footprint: Footprint,
    verdict: Verdict,
    hosts: Sequence[Snapshot],
    policy: Policy,
    *,
    built: Built | None = None,
    progress: Progress | None = None,
) -> Verdict:
    """The verdict with its suggestions, where a change to the job could answer every reason."""
    codes = {reason.code for reason in verdict.reasons}
    if verdict.verdict != "rejected" or not verdict.devices or codes - {*_ABOUT_SIZE, "work_group"}:
        return verdict
    trials = Trials(job, Trial(footprint, verdict), hosts, policy, built or {}, progress)
    base = _legal_kernels(trials) if "work_group" in codes else _NO_CHANGE
    if base is None:
        return verdict
    if codes == {"work_group"}:
        return replace(verdict, suggestions=tuple(_suggestions(trials, [base])))
    adviser = _Adviser(trials, base)
    suggestions = tuple(_suggestions(trials, adviser.changes()))
    return replace(verdict, suggestions=suggestions, reasons=_with_remark(verdict.reasons, adviser.remark_on_batch()))


def _suggestions(trials: Trials, changes: Sequence[Change]) -> Iterator[Suggestion]:
    for change in changes:
        trial = trials.run(change.settings, whole=True)
        if trial and trial.verdict.fits and trial.verdict.estimate:
            need, tight = trial.verdict.estimate.required_bytes, trial.verdict.tight
            yield Suggestion(set=change.settings, required_bytes=need, tight=tight, summary=change.summary)


def _with_remark(reasons: Sequence[Reason], remark: str | None) -> tuple[Reason, ...]:
    first = next(reason for reason in reasons if reason.code in _ABOUT_SIZE)
    return tuple(replace(r, message=f"{r.message}; {remark}") if remark and r is first else r for r in reasons)


def _legal_kernels(trials: Trials) -> Change | None:
    kernels = []
    for kernel in trials.job.kernels:
        launch = Launch(kernel, trials.device, trials.runtime, trials.built)
        if any(reason.code == "work_group" for reason in launch.reasons(can_build=False)):
            if (legal := launch.legal_size()) is None:
                return None
            kernel = replace(kernel, local_size=legal)
        written = msgspec.json.decode(msgspec.json.encode(kernel))
        kernels.append({key: value for key, value in written.items() if value is not None})
    return Change({"kernels": kernels}, "launch with legal work-group sizes")


def _has_bf16(device: Device) -> bool:
    return not re.fullmatch(r"sm_[3-7]\d|gfx([78]\d\d|90[0-6]|10\d\d)", device.architecture or "")


class _Adviser:
    """Searches the changes that shrink a job. `base` is part of each."""

    def __init__(self, trials: Trials, base: Change) -> None:
        self._trials = trials
        self._base = base
        self._job = trials.job
        self._footprint = trials.first.footprint
        self._batch = self._footprint.batch_size or 1
        self._keys: Collection[str] = ()
        if self._footprint.method != "declared":
            from gpuprobe.estimator.dispatch import adjustable

            self._keys = adjustable(self._job, self._footprint)

    def changes(self) -> list[Change]:
        ladders = self._remedies()
        singles = [self._pool_share(), self._largest_batch(self._base), *map(self._mildest_fitting, ladders)]
        found = [change for change in singles if change]
        if any(change.settings.keys().isdisjoint({"lora", "quantization"}) for change in found):
            return found
        # No single change keeps the training as it is, but several together may.
        steps = [degrees[-1] for degrees in ladders]
        together = [self._together(steps)]
        if not found and together[0] and "offload" in together[0].settings:  # The host may lack the memory for it.
            together.append(self._together([step for step in steps if "offload" not in step.settings]))
        return [change for change in together if change and change not in found] + found

    def remark_on_batch(self) -> str | None:
        """Says so when even one sample at a time is too much, and names the layer whose weights are to blame."""
        if "batch_size" not in self._keys:
            return None
        settings_at = self._settings_at(self._base, accumulate=False)
        smallest = self._trials.run(settings_at(self._trials.smallest(settings_at)))
        if smallest is None or smallest.verdict.verdict != "rejected" or self._pool_share():
            return None
        if (layer := self._dominant_layer()) is None:
            return "no batch size will help"
        holds = f"{layer.parameters:,} parameters ({format_size(layer.weight_bytes)} of weights)"
        return f"no batch size will help: layer {layer.name} ({layer.type}) alone has {holds}"

    def _dominant_layer(self) -> Layer | None:
        if self._footprint.method == "config":  # Its layers are alike, and none stands out.
            return None
        layers = self._footprint.layers or footprint_of(self._job, layers=True).layers
        heaviest = max(layers, key=lambda layer: layer.parameters, default=None)
        least = max(1, _DOMINANT_SHARE * (self._footprint.parameters or 0))
        return heaviest if heaviest and heaviest.parameters >= least else None

    def _remedies(self) -> list[list[Change]]:
        device = self._trials.device
        spare = sum(other.name == device.name for other in self._trials.host.devices) - (self._job.gpus or 1)
        has_bf16 = _has_bf16(device) and self._footprint.framework != "mxnet"  # MXNet has it only on the CPU.
        ladders = remedies(self._job, spare_gpus=spare, has_bf16=has_bf16)
        usable = ([change for change in degrees if change.settings.keys() <= {*self._keys}] for degrees in ladders)
        return [degrees for degrees in usable if degrees]

    def _mildest_fitting(self, degrees: Sequence[Change]) -> Change | None:
        changes = [self._base | change for change in degrees]
        strongest = self._trials.run(changes[-1].settings)
        if strongest and not strongest.verdict.fits:
            return None
        return next((change for change in changes if self._trials.fits(change.settings)), None)

    def _pool_share(self) -> Change | None:
        """The largest share of the card that leaves room for what is outside the pool."""
        device, estimate = self._trials.device, self._trials.first.verdict.estimate
        if not (self._footprint.pool and estimate and device.total_bytes and device.available_bytes):
            return None
        outside = estimate.required_bytes - inside_pool(self._footprint) - estimate.breakdown.get(UNUSED_POOL, 0)
        room = device.available_bytes - headroom_on(self._job, device) - outside
        for spare in (estimate.likely_error_bytes, 0):
            share = min(0.98, math.floor(100 * (room - spare) / device.total_bytes) / 100)
            change = self._base | Change({"memory_fraction": share}, f"take {share:.0%} of the card at start")
            if share > 0 and self._trials.fits(change.settings):
                return change
        return None

    def _largest_batch(self, others: Change) -> Change | None:
        if "batch_size" not in self._keys:
            return None
        # Accumulation keeps the gradients through the forward pass, so a job may fit only without it.
        for accumulate in (True, False):
            if size := self._trials.largest_fitting(self._settings_at(others, accumulate), self._batch):
                return self._at_batch(size, others, accumulate)
        return None

    def _settings_at(self, others: Change, accumulate: bool) -> Callable[[int], Settings]:
        return lambda size: self._at_batch(size, others, accumulate).settings

    def _at_batch(self, size: int, others: Change, accumulate: bool) -> Change:
        if size == self._batch:
            return others
        settings, summary = {"batch_size": size}, f"batch size {size}, the largest that fits"
        if (self._job.eval_batch_size or 0) > size:
            settings["eval_batch_size"] = size
        if accumulate and self._job.trains and "gradient_accumulation" in self._keys:
            samples = self._batch * (self._job.gradient_accumulation or 1)
            settings["gradient_accumulation"] = passes = math.ceil(samples / size)
            summary += f", accumulated to {passes * size}" + (f" in place of {samples}" if samples % size else "")
        return Change(settings, summary) | others

    def _together(self, steps: Sequence[Change]) -> Change | None:
        """The earliest remedies that fit in combination, without those that the rest can do without."""

        def joined(chosen: Sequence[Change]) -> Change:
            change = self._base
            for step in chosen:
                change |= step
            return change

        def trial(chosen: Sequence[Change]) -> Trial | None:
            settings_at = self._settings_at(joined(chosen), accumulate=True)
            size = self._trials.smallest(settings_at) if "batch_size" in self._keys else self._batch
            return self._trials.run(settings_at(size))

        chosen: list[Change] = []
        for step in steps:
            if (result := trial([*chosen, step])) is not None:
                chosen.append(step)
                if result.verdict.fits:
                    break
        else:
            return None
        for step in chosen[-2::-1]:
            fewer = [other for other in chosen if other is not step]
            if (result := trial(fewer)) and result.verdict.fits:
                chosen = fewer
        change = joined(chosen)
        return change if self._trials.fits(change.settings) else self._largest_batch(change)
