"""How long a context a model allows, and the table that its rotary embeddings take.

As in https://github.com/vllm-project/vllm/blob/v0.19.0/vllm/config/model.py#L2045 and that release's
vllm/model_executor/layers/rotary_embedding, from which SGLang's derive.
"""

from __future__ import annotations

from typing import NamedTuple

from gpuprobe.estimator.core.config_fields import Config
from gpuprobe.estimator.serving.model.decoder import POSITIONS
from gpuprobe.estimator.serving.model.spec import Decoder

_CONTEXT_WITHOUT_POSITIONS = 2048
# The scalings that are already part of max_position_embeddings.
_NOT_STRETCHING = ("su", "longrope", "llama3")


class Positions(NamedTuple):
    default_context: int
    longest_context: int | None
    rotary_elements: int
    multimodal: bool = False


def read_positions(config: Config, decoder: Decoder, *, rotary: bool) -> Positions:
    positions = config.size(POSITIONS, 0)
    if not positions:
        return Positions(_CONTEXT_WITHOUT_POSITIONS, None, 0)
    rope = config.section("rope_scaling" if config.mapping("rope_scaling") else "rope_parameters")
    if rope.has("full_attention"):
        rope = rope.section("full_attention")
    kind, factor = rope.word("rope_type|type"), max(1.0, rope.number("factor", 1.0, most=2**16))
    original = rope.size("original_max_position_embeddings", config.size("original_max_position_embeddings", positions))
    stretched = positions
    if kind not in _NOT_STRETCHING:
        stretched = max(positions, int((original if "yarn" in kind else positions) * factor))
    gemma = decoder.family.startswith("gemma3")
    longest = positions if gemma else stretched

    multimodal = rope.has("mrope_section") or "_vl" in decoder.family
    rows = stretched + (positions if gemma else 0)
    share = rope.number("partial_rotary_factor", config.number("partial_rotary_factor|rotary_pct", 1.0))
    head = max((cache.key_size for cache in decoder.caches), default=0)
    width = config.size("qk_rope_head_dim", int(head * share), least=0) if rotary else 0
    return Positions(original if kind in ("su", "longrope") else longest, longest, rows * width, multimodal)
