"""The timeline of each kind of run: training, one forward pass, and generation."""

from __future__ import annotations

from msgspec import Struct
from msgspec.structs import replace

from gpuprobe.estimator.config import loops
from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.linear import is_quantized
from gpuprobe.estimator.config.model import Pass, forward_pass
from gpuprobe.estimator.config.settings import Settings
from gpuprobe.estimator.core import allocator
from gpuprobe.estimator.core.autograd import Stage
from gpuprobe.estimator.core.timeline import KV_CACHE, PROMPT_CACHE, WORKSPACES, Timeline
from gpuprobe.units import round_up


class Workload(Struct, frozen=True, kw_only=True):
    batch: int
    length: int
    new_tokens: int = 0
    eval_batch: int = 0
    # For a pipeline stage: its layers, and the passes that it holds at once.
    layers: range | None = None
    in_flight: int = 1


class Rank(Struct, frozen=True):
    timeline: Timeline
    stages: list[Stage]
    # Segments that a growing cache leaves behind, which stay reserved while the card has room.
    outgrown: int = 0


def simulate_rank(a: Architecture, settings: Settings, work: Workload) -> Rank:
    first = Pass(batch=work.batch, length=work.length, encoded=work.length, layers=work.layers)
    if settings.training:
        return _training(a, settings, work, first)
    if work.new_tokens:
        first = replace(first, samples=work.batch, length=1 if a.body == "encoder-decoder" else work.length)
    timeline, stages = Timeline(), forward_pass(a, settings, first)
    _add_unpacking_buffer(timeline, settings, stages)
    loops.load(timeline, stages, settings.placement)
    if not settings.profile.grows_cache and work.new_tokens:
        _add_whole_cache(timeline, a, settings, work)
    loops.infer(timeline, stages, settings.placement, "generation" if work.new_tokens else "forward")
    if work.new_tokens < 2 or not settings.profile.grows_cache:
        return Rank(timeline, stages)
    last = forward_pass(a, settings, replace(first, length=1, past=first.length + work.new_tokens - 2))
    loops.infer(timeline, last, settings.placement, "generation")
    return Rank(timeline, stages, _outgrown(stages, last, work.new_tokens))


def _training(a: Architecture, settings: Settings, work: Workload, first: Pass) -> Rank:
    timeline, stages = Timeline(), forward_pass(a, settings, replace(first, training=True, scored=True))
    _add_unpacking_buffer(timeline, settings, stages)
    loops.train(timeline, stages, settings.placement, checkpointing=settings.checkpointing, in_flight=work.in_flight)
    if work.eval_batch:
        evaluation = forward_pass(
            replace(a, use_cache=False), settings, replace(first, batch=work.eval_batch, scored=True)
        )
        loops.infer(timeline, evaluation, settings.placement, "evaluation")
    return Rank(timeline, stages)


def _add_unpacking_buffer(timeline: Timeline, settings: Settings, stages: list[Stage]) -> None:
    """GPTQ's ExLlama kernels keep one fp16 buffer, as large as the largest weight."""
    if settings.quantization == "gptq-int4":
        shapes = [each.shape for stage in stages for each in stage.parameters if is_quantized(each)]
        timeline.allocate(2 * max(shape[-2] * shape[-1] for shape in shapes), WORKSPACES)


def _add_whole_cache(timeline: Timeline, a: Architecture, settings: Settings, work: Workload) -> None:
    tokens, heads = work.length + work.new_tokens, max(1, a.kv_heads // settings.tensor_parallel)
    if heads > 1:
        # LitGPT caches shared keys and values after repeating them for each head.
        heads = a.heads // settings.tensor_parallel
    timeline.repeat(2 * len(work.layers or range(a.layers)))
    timeline.allocate(work.batch * heads * tokens * a.head_size * settings.itemsize, KV_CACHE)
    timeline.repeat(1)


def _outgrown(prefill: list[Stage], last: list[Stage], steps: int) -> int:
    """Bytes of cached segments that a growing KV cache abandons: one for each 2 MiB page that a layer's grows by."""
    start = max((each.nbytes for stage in prefill for each in stage.returned if each.part == PROMPT_CACHE), default=0)
    first = round_up(max(start, allocator.OWN_SEGMENT), allocator.PAGE)
    total = 0
    for stage in last:
        for old in stage.given:
            if old.part == KV_CACHE and old.nbytes > first:
                sizes = min((old.nbytes - first) // allocator.PAGE, steps)
                total += stage.times * sizes * (first + old.nbytes) // 2
    return total
