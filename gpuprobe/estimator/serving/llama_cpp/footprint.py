"""A server's footprint on one kind of card, after the engine has fitted itself to what is free there."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.backends.registry import bare_context
from gpuprobe.estimator.serving.llama_cpp.compute import conversion_bytes
from gpuprobe.estimator.serving.llama_cpp.fitting import fit, largest
from gpuprobe.estimator.serving.llama_cpp.placement import place
from gpuprobe.estimator.serving.llama_cpp.server import Server
from gpuprobe.estimator.serving.llama_cpp.settings import CELL_MULTIPLE, HOST, Settings
from gpuprobe.estimator.serving.llama_cpp.usage import Usage, usage
from gpuprobe.footprint import Footprint, Layer, Serving
from gpuprobe.snapshot import Device
from gpuprobe.units import MIB, format_size

# An allowance for the kernels, cuBLAS's workspace and the scratch pool, which come with the first request.
_LIBRARY_BYTES = 128 * MIB
# The doubt in a compute buffer. docs/llama-cpp.md has the comparison behind it.
_COMPUTE_ERROR = 0.3


class Share(Struct, frozen=True):
    """What one device holds of each of the server's models."""

    model: Usage
    draft: Usage
    projector: Usage
    # Taken once requests arrive, beside the buffers.
    conversion: int = 0

    @property
    def total(self) -> int:
        return self.model.total + self.draft.total + self.projector.total + self.conversion


def shares(server: Server, settings: Settings) -> list[Share]:
    """By device, with the host last."""
    main = usage(server.model, settings)
    drafts = _draft_usage(server, settings)
    projectors = [Usage()] * len(main)
    projectors[0 if server.projector_on_gpu else HOST] = server.projector
    conversion = conversion_bytes(server.model, settings)
    conversions = [conversion if each.compute else 0 for each in main[:HOST]]
    return list(map(Share, main, drafts, projectors, [*conversions, 0]))


def holds(server: Server, settings: Settings, device: Device) -> bool:
    """Whether every GPU has room for exactly these settings. A generic card always has."""
    room = _room(device, device.available_bytes)
    return room is None or max(each.total for each in shares(server, settings)[:HOST]) + _LIBRARY_BYTES <= room


def fitted(server: Server, device: Device) -> Settings:
    """The settings that the engine will run with. It sees what is free, and knows nothing of leases."""
    return fit(server.model, server.settings, _room(device, device.free_bytes), partial(_counted_beside, server))


def footprint_on(server: Server, device: Device, *, layers: bool) -> Footprint:
    model, settings = server.model, fitted(server, device)
    *on_gpus, host = shares(server, settings)
    fullest = max(on_gpus, key=lambda share: share.total)
    context = bare_context(device)
    breakdown = {
        "weights": fullest.model.weights,
        "KV cache": fullest.model.cache,
        "compute buffer": fullest.model.compute,
        "16-bit copy of a layer's cache": fullest.conversion,
        "draft model": fullest.draft.total,
        "projector": fullest.projector.total,
    }
    # The engine measures its own buffer when it fits itself, so an error in ours moves the choice and not the need.
    chose = settings.gpu_layers != server.settings.gpu_layers
    chose |= (
        server.settings.context is None and settings.least_context < (settings.context or 0) < model.trained_context
    )
    compute_error = round(_COMPUTE_ERROR * (fullest.draft.compute + (0 if chose else fullest.model.compute)))
    if settings.splits_rows:  # Each GPU takes scratch space for its part of every product, which is not counted.
        compute_error += fullest.model.compute
    tokens = settings.cells(model.trained_context) * settings.streams
    length = _request_length(server, settings)
    percent = _gpu_percent(server, on_gpus, host)
    placed = f"{percent}% of the model goes to the GPU, and {format_size(host.total)} stays in host RAM"
    return Footprint(
        method="serving",
        framework="llama.cpp",
        versions={"llama.cpp": f"b{settings.build.number}"},
        batch_size=None if settings.unified else settings.slots,
        seq_len=length,
        parameters=model.parameters,
        breakdown={part: size for part, size in breakdown.items() if size},
        outside_pool={"context": context.size + _LIBRARY_BYTES},
        allowance_error_bytes=compute_error + fullest.projector.compute + _LIBRARY_BYTES + context.error,
        assumptions=(*server.assumptions, *_choices(server, settings), placed),
        unmodelled=(*server.changing, *server.adding),
        only_adds=frozenset(server.adding),
        warnings=(*server.warnings, *_warnings(server, settings, percent), *_uneven(server, on_gpus, device)),
        layers=tuple(_layers(server)) if layers else (),
        host_bytes=host.total,
        gpus=settings.gpus,
        serving=Serving(
            engine=server.engine,
            weights_bytes=fullest.model.weights + fullest.draft.weights + fullest.projector.weights,
            kv_cache_bytes=fullest.model.cache + fullest.draft.cache,
            working_bytes=fullest.model.compute + fullest.draft.compute + fullest.projector.compute,
            kv_cache_tokens=tokens if model.caches else None,
            max_concurrency=_concurrency(server, settings, tokens / length),
            max_context=_longest_context(server, settings, device),
        ),
    )


def _room(device: Device, free: int | None) -> int | None:
    """What is left of `free`, or else of the whole card, once the process has its context."""
    free = device.runtime_total_bytes if free is None else free
    return None if free is None else free - bare_context(device).size


def _draft_usage(server: Server, settings: Settings) -> list[Usage]:
    if server.draft is None:
        return [Usage()] * (settings.gpus + 1)
    model, own = server.draft
    return usage(model, replace(own, context=own.context or settings.context or server.model.trained_context))


def _counted_beside(server: Server, settings: Settings) -> list[int]:
    if not settings.build.fits_everything:
        return [0] * settings.gpus
    sizes = [each.total for each in _draft_usage(server, settings)[:HOST]]
    sizes[0] += server.projector.total if server.projector_on_gpu else 0
    return sizes


def _request_length(server: Server, settings: Settings) -> int:
    """The server caps a slot at the context that the model was trained for."""
    return min(settings.cells(server.model.trained_context), server.model.trained_context)


def _concurrency(server: Server, settings: Settings, in_cache: float) -> float:
    """A model that keeps no tokens serves a request in every slot, whatever their length."""
    keeps_tokens = any(cache.kind != "recurrent" for cache in server.model.caches)
    return round(float(min(settings.slots, in_cache if keeps_tokens else math.inf)), 2)


def _longest_context(server: Server, settings: Settings, device: Device) -> int | None:
    """The longest request that the card could hold with the layers where they are."""
    trained = server.model.trained_context

    def fits(steps: int) -> bool:
        return holds(server, replace(settings, context=steps * CELL_MULTIPLE * settings.streams), device)

    most = math.ceil(trained / CELL_MULTIPLE)
    if fits(most):
        return trained
    return largest(fits, most - 1) * CELL_MULTIPLE if fits(1) else None


def _choices(server: Server, settings: Settings) -> Iterator[str]:
    """What the engine will choose for the settings that were left unset."""
    given, model = server.settings, server.model
    if given.context is None:
        context = settings.context or model.trained_context
        why = "the most that it finds room for" if context < model.trained_context else "the model's own"
        yield f"no context is set, so {server.engine} will choose {context:,} tokens, {why}"
    if given.gpu_layers is None:
        placement = place(model, settings)
        left_behind = [
            size for device, size in zip(placement.layers, placement.largest_on_host, strict=True) if device != HOST
        ]
        note = f"{server.engine} will put {len(left_behind)} of {len(model.layers)} layers on the GPU"
        if settings.overrides != given.overrides:
            note += f", {sum(map(bool, left_behind))} of them with experts in host RAM"
        yield f"no layer count is set, so {note}"


def _gpu_percent(server: Server, on_gpus: list[Share], host: Share) -> int:
    """The share of the layers' weights and cache that is on GPUs. The input embedding never is, so it is left out."""
    on_gpu = sum(each.model.weights + each.model.cache for each in on_gpus)
    on_host = host.model.weights + host.model.cache - sum(tensor.size for tensor in server.model.inputs)
    return 100 * on_gpu // max(1, on_gpu + max(0, on_host))


def _warnings(server: Server, settings: Settings, gpu_percent: int) -> Iterator[str]:
    if gpu_percent < 100 and settings.gpu_layers != server.settings.gpu_layers:
        yield f"only {gpu_percent}% of the model goes to the GPU; the rest will run on the CPU, which is much slower"
    trained = server.model.trained_context
    if (settings.context or 0) > trained * settings.slots:
        yield f"the model was trained for {trained:,} tokens, and the server lets no request use more"


def _uneven(server: Server, on_gpus: list[Share], device: Device) -> Iterator[str]:
    """A verdict has one need for all of a job's cards, so the smaller shares that -ts asks for are spelled out."""
    if len(set(server.settings.split)) > 1:
        beside = bare_context(device).size + _LIBRARY_BYTES
        needs = ", ".join(format_size(share.total + beside) for share in on_gpus)
        yield f"the GPUs need {needs}, in the order of -ts; each is judged and leased as if it held the largest"


def _layers(server: Server) -> Iterator[Layer]:
    model = server.model
    kinds = {layer: f"{cache.kind} block" for cache, blocks in model.caches.items() for layer in blocks}
    named = [("input", "embedding", model.inputs)]
    named += [(f"blk.{index}", kinds.get(index, "block"), each) for index, each in enumerate(model.layers[:-1])]
    for name, kind, tensors in (*named, ("output", "head", model.layers[-1])):
        parameters = sum(math.prod(tensor.shape) for tensor in tensors)
        size = sum(tensor.size for tensor in tensors)
        yield Layer(
            name=name, type=kind, shape=(model.width,), parameters=parameters, weight_bytes=size, output_bytes=0
        )
