"""What llama.cpp chooses for the settings that were left unset, so as to fit the free memory (common/fit.cpp).

It first shortens the context. If that is not enough, it keeps experts in host RAM, and then whole layers.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial

from msgspec.structs import replace

from gpuprobe.estimator.serving.llama_cpp.model import Model
from gpuprobe.estimator.serving.llama_cpp.settings import CELL_MULTIPLE, EXPERTS, Override, Settings
from gpuprobe.estimator.serving.llama_cpp.usage import usage

# What the first layer without room for all of its experts may leave in host RAM, from least to most.
_LAYER_PARTS = (r"\.ffn_down.*", r"\.ffn_(gate|gate_up|down).*", r"\.ffn_(gate|up|gate_up|down).*")


def largest(fits: Callable[[int], bool], most: int) -> int:
    """The largest number from 1 to `most` that fits, or 0. Larger numbers must need more."""
    return bisect_left(range(1, most + 1), True, key=lambda number: not fits(number))


def fit(model: Model, settings: Settings, free: int | None, beside: Callable[[Settings], Sequence[int]]) -> Settings:
    """The settings that the engine ends up with when each GPU has `free` bytes. None stands for enough.

    `beside` gives the bytes on each GPU of whatever else the engine counts, under given settings.
    """
    if not settings.margins:
        return settings
    streams = settings.streams if settings.build.fits_everything else 1
    chosen = replace(settings, context=settings.context or model.trained_context * streams)
    if free is None:
        return chosen
    fitter = _Fitter(model, [free - margin for margin in settings.margins], beside)
    if fitter.fits(chosen):
        return chosen
    if settings.context is None:
        chosen, enough = fitter.shortened(chosen, settings.least_context * streams)
        if enough and settings.gpus == 1:
            return chosen
    if settings.gpu_layers is not None or settings.overrides or settings.splits_rows:
        return chosen
    if settings.split and settings.gpus > 1:
        return chosen
    return fitter.with_layers_that_fit(chosen)


def experts_on_host(blocks: range) -> tuple[Override, ...]:
    return (Override(EXPERTS, blocks=blocks),) if blocks else ()


class _Fitter:
    def __init__(self, model: Model, targets: list[int], beside: Callable[[Settings], Sequence[int]]) -> None:
        self._model, self._targets, self._beside = model, targets, beside

    def fits(self, settings: Settings, gpu: int | None = None) -> bool:
        """Whether that GPU, or else every GPU, stays within its target."""
        spare = [target - used for target, used in zip(self._targets, self._used(settings), strict=True)]
        return (min(spare) if gpu is None else spare[gpu]) >= 0

    def shortened(self, settings: Settings, least: int) -> tuple[Settings, bool]:
        """The context at which a line through the least and the whole meets the target, and whether there is one."""
        whole, used, target = settings.context or 0, sum(self._used(settings)), sum(self._targets)
        if used <= target or whole <= least:
            return settings, False
        if settings.gpus > 1:
            # Only whole layers, or for experts whole tensors, can move between GPUs, so some room is lost on each.
            weights = sum(each.weights for each in usage(self._model, settings)[:-1])
            layers = max(1, min(settings.gpu_layers or len(self._model.heads), len(self._model.heads)))
            target -= (settings.gpus + 1) * (weights // layers) // (6 if self._model.has_experts else 2)
        shortest = replace(settings, context=least)
        least_used = sum(self._used(shortest))
        if target <= least_used:
            return shortest, False
        context = least + (whole - least) * (target - least_used) // (used - least_used)
        return replace(settings, context=max(least, context - context % CELL_MULTIPLE)), True

    def with_layers_that_fit(self, settings: Settings) -> Settings:
        blocks = len(self._model.heads)
        filled = self._filled(settings)
        if not self._model.has_experts or filled.gpu_layers != blocks + 1:
            return filled
        if settings.gpus > 1:
            return self._experts_spread(settings) or filled

        def keeping(whole_layers: int, part: str | None = None) -> Settings:
            first = (Override(part, blocks=range(whole_layers, whole_layers + 1)),) if part else ()
            return replace(filled, overrides=(*first, *experts_on_host(range(whole_layers + bool(part), blocks))))

        whole_layers = largest(lambda count: self.fits(keeping(count)), blocks)
        with_part = (keeping(whole_layers, part) for part in _LAYER_PARTS if whole_layers < blocks)
        return next(filter(self.fits, with_part), keeping(whole_layers))

    def _filled(self, settings: Settings) -> Settings:
        """Gives each GPU, from the last, as many of the remaining layers as it holds."""
        counts, blocks = [0] * settings.gpus, len(self._model.heads)

        def offloading(counts: list[int]) -> Settings:
            # The engine leaves all experts in host RAM but those of the first layer that it offloads.
            on_host = range(blocks + 2 - sum(counts), blocks) if self._model.has_experts else range(0)
            return _with_counts(replace(settings, overrides=experts_on_host(on_host)), counts)

        def holds(gpu: int, count: int) -> bool:
            return self.fits(offloading([*counts[:gpu], count, *counts[gpu + 1 :]]), gpu)

        for gpu in reversed(range(settings.gpus)):
            counts[gpu] = largest(partial(holds, gpu), len(self._model.layers) - sum(counts))
        return offloading(counts)

    def _experts_spread(self, settings: Settings) -> Settings | None:
        """Gives each GPU, from the first, as many whole layers as it holds, and the last GPU the rest without experts.

        The engine also moves parts of one more layer, so it fills each GPU a little further than this.
        """
        blocks, last = len(self._model.heads), settings.gpus - 1
        whole = [0] * settings.gpus

        def spread(counts: list[int]) -> Settings:
            overrides = experts_on_host(range(sum(counts), blocks))
            return _with_counts(
                replace(settings, overrides=overrides), [*counts[:last], blocks + 1 - sum(counts[:last])]
            )

        def holds(gpu: int, count: int) -> bool:
            return self.fits(spread([*whole[:gpu], count, *whole[gpu + 1 :]]), gpu)

        for gpu in range(settings.gpus):
            whole[gpu] = largest(partial(holds, gpu), blocks - sum(whole))
        return spread(whole) if self.fits(spread(whole)) else None

    def _used(self, settings: Settings) -> list[int]:
        on_gpus = usage(self._model, settings)[:-1]
        return [each.total + other for each, other in zip(on_gpus, self._beside(settings), strict=True)]


def _with_counts(settings: Settings, counts: list[int]) -> Settings:
    return replace(settings, gpu_layers=sum(counts), split=tuple(map(float, counts)) if any(counts) else ())
