"""Which device holds each layer, and the weights and cache that it then holds (src/llama-model.cpp: load_tensors)."""

from __future__ import annotations

import re
from bisect import bisect_right
from functools import lru_cache
from itertools import accumulate

from msgspec import Struct

from gpuprobe.estimator.serving.cache import LayerCache
from gpuprobe.estimator.serving.llama_cpp.model import Model
from gpuprobe.estimator.serving.llama_cpp.settings import CELL_MULTIPLE, HOST, Override, Settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import F32
from gpuprobe.units import round_up


class Placement(Struct, frozen=True):
    # The device of each layer, with the output last.
    layers: list[int]
    # By device, with the host last.
    weights: list[int]
    # By layer: the largest of its tensors that are in host RAM, or 0.
    largest_on_host: list[int]


def place(model: Model, settings: Settings) -> Placement:
    devices = _layer_devices(len(model.layers), settings)
    *layers, inputs = _by_override(model, settings.overrides)
    weights = [0] * (settings.gpus + 1)
    largest_on_host = [0] * len(layers)
    for forced, sizes in inputs.items():
        weights[HOST if forced is None else forced] += sum(sizes)
    for index, layer in enumerate(layers):
        for forced, sizes in layer.items():
            device = devices[index] if forced is None else forced
            weights[device] += sum(sizes)
            if device == HOST:
                largest_on_host[index] = max(largest_on_host[index], *sizes)
    if model.tied:
        # The embedding serves as the output too, and is held twice only when the two are on different devices.
        forced = _forced_device(model.tied.name, settings.overrides)
        if forced is not None or devices[-1] == HOST:
            weights[HOST if forced is None else forced] -= model.tied.size
    return Placement(devices, weights, largest_on_host)


def cache_bytes(model: Model, settings: Settings, devices: list[int]) -> list[int]:
    """The KV and recurrent buffers by device, with the host last. `devices` is `Placement.layers`."""
    sizes = [0] * (settings.gpus + 1)
    # Without flash attention the values are stored transposed, and each layer's are as wide as the widest's.
    widest = 0 if settings.flash_attention else max((c.heads * c.value_size for c in model.caches), default=0)
    for cache in model.caches:
        if cache.kind == "recurrent":
            size = F32.size(cache.conv_elements + cache.state_elements) * settings.slots
        else:
            values = max(widest, cache.heads * cache.value_size)
            if cache.kind == "latent" and not settings.build.drops_latent_values:
                values = model.latent_rank
            token = settings.key_type.size(cache.heads * cache.key_size) + settings.value_type.size(values)
            size = token * cache_cells(cache, model, settings) * settings.streams
        sizes[devices[cache.layer] if settings.cache_on_gpu else HOST] += size
    return sizes


def cache_cells(cache: LayerCache, model: Model, settings: Settings) -> int:
    """The tokens in each stream of a layer's cache (src/llama-kv-cache-iswa.cpp)."""
    cells = settings.cells(model.trained_context)
    if cache.window is None or settings.full_windows:
        return cells
    windows = cache.window * (settings.slots if settings.unified else 1)
    return round_up(min(cells, windows + settings.micro_batch), CELL_MULTIPLE)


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


def _forced_device(name: str, overrides: tuple[Override, ...]) -> int | None:
    return next((each.device for each in overrides if re.search(each.pattern, name)), None)


@lru_cache(maxsize=64)
def _by_override(model: Model, overrides: tuple[Override, ...]) -> list[dict[int | None, list[int]]]:
    """For each layer, and last for the inputs: the device that an override forces, or None -> its tensors' sizes."""
    layers: list[dict[int | None, list[int]]] = []
    for tensors in (*model.layers, model.inputs):
        layers.append({})
        for tensor in tensors:
            layers[-1].setdefault(_forced_device(tensor.name, overrides), []).append(tensor.size)
    return layers
