"""What would make a rejected job fit. Every suggestion has been estimated and judged like the job itself."""

from __future__ import annotations

import math
import re
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import Any

import msgspec
from msgspec.structs import replace

from gpuprobe.admit.catalogue import host_of, idle
from gpuprobe.admit.checks import headroom_on
from gpuprobe.admit.kernels import Built, Launch
from gpuprobe.admit.need import HISTORY, UNUSED_POOL, inside_pool
from gpuprobe.admit.placement import Policy, Question
from gpuprobe.admit.remedies import RECOMPUTE, Change, Settings, remedies
from gpuprobe.admit.scale_out import GPUS_PER_HOST, fewest_gpus
from gpuprobe.admit.search import Outcome, Search, SettingsAt, Variants
from gpuprobe.admit.sizing import Progress, footprint_of
from gpuprobe.estimator import dispatch
from gpuprobe.estimator.core.timeline import GRADIENTS, OPTIMIZER, WEIGHTS
from gpuprobe.footprint import Layer
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device, Runtime, Snapshot
from gpuprobe.units import format_size
from gpuprobe.verdict import ABOUT_SIZE, Reason, Suggestion, Verdict

_NO_CHANGE = Change({}, "")
_FIXED_PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER, "context")
# A layer is named as the trouble when it holds at least this share of the parameters.
_DOMINANT_SHARE = 0.25
# A shorter sequence than this is no use to anyone, so it is not offered.
_SHORTEST_SEQUENCE = 128
# Once a dry run has found a value that fits, further ones look for a larger value for at most this long.
_REFINING_SECONDS = 30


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
    adviser = _Adviser(search, host, verdict, base)
    found = (*_suggestions(search, adviser.changes()), *_alternatives(search), *adviser.more_cards())
    suggestions = tuple({repr(each.command or each.set): each for each in found}.values())
    return replace(verdict, suggestions=suggestions, reasons=_with_remark(verdict.reasons, adviser.remark_on_batch()))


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


def _has_bf16(device: Device) -> bool:
    return not re.fullmatch(r"sm_[3-7]\d|gfx([78]\d\d|90[0-6]|10\d\d)", device.architecture or "")


class _Adviser:
    """Searches the changes that shrink a job. `base` is part of each."""

    def __init__(self, search: Search, host: Snapshot, verdict: Verdict, base: Change) -> None:
        self._search, self._host, self._verdict, self._base = search, host, verdict, base
        self._job, self._footprint, self._keys = search.variants.job, search.variants.footprint, search.variants.keys
        self._batch = self._footprint.batch_size or self._job.batch_size or 1
        # Each try of a command is another dry run, so it gets only the changes that most often help.
        self._slow = search.variants.slow
        self._engine = self._footprint.method == "serving"
        self._deadline = time.monotonic() + _REFINING_SECONDS if self._slow else math.inf
        self._batches: dict[str, Change | None] = {}

    def changes(self) -> list[Change]:
        batch = self._largest_batch(self._base)
        if self._slow or self._engine:
            length = None if batch and self._slow else self._longest_sequence()
            return [change for change in (batch, length) if change]
        ladders = self._remedies()
        found = [change for change in (self._pool_share(), batch, *map(self._mildest_fitting, ladders)) if change]
        if all(change.settings.keys() & {"lora", "quantization"} for change in found):
            # No single change keeps the training as it is, but several together may.
            steps = [degrees[-1] for degrees in ladders]
            together = [self._together(steps)]
            if not found and together[0] and "offload" in together[0].settings:  # The host may lack the RAM for it.
                together.append(self._together([step for step in steps if "offload" not in step.settings]))
            found = [change for change in together if change and change not in found] + found
        return [*found, *filter(None, [self._longest_sequence()])]

    def more_cards(self) -> Iterator[Suggestion]:
        """The fewest cards of this kind that hold the job: this host's where they will do, or else idle ones."""
        device, made_up = self._search.device, self._host.origin == "what-if"
        if self._search.fits(self._base.settings) or "gpus" not in self._keys:
            return
        if device.parent_uuid or (self._slow and (self._job.world_size == 1 or self._largest_batch(self._base))):
            return  # The slices of a card cannot be joined, and a command with no launcher cannot be spread.
        here = sum(other.name == device.name for other in self._host.devices)
        anywhere = self._search.under(replace(self._search.question.policy, choose_any=True))
        if not made_up and (change := self._spread(anywhere, here, at_most=here)):
            remark = "" if self._search.fits(change.settings) else "`run` or --any chooses the ones with room"
            yield from _suggestions(anywhere, [change | Change({}, remark)])
            return
        card = device if made_up else idle(device)
        # The caller's choice of devices says nothing of made-up ones.
        policy = Policy(strict=self._search.question.policy.strict)
        search = self._search.under(policy, lambda job: [host_of(card, job.gpus or 1, self._host.host_memory)])
        if change := self._spread(search, max(GPUS_PER_HOST, here), at_most=math.inf):
            remark = (
                "" if made_up else f"this host cannot offer that now, and each GPU is taken to be an idle {device.name}"
            )
            yield from _suggestions(search, [change | Change({}, remark)])

    def _spread(self, search: Search, per_host: int, *, at_most: float) -> Change | None:
        """Keeps each rank as it is unless that takes over twice the cards that the smallest ranks would."""
        fewest = partial(fewest_gpus, search, per_host, more_than=self._job.world_size)
        # A change that fits without more cards is advice of its own.
        *larger, smallest = takewhile(lambda change: not self._search.fits(change.settings), self._smaller_ranks())
        if (least := fewest(at_most=at_most, others=smallest.settings)) is None:
            return None
        for others in larger:
            if layout := fewest(at_most=min(at_most, 2 * least.total), others=others.settings):
                return Change(layout.settings, layout.summary) | Change({}, others.summary)
        return Change(least.settings, least.summary) | Change({}, smallest.summary)

    def _smaller_ranks(self) -> Iterator[Change]:
        """More cards share out a model's states, but each still holds its own batch, so that may have to shrink too."""
        yield (change := self._base)
        if self._job.trains and not self._slow:
            if "gradient_checkpointing" in self._keys and not self._job.gradient_checkpointing:
                yield (change := change | RECOMPUTE)
            if "batch_size" in self._keys and self._batch > 1:
                yield change | Change({"batch_size": 1}, "batch size 1 on each")

    def remark_on_batch(self) -> str | None:
        """Says so when even one sample at a time is too much, and names the layer whose weights are to blame."""
        if "batch_size" not in self._keys or self._engine or self._largest_batch(self._base):
            return None
        settings_at = self._settings_at(self._base, accumulate=False)
        smallest = self._search.run(settings_at(self._search.smallest(settings_at)))
        if smallest is None or smallest.verdict.verdict != "rejected" or self._pool_share():
            return None
        if (layer := self._dominant_layer()) is None:
            return "no batch size will help"
        holds = f"{layer.parameters:,} parameters ({format_size(layer.weight_bytes)} of weights)"
        return f"no batch size will help: layer {layer.name} ({layer.type}) alone has {holds}"

    def _dominant_layer(self) -> Layer | None:
        if self._footprint.method not in ("graph", "trace"):  # A transformer's layers are alike, and none stands out.
            return None
        layers = self._footprint.layers or footprint_of(self._job, layers=True).layers
        heaviest = max(layers, key=lambda layer: layer.parameters, default=None)
        least = max(1, _DOMINANT_SHARE * (self._footprint.parameters or 0))
        return heaviest if heaviest and heaviest.parameters >= least else None

    def _remedies(self) -> list[list[Change]]:
        has_bf16 = _has_bf16(self._search.device) and self._footprint.framework != "mxnet"  # It has it only on the CPU.
        ladders = remedies(self._job, has_bf16=has_bf16)
        usable = ([change for change in degrees if change.settings.keys() <= self._keys] for degrees in ladders)
        return [degrees for degrees in usable if degrees]

    def _mildest_fitting(self, degrees: Sequence[Change]) -> Change | None:
        changes = [self._base | change for change in degrees]
        strongest = self._search.run(changes[-1].settings)
        if strongest and not strongest.verdict.fits:
            return None
        return next((change for change in changes if self._search.fits(change.settings)), None)

    def _pool_share(self) -> Change | None:
        """The largest share of the card that leaves the libraries their room, with a margin if there is one."""
        device, estimate = self._search.device, self._verdict.estimate
        if not (self._footprint.pool and estimate and device.runtime_total_bytes and device.available_bytes):
            return None
        outside = estimate.required_bytes - inside_pool(self._footprint) - estimate.breakdown.get(UNUSED_POOL, 0)
        room = device.available_bytes - headroom_on(self._job, device) - outside
        for spare in (estimate.likely_error_bytes, 0):
            share = min(0.98, math.floor(100 * (room - spare) / device.runtime_total_bytes) / 100)
            change = self._base | Change({"memory_fraction": share}, f"take {share:.0%} of the card at start")
            if share > 0 and self._search.fits(change.settings):
                return change
        return None

    def _longest_sequence(self) -> Change | None:
        length = self._job.seq_len or self._footprint.on(self._search.device).seq_len or 0
        if "seq_len" not in self._keys or length <= _SHORTEST_SEQUENCE:
            return None

        def settings_at(tokens: int) -> Settings:
            return self._base.settings | {"seq_len": tokens}

        if (tokens := self._largest(settings_at, length, lambda: _SHORTEST_SEQUENCE)) is None:
            return None
        exact = ", the longest that fits" if self._is_largest(settings_at, tokens, length) else ""
        what = "a context" if self._engine else "sequences"
        return self._base | Change({"seq_len": tokens}, f"{what} of {tokens:,} tokens{exact}")

    def _largest_batch(self, others: Change) -> Change | None:
        if "batch_size" in self._keys and others.summary not in self._batches:
            # Accumulation keeps the gradients through the forward pass, so a job may fit only without it.
            found = (self._largest_batch_with(others, accumulate) for accumulate in (True, False))
            self._batches[others.summary] = next(filter(None, found), None)
        return self._batches.get(others.summary)

    def _largest_batch_with(self, others: Change, accumulate: bool) -> Change | None:
        settings_at = self._settings_at(others, accumulate)
        if (size := self._largest(settings_at, self._batch, partial(self._search.smallest, settings_at))) is None:
            return None
        settings = self._at_batch(size, accumulate)
        summary = f"{size} requests at once" if self._engine else f"batch size {size}"
        if self._is_largest(settings_at, size, self._batch):
            summary += ", the largest that fits"
        if passes := settings.get("gradient_accumulation"):
            samples = self._batch * (self._job.gradient_accumulation or 1)
            summary += f", accumulated to {passes * size}" + (f" in place of {samples}" if samples % size else "")
        return Change(settings, summary) | others

    def _largest(self, settings_at: SettingsAt, too_large: int, least: Callable[[], int]) -> int | None:
        if self._slow and (guess := self._first_guess(too_large)) > 2:
            if self._search.fits(settings_at(guess)):
                return self._search.largest(settings_at, guess, too_large, self._deadline)
            too_large = guess
        if (low := least()) >= too_large or not self._search.fits(settings_at(low)):
            return None
        return self._search.largest(settings_at, low, too_large, self._deadline)

    def _first_guess(self, too_large: int) -> int:
        """The value that would fit if all but the model's states shrank in proportion. It saves a dry run."""
        estimate, margin = self._verdict.estimate, self._verdict.margin_bytes
        if estimate is None or margin is None or margin >= 0:
            return 0
        shrinking = sum(size for part, size in estimate.breakdown.items() if part not in _FIXED_PARTS)
        return too_large * (shrinking + margin) // max(1, shrinking)

    def _is_largest(self, settings_at: SettingsAt, value: int, too_large: int) -> bool:
        return value + 1 == too_large or self._search.ruled_out(settings_at(value + 1))

    def _settings_at(self, others: Change, accumulate: bool) -> SettingsAt:
        return lambda size: self._at_batch(size, accumulate) | others.settings

    def _at_batch(self, size: int, accumulate: bool) -> Settings:
        if size == self._batch:
            return {}
        settings = {"batch_size": size}
        if (self._job.eval_batch_size or 0) > size:
            settings["eval_batch_size"] = size
        if accumulate and self._job.trains and "gradient_accumulation" in self._keys:
            settings["gradient_accumulation"] = math.ceil(self._batch * (self._job.gradient_accumulation or 1) / size)
        return settings

    def _together(self, steps: Sequence[Change]) -> Change | None:
        """The earliest remedies that fit in combination, without those that the rest can do without."""

        def joined(chosen: Sequence[Change]) -> Change:
            change = self._base
            for step in chosen:
                change |= step
            return change

        def at_smallest_batch(chosen: Sequence[Change]) -> Outcome | None:
            settings_at = self._settings_at(joined(chosen), accumulate=True)
            size = self._search.smallest(settings_at) if "batch_size" in self._keys else self._batch
            return self._search.run(settings_at(size))

        chosen: list[Change] = []
        for step in steps:
            if (result := at_smallest_batch([*chosen, step])) and result.verdict.verdict != "unknown":
                chosen.append(step)
                if result.verdict.fits:
                    break
        else:
            return None
        for step in chosen[-2::-1]:
            fewer = [other for other in chosen if other is not step]
            if (result := at_smallest_batch(fewer)) and result.verdict.fits:
                chosen = fewer
        change = joined(chosen)
        return change if self._search.fits(change.settings) else self._largest_batch(change)
