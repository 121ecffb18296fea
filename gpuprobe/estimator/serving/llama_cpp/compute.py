"""The compute buffers: the most that one micro-batch's graph holds at once on each device.

llama.cpp reserves them at start for a full micro-batch over a full cache (src/llama-context.cpp: sched_reserve), and
its allocator reuses a tensor's room once the tensor is dead. So a buffer is as large as the largest step: attention,
an MLP, or the logits. Gaps that the allocator leaves are not modelled, and are part of the stated error.
"""

from __future__ import annotations

from gpuprobe.estimator.serving.llama_cpp.model import Model
from gpuprobe.estimator.serving.llama_cpp.placement import Placement, cells_by_window
from gpuprobe.estimator.serving.llama_cpp.settings import HOST, Settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import F16, F32

# With every layer on several GPUs they work as a pipeline, and keep this many copies of their inputs
# (ggml/CMakeLists.txt: GGML_SCHED_MAX_COPIES).
_PIPELINE_COPIES = 4
# The residual stream, its normed copy, and the step's result.
_HIDDEN_STATES = 3


def compute_bytes(model: Model, settings: Settings, placement: Placement) -> list[int]:
    """By device, with the host last."""
    tokens = min(settings.micro_batch, settings.context or model.trained_context)
    hidden = F32.size(tokens * model.width)
    attention, mask_cells = _attention_bytes(model, settings, tokens)
    mask = F32.size(tokens * mask_cells)
    # Flash attention reads a 16-bit copy of the mask, after which the first is dead unless the cache is on the host.
    kept_mask = F16.size(tokens * mask_cells) if settings.flash_attention else mask
    if settings.flash_attention and not settings.cache_on_gpu:
        kept_mask += mask

    peaks = [0] * (settings.gpus + 1)
    # The first GPU runs the steps whose weights are in host RAM, copying in one tensor at a time.
    stand_in = 0 if settings.copies_weights else HOST
    held = _HIDDEN_STATES * hidden + kept_mask
    casting = mask if settings.flash_attention else 0
    # Most layers are alike, so each kind is taken once.
    for device, copied, attending, mlp_values in set(
        zip(placement.layers, placement.largest_on_host, attention, model.mlp_values, strict=False)
    ):
        runs_on = stand_in if device == HOST else device
        mlp = F32.size(tokens * mlp_values)
        peaks[runs_on] = max(peaks[runs_on], held + max(attending, mlp, casting))
        if copied:
            peaks[stand_in] = max(peaks[stand_in], held + mlp + (copied if settings.copies_weights else 0))

    output = placement.layers[-1]
    limited = settings.build.limits_outputs and not settings.all_outputs
    logits = F32.size(min(tokens, settings.slots if limited else tokens) * model.vocabulary) + hidden
    copied = placement.largest_on_host[-1]
    runs_on = stand_in if copied or output == HOST else output
    peaks[runs_on] = max(peaks[runs_on], logits + (copied if runs_on != HOST else 0))

    inputs = hidden + mask
    if _is_pipeline(settings, placement):
        peaks = [peak + _PIPELINE_COPIES * inputs - (mask if peak else 0) for peak in peaks]
    peaks[HOST] = max(peaks[HOST], inputs + hidden)
    return peaks


def conversion_bytes(model: Model, settings: Settings) -> int:
    """The 16-bit copy of one layer's cache that CUDA's flash attention makes when the cache has another type.

    It is made as the cache fills, outside the compute buffer (ggml/src/ggml-cuda/fattn-common.cuh: launch_fattn).
    """
    keys, values = settings.key_type != F16, settings.value_type != F16
    if not (settings.flash_attention and (keys or values)):
        return 0
    cells = cells_by_window(model, settings)
    elements = (
        cells[cache.window] * cache.heads * (keys * cache.key_size + values * cache.value_size)
        for cache in model.caches
    )
    return F16.size(max(elements, default=0)) * settings.streams


def _attention_bytes(model: Model, settings: Settings, tokens: int) -> tuple[list[int], int]:
    """What each layer's attention holds, and the cells that the masks cover: one mask for each size of cache."""
    sizes = [0] * len(model.heads)
    masks, by_window = set(), cells_by_window(model, settings)
    for cache, layers in model.caches.items():
        cells, a_head, whole = by_window[cache.window], 0, 0
        if cache.kind == "recurrent":
            # The state is read, and its next value is written beside it.
            whole = 2 * F32.size(cache.conv_elements + cache.state_elements) * settings.slots
        else:
            masks.add((cache.kind, cells))
            result, scores = cache.value_size or model.latent_rank, 0 if settings.flash_attention else cells
            a_head = F32.size(tokens * (cache.key_size + max(result, scores)))
            if not settings.cache_on_gpu and settings.flash_attention:
                # The layer's cache is copied to the GPU for the step.
                whole = settings.key_type.size(cells * cache.token_elements) * settings.streams
        for layer in layers:
            sizes[layer] += whole + a_head * model.heads[layer]
    if not model.caches and not settings.flash_attention:
        sizes = [F32.size(heads * tokens**2) for heads in model.heads]
    return sizes, sum(cells for _, cells in masks) if model.caches else tokens


def _is_pipeline(settings: Settings, placement: Placement) -> bool:
    by_layer = settings.gpus > 1 and not settings.splits_rows
    return by_layer and HOST not in placement.layers and settings.cache_on_gpu and not settings.overrides
