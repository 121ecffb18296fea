"""Judging a changed job exactly as the job itself was judged."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.admit.checks import room_to_grow
from gpuprobe.admit.decide import Policy, decide
from gpuprobe.admit.kernels import Built
from gpuprobe.admit.need import HISTORY
from gpuprobe.admit.remedies import Settings
from gpuprobe.admit.sizing import Progress, footprint_of
from gpuprobe.errors import GpuprobeError
from gpuprobe.footprint import Estimate, Footprint
from gpuprobe.job.conflicts import conflicts
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.verdict import Verdict

# Need is close to linear in the batch, so a few interpolations find the edge. Halving is the fallback.
_MOST_INTERPOLATIONS = 6


class Trial(NamedTuple):
    footprint: Footprint
    verdict: Verdict


class Trials:
    def __init__(
        self, job: Job, first: Trial, hosts: Sequence[Snapshot], policy: Policy, built: Built, progress: Progress | None
    ) -> None:
        self.job = job
        self.first = first
        named = {device.host for device in first.verdict.devices}
        self.hosts = [host for host in hosts if host.host in named]
        fullest = min(first.verdict.devices, key=lambda device: device.margin_bytes or 0)
        self.runtime = fullest.runtime
        self.host = next(host for host in self.hosts if host.host == fullest.host)
        self.device = next(device for device in self.host.devices if device.uuid == fullest.uuid)
        self.built = built
        self._policy = policy
        self._progress = progress
        self._done: dict[str, Trial | None] = {}

    def run(self, settings: Settings, *, whole: bool = False) -> Trial | None:
        """None when the settings cannot be applied to this job. Only a `whole` trial can tell a tight fit."""
        whole = whole or self._policy.strict
        key = repr((sorted(settings.items()), whole))
        if key not in self._done:
            try:
                self._done[key] = self._judge(settings, whole)
            except GpuprobeError:
                self._done[key] = None
        return self._done[key]

    def fits(self, settings: Settings) -> bool:
        trial = self.run(settings)
        return trial is not None and trial.verdict.fits

    def smallest(self, settings_at: Callable[[int], Settings]) -> int:
        """The smallest batch that can be sized: batch normalization may refuse to train on one sample."""
        return 2 if self.first.footprint.method == "trace" and self.run(settings_at(1)) is None else 1

    def largest_fitting(self, settings_at: Callable[[int], Settings], too_large: int) -> int | None:
        """The count below `too_large` that fits while the next does not."""
        low, high, steps = self.smallest(settings_at), too_large, 0
        if high <= low or not self.fits(settings_at(low)):
            return None
        while high - low > 1:
            room, lack = self._room(settings_at(low)), self._room(settings_at(high))
            if room is not None and lack is not None and room >= 0 > lack and steps < _MOST_INTERPOLATIONS:
                guess = max(low + 1, low + (high - low) * room // (room - lack))
            else:
                guess = (low + high) // 2
            low, high = (guess, high) if self.fits(settings_at(guess)) else (low, guess)
            steps += 1
        return low

    def _room(self, settings: Settings) -> int | None:
        if (trial := self.run(settings)) is None:
            return None
        return room_to_grow(trial.footprint, self.device, trial.verdict.margin_bytes)

    def _judge(self, settings: Settings, whole: bool) -> Trial | None:
        if not settings:
            return self.first
        job = replace(self.job, **{key: KEYS[key].parse(value) for key, value in settings.items()})
        if any(conflicts(job)):
            return None
        footprint = (
            self.first.footprint
            if settings.keys() == {"kernels"}
            else footprint_of(job, progress=self._progress, need_only=not whole)
        )
        resized = dict(zip(self.job.kernels, job.kernels, strict=True))
        built = {(uuid, resized[kernel]): build for (uuid, kernel), build in self.built.items()}
        return Trial(
            footprint, decide(job, footprint, self.hosts, self._policy, correct=self._with_history, built=built)
        )

    def _with_history(self, estimate: Estimate, device: Device) -> Estimate:
        """What a real run showed the estimate to miss is missing from the changed job's too."""
        first = self.first.verdict.estimate
        if first is None or not (missed := first.breakdown.get(HISTORY)):
            return estimate
        return replace(estimate, required_bytes=estimate.required_bytes + missed)
