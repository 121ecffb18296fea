"""How each family of language models differs from Llama, in what its config does not say.

From the modelling code of https://github.com/huggingface/transformers/tree/v5.27.1/src/transformers/models. The tests
compare the parameter counts with that library's.
"""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct
from msgspec.structs import replace

Recurrent = Literal["mamba", "mamba2", "gated_delta", "kimi_delta", "convolution"]


class Family(Struct, frozen=True, kw_only=True):
    # Values for the fields that a config leaves out.
    defaults: dict[str, Any] = {}
    tied: bool = False
    gated: bool = True
    # Norms in each layer, and whether they have a bias.
    norms: int = 2
    norm_bias: bool = False
    # A norm on queries and keys: one for all heads, or one as wide as the projection.
    qk_norm: Literal["head", "projection"] | None = None
    # Biases that are there unless the config says otherwise.
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    head_bias: bool = False
    # A projection that gates attention's output: each element of it, or each head.
    attention_gate: Literal["element", "head"] | None = None
    # The key and value heads of a windowed layer, for each that the config gives.
    windowed_heads: int = 1
    positions: Literal["rotary", "learned"] | None = "rotary"
    # With a window and no `layer_types`, every nth layer attends to everything. With 0, none does.
    full_every: int = 0
    # What a layer that is not attention holds.
    recurrent: Recurrent | None = None
    # What the checkpoint calls the blocks, which lists of unquantized layers refer to.
    attention_name: str = "self_attn"
    recurrent_name: str = "mamba"
    mlp_name: str = "mlp"
    generates: bool = True


def _sizes(hidden: int, mlp: int, layers: int, heads: int, vocabulary: int, positions: int, **more: Any) -> Any:
    names = "hidden_size intermediate_size num_hidden_layers num_attention_heads vocab_size max_position_embeddings"
    return dict(zip(names.split(), (hidden, mlp, layers, heads, vocabulary, positions), strict=True)) | more


_PLAIN = Family()
_TIED = Family(tied=True)
_QWEN2 = Family(qkv_bias=True, defaults={"use_sliding_window": False})
_QWEN3 = Family(qk_norm="head", defaults={"use_sliding_window": False, "head_dim": 128})
_QWEN3_NEXT = Family(
    qk_norm="head",
    attention_gate="element",
    recurrent="gated_delta",
    recurrent_name="linear_attn",
    defaults={"full_attention_interval": 4, "head_dim": 256, "partial_rotary_factor": 0.25},
)
_GEMMA2 = Family(
    tied=True,
    norms=4,
    full_every=2,
    defaults=_sizes(2304, 9216, 26, 8, 256000, 8192, num_key_value_heads=4, head_dim=256, sliding_window=4096),
)
_GEMMA3 = replace(
    _GEMMA2,
    qk_norm="head",
    full_every=6,
    defaults=_GEMMA2.defaults | {"vocab_size": 262208, "max_position_embeddings": 131072},
)
_GEMMA4 = replace(_GEMMA3, defaults=_GEMMA3.defaults | {"vocab_size": 262144, "sliding_window": 512})
_GLM = Family(qkv_bias=True, defaults={"head_dim": 128, "partial_rotary_factor": 0.5})
_GPT = Family(gated=False, norm_bias=True, qkv_bias=True, output_bias=True, mlp_bias=True)
_GPT2 = replace(_GPT, tied=True, positions="learned", attention_name="attn")
_BERT = replace(_GPT2, generates=False)
_MIXTRAL = Family(mlp_name="block_sparse_moe")
_MAMBA = Family(tied=True, norms=1, positions=None, recurrent="mamba", recurrent_name="mixer")
_LFM2 = Family(tied=True, qk_norm="head", recurrent="convolution", recurrent_name="conv", mlp_name="feed_forward")

_FAMILIES = {
    "llama": Family(defaults=_sizes(4096, 11008, 32, 32, 32000, 2048)),
    "mistral": Family(defaults=_sizes(4096, 14336, 32, 32, 32000, 131072, num_key_value_heads=8)),
    "ministral ministral3 mistral4 mllama granite granitemoe granitemoeshared helium phi3 cwm iquestcoder "
    "internlm2 internlm3 exaone baichuan orion solar_open deepseek deepseek_v2 deepseek_v3 deepseek_v32 kimi_k2 "
    "glm4_moe glm4v_moe glm4_moe_lite glm_moe_dsa sarvam_mla sarvam_moe param2moe axk1 "
    "granite_swa granitemoe_swa": _PLAIN,
    "minicpm minicpm3 smollm3 ernie4_5 ernie4_5_moe youtu": _TIED,
    "mixtral": _MIXTRAL,
    "phimoe": replace(_MIXTRAL, norm_bias=True),
    "minimax_m2": replace(_MIXTRAL, qk_norm="projection"),
    "qwen2 qwen2_moe qwen2_vl qwen2_5_vl qwen2_5_omni mimo": _QWEN2,
    "qwen3 qwen3_vl": _QWEN3,
    "qwen3_moe qwen3_vl_moe qwen3_omni_moe hunyuan_v1_dense hunyuan_v1_moe dots1 bailing_moe hy_v3 mellum": Family(
        qk_norm="head", defaults={"use_sliding_window": False}
    ),
    "qwen3_next qwen3_5 qwen3_5_moe": _QWEN3_NEXT,
    "gemma": Family(tied=True, defaults=_sizes(3072, 24576, 28, 16, 256000, 8192, head_dim=256)),
    "gemma2": _GEMMA2,
    "vaultgemma": replace(_GEMMA2, norms=2),
    "gemma3": _GEMMA3,
    "gemma3n gemma4 gemma4_unified": _GEMMA4,
    "gpt_oss": Family(qkv_bias=True, output_bias=True, mlp_bias=True, full_every=2),
    "llama4": Family(full_every=4, mlp_name="feed_forward", defaults={"attention_chunk_size": 8192}),
    "glm chatglm": _GLM,
    "glm4 glm4v": replace(_GLM, norms=4),
    "seed_oss": Family(qkv_bias=True),
    "cohere": Family(tied=True, norms=1),
    "cohere2 cohere2_moe": Family(tied=True, norms=1, full_every=4),
    "olmo": Family(norms=0),
    "olmo2 olmoe flex_olmo": Family(qk_norm="projection"),
    "olmo3": Family(qk_norm="projection", full_every=4),
    "exaone4 exaone_moe": Family(qk_norm="head", full_every=4),
    "afmoe": Family(qk_norm="head", norms=4, attention_gate="element", full_every=4),
    "laguna": Family(qk_norm="head", attention_gate="head"),
    "mimo_v2_flash mimo_v2": Family(windowed_heads=2),
    "olmo_hybrid": Family(qk_norm="projection", recurrent="gated_delta", recurrent_name="linear_attn"),
    "lfm3": replace(_LFM2, norms=4, attention_gate="head"),
    "apertus": Family(gated=False, qk_norm="head"),
    "arcee": Family(gated=False),
    "nemotron": Family(gated=False, norm_bias=True),
    "stablelm": Family(norm_bias=True),
    "starcoder2": replace(_GPT, tied=True),
    "phi": replace(_GPT, norms=1, head_bias=True),
    "gpt_neox": _GPT,
    "gptj": Family(gated=False, norms=1, norm_bias=True, mlp_bias=True, head_bias=True),
    "gpt2 opt": _GPT2,
    "gpt_bigcode": replace(_GPT2, defaults={"multi_query": True}),
    "bloom": replace(_GPT2, positions=None),
    "falcon": Family(tied=True, gated=False, norm_bias=True, defaults={"multi_query": True}),
    "bert roberta xlm-roberta": _BERT,
    "mamba falcon_mamba": _MAMBA,
    "mamba2": replace(_MAMBA, tied=False, recurrent="mamba2"),
    "jamba": Family(positions=None, recurrent="mamba", mlp_name="feed_forward"),
    "bamba granitemoehybrid falcon_h1": Family(recurrent="mamba2"),
    "nemotron_h": Family(
        gated=False,
        norms=1,
        positions=None,
        recurrent="mamba2",
        attention_name="mixer",
        recurrent_name="mixer",
        mlp_name="mixer",
    ),
    "lfm2 lfm2_moe": _LFM2,
    "kimi_linear": replace(_MIXTRAL, positions=None, recurrent="kimi_delta", recurrent_name="self_attn"),
}
FAMILIES = {name: family for names, family in _FAMILIES.items() for name in names.split()}
# A family that is not listed is taken to have plain attention, which its checkpoint must then bear out.
UNLISTED = Family(full_every=1)
