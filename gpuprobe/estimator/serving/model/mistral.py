"""Mistral's own params.json, as the fields of a config.json.

https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/transformers_utils/configs/mistral.py
"""

from __future__ import annotations

from typing import Any

PARAMS = "params.json"
_NAMES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
    "expert_hidden_dim": "moe_intermediate_size",
    "route_every_n": "moe_layer_freq",
}
_DEFAULT_CONTEXT = 128_000


def as_config(params: dict[str, Any]) -> dict[str, Any]:
    experts = params["moe"] if isinstance(params.get("moe"), dict) else {}
    fields = {_NAMES.get(name, name): value for name, value in (params | experts).items() if value is not None}
    fields.setdefault("max_position_embeddings", fields.get("max_seq_len", _DEFAULT_CONTEXT))
    if isinstance(vision := fields.get("vision_config"), dict):
        fields["vision_config"] = vision | {"model_type": "pixtral"}
    if isinstance(quantized := fields.get("quantization"), dict):
        fields.setdefault("quantization_config", {"quant_method": str(quantized.get("qformat_weight")).split("_")[0]})
    # Any other type, or a sparse attention's index, is left as a family that is not listed.
    kind = "indexed mistral" if any("index" in name for name in fields) else fields.get("model_type", "transformer")
    return fields | {"model_type": "ministral" if kind == "transformer" else kind}
