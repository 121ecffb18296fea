"""A checkpoint's tensors, sorted by name into the parts that an engine splits."""

from __future__ import annotations

import functools
import re
from collections.abc import Mapping

from gpuprobe.estimator.hub.safetensors import Tensor
from gpuprobe.estimator.serving.model.spec import Decoder, Part, Weight

_FLOATS = ("F64", "F32", "F16", "BF16")
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks)\.(\d{1,6})\.")
_EXPERT = re.compile(r"experts\.\d+")
# Stored, but never loaded: prediction heads for speculative decoding, masks, tables, and speech output.
_UNLOADED = re.compile(
    r"(?:^|\.)(?:mtp|talker|token2wav|code2wav)[._]|inv_freq$|\.(?:attn|attention)\.(?:masked_)?bias$"
)
_TOWER = re.compile(r"vis(?:ion|ual)|audio|projector|vpm\.|resampler|^mlp1\.")
_SCALE = re.compile(r"scale|absmax|quant_map")
# The first that matches decides.
_PARTS: tuple[tuple[Part, re.Pattern[str]], ...] = tuple(
    (part, re.compile(pattern))  # type: ignore[misc]
    for part, pattern in (
        (
            "repeated",
            r"norm|\bln_|\b(?:gate|router|shared_expert_gate)\.|_a_proj|\bw(?:q|kv)_a|indexer|latent_proj|position|wpe",
        ),
        ("head", r"lm_head|embed_out|^output\."),
        ("embedding", r"embed|wte"),
        ("experts", r"(?<!shared_)experts|moe\.(?:input|output)_linear"),
        ("recurrent", r"mamba|linear_attn|\bconv\.|conv1d|mixer\.(?:in_proj|out_proj|x_proj|dt_|A_log|D$)"),
        ("key_value", r"\b(?:k_proj|v_proj|wk|wv)\."),
        ("attention", r"attn|attention|\b[qo]_proj"),
        ("mlp", r"mlp|feed_forward|ffn|shared_|mixer|\bfc\d|dense"),
    )
)


def checkpoint_weights(tensors: Mapping[str, Tensor], decoder: Decoder) -> tuple[Weight, ...]:
    """The weights that an engine loads. Floating-point ones take its type; the rest stay as they are stored."""
    merged: dict[str, tuple[Tensor, int]] = {}
    for name, tensor in tensors.items():
        name = _EXPERT.sub("experts.0", name)
        merged[name] = (tensor, merged[name][1] + 1 if name in merged else 1)
    weights = []
    for name, (tensor, copies) in merged.items():
        match = None if _TOWER.search(name) else _LAYER.search(name)
        layer = int(match[1]) if match else None
        part = _part(name[match.end() :] if match else name)
        if _UNLOADED.search(name) or (layer or 0) >= decoder.layers or (part == "head" and decoder.tied):
            continue
        floating = tensor.dtype in _FLOATS and not _SCALE.search(name)
        linear = floating and tensor.elements and _is_linear(name, part, tensor)
        weights.append(
            Weight(
                name=name,
                part=part,
                layer=layer,
                elements=copies * tensor.elements,
                matrix=(tensor.shape[-2], tensor.shape[-1]) if linear else None,
                stored_bytes=None if floating else copies * tensor.size_bytes,
            )
        )
    return tuple(weights)


@functools.lru_cache(maxsize=1024)
def _part(name: str) -> Part:
    if _TOWER.search(name):
        return "tower"
    return next((part for part, pattern in _PARTS if pattern.search(name)), "repeated")


def _is_linear(name: str, part: Part, tensor: Tensor) -> bool:
    if part in ("tower", "embedding") or name.endswith("bias"):
        return False
    return len(tensor.shape) >= 2 if part == "experts" else len(tensor.shape) == 2 and "gate." not in name
