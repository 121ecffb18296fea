"""How much cache vLLM makes on a card, and whether it then starts.

https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/v1/worker/gpu_worker.py#L332 sizes it from the profile, and
https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/v1/worker/extensible_kv_cache.py#L609 from what is free.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

from msgspec.structs import replace

from gpuprobe.backends.registry import bare_context
from gpuprobe.estimator.serving.server import setup as part
from gpuprobe.estimator.serving.server import working
from gpuprobe.estimator.serving.server.setup import Allotment, Setup
from gpuprobe.estimator.serving.server.split import Stage, cuts_expert_blocks
from gpuprobe.estimator.serving.vllm import pages, releases
from gpuprobe.estimator.serving.vllm.options import Options, fits_context_itself, is_on, resolve
from gpuprobe.estimator.serving.vllm.profile import profile
from gpuprobe.footprint import Refusal
from gpuprobe.snapshot import Device
from gpuprobe.units import GIB, LARGEST_SIZE, format_size

# What an extensible cache leaves free: at least a floor, and a share of what a pass allocates and frees.
_MARGIN_FLOOR, _ROCM_MARGIN_FLOOR, _MARGIN_SHARE = GIB, 3 * GIB, 0.75
# The longest context that is searched for, where no position limits it.
_UNLIMITED_CONTEXT = 2**24
_GAPS_NOTE = "the gaps between weights are an allowance, from two logs of gpt-oss-20b, and count in full as error"


def allot(setup: Setup, device: Device) -> Allotment:
    options = resolve(setup, device)
    gpus = [_Gpu(setup, options, stage, device) for stage in setup.stages(options.itemsize)]
    longest = min((gpu.longest_context() for gpu in gpus if gpu.cache is not None), default=None)
    context = min(options.context, longest or 1) if longest and fits_context_itself(setup.flags) else options.context
    results = [gpu.allotment(context) for gpu in gpus]
    fullest = min(results, key=lambda each: (not each.refusals, each.concurrency or 0, -sum(each.parts.values())))
    return replace(
        fullest,
        max_context=longest,
        refusals=(*_model_refusals(setup, options, context), *fullest.refusals)[:1],
        assumptions=(*_assumptions(setup, options, context), *fullest.assumptions),
        warnings=(*fullest.warnings, *_warnings(setup)),
        unmodelled=tuple(_unmodelled(setup, device)),
    )


class _Gpu:
    """One GPU of a pipeline stage."""

    def __init__(self, setup: Setup, options: Options, stage: Stage, device: Device) -> None:
        self._setup, self._options, self._device = setup, options, device
        self._profile, self._pages = profile(setup, options, stage, device), pages.Pages(setup, options, stage)
        self._context = bare_context(device)
        self._communicator = working.communicator_bytes(setup.split, device)
        self._has_cache = bool(stage.caches)
        total = device.runtime_total_bytes
        self._free = (total if device.free_bytes is None else device.free_bytes) or 0
        self._share = math.ceil((total or 0) * options.fraction)
        # What is free when vLLM first looks.
        self._seen_free = self._free - self._context.size
        if setup.release >= releases.COMMUNICATOR_OUTSIDE_SHARE:
            self._seen_free -= self._communicator.size
        self.cache = None if total is None else max(0, self._cache_bytes(total)) * self._has_cache

    def _cache_bytes(self, total: int) -> int:
        flags, release, used = self._setup.flags, self._setup.release, self._profile
        if given := flags.count("kv-cache-memory-bytes", most=LARGEST_SIZE):
            return given
        if blocks := flags.count("num-gpu-blocks-override"):
            return blocks * self._pages.block_bytes
        held = used.weights + used.activations + used.libraries + used.collectives
        if self._options.extensible:
            floor = _ROCM_MARGIN_FLOOR if self._device.vendor == "amd" else _MARGIN_FLOOR
            margin = max(floor, round(_MARGIN_SHARE * (used.activations - used.kept)))
            return min(self._share, self._seen_free - margin) - held - used.graphs.size
        held += used.scratch + used.graphs.size * self._options.graphs_in_share
        if release < releases.COMMUNICATOR_OUTSIDE_SHARE:
            held += self._communicator.size
        if release < releases.CHECKS_FREE_MEMORY:
            held += total - self._seen_free
        return self._share - held

    def longest_context(self) -> int:
        limit = self._setup.model.longest_context or _UNLIMITED_CONTEXT
        return self._pages.longest_context(self.cache or 0, max(limit, self._allowed_context()))

    def _allowed_context(self) -> int:
        return self._options.context if is_on(self._setup, "VLLM_ALLOW_LONG_MAX_MODEL_LEN") else 0

    def allotment(self, context: int) -> Allotment:
        used, cache = self._profile, self.cache
        request = self._pages.request_bytes(context)
        least = max(request * (self._setup.must_hold or 1), self._pages.batch_bytes)
        parts = {
            part.WEIGHTS: used.weights,
            part.CACHE: max(cache or 0, least),
            part.ACTIVATIONS: used.activations,
            part.GRAPHS: used.graphs.size,
            "gaps between weights": used.gaps,
            part.LIBRARIES: used.libraries,
            part.COMMUNICATION: used.collectives + self._communicator.size,
            part.CONTEXT: self._context.size,
        }
        counts_graphs = self._options.extensible or self._options.graphs_in_share
        outside_error = self._context.error + self._communicator.error + used.graphs.error + used.gaps
        result = Allotment(
            parts=parts,
            context=context,
            requests=self._options.requests,
            assumptions=(_GAPS_NOTE,) * bool(used.gaps),
            cache_error=used.error + used.graphs.error * counts_graphs,
            total_error=0 if self._options.extensible else outside_error - used.graphs.error * counts_graphs,
        )
        if cache is None:
            return result
        result = replace(result, cache_bytes=cache)
        if request:
            tokens = self._pages.tokens(cache, context)
            result = replace(result, cache_tokens=tokens, concurrency=cache / request, spare_bytes=cache - least)
        if refusal := self._refusal(parts, cache, least, context):
            return replace(result, refusals=(refusal,))
        if (over := sum(parts.values()) - self._free) > 0:
            warning = f"vLLM will start, but a full batch may need {format_size(over)} more than the card has left"
            return replace(result, parts=parts | {part.ACTIVATIONS: used.activations - over}, warnings=(warning,))
        return result

    def _refusal(self, parts: dict[str, int], cache: int, least: int, context: int) -> Refusal | None:
        used, label, free = self._profile, self._device.label, format_size(self._free)
        share = f"{self._options.fraction:.0%} of {label}"
        without_cache = sum(parts.values()) - parts[part.CACHE]
        if without_cache > self._free:
            needs = f"{format_size(used.weights)} of weights and {format_size(without_cache - used.weights)} to work in"
            return Refusal("memory", f"vLLM needs {needs} before any cache, but {label} has {free} free")
        checks = self._setup.release >= releases.CHECKS_FREE_MEMORY and not self._options.extensible
        if checks and self._seen_free < self._share:
            finds = f"it will find {format_size(self._seen_free)}"
            return Refusal("preallocation", f"vLLM wants {share}, {format_size(self._share)}, free at start; {finds}")
        if cache < least == self._pages.batch_bytes:
            needs = f"a block of recurrent state for each of {self._options.requests:,} requests (--max-num-seqs)"
            return Refusal("kv_cache", f"vLLM needs {needs}, but its cache has {cache // self._pages.block_bytes:,}")
        if cache < least:
            count = self._setup.must_hold or 1
            requests = (
                f"{count:,} requests of {context:,} tokens need"
                if count > 1
                else f"one request of {context:,} tokens needs"
            )
            within = f"on {label}" if self._options.fraction == 1 else f"within {share}"
            return Refusal(
                "kv_cache",
                f"{requests} {format_size(least)} of cache, but vLLM has {format_size(cache)} for it {within}",
            )
        if (at_warm_up := sum(parts.values()) - used.activations + used.warm_up) > self._free:
            requests = f"{self._options.requests:,} requests"
            after = f"after making its cache, vLLM captures graphs and warms up its sampler on {requests}"
            return Refusal(
                "memory", f"{after}; that takes {format_size(at_warm_up)} in all, but {label} has {free} free"
            )
        return None


def _model_refusals(setup: Setup, options: Options, context: int) -> Iterator[Refusal]:
    model, split, longest = setup.model, setup.split, setup.model.longest_context
    if longest and context > longest and not is_on(setup, "VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yield Refusal("kv_cache", f"vLLM refuses a context of {context:,} tokens, since the model's is {longest:,}")
    if not options.chunks_prefill and options.batch_tokens < context:
        step = f"{options.batch_tokens:,} of --max-num-batched-tokens"
        yield Refusal("kv_cache", f"without chunked prefill, vLLM refuses a context longer than the {step}")
    slices = 1 if split.whole_experts else split.experts
    if setup.release < releases.SPLITS_SCALE_BLOCKS and cuts_expert_blocks(model, slices):
        cut = f"{split.experts} GPUs would cut the experts' FP8 blocks"
        yield Refusal("gpu_count", f"vLLM will not start: {cut}; add --enable-expert-parallel")


def _assumptions(setup: Setup, options: Options, context: int) -> Iterator[str]:
    if setup.context is None:
        whose = "the longest that fits" if fits_context_itself(setup.flags) else "the model's own"
        yield f"a context of {context:,} tokens, {whose}"
    elif setup.must_hold:
        yield f"vLLM is given --max-model-len {context} and --max-num-seqs {options.requests}, and its cache holds them"
    if setup.fraction is None:
        takes = "all the free memory but a margin" if options.extensible else f"{options.fraction:.0%} of the card"
        yield f"vLLM takes {takes}, as this release does by default"
    yield f"up to {options.requests:,} requests and {options.batch_tokens:,} tokens in a step"


def _warnings(setup: Setup) -> Iterator[str]:
    if setup.model.decoder.family == "mllama" and setup.release >= releases.DROPS_MLLAMA:
        yield "vLLM 0.10.2 is the last release that runs this family"


def _unmodelled(setup: Setup, device: Device) -> Iterator[str]:
    if not pages.is_known(dtype := pages.cache_dtype(setup)):
        yield f"--kv-cache-dtype {dtype[:40]}"
    if working.lacks_bfloat16(device):
        if setup.flags.text("dtype") == "bfloat16":
            yield f"bfloat16 on {device.name}, which vLLM refuses"
        if setup.model.quantization == "mxfp4":
            yield f"MXFP4 on {device.name}, for which vLLM has no kernel"
