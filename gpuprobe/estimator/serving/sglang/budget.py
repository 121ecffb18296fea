"""How large a pool of tokens SGLang makes on a card, and whether it then starts.

https://github.com/sgl-project/sglang/blob/v0.5.10/python/sglang/srt/model_executor/model_runner_kv_cache_mixin.py#L144
"""

from __future__ import annotations

from collections.abc import Iterator

from msgspec.structs import replace

from gpuprobe.backends.registry import bare_context
from gpuprobe.estimator.serving.server import setup as part
from gpuprobe.estimator.serving.server import working
from gpuprobe.estimator.serving.server.setup import Allotment, Setup
from gpuprobe.estimator.serving.server.split import Stage, cuts_expert_blocks
from gpuprobe.estimator.serving.sglang.options import LARGER_BATCHES, PREFILL_GRAPHS, Options, resolve, takes_images
from gpuprobe.footprint import Refusal
from gpuprobe.snapshot import Device
from gpuprobe.units import MIB, format_size

_STATES, _REQUEST_TABLE = "recurrent states", "request table"
_ELEMENT_BYTES = {"fp8": 1, "fp8_e4m3": 1, "fp8_e5m2": 1, "bf16": 2, "bfloat16": 2}
# The defaults of --swa-full-tokens-ratio and --mamba-full-memory-ratio.
_WINDOWED_RATIO, _STATE_RATIO = 0.8, 0.9
# With a radix cache, a running request takes this many recurrent states.
_STATES_PER_REQUEST = 3
# The bounds on running requests when no flag gives their number, and the requests for each full context in the pool.
_FEWEST_REQUESTS, _MOST_REQUESTS, _REQUESTS_PER_CONTEXT = 2048, 4096, 512
# Tiles of MXFP4 experts: python/sglang/srt/layers/quantization/mxfp4.py in 0.5.6.
_WIDTH_TILE, _BLACKWELL_TILE = 64, 256
# An allowance: loaded kernels, and the attention backend's workspace, which is 384 MiB for FlashInfer.
_LIBRARIES = 512 * MIB


def allot(setup: Setup, device: Device) -> Allotment:
    options = resolve(setup, device)
    results = [_Gpu(setup, options, stage, device).allotment() for stage in setup.stages(options.itemsize)]
    fullest = min(results, key=lambda each: (not each.refusals, each.concurrency or 0, -sum(each.parts.values())))
    dtype = _cache_dtype(setup)
    return replace(
        fullest,
        refusals=(*_model_refusals(setup, options, device), *fullest.refusals)[:1],
        assumptions=tuple(_assumptions(setup, options, device)),
        unmodelled=() if dtype in ("auto", *_ELEMENT_BYTES) else (f"--kv-cache-dtype {dtype[:40]}",),
    )


def _cache_dtype(setup: Setup) -> str:
    given = setup.flags.text("kv-cache-dtype") or "auto"
    return setup.model.cache_dtype or given if given == "auto" else given


class _Gpu:
    """One GPU of a pipeline stage."""

    def __init__(self, setup: Setup, options: Options, stage: Stage, device: Device) -> None:
        self._setup, self._options, self._stage, self._device = setup, options, stage, device
        self._context = bare_context(device)
        self._communicator = working.communicator_bytes(setup.split, device)
        fuses = setup.flags.switch("enable-flashinfer-allreduce-fusion") and setup.split.tensor > 1
        self._fused = working.FUSED_ALL_REDUCE * fuses
        self._replicas = setup.split.tensor // setup.split.attention
        self._weights = self._weight_bytes()
        self._token = self._token_bytes()
        state_size = 2 if "16" in (setup.flags.text("mamba-ssm-dtype") or setup.model.state_dtype or "") else 4
        self._state = sum(
            layers * (cache.conv_elements * options.itemsize + cache.state_elements * state_size)
            for cache, layers in stage.caches.items()
        )
        self._states_each = 1 if setup.flags.switch("disable-radix-cache") else _STATES_PER_REQUEST

    def _weight_bytes(self) -> int:
        setup, stage, model = self._setup, self._stage, self._setup.model
        # The rotary table stays in fp32, and the copy of latent attention's projection keeps the weights' type.
        copy_size = 1 if model.quantization == "fp8" else self._options.itemsize
        buffers = 4 * model.rotary_elements + working.absorbed_projections(model, setup.split, stage, copy_size)
        if model.quantization == "mxfp4":
            tiles = (_BLACKWELL_TILE,) * 2 if self._device.architecture in ("sm_100", "sm_103") else (1, _WIDTH_TILE)
            buffers += working.expert_padding(model.decoder, setup.split, stage, *tiles)
        return stage.weight_bytes - min(setup.offload_bytes, stage.layer_bytes) + buffers

    def _token_bytes(self) -> int:
        """What a token of the pool takes. Windowed layers may have a pool of their own, with fewer tokens."""
        setup, caches = self._setup, self._stage.caches
        listed = setup.model.decoder.family in ("gpt_oss", "llama4") and setup.release >= PREFILL_GRAPHS
        own_pool = (listed or setup.release >= LARGER_BATCHES) and not setup.flags.switch("disable-hybrid-swa-memory")
        ratio = setup.flags.number("swa-full-tokens-ratio", most=1) or _WINDOWED_RATIO
        ratio = ratio if own_pool and len(caches) > 1 else 1
        element = _ELEMENT_BYTES.get(_cache_dtype(setup), self._options.itemsize)
        sizes = ((cache, cache.token_elements * element + cache.index_bytes) for cache in caches)
        return round(sum(caches[cache] * size * (ratio if cache.window else 1) for cache, size in sizes))

    def _state_count(self, room: int) -> int:
        flags = self._setup.flags
        given = flags.count("max-mamba-cache-size") or (self._states_each == 1 and self._setup.requests)
        if given or not self._state:
            return (given or 0) // self._replicas
        ratio = flags.number("mamba-full-memory-ratio", most=1000) or _STATE_RATIO
        return int(room * ratio / (1 + ratio)) // self._state

    def _parts(self, tokens: int, states: int, requests: int) -> dict[str, int]:
        setup, options, decoder = self._setup, self._options, self._setup.model.decoder
        batch = max(1, options.prefill_tokens // self._replicas)
        activations = working.forward_bytes(decoder, setup.split, batch, options.itemsize)
        activations += working.expert_workspace(decoder, setup.split, batch, options.itemsize)
        if (encoder := setup.model.encoder) and takes_images(setup) and self._stage.first:
            activations = max(activations, encoder.image_tokens * encoder.working_elements * options.itemsize)
        # The decoding graphs share one buffer of fp32 logits, and make theirs in the model's type.
        logits = min(requests, options.graph_batch) * self._replicas * decoder.vocabulary * (4 + options.itemsize)
        graphs = working.graph_bytes(decoder, self._stage, options.graphs + options.prefill_graphs).size
        return {
            part.WEIGHTS: self._weights,
            part.CACHE: tokens * self._token,
            _STATES: states * self._state,
            # Each running request has an int32 for every position of the context.
            _REQUEST_TABLE: 4 * requests * options.context,
            part.ACTIVATIONS: activations,
            part.GRAPHS: graphs + logits * bool(options.graphs),
            part.LIBRARIES: _LIBRARIES,
            part.COMMUNICATION: self._communicator.size + self._fused,
            part.CONTEXT: self._context.size,
        }

    def allotment(self) -> Allotment:
        setup, context, device = self._setup, self._options.context, self._device
        wanted = setup.must_hold or 1
        asked = setup.requests and max(1, setup.requests // self._replicas)
        cache_error = working.weights_error(setup.model, self._stage)
        cache_error += self._context.error + self._communicator.error
        if device.runtime_total_bytes is None:
            requests = asked or _FEWEST_REQUESTS
            parts = self._parts(wanted * context, wanted * self._states_each, requests)
            return Allotment(parts=parts, context=context, requests=requests, cache_error=cache_error, total_error=0)

        free = device.runtime_total_bytes if device.free_bytes is None else device.free_bytes
        share = int((free - self._context.size - self._communicator.size) * self._options.fraction)
        states = self._state_count(max(0, share - self._weights))
        room = share - self._weights - states * self._state
        tokens = max(0, room) // self._token if self._token else _MOST_REQUESTS * context
        tokens = min(tokens, setup.flags.count("max-total-tokens") or tokens)
        usual = max(_FEWEST_REQUESTS, min(_MOST_REQUESTS, _REQUESTS_PER_CONTEXT * tokens // context))
        with_state = states // self._states_each if self._state else usual
        requests = max(1, min(asked or usual, tokens // 2, with_state))
        parts = self._parts(tokens, states, requests)
        concurrency = min(tokens / context, with_state)
        result = Allotment(
            parts=parts,
            cache_bytes=parts[part.CACHE],
            cache_tokens=tokens,
            concurrency=concurrency,
            max_context=min(tokens, max(context, setup.model.longest_context or tokens)),
            spare_bytes=room - self._token * context * (setup.must_hold or 0),
            context=context,
            requests=setup.requests or requests * self._replicas,
            cache_error=cache_error,
            total_error=(parts[part.GRAPHS] + parts[part.ACTIVATIONS] + _LIBRARIES + self._fused) // 2,
        )
        if not tokens or not concurrency or concurrency < (setup.must_hold or 0):
            least = parts | {part.CACHE: wanted * context * self._token}
            return replace(result, parts=least, refusals=(self._too_small(parts, share, free),))
        return self._beyond_share(result, free)

    def _too_small(self, parts: dict[str, int], share: int, free: int) -> Refusal:
        label, weights = self._device.label, format_size(self._weights)
        if self._weights + self._context.size >= free:
            return Refusal(
                "memory", f"SGLang needs {weights} for the weights, but {label} has {format_size(free)} free"
            )
        takes = f"SGLang takes {format_size(max(0, share))} of {label}, and {weights} of weights"
        requests = (
            f"{self._setup.must_hold:,} × {self._options.context:,} tokens" if self._setup.must_hold else "a request"
        )
        return Refusal(
            "kv_cache", f"{takes} leave {format_size(parts[part.CACHE])} of cache, too little for {requests}"
        )

    def _beyond_share(self, result: Allotment, free: int) -> Allotment:
        """Checks what must fit in the memory that the share leaves."""
        parts, warnings = result.parts, []
        over = sum(parts.values()) - free
        if over > parts[part.ACTIVATIONS]:
            needs = f"its graphs and buffers need {format_size(over - parts[part.ACTIVATIONS])} more than that leaves"
            takes = (
                f"SGLang's weights and cache take {self._options.fraction:.0%} of what is free on {self._device.label}"
            )
            return replace(result, refusals=(Refusal("memory", f"{takes}; {needs}"),))
        if over > 0:
            warnings.append(
                f"SGLang will start, but a full batch may need {format_size(over)} more than the card has left"
            )
            parts = parts | {part.ACTIVATIONS: parts[part.ACTIVATIONS] - over}
        if (result.concurrency or 0) < 1:
            holds = f"its cache holds {result.cache_tokens:,} tokens of the context's {result.context:,}"
            warnings.append(f"SGLang will start, but {holds}, and it will refuse longer requests")
        return replace(result, parts=parts, warnings=tuple(warnings))


def _model_refusals(setup: Setup, options: Options, device: Device) -> Iterator[Refusal]:
    groups = setup.flags.count("ep-size") or (setup.split.experts if setup.split.whole_experts else 1)
    slices = setup.split.experts // groups
    # AMD's kernels pad the slices.
    if device.vendor != "amd" and cuts_expert_blocks(setup.model, slices):
        cut = f"{slices} GPUs would cut the experts' FP8 blocks"
        yield Refusal("gpu_count", f"SGLang will not start: {cut}; add --ep-size {setup.split.experts}")
    longest = setup.model.longest_context
    allowed = setup.environ.get("SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN", "").lower() in ("1", "true")
    if longest and options.context > longest and not allowed:
        yield Refusal(
            "kv_cache", f"SGLang refuses a context of {options.context:,} tokens, since the model's is {longest:,}"
        )


def _assumptions(setup: Setup, options: Options, device: Device) -> Iterator[str]:
    if setup.context is None:
        yield f"a context of {options.context:,} tokens, the model's own"
    if device.total_bytes and (setup.fraction is None or options.shrunk_for_aiter):
        why = "lowered for AMD's attention kernels" if options.shrunk_for_aiter else "its default for this card"
        yield f"SGLang's weights and cache take {options.fraction:.1%} of what is free, {why}"
