"""Changes to llama.cpp's own flags that would make a server fit a card."""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from gpuprobe.estimator.serving.llama_cpp.fitting import experts_on_host, largest
from gpuprobe.estimator.serving.llama_cpp.footprint import fitted, holds
from gpuprobe.estimator.serving.llama_cpp.server import Server
from gpuprobe.estimator.serving.llama_cpp.settings import ALL_LAYERS
from gpuprobe.estimator.serving.llama_cpp.tensor_types import CACHE_TYPES
from gpuprobe.snapshot import Device

# Flag -> its new value, as `Options.changed` takes them, and a summary.
Change = tuple[dict[str, object], str]


def flag_changes(server: Server, device: Device) -> Iterator[Change]:
    """Those that cost the least speed come first. Not all of them need fit."""
    settings = server.settings
    if not settings.flash_attention and settings.key_type != settings.value_type:
        yield {"-ctk": "q8_0", "-ctv": "q8_0"}, "keep keys and values in 8 bits, for which there is flash attention"
    # Where the engine turned it off itself, forcing it would run attention on the CPU.
    if not settings.flash_attention and not (settings.flash_attention_yields and settings.build.offloads_by_default):
        yield {"-fa": "on" if settings.build.offloads_by_default else True}, "turn flash attention on"
    if settings.full_windows:
        yield {"--swa-full": None}, "keep only the window of each windowed layer"
    if settings.flash_attention and settings.key_type.block_elements == settings.value_type.block_elements == 1:
        block = CACHE_TYPES["q8_0"].block_elements
        if not any(cache.key_size % block or cache.value_size % block for cache in server.model.caches):
            yield {"-ctk": "q8_0", "-ctv": "q8_0"}, "keep the cache in 8 bits"
    if server.projector.weights and server.projector_on_gpu:
        yield {"--no-mmproj-offload": True}, "run the projector on the CPU"
    if server.draft:
        yield {"-md": None, "-hfd": None, "--spec-type": None}, "do without the draft model"
    if server.model.has_experts:
        yield from _fewest_experts_on_host(server, device)
    yield from _most_layers(server, device)


def _fewest_experts_on_host(server: Server, device: Device) -> Iterator[Change]:
    given, blocks = server.settings, len(server.model.heads)
    layers = ALL_LAYERS if given.gpu_layers is None else given.gpu_layers

    def fits(on_host: int) -> bool:
        overrides = (*given.overrides, *experts_on_host(range(on_host)))
        return _holds(server, device, gpu_layers=layers, overrides=overrides)

    if fits(blocks):
        count = blocks - largest(lambda kept: fits(blocks - kept), blocks - 1)
        yield {"--n-cpu-moe": count}, f"keep the experts of {count} of {blocks} layers in host RAM, the fewest that fit"


def _most_layers(server: Server, device: Device) -> Iterator[Change]:
    total = len(server.model.layers)
    if count := largest(lambda layers: _holds(server, device, gpu_layers=layers), total):
        yield {"-ngl": count}, f"put {count} of {total} layers on the GPU, the most that fit"


def _holds(server: Server, device: Device, **changes: object) -> bool:
    changed = replace(server, settings=replace(server.settings, **changes))
    return holds(changed, fitted(changed, device), device)
