"""Which device holds each layer, and the weights and cache that it then holds (src/llama-model.cpp: load_tensors)."""

from __future__ import annotations

import re
from bisect import bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.serving.llama_cpp.model import Model
from gpuprobe.estimator.serving.llama_cpp.settings import CELL_MULTIPLE, HOST, Override, Settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import F32
from gpuprobe.units import round_up

# Overrides without their blocks, so that searches which only move those share the work: (pattern, device).
_Rules = tuple[tuple[str, int], ...]


class Placement(Struct, frozen=True):
    # The device of each layer, with the output last.
    layers: list[int]
    # By device, with the host last.
    weights: list[int]
    # By layer: the largest of its tensors that are in host RAM, or 0.
    largest_on_host: list[int]


def place(model: Model, settings: Settings) -> Placement:
    # The context moves no weights, so searches over it share one placement.
    return _place(model, replace(settings, context=None))


@lru_cache(maxsize=64)
def _place(model: Model, settings: Settings) -> Placement:
    devices = _layer_devices(len(model.layers), settings)
    weights = [0] * (settings.gpus + 1)
    largest_on_host = [0] * len(devices)
    everywhere = _rules(each for each in settings.overrides if each.blocks is None)
    for tensor in model.inputs:
        forced = _forced_device(tensor.name, everywhere)
        weights[HOST if forced is None else forced] += tensor.size
    for layer, own_device in enumerate(devices):
        rules = _rules(each for each in settings.overrides if each.blocks is None or layer in each.blocks)
        for forced, size, largest in _groups(model, layer, rules):
            device = own_device if forced is None else forced
            weights[device] += size
            if settings.splits_rows and forced is None and device != HOST:
                _spread_rows(weights, device, _matrix_bytes(model, layer, rules), settings)
            if device == HOST:
                largest_on_host[layer] = max(largest_on_host[layer], largest)
    if model.tied:
        # The embedding serves as the output too, and is held twice only when the two are on different devices.
        forced = _forced_device(model.tied.name, everywhere)
        if forced is not None or devices[-1] == HOST:
            weights[HOST if forced is None else forced] -= model.tied.size
    return Placement(devices, weights, largest_on_host)


def _matrix_bytes(model: Model, layer: int, rules: _Rules) -> int:
    """What can be split by rows: a layer's plain matrices, and not its experts or its vectors."""
    matrices = (tensor for tensor in model.layers[layer] if len(tensor.shape) == 2)
    return sum(tensor.size for tensor in matrices if _forced_device(tensor.name, rules) is None)


def _spread_rows(weights: list[int], device: int, size: int, settings: Settings) -> None:
    shares = settings.split or (1.0,) * settings.gpus
    weights[device] -= size
    for gpu, share in enumerate(shares):
        weights[gpu] += round(size * share / sum(shares))


def cache_bytes(model: Model, settings: Settings, devices: list[int]) -> list[int]:
    """The KV and recurrent buffers by device, with the host last. `devices` is `Placement.layers`."""
    sizes = [0] * (settings.gpus + 1)
    # Without flash attention the values are stored transposed, and each layer's are as wide as the widest's.
    widest = 0 if settings.flash_attention else max((c.heads * c.value_size for c in model.caches), default=0)
    cells = cells_by_window(model, settings)
    for cache, layers in model.caches.items():
        if cache.kind == "recurrent":
            size = F32.size(cache.conv_elements + cache.state_elements) * settings.slots * (1 + settings.draft_states)
        else:
            values = max(widest, cache.heads * cache.value_size)
            if cache.kind == "latent" and not settings.build.drops_latent_values:
                values = model.latent_rank
            token = settings.key_type.size(cache.heads * cache.key_size) + settings.value_type.size(values)
            size = token * cells[cache.window] * settings.streams
        for layer in layers:
            sizes[devices[layer] if settings.cache_on_gpu else HOST] += size
    return sizes


def cells_by_window(model: Model, settings: Settings) -> dict[int | None, int]:
    """A layer's window, or None -> the tokens in each stream of its cache (src/llama-kv-cache-iswa.cpp)."""
    whole = settings.cells(model.trained_context)
    sharing = settings.slots if settings.unified else 1
    return {
        window: whole
        if window is None or settings.full_windows
        else round_up(min(whole, window * sharing + settings.micro_batch), CELL_MULTIPLE)
        for window in {cache.window for cache in model.caches}
    }


def _layer_devices(count: int, settings: Settings) -> list[int]:
    """The last layers go to the GPUs, in runs that follow their shares."""
    offloaded = count if settings.gpu_layers is None else min(count, settings.gpu_layers)
    first = count - offloaded
    if first and not settings.build.offloads_output_first:
        first -= 1
    shares = settings.split or (1.0,) * settings.gpus
    ends = [end / sum(shares) for end in accumulate(shares)]
    on_gpus = [min(bisect_right(ends, index / offloaded), settings.gpus - 1) for index in range(offloaded)]
    return [HOST] * first + on_gpus + [HOST] * (count - first - offloaded)


def _rules(overrides: Iterable[Override]) -> _Rules:
    return tuple([(each.pattern, each.device) for each in overrides])


def _forced_device(name: str, rules: _Rules) -> int | None:
    for pattern, device in rules:
        if re.search(pattern, name):
            return device
    return None


@lru_cache(maxsize=4096)
def _groups(model: Model, layer: int, rules: _Rules) -> list[tuple[int | None, int, int]]:
    """A layer's tensors by the device that the rules force, or None: that device, their bytes, and the largest's."""
    sizes: dict[int | None, list[int]] = {}
    for tensor in model.layers[layer]:
        sizes.setdefault(_forced_device(tensor.name, rules), []).append(tensor.size)
    return [(device, sum(each), max(each)) for device, each in sizes.items()]
