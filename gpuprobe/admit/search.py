"""Judging changed jobs exactly as the job itself is judged, and finding the largest value of a key that fits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.admit.checks import room_to_grow
from gpuprobe.admit.decide import decide
from gpuprobe.admit.need import HISTORY
from gpuprobe.admit.placement import Policy, Question
from gpuprobe.admit.remedies import Settings
from gpuprobe.admit.sizing import footprint_of
from gpuprobe.errors import GpuprobeError
from gpuprobe.estimator import dispatch
from gpuprobe.footprint import Estimate, Footprint, Progress
from gpuprobe.job.conflicts import conflicts
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.verdict import Verdict

SettingsAt = Callable[[int], Settings]

# Need is close to linear in the batch and the sequence, so a few interpolations find the edge. Halving is the fallback.
_MOST_INTERPOLATIONS = 8
# With no upper bound yet, a guess may be this many times the largest value that fits.
_LONGEST_STRIDE = 64
_FEW_TRIES, _NEAR = 2, 0.8


class Outcome(NamedTuple):
    job: Job
    footprint: Footprint
    verdict: Verdict


class Variants:
    """A job's changed forms and their footprints, each sized once however many cards it is judged on."""

    def __init__(self, job: Job, footprint: Footprint, device: Device, progress: Progress | None) -> None:
        """`footprint` is the job's own, as it was sized for `device`."""
        self.job, self.footprint, self._card, self._progress = job, footprint, device.name, progress
        self.keys = dispatch.adjustable(job, footprint) if footprint.method != "declared" else frozenset[str]()
        self._sized: dict[tuple[str, bool, str], Footprint] = {}

    @property
    def slow(self) -> bool:
        """Whether each change costs another run of the job's own command."""
        return self.footprint.method == "command"

    def changed(self, settings: Settings) -> Job | None:
        """None when the settings cannot be applied to this job."""
        try:
            job = dispatch.with_settings(self.job, settings) if settings else self.job
        except (GpuprobeError, ValueError):
            return None
        return None if settings and any(conflicts(job)) else job

    def sized(self, job: Job, device: Device, *, whole: bool) -> Footprint:
        """Raises GpuprobeError."""
        # A dry run depends on its card.
        if replace(job, kernels=self.job.kernels) == self.job and (not self.slow or device.name == self._card):
            return self.footprint
        key = repr(job), whole or self.slow, device.name * self.slow
        if key not in self._sized:
            self._sized[key] = footprint_of(job, card=lambda: device, progress=self._progress, need_only=not key[1])
        return self._sized[key]


class Search:
    """Judges a job's variants on the hosts that `hosts_for` gives for each. `device` stands for their cards."""

    def __init__(
        self,
        variants: Variants,
        question: Question,
        device: Device,
        hosts_for: Callable[[Job], Sequence[Snapshot]],
        *,
        missed_bytes: int = 0,
    ) -> None:
        self.variants, self.question, self.device = variants, question, device
        self._hosts_for = hosts_for
        # What a real run showed the estimate to miss. It is missing from a changed job's too.
        self._missed = missed_bytes
        self._done: dict[tuple[str, bool], Outcome | None] = {}

    def under(self, policy: Policy, hosts_for: Callable[[Job], Sequence[Snapshot]] | None = None) -> Search:
        """The same search under another policy, and perhaps on other hosts."""
        question = replace(self.question, policy=policy)
        return Search(self.variants, question, self.device, hosts_for or self._hosts_for, missed_bytes=self._missed)

    def run(self, settings: Settings, *, whole: bool = False) -> Outcome | None:
        """None when the settings cannot be applied to this job. Only a `whole` outcome can tell a tight fit."""
        if (key := self._key(settings, whole=whole)) not in self._done:
            job = self.variants.changed(settings)
            self._done[key] = None if job is None else self.judge(job, whole=key[1])
        return self._done[key]

    def judge(self, job: Job, *, whole: bool = True) -> Outcome | None:
        """None when the job cannot be sized."""
        try:
            footprint = self.variants.sized(job, self.device, whole=whole)
        except GpuprobeError:
            return None
        resized = dict(zip(self.question.job.kernels, job.kernels, strict=True))
        built = {(uuid, resized[kernel]): build for (uuid, kernel), build in self.question.built.items()}
        hosts, policy = self._hosts_for(job), self.question.policy
        return Outcome(job, footprint, decide(job, footprint, hosts, policy, correct=self._with_history, built=built))

    def fits(self, settings: Settings) -> bool:
        outcome = self.run(settings)
        return outcome is not None and outcome.verdict.fits

    def ruled_out(self, settings: Settings) -> bool:
        """Whether these settings have been tried, and do not fit."""
        return self._key(settings, whole=False) in self._done and not self.fits(settings)

    def _key(self, settings: Settings, *, whole: bool) -> tuple[str, bool]:
        return repr(sorted(settings.items())), whole or self.question.policy.strict

    def smallest(self, settings_at: SettingsAt) -> int:
        """The smallest value that can be sized. Batch normalization may refuse one sample, and a loss one token."""
        return 2 if self.run(settings_at(1)) is None else 1

    def largest(self, settings_at: SettingsAt, low: int, high: int | None = None, *, exact: bool = True) -> int:
        """The value that fits while the next does not. `low` fits, and `high`, if given, does not.

        Unless it must be `exact`, the search ends after a few tries, with a value that fits and is near the edge.
        """
        before, steps = None, 0
        while high is None or high - low > 1:
            if not exact and high and steps >= _FEW_TRIES and low >= _NEAR * high:
                break
            # The line through the two bounds, or with no upper one, through the last two values that fit.
            other = high or before
            edge = self._edge(settings_at, low, other) if other and steps < _MOST_INTERPOLATIONS else None
            if high is None:
                guess = min(max(low + 1, edge), low * _LONGEST_STRIDE) if edge is not None else 2 * low
            else:
                guess = min(max(low + 1, edge), high - 1) if edge is not None else (low + high) // 2
            before, low, high = (low, guess, high) if self.fits(settings_at(guess)) else (before, low, guess)
            steps += 1
        return low

    def _edge(self, settings_at: SettingsAt, low: int, other: int) -> int | None:
        """Where the room would run out, if it fell in a straight line."""
        room, other_room = self._room(settings_at(low)), self._room(settings_at(other))
        if room is None or other_room is None or (room - other_room) * (other - low) <= 0:
            return None
        return low + (other - low) * room // (room - other_room) if other < low or other_room < 0 else None

    def _room(self, settings: Settings) -> int | None:
        outcome = self.run(settings)
        # An engine takes the same share whatever its settings.
        if outcome is None or outcome.footprint.method == "serving":
            return None
        room = room_to_grow(outcome.footprint, self.device, outcome.verdict.margin_bytes)
        if room is not None and self.question.policy.strict and outcome.verdict.estimate:
            return room - outcome.verdict.estimate.likely_error_bytes
        return room

    def _with_history(self, estimate: Estimate, device: Device) -> Estimate:
        if not self._missed:
            return estimate
        required, breakdown = estimate.required_bytes + self._missed, estimate.breakdown | {HISTORY: self._missed}
        return replace(estimate, required_bytes=required, breakdown=breakdown)
