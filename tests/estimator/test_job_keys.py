"""Every job key takes effect, by the amount that arithmetic says."""

import sys

import pytest

from gpuprobe import api
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.dispatch import estimate_footprint
from gpuprobe.units import GIB, MIB
from tests.estimator.models import CONFIGS, LLAMA_1B, LLAMA_8B, job_for, need, size
from tests.support import ROOT, gpuprobe_json

PARAMETERS = 8_030_261_248
EMBEDDINGS = 2 * 128256 * 4096
KV_BYTES_A_TOKEN = 2 * 32 * 8 * 128 * 2
LORA = {"rank": 16, "targets": "all-linear"}
TINY_BATCH = {"batch_size": 1, "seq_len": 8}


@pytest.fixture
def llama(tmp_path):
    return lambda **keys: size(tmp_path, LLAMA_8B, **keys)


def states(footprint):
    return sum(footprint.breakdown.get(part, 0) for part in ("weights", "gradients", "optimizer state"))


@pytest.mark.parametrize(("sharding", "gigabytes"), [("ddp", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)])
def test_model_states_agree_with_the_zero_paper(tmp_path, sharding, gigabytes):
    # Figure 1 of Rajbhandari et al. (2020): 7.5B parameters on 64 GPUs.
    config = {"model_type": "llama", "num_hidden_layers": 36, "vocab_size": 26176}
    footprint = size(tmp_path, config, precision="mixed-fp16", gpus=8, nodes=8, sharding=sharding, **TINY_BATCH)
    assert footprint.parameters == pytest.approx(7.5e9, rel=1e-4)
    assert round(states(footprint) / 1e9, 1) == gigabytes


@pytest.mark.parametrize(
    ("keys", "bytes_each"),
    [
        ({}, 16),
        ({"precision": "bf16"}, 16),
        ({"precision": "pure-bf16"}, 8),
        ({"precision": "mixed-bf16"}, 16),
        ({"optimizer": "none"}, 8),
        ({"optimizer": "sgd-momentum"}, 12),
        ({"optimizer": "adamw-8bit"}, 10.03),
        ({"optimizer": "paged-adamw"}, 8),
        ({"optimizer": "adafactor"}, 8),
        ({"precision": "bf16", "gpus": 8, "sharding": "fsdp"}, 2),
        ({"precision": "pure-bf16", "gpus": 2, "sharding": "zero3"}, 8),
        ({"precision": "bf16", "gpus": 8, "sharding": "zero2", "offload": "optimizer"}, 2),
        ({"precision": "bf16", "gpus": 8, "sharding": "zero3", "offload": "optimizer"}, 0.25),
        ({"precision": "bf16", "gpus": 8, "offload": "optimizer, parameters"}, 0),
    ],
)
def test_bytes_of_model_state_for_each_parameter(llama, keys, bytes_each):
    assert states(llama(**keys, **TINY_BATCH)) / PARAMETERS == pytest.approx(bytes_each, abs=0.04)


@pytest.mark.parametrize(
    ("quantization", "bits"),
    [("int8", 8), ("fp8", 8), ("nf4", 4.5), ("nf4-dq", 4.127), ("gptq-int4", 4.16), ("awq-int4", 4.156)],
)
def test_quantization_spares_the_embeddings_and_the_head(llama, quantization, bits):
    footprint = llama(task="infer", precision="bf16", quantization=quantization)
    assert footprint.parameters == PARAMETERS
    packed = footprint.breakdown["weights"] - 2 * EMBEDDINGS
    assert packed * 8 / (PARAMETERS - EMBEDDINGS) == pytest.approx(bits, abs=0.01)


@pytest.mark.parametrize(
    ("smaller", "larger"),
    [
        ({"attention": "flash"}, {"attention": "eager"}),
        ({"gradient_checkpointing": True}, {}),
        ({"loss": "fused"}, {"loss": "chunked"}),
        ({"loss": "chunked"}, {"loss": "full"}),
        ({"loss": "none"}, {"loss": "full"}),
        ({}, {"gradient_accumulation": 2}),
        ({}, {"eval_batch_size": 64}),
        ({}, {"gpus": 2}),
        ({"gpus": 2, "sharding": "fsdp"}, {"gpus": 2, "sharding": "fsdp", "gradient_accumulation": 2}),
        ({"gpus": 2, "nodes": 2, "sharding": "zero3"}, {"gpus": 2, "sharding": "zero3"}),
        ({"gpus": 4, "tensor_parallel": 4}, {"gpus": 2, "tensor_parallel": 2}),
        ({"gpus": 4, "pipeline_parallel": 4}, {"gpus": 2, "pipeline_parallel": 2}),
        ({"allocator": "expandable"}, {}),
        ({"lora": LORA}, {"lora": LORA | {"dropout": 0.1}}),
        ({"lora": LORA}, {"lora": LORA | {"rank": 64}}),
        ({"lora": LORA | {"targets": "mlp"}}, {"lora": LORA}),
        ({"lora": LORA, "quantization": "nf4"}, {"lora": LORA}),
        ({}, {"versions": {"transformers": "4.35"}}),
        ({"model_args": {"num_hidden_layers": 16}}, {}),
    ],
)
def test_a_key_moves_the_need_the_right_way(llama, smaller, larger):
    base = {"precision": "pure-bf16", "batch_size": 4, "seq_len": 4096}
    assert need(llama(**base | smaller)) < need(llama(**base | larger)) - 50 * MIB


def test_zero_3_steps_as_deepspeeds_example_measured(tmp_path):
    # DeepSpeedExamples, training/bf16_master_weight: 6.86B parameters on 4 GPUs peak at 31.38 GiB. Its bucket is a
    # tenth of the default.
    config = {"model_type": "gpt2", "n_embd": 4096, "n_layer": 32, "n_head": 32, "tie_word_embeddings": False}
    keys = {"precision": "bf16", "gpus": 4, "sharding": "zero3", "gradient_checkpointing": True, "batch_size": 1}
    assert size(tmp_path, config, **keys).tensor_peak_bytes - 0.9e9 == pytest.approx(31.38 * GIB, rel=0.02)


@pytest.mark.parametrize(
    ("keys", "falls_back"),
    [
        ({"precision": "fp16"}, True),
        ({"precision": "fp16", "versions": {"transformers": "4.50"}}, False),
        ({"precision": "fp16", "versions": {"torch": "2.14"}}, False),
        ({"precision": "bf16", "versions": {"torch": "2.14"}}, True),
    ],
)
def test_a_card_before_ampere_may_have_no_fused_attention(tmp_path, keys, falls_back):
    model = job_for(tmp_path, LLAMA_1B).model
    job = {"model": model, "task": "infer", "batch_size": 1, "seq_len": 8192, "new_tokens": 1} | keys
    assert api.preflight(job, gpu="RTX 3060").fits
    assert api.preflight(job, gpu="T4").fits != falls_back


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"lora": LORA, "quantization": "nf4", "precision": "bf16"}, "prepare_model_for_kbit_training"),
    ],
)
def test_a_usual_default_that_needs_more_is_named(llama, keys, said):
    assert any(said in line for line in llama(**keys).assumptions)


def test_more_accumulation_costs_nothing_more(llama):
    assert need(llama(gradient_accumulation=2)) == need(llama(gradient_accumulation=64))


def test_ddp_keeps_a_bucket_for_every_gradient(llama):
    assert llama(gpus=2).breakdown["communication buffers"] == pytest.approx(4 * PARAMETERS, rel=1e-4)


def test_each_kind_of_parallelism_has_a_communicator(llama):
    assert llama().outside_pool == llama(task="infer", gpus=2).outside_pool == {}
    assert llama(gpus=4, tensor_parallel=2).outside_pool == {"NCCL buffers": GIB}


def test_fsdp_gathers_two_layers_and_all_outside_them(llama):
    layer = (PARAMETERS - EMBEDDINGS) / 32
    footprint = llama(task="infer", precision="bf16", gpus=8, sharding="fsdp", batch_size=8, seq_len=4096, new_tokens=1)
    assert footprint.breakdown["gathered layers"] == pytest.approx(2 * (2 * layer + EMBEDDINGS), rel=1e-3)


def test_a_split_model_still_counts_whole(llama):
    footprint = llama(gpus=8, tensor_parallel=2, pipeline_parallel=4)
    assert footprint.parameters == footprint.trainable_parameters == PARAMETERS


def test_the_first_pipeline_stage_holds_a_pass_for_each_stage(llama):
    keys = {"gpus": 4, "pipeline_parallel": 4, "loss": "fused", "seq_len": 8192, "precision": "pure-bf16"}
    two, four, many = (llama(gradient_accumulation=count, **keys).breakdown["activations"] for count in (2, 4, 32))
    assert four == many == pytest.approx(2 * two, rel=0.05)


def test_generation_ends_with_the_whole_cache(llama):
    footprint = llama(task="infer", precision="bf16", batch_size=8, seq_len=100, new_tokens=3900)
    assert footprint.breakdown["KV cache"] == pytest.approx(8 * 4000 * KV_BYTES_A_TOKEN, rel=0.02)


def test_a_sliding_window_caps_the_cache(tmp_path):
    keys = {"task": "infer", "seq_len": 8, "batch_size": 64}
    short, long = (size(tmp_path, CONFIGS["mistral"], new_tokens=count, **keys) for count in (1000, 9000))
    assert short.tensor_peak_bytes == long.tensor_peak_bytes


def test_litgpt_never_ties_but_the_count_is_the_models(tmp_path):
    own, lit = (size(tmp_path, LLAMA_1B, task="infer", framework=name) for name in ("transformers", "litgpt"))
    assert own.parameters == lit.parameters
    assert lit.breakdown["weights"] - own.breakdown["weights"] == 128256 * 2048 * 4


def test_an_image_sets_the_tokens(tmp_path):
    small, large = (size(tmp_path, CONFIGS["vit"], batch_size=64, input_shape=[3, side, side]) for side in (224, 448))
    assert large.breakdown["activations"] == pytest.approx(4 * small.breakdown["activations"], rel=0.02)


def test_defaults_are_listed_only_when_used(llama):
    said = {"task": "train", "precision": "fp32", "optimizer": "adamw", "attention": "sdpa", "loss": "full", "gpus": 1}
    silent, explicit = llama(), llama(**said)
    assert silent.breakdown == explicit.breakdown
    for key, value in said.items():
        assert any(line.startswith(f"{key} {value}") for line in silent.assumptions)
        assert not any(line.startswith(key) for line in explicit.assumptions)


@pytest.mark.parametrize(
    ("keys", "meaning"),
    [({}, "amp-bf16"), ({"gpus": 2, "sharding": "zero2"}, "mixed-bf16"), ({"lora": LORA}, "pure-bf16")],
)
def test_a_bare_16_bit_type(llama, keys, meaning):
    bare = llama(precision="bf16", **keys)
    assert bare.breakdown == llama(precision=meaning, **keys).breakdown
    assert any(meaning in line for line in bare.assumptions) == ("lora" not in keys)


def test_inference_takes_its_type_and_quantization_from_the_config(tmp_path, llama):
    config = LLAMA_8B | {"torch_dtype": "float16", "quantization_config": {"quant_method": "awq", "bits": 4}}
    stored = size(tmp_path, config, task="infer")
    assert stored.breakdown == llama(task="infer", precision="fp16", quantization="awq-int4").breakdown


def test_versions_come_from_the_jobs_interpreter(tmp_path, llama):
    python = tmp_path / "env" / "bin" / "python"
    for name in ("transformers-4.35.2", "torch-2.1.1+cu118", "torchvision-0.16.1"):
        (tmp_path / "env" / "lib" / "python3.10" / "site-packages" / f"{name}.dist-info").mkdir(parents=True)
    python.parent.mkdir()
    python.symlink_to(sys.executable)
    footprint = llama(python=str(python))
    assert footprint.versions == {"transformers": "4.35.2", "torch": "2.1.1", "cuda": "11.8"}
    assert "attention eager, this family's default" in footprint.assumptions


@pytest.mark.parametrize(
    ("fields", "keys", "named"),
    [
        ({"quantization_config": {"quant_method": "aqlm"}}, {"task": "infer"}, "aqlm"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 8}}, {"task": "infer"}, "gptq"),
        ({"attn_implementation": "flex_attention"}, {}, "flex_attention"),
        ({}, {"quantization": "fp8"}, "fp8"),
        ({}, {"lora": {"rank": 8, "targets": "q_proj, embed_tokens"}}, "embed_tokens"),
        ({}, {"lora": LORA, "quantization": "gptq-int4", "gpus": 2, "sharding": "zero3"}, "cannot shard"),
        ({"model_type": "gpt2"}, {"seq_len": 1025}, "1024 positions"),
        ({"architectures": ["LlavaLlamaForCausalLM"]}, {}, "LlavaLlama"),
    ],
)
def test_what_is_not_modelled_is_named(tmp_path, fields, keys, named):
    (line,) = size(tmp_path, LLAMA_8B | fields, **keys).unmodelled
    assert named in line


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"seq_len": None}, "seq_len: is needed"),
        ({"batch_size": None}, "batch_size: is needed"),
        ({"lora": {"rank": 8, "targets": "q_prog"}}, "did you mean 'q_proj'"),
        ({"model_args": {"hiden_size": 8}}, "did you mean 'hidden_size'"),
        ({"model_args": {"hidden_size": -1}}, "model_args: hidden_size: expected a whole number"),
        ({"gpus": 3, "tensor_parallel": 3}, "cannot be split over 3"),
        ({"gpus": 64, "pipeline_parallel": 64}, "32 layers cannot fill 64"),
        ({"framework": "caffe"}, "not caffe"),
        ({"input_shape": [3, 8, 8]}, "give `seq_len`"),
        ({"memory_fraction": 0.5}, "takes no share"),
    ],
)
def test_a_key_that_cannot_apply_is_an_error(llama, keys, message):
    with pytest.raises(InputError, match=message):
        llama(**keys)


def test_litgpt_is_never_sized_by_another_frameworks_trace(tmp_path):
    with pytest.raises(CannotTellError, match=r"'mamba'.*litgpt cannot be traced"):
        size(tmp_path, {"model_type": "mamba"}, framework="litgpt")


def test_the_layer_table_lists_every_layer_in_order(tmp_path):
    footprint = estimate_footprint(job_for(tmp_path, CONFIGS["gemma2"]), layers=True)
    assert [row.name for row in footprint.layers] == ["embeddings", *(f"layers.{i}" for i in range(4)), "head"]
    assert [row.shape for row in footprint.layers[-2:]] == [(2, 512, 1024), (2, 512, 8000)]
    assert sum(row.parameters for row in footprint.layers) == footprint.parameters


@pytest.mark.parametrize(("name", "status"), [("llama-lora", 0), ("llama-full", 1)])
def test_the_examples_on_an_rtx_4090(name, status):
    found, verdict = gpuprobe_json("preflight", ROOT / "examples" / f"{name}.yaml", "--gpu", "RTX 4090")
    estimate = verdict["estimate"]
    assert (found, estimate["parameters"], estimate["method"]) == (status, PARAMETERS, "config")
    assert sum(estimate["breakdown"].values()) == estimate["required_bytes"] > 15 * GIB
