"""What a command asks of its server, and what the server then does with one card."""

from __future__ import annotations

import functools
from collections.abc import Mapping

from msgspec import Struct

from gpuprobe.estimator.serving.model.spec import Model
from gpuprobe.estimator.serving.server.flags import Flags
from gpuprobe.estimator.serving.server.split import Split, Stage, stages_of
from gpuprobe.footprint import Refusal
from gpuprobe.versions import Version

WEIGHTS, CACHE, ACTIVATIONS, GRAPHS = "weights", "KV cache", "activations", "CUDA graphs"
LIBRARIES, COMMUNICATION, CONTEXT = "libraries", "communication buffers", "context"


class Setup(Struct, frozen=True, kw_only=True):
    flags: Flags
    environ: Mapping[str, str]
    release: Version
    # With any quantization at load, adapters and draft model added.
    model: Model
    # The model before that quantization, where the server holds all of it first.
    plain_model: Model | None = None
    split: Split
    stage_layers: tuple[int, ...]
    # None where the command is silent.
    context: int | None
    requests: int | None
    fraction: float | None
    # The full-length requests that a job file asks the cache to hold. None for a command.
    must_hold: int | None
    offload_bytes: int
    draft_tokens: int

    def stages(self, itemsize: int) -> tuple[Stage, ...]:
        return _stages(self.model, self.split, self.stage_layers, itemsize)

    def loading_bytes(self) -> int:
        """The 16-bit weights that the fullest GPU holds before they are quantized, or 0."""
        stages = _stages(self.plain_model, self.split, self.stage_layers, 2) if self.plain_model else ()
        return max((stage.weight_bytes - min(self.offload_bytes, stage.layer_bytes) for stage in stages), default=0)


@functools.lru_cache(maxsize=16)
def _stages(model: Model, split: Split, counts: tuple[int, ...], itemsize: int) -> tuple[Stage, ...]:
    return tuple(stages_of(model.decoder, model.weights, split, counts, itemsize))


class Allotment(Struct, frozen=True, kw_only=True):
    """The memory of the fullest GPU."""

    # Part -> bytes, together the whole need.
    parts: dict[str, int]
    # These are None on a card of unknown size.
    cache_bytes: int | None = None
    cache_tokens: int | None = None
    concurrency: float | None = None
    max_context: int | None = None
    # What the cache has beyond the least that the server starts with.
    spare_bytes: int | None = None
    context: int
    requests: int
    # The doubt in what the cache is left with, and in what is taken beyond the server's share.
    cache_error: int
    total_error: int
    refusals: tuple[Refusal, ...] = ()
    assumptions: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    unmodelled: tuple[str, ...] = ()
