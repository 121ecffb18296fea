"""Small models that the real llama.cpp accepts, written by its own `gguf` package as sparse files with no weights."""

import math

import gguf
import numpy as np

F32, F16, Q4_K, Q6_K, Q8_0 = (gguf.GGMLQuantizationType[name] for name in ("F32", "F16", "Q4_K", "Q6_K", "Q8_0"))
WIDTH, MLP, HEADS, KV_HEADS, HEAD, LAYERS, VOCABULARY, TRAINED = 2048, 5632, 16, 4, 128, 12, 32000, 32768
EXPERTS, EXPERT_MLP = 16, 768
INNER, STATE, GROUPS, STATE_HEADS = 4096, 128, 8, 32


def write(path, metadata, tensors, architecture="llama"):
    """`tensors` is name -> (shape with the row's length first, type)."""
    writer = gguf.GGUFWriter(path, architecture)
    add = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32, str: writer.add_string}
    for key, value in metadata.items():
        add.get(type(value), writer.add_array)(key, value)
    end = 0
    for name, (shape, kind) in tensors.items():
        elements, size = gguf.GGML_QUANT_SIZES[kind]
        size = math.prod(shape) // elements * size
        writer.add_tensor_info(name, shape[::-1], np.dtype("float32"), size, raw_dtype=kind)
        end += gguf.GGUFWriter.ggml_pad(size, 32)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    writer.close()
    with open(path, "r+b") as file:
        file.truncate(gguf.GGUFWriter.ggml_pad(file.seek(0, 2), 32) + end)
    return path


def matrices(kind=Q4_K, **shapes):
    return {f"{name}.weight": (shape, kind) for name, shape in shapes.items()}


def norms(*names, size=WIDTH):
    return {f"{name}.weight": ((size,), F32) for name in names}


def attention(head=HEAD, kv_heads=KV_HEADS, gated=False):
    keys = (WIDTH, kv_heads * head)
    return matrices(
        attn_q=(WIDTH, HEADS * head * (1 + gated)), attn_k=keys, attn_v=keys, attn_output=(HEADS * head, WIDTH)
    )


def mlp(suffix="", inner=MLP, *experts):
    up, down = (WIDTH, inner, *experts), (inner, WIDTH, *experts)
    return matrices(**{f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up}) | matrices(Q6_K, **{f"ffn_down{suffix}": down})


def experts():
    return matrices(F32, ffn_gate_inp=(WIDTH, EXPERTS)) | mlp("_exps", EXPERT_MLP, EXPERTS)


def mamba():
    mixed = INNER + 2 * GROUPS * STATE
    return (
        matrices(ssm_in=(WIDTH, INNER + mixed + STATE_HEADS), ssm_out=(INNER, WIDTH))
        | matrices(F32, ssm_conv1d=(4, mixed), ssm_norm=(INNER // GROUPS, GROUPS))
        | {"ssm_conv1d.bias": ((mixed,), F32), "ssm_dt.bias": ((STATE_HEADS,), F32)}
        | {"ssm_a": ((1, STATE_HEADS), F32), "ssm_d": ((1, STATE_HEADS), F32)}
    )


def delta_net():
    mixed, gates = INNER + 2 * GROUPS * STATE, (WIDTH, STATE_HEADS)
    return (
        matrices(attn_qkv=(WIDTH, mixed), attn_gate=(WIDTH, INNER), ssm_out=(INNER, WIDTH))
        | matrices(F32, ssm_conv1d=(4, mixed), ssm_alpha=gates, ssm_beta=gates, ssm_norm=(STATE,))
        | {"ssm_dt.bias": ((STATE_HEADS,), F32), "ssm_a": ((STATE_HEADS,), F32)}
    )


def latent():
    return (
        matrices(attn_q_a=(WIDTH, 768), attn_q_b=(768, HEADS * 192), attn_kv_a_mqa=(WIDTH, 576))
        | matrices(Q8_0, attn_k_b=(128, 512, HEADS), attn_v_b=(512, 128, HEADS), attn_output=(HEADS * 128, WIDTH))
        | norms("attn_q_a_norm", size=768)
        | norms("attn_kv_a_norm", size=512)
    )


def head_norms(size=HEAD):
    return norms("attn_q_norm", "attn_k_norm", size=size)


def gemma(head=HEAD):
    return attention(head) | head_norms(head) | norms("ffn_norm", "post_attention_norm", "post_ffw_norm") | mlp()


def gemma4(layer):
    windowed = layer % 3 != 2
    return gemma(HEAD if windowed else 2 * HEAD)


_DENSE = norms("ffn_norm") | mlp()
_EXPERTS = {"expert_count": EXPERTS, "expert_used_count": 4, "expert_feed_forward_length": EXPERT_MLP}
_STATE = {
    "ssm.conv_kernel": 4,
    "ssm.inner_size": INNER,
    "ssm.state_size": STATE,
    "ssm.time_step_rank": STATE_HEADS,
    "ssm.group_count": GROUPS,
}
_LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": 768,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
    "leading_dense_block_count": 1,
    "expert_shared_count": 1,
    "expert_weights_scale": 1.0,
}
_GEMMA4 = {
    "attention.sliding_window": 512,
    "attention.sliding_window_pattern": [layer % 3 != 2 for layer in range(LAYERS)],
    "attention.shared_kv_layers": 3,
    "attention.key_length": 2 * HEAD,
    "attention.value_length": 2 * HEAD,
    "attention.key_length_swa": HEAD,
    "attention.value_length_swa": HEAD,
    "embedding_length_per_layer_input": 0,
}
_EVERY_FOURTH = {"attention.head_count_kv": [KV_HEADS * (layer % 4 == 3) for layer in range(LAYERS)]}
_SHORT_CONVOLUTION = {"shortconv.conv.weight": ((3, WIDTH), F32)} | matrices(
    **{"shortconv.in_proj": (WIDTH, 3 * WIDTH), "shortconv.out_proj": (WIDTH, WIDTH)}
)
_OUTPUT = norms("output_norm") | matrices(Q6_K, output=(WIDTH, VOCABULARY))
_TIED = norms("output_norm")
# Architecture -> its own metadata, the tensors of a block by its number, and those after the blocks.
ARCHITECTURES = {
    "llama": ({}, lambda _: attention() | _DENSE, _OUTPUT),
    "gemma3": ({"attention.sliding_window": 1024}, lambda _: gemma(), _TIED),
    "gemma4": (_GEMMA4, gemma4, _TIED | norms("rope_freqs", size=HEAD)),
    "llama4": (
        _EXPERTS | {"interleave_moe_layer_step": 1},
        lambda _: attention() | norms("ffn_norm") | experts() | mlp("_shexp", EXPERT_MLP),
        _OUTPUT,
    ),
    "qwen3moe": (_EXPERTS, lambda _: attention() | head_norms() | norms("ffn_norm") | experts(), _OUTPUT),
    "deepseek2": (
        _EXPERTS | _LATENT,
        lambda layer: latent() | norms("ffn_norm") | (experts() | mlp("_shexp", EXPERT_MLP) if layer else mlp()),
        _OUTPUT,
    ),
    "mamba2": (_STATE | {"attention.head_count": STATE_HEADS, "attention.head_count_kv": 0}, lambda _: mamba(), _TIED),
    "granitehybrid": (
        _STATE | _EVERY_FOURTH,
        lambda layer: (attention() if layer % 4 == 3 else mamba()) | _DENSE,
        _TIED,
    ),
    "lfm2": (
        _EVERY_FOURTH | {"shortconv.l_cache": 3},
        lambda layer: (attention() | head_norms() if layer % 4 == 3 else _SHORT_CONVOLUTION) | _DENSE,
        norms("token_embd_norm"),
    ),
    "qwen35": (
        _STATE | {"rope.dimension_sections": [11, 11, 10, 0], "rope.dimension_count": 64},
        lambda layer: (
            (attention(gated=True) | head_norms() if layer % 4 == 3 else delta_net())
            | norms("post_attention_norm")
            | mlp()
        ),
        _OUTPUT,
    ),
}


def describe(architecture="llama", **changes):
    """The metadata and tensors of a model. `changes` replaces keys, which are written without the architecture."""
    own, block, last = ARCHITECTURES[architecture]
    figures = {
        "block_count": LAYERS,
        "context_length": TRAINED,
        "embedding_length": WIDTH,
        "feed_forward_length": MLP,
        "vocab_size": VOCABULARY,
        "attention.head_count": HEADS,
        "attention.head_count_kv": KV_HEADS,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    figures |= own | changes
    tensors = matrices(token_embd=(WIDTH, VOCABULARY)) | last
    for layer in range(figures["block_count"]):
        tensors |= {f"blk.{layer}.{name}": each for name, each in (norms("attn_norm") | block(layer)).items()}
    return {"tokenizer.ggml.model": "none"} | {f"{architecture}.{key}": each for key, each in figures.items()}, tensors


def write_model(path, architecture="llama", **changes):
    return write(path, *describe(architecture, **changes), architecture)


def write_projector(path):
    sizes = {"image_size": 896, "patch_size": 14, "embedding_length": 1152, "feed_forward_length": 4304}
    tensors = matrices(F16, **{f"v.blk.{layer}.ffn_up": (1152, 4304) for layer in range(27)})
    return write(path, {f"clip.vision.{key}": size for key, size in sizes.items()}, tensors, "clip")
