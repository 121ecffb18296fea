"""What a footprint says beside its need: the stated error, the host's RAM, the peak's phase, and what only adds."""

import pytest

from gpuprobe import api
from gpuprobe.units import GIB
from tests.estimator.models import CONFIGS, LLAMA_1B, LLAMA_8B, LLAMA_405B, job_for, need, size

BF16 = LLAMA_8B | {"torch_dtype": "bfloat16"}
LORA = {"rank": 16, "targets": "all-linear"}
STATED = {"precision": "pure-bf16", "optimizer": "adamw", "attention": "sdpa", "versions": {"transformers": "5.27"}}


def error(footprint):
    return footprint.likely_error + footprint.allowance_error_bytes / need(footprint)


@pytest.mark.parametrize(
    "assumed",
    [{"versions": {}}, {"versions": {"transformers": "4.57"}}, {"optimizer": None}, {"attention": None}, {"gpus": 2}],
)
def test_the_error_grows_with_what_is_assumed(tmp_path, assumed):
    keys = STATED | {"batch_size": 8, "seq_len": 2048, "allocator": "expandable"}
    assert error(size(tmp_path, LLAMA_8B, **keys | assumed)) > error(size(tmp_path, LLAMA_8B, **keys)) + 0.005


def test_experts_under_an_unchecked_release_have_a_wide_error(tmp_path):
    keys = STATED | {"batch_size": 64}
    assert error(size(tmp_path, CONFIGS["mixtral"], **keys)) < 0.15
    assert error(size(tmp_path, CONFIGS["mixtral"], **keys | {"versions": {"transformers": "4.57"}})) > 0.6


@pytest.mark.parametrize(
    ("keys", "bytes_each"),
    [
        ({}, None),
        ({"precision": "pure-bf16", "gpus": 8}, None),
        ({"gpus": 8, "sharding": "zero3"}, None),
        ({"gpus": 8}, 8 * 4),
        ({"gpus": 8, "sharding": "fsdp"}, 4),
        ({"gpus": 8, "sharding": "zero2", "offload": "optimizer"}, 18),
        ({"gpus": 8, "nodes": 2, "sharding": "zero2", "offload": "optimizer"}, 9),
        ({"gpus": 4, "offload": "optimizer, parameters"}, 20),
        ({"precision": "pure-bf16", "optimizer": "paged-adamw"}, 8),
    ],
)
def test_host_bytes_for_each_parameter(tmp_path, keys, bytes_each):
    footprint = size(tmp_path, BF16, **{"precision": "bf16"} | keys)
    assert footprint.host_bytes == (bytes_each and pytest.approx(bytes_each * footprint.parameters, rel=0.001))


def test_fsdp_pins_what_it_offloads(tmp_path):
    footprint = size(tmp_path, BF16, precision="bf16", lora={"rank": 8}, gpus=2, sharding="fsdp", offload="parameters")
    assert 2.2 < footprint.host_bytes / footprint.parameters < 4


def test_offload_is_rejected_on_a_small_host(tmp_path):
    job = {"model": job_for(tmp_path, BF16).model, "precision": "bf16", "batch_size": 1, "seq_len": 512}
    job |= {"offload": "optimizer, parameters"}
    assert api.preflight(job, gpu="H100", host_memory="256GiB").fits
    assert [reason.code for reason in api.preflight(job, gpu="H100", host_memory="64GiB").reasons] == ["host_memory"]


@pytest.mark.parametrize(
    ("keys", "phase"),
    [
        ({"batch_size": 1, "seq_len": 8}, "optimizer"),
        ({"batch_size": 16, "seq_len": 2048}, "backward"),
        ({"eval_batch_size": 256}, "evaluation"),
        ({"task": "infer"}, "forward"),
        ({"task": "infer", "new_tokens": 100}, "generation"),
    ],
)
def test_the_phase_of_the_peak(tmp_path, keys, phase):
    assert size(tmp_path, LLAMA_1B, **keys).peak_at.phase == phase


def test_zero_3_loads_a_quantized_model_whole(tmp_path):
    keys = {"precision": "bf16", "lora": LORA, "quantization": "nf4", "gradient_checkpointing": True, "gpus": 8}
    zero, fsdp = (size(tmp_path, LLAMA_405B, sharding=kind, **keys) for kind in ("zero3", "fsdp"))
    assert zero.peak_at.phase == "load"
    assert zero.tensor_peak_bytes > zero.parameters * 4.5 / 8 > 3 * fsdp.tensor_peak_bytes


def test_zero_2_holds_no_gradients_until_the_backward_pass_has_some(tmp_path):
    keys = {"precision": "bf16", "gpus": 2, "batch_size": 8, "seq_len": 2048}
    first, second = (size(tmp_path, LLAMA_8B, sharding=stage, **keys) for stage in ("zero1", "zero2"))
    assert need(second) <= need(first)
    assert size(tmp_path, LLAMA_8B, sharding="zero2", gradient_accumulation=2, **keys).breakdown["gradients"] > 7 * GIB


@pytest.mark.parametrize(
    ("fields", "keys", "verdict"),
    [
        ({"architectures": ["LlavaLlamaForCausalLM"]}, {}, "rejected"),
        ({}, {"lora": {"rank": 8, "targets": "q_proj, embed_tokens"}}, "rejected"),
        ({"quantization_config": {"quant_method": "aqlm"}}, {"task": "infer"}, "unknown"),
        ({"attn_implementation": "flex_attention"}, {}, "unknown"),
    ],
)
def test_a_job_too_large_already_is_rejected_if_the_rest_only_adds(tmp_path, fields, keys, verdict):
    job = {"model": job_for(tmp_path, LLAMA_8B | fields).model, "batch_size": 1, "seq_len": 512} | keys
    assert api.preflight(job, gpu="T4").verdict == verdict


def test_a_release_that_was_never_compared_has_a_wider_error(tmp_path):
    keys = STATED | {"batch_size": 8, "seq_len": 2048}
    errors = [
        error(size(tmp_path, LLAMA_8B, **keys | {"versions": {"transformers": each}})) for each in ("4.57", "4.56")
    ]
    assert errors[1] > errors[0] + 0.05
