"""The changes that shrink a job until it fits the cards that it has."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from functools import partial

from gpuprobe.admit.checks import headroom_on
from gpuprobe.admit.need import UNUSED_POOL, inside_pool
from gpuprobe.admit.remedies import Change, Settings, remedies
from gpuprobe.admit.search import Outcome, Search, SettingsAt
from gpuprobe.admit.sizing import footprint_of
from gpuprobe.estimator.core.timeline import GRADIENTS, OPTIMIZER, WEIGHTS
from gpuprobe.footprint import Layer
from gpuprobe.snapshot import Device
from gpuprobe.units import format_size
from gpuprobe.verdict import Verdict

_FIXED_PARTS = (WEIGHTS, GRADIENTS, OPTIMIZER, "context")
# A layer is named as the trouble when it holds at least this share of the parameters.
_DOMINANT_SHARE = 0.25
# A shorter sequence than this is no use to anyone, so it is not offered.
_SHORTEST_SEQUENCE = 128


def _has_bf16(device: Device) -> bool:
    return not re.fullmatch(r"sm_[3-7]\d|gfx([78]\d\d|90[0-6]|10\d\d)", device.architecture or "")


class SmallerJob:
    """Searches the changes that shrink a job. `base` is part of each."""

    def __init__(self, search: Search, verdict: Verdict, base: Change) -> None:
        self._search, self._verdict, self._base = search, verdict, base
        self._job, self._footprint, self._keys = search.variants.job, search.variants.footprint, search.variants.keys
        self._batch = self._footprint.batch_size or self._job.batch_size or 1
        # Each try of a command is another dry run, so it gets only the changes that most often help.
        self._slow = search.variants.slow
        self._engine = self._footprint.method == "serving"
        self._batches: dict[str, Change | None] = {}

    def changes(self) -> list[Change]:
        batch = self.largest_batch(self._base)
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

    def remark_on_batch(self) -> str | None:
        """Says so when even one sample at a time is too much, and names the layer whose weights are to blame."""
        if "batch_size" not in self._keys or self._engine or self.largest_batch(self._base):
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

        def fits(tokens: int) -> bool:
            return self._search.fits(settings_at(tokens))

        # An engine states its longest context, which saves the search if it is the edge.
        serving = self._footprint.on(self._search.device).serving
        stated = (serving.max_context if serving else None) or 0
        at_edge = _SHORTEST_SEQUENCE <= stated < length and fits(stated) and not fits(stated + 1)
        if (tokens := stated if at_edge else self._largest(settings_at, length, lambda: _SHORTEST_SEQUENCE)) is None:
            return None
        exact = ", the longest that fits" if self._is_largest(settings_at, tokens, length) else ""
        what = "a context" if self._engine else "sequences"
        return self._base | Change({"seq_len": tokens}, f"{what} of {tokens:,} tokens{exact}")

    def largest_batch(self, others: Change) -> Change | None:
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
        guess = self._first_guess(too_large) if self._slow else 0
        for value in (guess, guess * 9 // 10):
            if 2 < value < too_large:
                if self._search.fits(settings_at(value)):
                    return self._search.largest(settings_at, value, too_large, exact=False)
                too_large = value
        if (low := least()) >= too_large or not self._search.fits(settings_at(low)):
            return None
        return self._search.largest(settings_at, low, too_large, exact=not self._slow)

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
        return change if self._search.fits(change.settings) else self.largest_batch(change)
