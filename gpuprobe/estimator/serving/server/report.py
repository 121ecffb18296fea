"""A server's allotment on one card, as a footprint."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server.reading import Reading
from gpuprobe.estimator.serving.server.setup import CACHE, COMMUNICATION, CONTEXT, LIBRARIES, WEIGHTS, Allotment, Setup
from gpuprobe.estimator.serving.server.split import split_problems
from gpuprobe.footprint import Footprint, Layer, Refusal, Serving
from gpuprobe.snapshot import Device
from gpuprobe.units import format_size

_OUTSIDE_TORCH = (CONTEXT, LIBRARIES, COMMUNICATION)


class Footprints:
    """One job's footprint on each card. Advice asks about every card of a host many times, and most are alike."""

    def __init__(self, reading: Reading, setup: Setup, *, layers: bool) -> None:
        self._reading, self._setup, self._release, self._layers = reading, setup, reading.release(), layers
        self._known: dict[tuple[object, ...], tuple[str, Footprint]] = {}

    def on(self, device: Device) -> Footprint:
        key = (device.name, device.architecture, device.total_bytes, device.reserved_bytes, device.free_bytes)
        if key not in self._known:
            footprint = _footprint(self._reading, self._setup, self._release, self._layers, device)
            self._known[key] = device.label, replace(footprint, on_device=self.on)
        label, footprint = self._known[key]
        if not footprint.refusals or label == device.label:
            return footprint
        refusals = (Refusal(each.code, each.message.replace(label, device.label)) for each in footprint.refusals)
        return replace(footprint, refusals=tuple(refusals))


def _footprint(
    reading: Reading, setup: Setup, release: tuple[str, str | None], layers: bool, device: Device
) -> Footprint:
    """`release` is the server's, with where it was found."""
    dialect, job, model = reading.dialect, reading.job, setup.model
    result = _with_loading(dialect.allot(setup, device), setup, dialect.title, device)
    parts = {part: size for part, size in result.parts.items() if size}
    version, found = release
    assumptions = [f"{dialect.title} {version}, {found}"] if found else []
    assumptions += [*model.assumptions, *result.assumptions]
    if device.total_bytes is None:
        assumptions.append(f"the cache is the least that will do; on a card, {dialect.title} takes what is left for it")
    unmodelled = [*setup.flags.unmodelled, *dialect.unmodelled_variables(setup.environ)]
    unmodelled += [*model.unmodelled, *result.unmodelled, *(f"offload {what}" for what in job.offload)]
    # The cache takes up an error in what shares the server's budget with it, until it has nothing to spare.
    cache_is_tight = result.spare_bytes is None or result.spare_bytes < result.cache_error
    return Footprint(
        method="serving",
        framework=dialect.library,
        versions={dialect.library: version},
        batch_size=result.requests,
        seq_len=result.context,
        parameters=model.parameters,
        trainable_parameters=0,
        breakdown={part: size for part, size in parts.items() if part not in _OUTSIDE_TORCH},
        outside_pool={part: size for part, size in parts.items() if part in _OUTSIDE_TORCH},
        allowance_error_bytes=max(result.total_error, result.cache_error * cache_is_tight),
        spare_bytes=result.spare_bytes,
        assumptions=tuple(assumptions),
        unmodelled=tuple(unmodelled),
        only_adds=frozenset(flag for flag, adds in setup.flags.unmodelled.items() if adds),
        warnings=result.warnings,
        layers=tuple(_layer_table(model)) if layers else (),
        host_bytes=setup.offload_bytes * (job.gpus or 1) or None,
        serving=Serving(
            engine=dialect.library,
            weights_bytes=parts.get(WEIGHTS, 0),
            kv_cache_bytes=result.cache_bytes,
            working_bytes=sum(size for part, size in parts.items() if part not in (WEIGHTS, CACHE)),
            kv_cache_tokens=result.cache_tokens,
            max_concurrency=None if result.concurrency is None else round(result.concurrency, 2),
            max_context=result.max_context,
        ),
        refusals=tuple(_gpu_refusals(reading, setup))[:1] or result.refusals,
    )


def _with_loading(result: Allotment, setup: Setup, title: str, device: Device) -> Allotment:
    """The allotment, or a refusal where the weights do not fit as they are before the server quantizes them."""
    free = device.runtime_total_bytes if device.free_bytes is None else device.free_bytes
    loading = {part: result.parts[part] for part in (CONTEXT, COMMUNICATION)} | {WEIGHTS: setup.loading_bytes()}
    if not setup.plain_model or free is None or sum(loading.values()) <= free:
        return result
    loads = f"{title} loads all {format_size(loading[WEIGHTS])} of weights before it quantizes them"
    refusal = Refusal("memory", f"{loads}, but {device.label} has {format_size(free)} free; serve an FP8 checkpoint")
    return replace(result, parts=loading, refusals=(refusal,))


def _gpu_refusals(reading: Reading, setup: Setup) -> Iterator[Refusal]:
    for problem in split_problems(setup.model, setup.split):
        yield Refusal("gpu_count", f"{reading.dialect.title} will not start: {problem}")
    visible = reading.invocation.visible_gpus if reading.invocation else None
    if visible is not None and visible < (reading.job.gpus or 1):
        yield Refusal("gpu_count", f"the command uses {reading.job.gpus or 1} GPUs, and lets the server see {visible}")


def _layer_table(model: Model) -> Iterator[Layer]:
    """Each layer of the whole model. Its shape and output are what it caches for a token, in 16 bits."""
    for index in range(model.decoder.layers):
        caches = [cache for cache in model.decoder.caches if cache.layer == index]
        elements = sum(cache.token_elements for cache in caches)
        yield Layer(
            name=f"layers.{index}",
            type=" and ".join(cache.kind for cache in caches) or "no cache",
            shape=(elements,),
            parameters=sum(weight.elements for weight in model.decoder.weights if weight.layer == index),
            weight_bytes=sum(weight.size(2) for weight in model.weights if weight.layer == index),
            output_bytes=2 * elements,
        )
