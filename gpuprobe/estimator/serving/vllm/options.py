"""The settings that vLLM arrives at for a model on a card.

https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/engine/arg_utils.py#L3006 has the batch defaults, and
https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/config/vllm.py#L2536 the graphs' sizes.
"""

from __future__ import annotations

from msgspec import Struct

from gpuprobe.estimator.serving.server.flags import Flags
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.working import DTYPES, FULL_PRECISION, lacks_bfloat16
from gpuprobe.estimator.serving.vllm import releases
from gpuprobe.snapshot import Device
from gpuprobe.units import GIB

# vLLM refuses these in float16, where they overflow.
_NO_FLOAT16 = ("gemma2", "gemma3", "glm4")
_LARGE_CARD, _LARGEST_CARD = 70 * GIB, 160 * GIB
_LARGEST_GRAPH, _LARGEST_GPT_OSS_GRAPH = 512, 1024
# Before V1, only a longer context than this was prefilled in chunks.
_LONGEST_WHOLE_PREFILL = 32768


class Options(Struct, frozen=True, kw_only=True):
    itemsize: int
    context: int
    requests: int
    batch_tokens: int
    fraction: float
    extensible: bool
    graphs: int
    whole_graphs: bool
    chunks_prefill: bool
    graphs_in_share: bool


def fits_context_itself(flags: Flags) -> bool:
    return (flags.text("max-model-len") or "").lower() in ("-1", "auto")


def media_limit(flags: Flags, kind: str) -> int | None:
    limit = flags.mapping("limit-mm-per-prompt").get(kind)
    count = limit.get("count") if isinstance(limit, dict) else limit
    return max(0, count) if isinstance(count, int) else None


def is_on(setup: Setup, variable: str, default: bool = False) -> bool:
    return setup.environ.get(variable, str(default)).strip().lower() in ("1", "true")


def resolve(setup: Setup, device: Device) -> Options:
    flags, release = setup.flags, setup.release
    context = setup.context or setup.model.default_context
    if flags.switch("disable-sliding-window") and not setup.context:
        context = min([context, *(cache.window for cache in setup.model.decoder.caches if cache.window)])
    chunks = release >= releases.V1_ENGINE or context > _LONGEST_WHOLE_PREFILL
    chunks = flags.switch("enable-chunked-prefill", chunks and bool(setup.model.decoder.caches))
    requests, batch_tokens = _batch(setup, device, context, chunks=chunks)
    piecewise_graphs, whole_graphs = _graph_counts(setup, requests, batch_tokens)
    sized_by_hand = flags.has("kv-cache-memory-bytes") or flags.has("num-gpu-blocks-override")
    extensible = release >= releases.EXTENSIBLE_CACHE and flags.switch("enable-extensible-kv-cache", not sized_by_hand)
    estimates_graphs = is_on(setup, "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS", release >= releases.GRAPHS_IN_SHARE)
    return Options(
        itemsize=_itemsize(setup, device),
        context=context,
        requests=requests,
        batch_tokens=batch_tokens,
        fraction=setup.fraction or (1.0 if extensible else 0.92 if release >= releases.GRAPHS_IN_SHARE else 0.9),
        extensible=extensible,
        graphs=piecewise_graphs + whole_graphs,
        whole_graphs=bool(whole_graphs),
        chunks_prefill=chunks,
        graphs_in_share=estimates_graphs and (device.vendor != "amd" or release >= releases.ROCM_GRAPHS_IN_SHARE),
    )


def _itemsize(setup: Setup, device: Device) -> int:
    dtype, family = setup.flags.choice("dtype", DTYPES) or "auto", setup.model.decoder.family
    if family in _NO_FLOAT16 and dtype in ("half", "float16"):
        raise setup.flags.error("dtype", f"vLLM refuses {family} in float16; use bfloat16 or float32")
    return 4 if dtype in FULL_PRECISION or (family in _NO_FLOAT16 and lacks_bfloat16(device)) else 2


def _batch(setup: Setup, device: Device, context: int, *, chunks: bool) -> tuple[int, int]:
    """The most requests and tokens in one step."""
    flags, total = setup.flags, device.total_bytes or 0
    v1 = setup.release >= releases.V1_ENGINE
    tokens, requests = 2048, 256
    if total >= _LARGEST_CARD and setup.release >= releases.LARGER_BATCH_ON_LARGEST_CARDS:
        tokens, requests = 16384, 1024
    elif v1 and total >= _LARGE_CARD and "a100" not in device.name.lower() and device.architecture != "sm_121":
        tokens, requests = 8192, 1024
    if flags.text("performance-mode") == "throughput":
        tokens, requests = 2 * tokens, 2 * requests
    if not chunks:
        tokens = max(tokens, context)
    requests = setup.requests or requests
    tokens = flags.count("max-num-batched-tokens") or min(tokens, requests * context)
    if flags.has("max-num-batched-tokens") and tokens < (setup.requests or 0):
        raise flags.error("max-num-batched-tokens", f"vLLM refuses fewer than the {requests:,} of --max-num-seqs")
    return min(requests, tokens), tokens


def _graph_counts(setup: Setup, requests: int, batch_tokens: int) -> tuple[int, int]:
    """A piecewise graph for each size, and a whole one for each size that a batch of decoding requests can have."""
    flags, config = setup.flags, setup.flags.mapping("compilation-config")
    usual_mode = "FULL_AND_PIECEWISE" if setup.release >= releases.WHOLE_GRAPHS else "PIECEWISE"
    mode = str(config.get("cudagraph_mode", usual_mode)).upper()
    unoptimized = flags.text("optimization-level") == "0" or config.get("level") == 0
    if flags.switch("enforce-eager") or unoptimized or mode in ("NONE", "0") or config.get("use_cudagraph") is False:
        return 0, 0
    decoding = requests * (1 + setup.draft_tokens)
    usual = _LARGEST_GPT_OSS_GRAPH if setup.model.decoder.family == "gpt_oss" else min(2 * decoding, _LARGEST_GRAPH)
    given = flags.count("max-cudagraph-capture-size") or config.get("max_cudagraph_capture_size")
    largest = min(given if isinstance(given, int) else usual, batch_tokens, 2**16)
    listed = flags.counts("cudagraph-capture-sizes") or config.get("cudagraph_capture_sizes")
    sizes = [size for size in (1, 2, 4, *range(8, 256, 8), *range(256, largest + 1, 16)) if size <= largest]
    if isinstance(listed, list):
        sizes = [size for size in listed if isinstance(size, int)]
    whole = sum(size <= decoding for size in sizes)
    counts = {"FULL": (0, len(sizes)), "FULL_DECODE_ONLY": (0, whole), "FULL_AND_PIECEWISE": (len(sizes), whole)}
    return counts.get(mode, (len(sizes), 0))
