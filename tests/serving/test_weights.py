"""A model's weights and caches, from its config and from its checkpoint's headers."""

import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuprobe
from gpuprobe.errors import GpuprobeError, InputError
from tests.hub.server import safetensors_bytes, write_safetensors
from tests.serving.support import DEEPSEEK, GEMMA, GPT_OSS, NEMOTRON, TINY, footprint_on_h100, model_folder

SERVE = "vllm serve MODEL"
MATRICES = {
    "self_attn.q_proj": (256, 256),
    "self_attn.k_proj": (128, 256),
    "self_attn.v_proj": (128, 256),
    "self_attn.o_proj": (256, 256),
    "mlp.gate_proj": (512, 256),
    "mlp.up_proj": (512, 256),
    "mlp.down_proj": (256, 512),
}


def why_unknown(verdict):
    assert (verdict.verdict, verdict.estimate) == ("unknown", None)
    return verdict.reasons[0].message


def plain(rows, columns):
    return {"weight": ("BF16", (rows, columns))}


def checkpoint(store=plain, skipped="nothing"):
    """TINY's tensors, with each linear layer as `store` lays it out."""
    tensors = {f"{name}.weight": ("BF16", (1024, 256)) for name in ("model.embed_tokens", "lm_head")}
    tensors["model.norm.weight"] = ("BF16", (256,))
    for layer in ("model.layers.0", "model.layers.1"):
        tensors |= {f"{layer}.{name}_layernorm.weight": ("BF16", (256,)) for name in ("input", "post_attention")}
        for name, shape in MATRICES.items():
            stored = (plain if skipped in f"{layer}.{name}" else store)(*shape)
            tensors |= {f"{layer}.{name}.{leaf}": tensor for leaf, tensor in stored.items()}
    return tensors


def awq(rows, columns):
    groups = columns // 64
    packed = {"qweight": ("I32", (columns, rows // 8)), "qzeros": ("I32", (groups, rows // 8))}
    return packed | {"scales": ("F16", (groups, rows))}


def int4(rows, columns):
    return {"weight_packed": ("I32", (rows, columns // 8)), "weight_scale": ("BF16", (rows, columns // 128))}


def fp8_blocks(rows, columns):
    return {"weight": ("F8_E4M3", (rows, columns)), "weight_scale_inv": ("F32", (rows // 128, columns // 128))}


def nvfp4(rows, columns):
    return {"weight": ("U8", (rows, columns // 2)), "weight_scale": ("F8_E4M3", (rows, columns // 16))}


def compressed(ignore, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}}
    return {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head", ignore]}


FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@pytest.mark.parametrize("flags", ["", "-tp 4", "-pp 2"])
@pytest.mark.parametrize(
    ("quantization", "store", "skipped"),
    [
        (None, plain, "nothing"),
        ({"quant_method": "awq", "bits": 4, "group_size": 64, "modules_to_not_convert": ["mlp"]}, awq, "mlp"),
        ({"quant_method": "gptq", "group_size": 64, "sym": False, "dynamic": {"-:.*o_proj": {}}}, awq, "o_proj"),
        (FP8 | {"ignored_layers": ["model.layers.0.mlp.gate", "model.layers.1.mlp.up_proj"]}, fp8_blocks, "1.mlp.up"),
        (FP8 | {"modules_to_not_convert": ["model.layers.*.self_attn"]}, fp8_blocks, "self_attn"),
        (compressed("re:.*down_proj$", type="int", group_size=128), int4, "down_proj"),
        (compressed("language_model.model.layers.0.mlp", type="float", group_size=16), nvfp4, "0.mlp"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["model.layers.1*"]}, nvfp4, "layers.1"),
    ],
)
def test_the_config_and_the_headers_agree(ask, quantization, store, skipped, flags):
    fields = TINY | {"quantization_config": quantization}
    from_config = ask(f"{SERVE} {flags}", fields).estimate
    write_safetensors(ask.folder / "model/model.safetensors", checkpoint(store, skipped))
    from_headers = ask(f"{SERVE} {flags}", fields).estimate
    assert any("sized from the config" in line for line in from_config.assumptions)
    assert not any("sized from the config" in line for line in from_headers.assumptions)
    assert from_config.serving.weights_bytes == from_headers.serving.weights_bytes
    assert from_config.parameters == from_headers.parameters


def test_modelopts_own_file_sets_the_weights_and_the_cache(ask):
    before = ask.serving(f"{SERVE} --kv-cache-memory-bytes 1G", TINY)
    folder = model_folder(ask.folder, TINY | {"note": "quantized"})
    stored = {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "exclude_modules": ["lm_head"]}
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": stored}))
    after = ask.serving(f"{SERVE} --kv-cache-memory-bytes 1G", TINY)
    linear = 2 * sum(rows * columns for rows, columns in MATRICES.values())
    assert before.weights_bytes - after.weights_bytes == linear * (2 - 0.5 - 1 / 16)
    assert after.kv_cache_tokens == 2 * before.kv_cache_tokens


def test_headers_are_counted_as_the_engine_loads_them(ask):
    tied = TINY | {"tie_word_embeddings": True}
    expected = ask.serving(SERVE, tied).weights_bytes
    tensors = {name: ("F32", shape) for name, (_, shape) in checkpoint().items()}
    tensors |= dict.fromkeys(("model.layers.2.mlp.up_proj.weight", "mtp.fc.weight"), ("F32", (4096, 4096)))
    write_safetensors(ask.folder / "model/model.safetensors", tensors)
    assert ask.serving(SERVE, tied).weights_bytes == expected


def test_an_unknown_format_needs_the_headers(ask):
    fields = TINY | {"quantization_config": {"quant_method": "novel"}}
    assert ask(SERVE, fields).verdict == "unknown"
    write_safetensors(ask.folder / "model/model.safetensors", checkpoint(int4))
    assert ask(SERVE, fields).fits


def test_an_unknown_family_needs_headers_that_show_plain_attention(ask):
    fields = TINY | {"model_type": "novel"}
    assert "'novel' is not known" in why_unknown(ask(SERVE, fields))
    write_safetensors(ask.folder / "model/model.safetensors", checkpoint())
    assert ask.serving(SERVE, fields) == ask.serving(SERVE, TINY)
    tensors = {name.replace("1.self_attn", "1.linear_attn"): tensor for name, tensor in checkpoint().items()}
    write_safetensors(ask.folder / "model/model.safetensors", tensors)
    assert "layers are of another kind" in why_unknown(ask(SERVE, fields))


@pytest.mark.parametrize("kind", ["compressed_attention", "linear_attention", "indexed_attention"])
def test_an_unknown_kind_of_layer_is_not_guessed(ask, kind):
    verdict = ask(SERVE, TINY | {"layer_types": ["full_attention", kind]})
    assert f"layer 1 of this llama model is '{kind}', whose cache is not known" in why_unknown(verdict)


def test_a_cut_off_checkpoint_is_an_error(ask):
    (model_folder(ask.folder, TINY) / "model.safetensors").write_bytes(safetensors_bytes(checkpoint())[:100_000])
    with pytest.raises(InputError, match=r"model\.safetensors: is cut off"):
        ask(SERVE, TINY)


def test_a_hub_model_is_read_by_range_and_offline_from_its_config(ask, hub):
    weights = safetensors_bytes(checkpoint(nvfp4))
    hub.models["a/b"] = {"config.json": json.dumps(TINY).encode(), "model.safetensors": weights}
    online = ask.serving("vllm serve a/b").weights_bytes
    assert all(wanted for _, path, wanted in hub.asked if path.endswith(".safetensors"))
    hub.asked.clear()
    offline = ask("HF_HUB_OFFLINE=1 vllm serve a/b --hf-overrides.use_cache false").estimate
    assert online < offline.serving.weights_bytes == ask.serving(SERVE, TINY).weights_bytes
    assert any("HF_HUB_OFFLINE is set" in line for line in offline.assumptions)
    assert not hub.asked


def test_the_layer_table_names_each_cache(ask):
    layers = gpuprobe.estimate(ask.job(SERVE, NEMOTRON), layers=True).layers
    assert [layer.type for layer in layers[3:6]] == ["no cache", "recurrent", "full"]
    assert layers[5].output_bytes == 2 * 2 * 128 * 2


CONFIGS = [TINY, GEMMA, GPT_OSS, NEMOTRON, DEEPSEEK]
FIELDS = {name for fields in CONFIGS for name in fields} | {"layer_types", "rope_scaling", "factor", "quant_method"}
NAMES = st.sampled_from(sorted(FIELDS | {"config_groups", "ignore", "weight_block_size", "moe_layer_freq"}))
ODD = st.sampled_from([0, 1, 3, -1, 2**31, 10**30, 0.5, None, True, "", "awq", "re:(.*)*x", "\x1b[2J", [], {}])
VALUES = ODD | st.lists(ODD, max_size=2) | st.dictionaries(NAMES, ODD | st.lists(ODD, max_size=2), max_size=2)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(CONFIGS), st.dictionaries(NAMES, VALUES, max_size=2), st.sampled_from(["vllm", "sglang"]))
def test_any_fields_give_a_result_or_a_clear_error(ask, fields, changes, engine):
    try:
        footprint = footprint_on_h100(ask.job(f"{engine} serve --model MODEL", fields | changes)["command"])
    except GpuprobeError:
        return
    assert 0 < footprint.serving.weights_bytes < sum(footprint.breakdown.values())


def test_windowed_layers_may_have_heads_of_their_own(ask):
    fields = TINY | {"model_type": "mimo_v2_flash", "num_key_value_heads": 1, "head_dim": 192, "v_head_dim": 128}
    fields |= {"hybrid_layer_pattern": [0, 1], "sliding_window": 128, "swa_num_key_value_heads": 4}
    layers = gpuprobe.estimate(ask.job(SERVE, fields), layers=True).layers
    assert [(layer.type, layer.shape) for layer in layers] == [("full", (320,)), ("windowed", (4 * 320,))]


def test_an_unlisted_familys_cache_must_agree_with_packed_weights_too(ask):
    fields = TINY | {"model_type": "novel", "quantization_config": {"quant_method": "fp8"}}
    tensors = checkpoint(lambda rows, columns: {"weight": ("F8_E4M3", (rows, columns))})
    write_safetensors(model_folder(ask.folder, fields) / "model.safetensors", tensors)
    assert ask(SERVE, fields).fits
    assert "of another kind" in why_unknown(ask(SERVE, fields | {"num_key_value_heads": 1}))
    assert "several times" in why_unknown(ask(SERVE, fields | {"total_ut_steps": 4}))


def test_a_folder_with_only_mistrals_params(ask):
    params = {"dim": 256, "hidden_dim": 512, "n_layers": 2, "n_heads": 4, "n_kv_heads": 2, "vocab_size": 1024}
    (ask.folder / "params.json").write_text(json.dumps(params | {"max_seq_len": 2048, "moe": None}))
    assert ask.serving(f"vllm serve {ask.folder} --config-format mistral") == ask.serving(SERVE, TINY)


def test_tensor_parallelism_cannot_cut_a_quantized_group(ask):
    fields = TINY | {"intermediate_size": 384, "quantization_config": {"quant_method": "awq", "group_size": 128}}
    assert ask(SERVE, fields).fits
    assert "would cut the MLP's quantized groups" in ask(f"{SERVE} -tp 2", fields).reasons[0].message


def test_a_blocks_sides_may_be_text_or_have_a_point(ask):
    def weights(*sides):
        return ask.serving(SERVE, TINY | {"quantization_config": {"quant_method": "fp8", "weight_block_size": sides}})

    assert weights("128", 128.0) == weights(128, 128)
