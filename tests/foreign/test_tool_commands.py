"""`trl`, `axolotl train` and `llamafactory-cli train`: what they would launch, and their verdict when not installed."""

import shlex

import pytest

from gpuprobe import estimate, preflight
from gpuprobe.admit.sizing import resolved
from gpuprobe.errors import InputError
from gpuprobe.estimator import dispatch
from gpuprobe.estimator.trace.recipes.claims import claims
from gpuprobe.estimator.trace.recipes.dry_run import launched
from gpuprobe.estimator.trace.recipes.launch import launch_of
from gpuprobe.job.command import parse_command
from gpuprobe.job.load import job_from_command


@pytest.fixture(autouse=True)
def _project(write, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    write("trl.yaml", {"model_name_or_path": "llama", "per_device_train_batch_size": 2, "max_length": 256})
    write("axolotl.yml", {"base_model": "llama", "micro_batch_size": 2, "sequence_len": 256})
    write("factory.yaml", {"model_name_or_path": "llama", "cutoff_len": 256, "per_device_train_batch_size": 2})
    write("launch.yaml", {"distributed_type": "MULTI_GPU", "num_processes": 4})


def job_of(line, *overrides):
    return resolved(job_from_command(shlex.split(line), overrides))


@pytest.mark.parametrize(
    ("line", "launcher", "gpus", "words"),
    [
        ("trl sft --config trl.yaml --bf16", "accelerate", None, "trl.scripts.sft --config trl.yaml --bf16"),
        ("trl dpo --nproc_per_node 2 --beta 0.1", "torchrun", 2, "trl.scripts.dpo --beta 0.1"),
        ("trl grpo --accelerate_config launch.yaml --seed 1", "accelerate", 4, "trl.scripts.grpo --seed 1"),
        ("axolotl train axolotl.yml --num-processes=2", "accelerate", 2, "axolotl.cli.train axolotl.yml"),
        (
            "axolotl train axolotl.yml --launcher torchrun --seed 1 -- --nproc_per_node=8",
            "torchrun",
            8,
            "axolotl.cli.train axolotl.yml --seed 1",
        ),
        ("axolotl train --launcher python axolotl.yml", None, None, "axolotl.cli.train axolotl.yml"),
        (
            "CUDA_VISIBLE_DEVICES=0,1 lmf train factory.yaml a=1",
            "torchrun",
            2,
            "llamafactory.launcher factory.yaml a=1",
        ),
        ("NPROC_PER_NODE=4 llamafactory-cli train --stage sft", "torchrun", 4, "llamafactory.launcher --stage sft"),
        ("USE_V1=1 llamafactory-cli rm factory.yaml", "torchrun", None, "llamafactory.v1.launcher rm factory.yaml"),
    ],
)
def test_what_the_tool_would_launch(line, launcher, gpus, words):
    outer = parse_command(shlex.split(line))
    inner = launched(launch_of(outer), outer, "python")
    assert (inner.launcher, inner.gpus, inner.kind, " ".join(inner.words)) == (launcher, gpus, "module", words)


@pytest.mark.parametrize("line", ["trl env", "trl", "axolotl inference axolotl.yml", "lmf chat a.yaml", "trl sft -h"])
def test_other_subcommands_are_not_training(line):
    assert not claims(job_from_command(shlex.split(line)))


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("trl sft --config trl.yaml --per_device_train_batch_size 5 --use_peft", {"use_peft": True}),
        ("axolotl train axolotl.yml --micro-batch-size=5", None),
        ("llamafactory-cli train factory.yaml per_device_train_batch_size=5", {"finetuning_type": "lora"}),
    ],
)
def test_a_tool_that_is_not_installed_is_sized_from_its_config(write, line, config):
    trainer = {"model_name_or_path": "llama", "per_device_train_batch_size": 5}
    length = {"cutoff_len" if "factory" in line else "max_length": 256}
    axolotl = {"base_model": "llama", "micro_batch_size": 5, "sequence_len": 256}
    same = estimate(write("same.yaml", trainer | length | config if config else axolotl))
    verdict = preflight({"command": line}, gpu="40GiB")
    assert (verdict.verdict, verdict.estimate.breakdown["weights"]) == ("fits", same.breakdown["weights"])
    assert verdict.estimate.tensor_peak_bytes == same.tensor_peak_bytes
    assert "is not on PATH" in verdict.warnings[0]


def test_another_method_is_not_sized_as_plain_tuning():
    verdict = preflight({"command": "trl dpo --config trl.yaml"}, gpu="40GiB")
    assert verdict.verdict == "unknown"
    assert "DPO" in verdict.reasons[0].message
    assert "pip install trl" in " ".join((*verdict.warnings, verdict.reasons[0].message))


@pytest.mark.parametrize(
    ("line", "overrides", "gpus"),
    [
        ("trl sft --config trl.yaml", [], 1),
        ("trl sft --config trl.yaml", ["gpus=8"], 8),
        ("trl sft --config trl.yaml --accelerate_config launch.yaml", ["gpus=8"], 4),
        ("CUDA_VISIBLE_DEVICES=2,3 axolotl train axolotl.yml", [], 2),
        ("srun --gres=gpu:4 llamafactory-cli train factory.yaml", [], 4),
    ],
)
def test_the_number_of_gpus(line, overrides, gpus):
    assert job_of(line, *overrides).gpus == gpus


@pytest.mark.parametrize(
    ("line", "changed"),
    [
        ("trl sft --config trl.yaml", "trl sft --config trl.yaml --per_device_train_batch_size 1"),
        ("axolotl train axolotl.yml -- --debug", "axolotl train axolotl.yml --micro-batch-size 1 -- --debug"),
        ("lmf train factory.yaml", "lmf train factory.yaml per_device_train_batch_size=1"),
    ],
)
def test_advice_overrides_the_config_in_the_tools_own_way(line, changed):
    job = dispatch.with_settings(job_of(line), {"batch_size": 1})
    assert job.command == tuple(changed.split())
    assert job_of(changed).batch_size == 1


def test_a_missing_config_is_an_error():
    with pytest.raises(InputError, match=r"gone\.yml: cannot be read"):
        job_of("axolotl train gone.yml")


@pytest.mark.parametrize(
    ("config", "remedy"),
    [
        ({"base_model": "llama", "rl": "dpo"}, "pip install axolotl"),
        ({"model_name_or_path": "llama", "finetuning_type": "oft"}, "pip install llamafactory"),
        ({"model": "llama", "train_dataset": "a.yaml", "micro_batch_size": 1}, "pip install llamafactory"),
        ({"model_name_or_path": "llama", "packing": True, "use_dora": True}, "pip install trl"),
        ({"model_name_or_path": "llama", "block_size": 64, "torch_compile": True}, "gpuprobe preflight -- COMMAND"),
    ],
)
def test_unknown_says_what_would_size_the_config(write, config, remedy):
    verdict = preflight(write("a.yaml", config), gpu="40GiB")
    assert verdict.verdict == "unknown"
    assert remedy in verdict.reasons[-1].message


def test_the_launchers_keys_in_a_file_of_trl(write, job_from):
    write("env/lib/python3.12/site-packages/trl/accelerate_configs/zero2.yaml", {"distributed_type": "DEEPSPEED"})
    config = {"accelerate_config": "zero2", "num_processes": 4}
    job = job_from(config | {"per_device_train_batch_size": 1}, python=str(write("env/bin/python", "")))
    assert (job.gpus, job.sharding, job.unmodelled) == (4, "zero2", ())
    assert "accelerate_config" in job_from(config | {"per_device_train_batch_size": 1}).unmodelled[0]
