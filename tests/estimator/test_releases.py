"""Each rule that depends on a library's release, on both sides of the release that it names."""

import pytest

from gpuprobe.units import MIB
from tests.estimator.models import CONFIGS, LLAMA_8B, size

LORA = {"rank": 16, "targets": "all-linear"}
QLORA = {"lora": LORA, "quantization": "nf4"}
GENERATING = {"task": "infer", "seq_len": 8, "new_tokens": 4000}
PROMPT = {"task": "infer", "new_tokens": 1}
LONG = {"model_args": {"max_position_embeddings": 131072}, "task": "infer"}
WINDOW = {"model_args": {"model_type": "mistral", "sliding_window": 512}}


def peak(folder, versions, config=LLAMA_8B, **keys):
    keys = {"precision": "pure-bf16", "batch_size": 4, "seq_len": 2048} | keys
    return size(folder, config, versions=versions, **keys).tensor_peak_bytes


@pytest.mark.parametrize(
    ("library", "older", "newer", "keys"),
    [
        ("transformers", "4.35.2", "4.36", {}),  # eager attention
        ("transformers", "4.40.2", "4.41", LONG),  # a rotary table in every layer
        ("transformers", "4.41.2", "4.42", GENERATING),  # two copies of the cache
        ("transformers", "4.44.2", "4.45", PROMPT),  # logits for the whole prompt
        ("transformers", "4.45.2", "4.46", {"task": "infer"}),  # logits in fp32
        ("transformers", "4.48.3", "4.49", {"eval_batch_size": 64}),  # a shifted copy of the logits
        ("transformers", "4.53.3", "4.54", {"lora": LORA}),  # repeated keys and values
        ("transformers", "4.55.4", "4.56", GENERATING | WINDOW),  # a cache that outgrows the window
        ("torch", "2.1.2", "2.2", {"lora": LORA}),  # mean keeps its input
        ("torch", "2.4.1", "2.5", {"lora": LORA}),  # no enable_gqa
        ("torch", "2.13", "2.14", {"precision": "fp32", "lora": LORA}),  # no fused kernel for shared keys in fp32
        ("bitsandbytes", "0.42", "0.43", {"task": "infer", "quantization": "nf4", "batch_size": 1, "seq_len": 1}),
        ("bitsandbytes", "0.43.1", "0.43.2", QLORA),  # 4-bit layers keep their inputs
    ],
)
def test_an_older_release_needs_more(tmp_path, library, older, newer, keys):
    assert peak(tmp_path, {library: older}, **keys) > peak(tmp_path, {library: newer}, **keys) + 20 * MIB


def test_adapters_are_widened_by_peft_whatever_transformers_is(tmp_path):
    def weights(**versions):
        footprint = size(tmp_path, LLAMA_8B, precision="bf16", lora=LORA, versions=versions)
        return (footprint.breakdown["weights"] - 2 * footprint.parameters) / footprint.trainable_parameters

    assert weights(peft="0.11.1") == pytest.approx(2)
    assert weights(peft="0.12") == weights(transformers="4.40") == pytest.approx(4)


def test_experts_are_quantized_only_before_they_were_stacked(tmp_path):
    keys = {"task": "infer", "quantization": "nf4", "batch_size": 1, "seq_len": 8}
    old, new = (peak(tmp_path, {"transformers": v}, {"model_type": "mixtral"}, **keys) for v in ("4.57", "5.0"))
    assert new > 3 * old


def test_old_4_bit_layers_keep_two_steps_of_inputs(tmp_path):
    keys = {"framework": "litgpt", "lora": {"rank": 8}, "quantization": "nf4", "loss": "chunked", "batch_size": 2}
    old, new = (peak(tmp_path, {"bitsandbytes": version}, **keys) for version in ("0.42", "0.45"))
    # Those of the attention's two layers, of the gate and up projections together, and of the down projection.
    inputs = 32 * 2 * 2048 * (3 * 4096 + 14336) * 2
    assert 1.5 * inputs < old - new < 2.1 * inputs


def test_litgpt_from_before_its_releases_is_said_and_widens_the_error(tmp_path):
    keys = {"framework": "litgpt", "lora": {"rank": 8}, "precision": "bf16", "batch_size": 8}
    early, late = (size(tmp_path, LLAMA_8B, versions={"torch": v}, **keys) for v in ("2.1", "2.2"))
    assert [any("October 2023" in line for line in each.assumptions) for each in (early, late)] == [True, False]
    assert early.tensor_peak_bytes < late.tensor_peak_bytes * 1.01
    assert early.allowance_error_bytes > 1.5 * late.allowance_error_bytes


def test_fsdp_with_reentrant_checkpoints_keeps_each_frozen_layers_input_and_its_gradient(tmp_path):
    keys = {"lora": {"rank": 8}, "gpus": 2, "sharding": "fsdp", "gradient_checkpointing": True, "loss": "fused"}
    old, new = (peak(tmp_path, {"transformers": v}, batch_size=16, **keys) for v in ("4.57", "5.0"))
    assert old - new == pytest.approx(32 * 16 * 2048 * 4096 * 2, rel=0.1)


def test_current_deepspeed_copies_its_shard_before_offloading_it(tmp_path):
    keys = {"precision": "bf16", "offload": "optimizer", "batch_size": 1, "seq_len": 8}
    old, new = (size(tmp_path, LLAMA_8B, versions={"deepspeed": v}, **keys) for v in ("0.18.2", "0.18.3"))
    assert (old.peak_at.phase, new.peak_at.phase) == ("backward", "load")
    assert new.tensor_peak_bytes == pytest.approx(4 * new.parameters, rel=0.01)


@pytest.mark.parametrize(
    ("family", "release"),
    [("mistral", "4.37"), ("phi", "4.39"), ("bert", "4.41"), ("vit", "4.41"), ("gpt2", "4.42"), ("gpt_neox", "4.42"),
     ("phi3", "4.45"), ("roberta", "4.45"), ("opt", "4.46"), ("t5", "5.15")],
)  # fmt: skip
def test_the_release_from_which_sdpa_is_a_familys_default(tmp_path, family, release):
    major, minor = release.split(".")
    for version, kind in ((f"{major}.{int(minor) - 1}", "eager"), (release, "sdpa")):
        footprint = size(tmp_path, CONFIGS[family], versions={"transformers": version})
        assert f"attention {kind}, this family's default" in footprint.assumptions


@pytest.mark.parametrize(("family", "release"), [("llama", 41), ("mistral", 42), ("qwen2", 45), ("mixtral", 48)])
def test_the_release_from_which_layers_share_one_rotary_table(tmp_path, family, release):
    config = CONFIGS[family] | {"max_position_embeddings": 4096}
    old, new = (size(tmp_path, config, versions={"transformers": f"4.{minor}"}) for minor in (release - 1, release))
    assert ("buffers" in old.breakdown, "buffers" in new.breakdown) == (True, False)


def test_current_transformers_loads_a_quantized_model_whole_before_fsdp_shards_it(tmp_path):
    keys = QLORA | {"gpus": 8, "sharding": "fsdp", "gradient_checkpointing": True, "batch_size": 1, "seq_len": 8}
    old, new, unknown = (
        size(tmp_path, LLAMA_8B, versions=v, **keys) for v in ({"transformers": "4.57"}, {"transformers": "5.0"}, {})
    )
    # 7 billion weights of 4 bits, and the 16-bit embeddings and head.
    whole = 7e9 / 2 + 2 * 2 * 128256 * 4096
    assert new.peak_at.phase == "load"
    assert new.tensor_peak_bytes > whole
    assert max(old.tensor_peak_bytes, unknown.tensor_peak_bytes) < 0.8 * new.tensor_peak_bytes
    assert any("whole on each GPU" in each for each in unknown.assumptions)
