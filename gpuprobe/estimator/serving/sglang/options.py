"""The settings that SGLang arrives at for a model on a card. Its own rules count in MiB.

https://github.com/sgl-project/sglang/blob/v0.5.10/python/sglang/srt/server_args.py#L1141, and for 1.0,
https://github.com/sgl-project/sglang/blob/v1.0.1/python/sglang/srt/arg_groups/memory_hook.py#L88
"""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.serving.server.flags import Flags
from gpuprobe.estimator.serving.server.setup import Setup
from gpuprobe.estimator.serving.server.working import DTYPES, FULL_PRECISION, is_instinct
from gpuprobe.snapshot import Device
from gpuprobe.units import GIB, MIB

# The first of the releases that were read to have each change.
RESERVE_BY_BATCH, PREFILL_GRAPHS, LARGER_BATCHES = (0, 5, 3), (0, 5, 10), (1, 0)
# A card below this many GiB -> tokens in a prefill, and the largest decoding graph below and from four GPUs.
_BATCHES = {20: (2048, 8, 8), 35: (2048, 24, 80), 60: (4096, 32, 160), 160: (8192, 256, 512)}
_LARGER_BATCHES = {20: (2048, 8, 8), 60: (4096, 128, 160), 160: (8192, 256, 512)}
_LARGEST_BATCH = (16384, 512, 512)
_PREFILL_GRAPH_SIZES = (
    *range(4, 33, 4), *range(48, 257, 16), *range(288, 513, 32), *range(576, 1025, 64), *range(1280, 4097, 256)
)  # fmt: skip
# These take text only, unless told otherwise.
_TEXT_BY_DEFAULT = ("gemma3", "llama4")
# AMD's attention kernels need room of their own beyond this context, so the share shrinks by this factor.
_AITER_CONTEXT, _AITER_FACTOR = 8192, 0.85


class Options(Struct, frozen=True, kw_only=True):
    itemsize: int
    context: int
    prefill_tokens: int
    # The largest batch that has a graph, and the graphs for decoding and for prefill.
    graph_batch: int
    graphs: int
    prefill_graphs: int
    fraction: float = 0.0
    shrunk_for_aiter: bool = False


def resolve(setup: Setup, device: Device) -> Options:
    flags, total = setup.flags, device.total_bytes or 0
    table = _LARGER_BATCHES if setup.release >= LARGER_BATCHES else _BATCHES
    tokens, few, many = next((batch for gib, batch in table.items() if total < gib * GIB), _LARGEST_BATCH)
    replicas = setup.split.tensor // setup.split.attention
    batch = few if setup.split.tensor < 4 else many
    if setup.requests and setup.release >= LARGER_BATCHES:
        batch = max(1, setup.requests // replicas)
    listed = flags.counts("cuda-graph-bs")
    batch = max(listed, default=flags.count("cuda-graph-max-bs") or batch)
    tokens = flags.count("chunked-prefill-size", least=-1) or tokens
    tokens = tokens if tokens > 0 else flags.count("max-prefill-tokens") or _LARGEST_BATCH[0]
    captured = min(batch, setup.requests or batch)
    sizes = len(listed) or min(captured, 4) + min(captured, 256) // 8 + max(0, min(captured, 4096) - 256) // 16
    options = Options(
        itemsize=4 if flags.choice("dtype", DTYPES) in FULL_PRECISION else 2,
        context=setup.context or setup.model.default_context,
        prefill_tokens=tokens,
        graph_batch=batch,
        graphs=0 if has_no_graphs(flags, "decode") else sizes,
        prefill_graphs=_prefill_graphs(setup, device, tokens),
    )
    fraction = setup.fraction or _default_fraction(setup, options, total / MIB)
    shrunk = _uses_aiter(setup, device) and options.context > _AITER_CONTEXT
    shrunk = shrunk and not (setup.fraction and setup.environ.get("SGLANG_AITER_HONOR_EXPLICIT_MEM_FRACTION") == "1")
    return replace(options, fraction=fraction * (_AITER_FACTOR if shrunk else 1), shrunk_for_aiter=shrunk)


def has_no_graphs(flags: Flags, phase: str) -> bool:
    switches = ("disable-cuda-graph", f"disable-{phase}-cuda-graph")
    return any(map(flags.switch, switches)) or flags.text(f"cuda-graph-backend-{phase}") == "disabled"


def takes_images(setup: Setup) -> bool:
    by_default = setup.model.decoder.family not in _TEXT_BY_DEFAULT
    return setup.model.encoder is not None and setup.flags.switch("enable-multimodal", by_default)


def _prefill_graphs(setup: Setup, device: Device, tokens: int) -> int:
    split = setup.split
    plain = split.stages == 1 and split.attention == split.tensor and not (setup.draft_tokens or takes_images(setup))
    disabled = has_no_graphs(setup.flags, "prefill")
    if setup.release < PREFILL_GRAPHS or disabled or not plain or device.vendor != "nvidia":
        return 0
    return sum(size <= tokens for size in _PREFILL_GRAPH_SIZES) + max(0, tokens - 4096) // 512


def _uses_aiter(setup: Setup, device: Device) -> bool:
    if backend := setup.flags.text("attention-backend"):
        return backend == "aiter"
    decoder = setup.model.decoder
    return is_instinct(device) and (not decoder.expanded_latent or decoder.heads // setup.split.tensor in (16, 128))


def _default_fraction(setup: Setup, options: Options, total: float) -> float:
    if not total:
        return 1.0
    reserve = _reserve(setup, options, total) if setup.release >= RESERVE_BY_BATCH else _older_reserve(setup, total)
    if setup.draft_tokens and setup.release < LARGER_BATCHES:
        reserve += 4096 if setup.release >= PREFILL_GRAPHS else 2048
    fraction = round(1 - reserve / total, 3)
    if (encoder := setup.model.encoder) and takes_images(setup):
        # The tower is compared with ViT-L/14.
        complexity = (encoder.depth or 24) / 24 * ((encoder.width or 1024) / 1024) ** 2
        fraction *= 0.95 * max(0.8, min(1.05, 1 - 0.1 * (complexity - 1)))
    return max(0.0, fraction)


def _reserve(setup: Setup, options: Options, total: float) -> float:
    split, batch = setup.split, options.graph_batch
    reserve = 512 + 1.5 * max(options.prefill_tokens, 2048) + 2 * batch + 128 * split.tensor * split.stages
    if (replicas := split.tensor // split.attention) > 1:
        reserve += batch * replicas * (4.5 if batch > 300 else 3)
    if options.prefill_graphs:
        reserve += 1536 if setup.model.decoder.expanded_latent else 8 * options.prefill_graphs
    return max(reserve, 10 * 1024) if total > 60 * 1024 else reserve


def _older_reserve(setup: Setup, total: float) -> float:
    """https://github.com/sgl-project/sglang/blob/v0.4.10/python/sglang/srt/server_args.py"""
    gpus = setup.split.tensor * setup.split.stages
    by_card = {35: 2.8 + gpus / 10, 90: 9.5 + gpus / 2, 160: 12 + gpus / 2}
    reserve = next((size for gib, size in by_card.items() if total < gib * 1024), 32)
    return 1024 * (reserve + 4 * (setup.split.attention < setup.split.tensor))
