"""What each tool does by itself, where that lowers the need, and the settings that can only raise it."""

import pytest

from gpuprobe import estimate, preflight
from gpuprobe.job.load import load_job
from tests.foreign.conftest import MODEL
from tests.support import gpuprobe_json

TRL = {"packing": True}
AXOLOTL = {"micro_batch_size": 2}
FACTORY = {"finetuning_type": "lora"}
LAUNCH = {"distributed_type": "MULTI_GPU", "num_processes": 2}
CUDA = "PYTORCH_CUDA_ALLOC_CONF"


@pytest.mark.parametrize(
    ("release", "more", "loss"),
    [
        (None, {}, "fused"),
        ("1.6", {}, None),
        ("1.6", {"loss_type": "chunked_nll"}, "fused"),
        ("1.7", {}, "fused"),
        ("1.14", {"loss_type": "nll"}, None),
        ("1.15", {"loss_type": "nll"}, "fused"),
        (None, {"max_seq_length": 99}, None),
    ],
)
def test_the_loss_follows_the_release_of_trl(job_from, release, more, loss):
    assert job_from(TRL | more, versions={"trl": release}).loss == loss


def test_the_release_of_trl_is_read_from_the_interpreter(job_from, write):
    write("env/lib/python3.12/site-packages/trl-0.21.0.dist-info/METADATA", "")
    job = job_from(TRL, python=str(write("env/bin/python", "")))
    assert (job.versions, job.loss, job.gradient_checkpointing) == ({"trl": "0.21.0"}, None, None)


def test_the_shortest_file_of_trl_is_known_as_one(write):
    job = load_job(write("a.yaml", {"model_name_or_path": "llama", "dataset_name": "a/b"}))
    assert (job.recipe.tool, job.seq_len) == ("trl", 1024)


@pytest.mark.parametrize(
    ("configs", "own", "environ", "expected"),
    [
        ([AXOLOTL], {}, {}, "expandable"),
        ([AXOLOTL], {"versions": {"torch": "2.7"}}, {}, "expandable"),
        ([AXOLOTL], {}, {CUDA: "max_split_size_mb:64"}, None),
        ([AXOLOTL], {"command": "torchrun -m axolotl.cli.train a.yaml"}, {}, None),
        ([FACTORY], {}, {}, None),
        ([FACTORY], {"gpus": 2}, {CUDA: "max_split_size_mb:64"}, "expandable"),
        ([FACTORY], {}, {"FORCE_TORCHRUN": "1"}, "expandable"),
        ([FACTORY], {"gpus": 2}, {"OPTIM_TORCH": "0"}, None),
        ([FACTORY, LAUNCH], {}, {}, None),
        ([TRL | {"env": {CUDA: "expandable_segments:True"}}], {}, {}, "expandable"),
        ([TRL | {"env": {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}}], {}, {CUDA: ""}, None),
    ],
)
def test_the_allocator_that_a_tool_chooses(job_from, monkeypatch, configs, own, environ, expected):
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    assert job_from(*configs, **own).allocator == expected


@pytest.mark.parametrize(
    ("config", "stored", "precision"),
    [
        (FACTORY, "bfloat16", "pure-bf16"),
        (FACTORY, "float32", "fp32"),
        (FACTORY | {"bf16": True}, "float32", "amp-bf16"),
        ({"finetuning_type": "full"}, "bfloat16", "fp32"),
        (TRL | {"dtype": "auto"}, "bfloat16", "pure-bf16"),
        (TRL | {"dtype": "auto"}, None, "amp-bf16"),
    ],
)
def test_the_type_that_the_checkpoint_is_loaded_in(write, config, stored, precision):
    write("llama/config.json", MODEL | {"torch_dtype": stored})
    path = write("a.yaml", config | {"model_name_or_path": "llama", "per_device_train_batch_size": 1})
    read, typed = (gpuprobe_json("estimate", path, *more)[1] for more in ([], [f"--set=precision={precision}"]))
    assert read["breakdown"] == typed["breakdown"]


@pytest.mark.parametrize(
    ("config", "adds"),
    [
        (FACTORY | {"stage": "dpo"}, True),
        (FACTORY | {"stage": "rm"}, False),
        (FACTORY | {"use_dora": True}, True),
        (FACTORY | {"use_galore": True}, False),
        (AXOLOTL | {"rl": "dpo"}, True),
        (AXOLOTL | {"rl": "grpo"}, False),
        (AXOLOTL | {"adapter": "lora", "lora_modules_to_save": ["lm_head"]}, True),
        (AXOLOTL | {"activation_offloading": True}, False),
        (TRL | {"beta": 0.1}, True),
        (TRL | {"beta": 0.1, "num_generations": 4}, False),
        (TRL | {"torch_compile": True}, False),
        ({"zero_optimization": {"stage": 2, "overlap_comm": True}}, True),
    ],
)
def test_whether_the_unmodelled_part_can_only_add(job_from, config, adds):
    job = job_from(config)
    assert job.unmodelled
    assert (job.only_adds == set(job.unmodelled)) == adds


def test_a_job_that_is_too_large_without_the_unmodelled_part_is_rejected(write):
    config = FACTORY | {"model_name_or_path": "llama", "per_device_train_batch_size": 512}
    verdicts = [
        gpuprobe_json("preflight", write("a.yaml", config | more), "--gpu", "4GiB")[1]["verdict"]
        for more in ({"stage": "dpo"}, {"use_unsloth": True})
    ]
    assert verdicts == ["rejected", "unknown"]


@pytest.mark.parametrize(
    ("own", "fsdp", "is_whole"),
    [
        ({}, {"fsdp_cpu_ram_efficient_loading": True}, True),
        ({"fsdp_version": 2}, {"reshard_after_forward": True}, True),
        ({"fsdp_version": 2}, {"cpu_ram_efficient_loading": True}, False),
        ({"qlora_sharded_model_loading": True}, {"fsdp_cpu_ram_efficient_loading": True}, False),
    ],
)
def test_axolotl_loads_a_quantized_model_whole_unless_its_own_loader_is_on(job_from, own, fsdp, is_whole):
    qlora = {"base_model": "llama", "adapter": "qlora", "load_in_4bit": True, "sequence_len": 8, "fsdp_config": fsdp}
    found = estimate(job_from(qlora | own, gpus=8, model_args={"num_hidden_layers": 400}))
    assert (found.breakdown["weights"] > found.parameters / 2) == is_whole


@pytest.mark.parametrize(
    ("tool", "version", "accelerate", "is_modelled"),
    [(TRL, 2, "1.14.0", False), (TRL, 2, "1.15.0", True), (TRL, 1, "1.14.0", True), (AXOLOTL, 2, "1.15.0", False)],
)
def test_older_accelerate_checkpoints_each_part_of_a_layer(job_from, write, tool, version, accelerate, is_modelled):
    write(f"env/lib/python3.12/site-packages/accelerate-{accelerate}.dist-info/METADATA", "")
    fsdp = {"fsdp": True, "fsdp_config": {"version": version, "activation_checkpointing": True}}
    job = job_from(tool | fsdp, gpus=2, python=str(write("env/bin/python", "")))
    assert (job.unmodelled == ()) == is_modelled
    assert job.only_adds == set(job.unmodelled)


def test_a_lora_target_that_peft_would_pass_over_is_no_error(job_from):
    config = AXOLOTL | {"base_model": "llama", "adapter": "lora", "lora_target_modules": ["q_proj", "Wqkv"]}
    verdict = preflight(job_from(config), gpu="H100")
    assert verdict.verdict == "unknown"
    assert "Wqkv" in verdict.reasons[0].message


def test_axolotls_expert_parallelism_takes_gpus_of_its_own(job_from):
    assert job_from(AXOLOTL | {"dp_shard_size": 2, "expert_parallel_size": 2}).gpus == 4
