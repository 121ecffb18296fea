"""Advice in our keys becomes edits of the job's own files, and those give the need that was advised."""

import json
from pathlib import Path

import pytest
import yaml

from gpuprobe import estimate, preflight
from gpuprobe.admit.sizing import resolved
from gpuprobe.estimator.dispatch import with_settings
from gpuprobe.job.foreign.edits import file_edits
from gpuprobe.job.load import load_job
from tests.foreign import samples

TRL = {"model_name_or_path": "llama", "packing": True, "gradient_checkpointing": False, "max_length": 256}
AXOLOTL = {"base_model": "llama", "micro_batch_size": 4, "eager_attention": True}
FACTORY = {"model_name_or_path": "llama", "finetuning_type": "full", "cutoff_len": 256, "bf16": True}
TRAINER = {"model_name_or_path": "llama", "do_train": True, "block_size": 256}
LORA = {"lora": {"rank": 16, "targets": ["all-linear"]}, "precision": "bf16"}
ZERO = {"sharding": "zero2", "offload": ["optimizer"], "precision": "mixed-bf16"}


def apply(files):
    for file, edits in files.items():
        data = yaml.safe_load(Path(file).read_text())
        for key, value in edits.items():
            *parents, last = key.split(".")
            mapping = data
            for parent in parents:
                mapping = mapping.setdefault(parent, {})
            mapping[last] = value
            if value is None:
                del mapping[last]
        Path(file).write_text(json.dumps(data))


def assert_edits_give_the_need(path, settings):
    job = resolved(load_job(path))
    advised = estimate(with_settings(job, settings))
    assert advised.breakdown != estimate(job).breakdown
    apply(file_edits(job, settings))
    assert estimate(path).breakdown == advised.breakdown


@pytest.mark.parametrize("config", [TRL, AXOLOTL, FACTORY], ids=["trl", "axolotl", "llama-factory"])
@pytest.mark.parametrize(
    "settings",
    [
        {"batch_size": 2, "gradient_accumulation": 4},
        {"seq_len": 128},
        {"optimizer": "adamw-8bit", "batch_size": 1},
        {"attention": "flash", "gradient_checkpointing": True, "loss": "fused"},
        LORA,
        LORA | {"quantization": "nf4-dq"},
    ],
    ids="+".join,
)
def test_each_tool_takes_the_common_advice(write, config, settings):
    assert_edits_give_the_need(write("a.yaml", config), settings)


@pytest.mark.parametrize(
    ("configs", "own", "settings"),
    [
        ([TRL], {}, {"precision": "pure-bf16"}),
        ([FACTORY], {}, {"precision": "pure-bf16"}),
        ([TRAINER], {}, {"precision": "amp-bf16"}),
        ([TRL], {}, ZERO),
        ([AXOLOTL], {}, ZERO),
        ([TRL], {"batch_size": 16}, {"batch_size": 2}),
        ([TRL | {"training_args": {"per_device_train_batch_size": 16}}], {}, {"batch_size": 2}),
        ([TRL | {"max_seq_length": 256}], {}, {"seq_len": 64}),
        ([AXOLOTL | {"batch_size": 16}], {}, {"batch_size": 1, "gradient_accumulation": 16}),
        ([TRL | {"deepspeed": "zero.json"}], {"gpus": 4}, {"sharding": "zero3", "offload": ["optimizer"]}),
        ([TRAINER | {"deepspeed": "zero.json"}], {}, {"batch_size": 1, "gradient_accumulation": 2}),
        ([TRL, {"distributed_type": "NO"}], {}, {"gpus": 4, "sharding": "fsdp", "precision": "mixed-bf16"}),
        ([TRL, {"distributed_type": "DEEPSPEED", "num_processes": 4}], {}, {"sharding": "zero3"}),
        ([samples.DEEPSPEED], {"model": "llama", "seq_len": 256, "gpus": 4}, {"batch_size": 1}),
    ],
)
def test_edits_reach_every_file_that_has_a_say(write, configs, own, settings):
    write("zero.json", {"zero_optimization": {"stage": 2}, "train_micro_batch_size_per_gpu": 8})
    names = [write(f"config{index}.yaml", config).name for index, config in enumerate(configs)]
    assert_edits_give_the_need(write("job.yaml", {"from": names, **own}), settings)


def test_the_edits_use_the_files_own_keys(write):
    path = write("a.yaml", TRL | {"training_args": {"per_device_train_batch_size": 16}})
    assert file_edits(load_job(path), {"batch_size": 2, "allocator": "expandable"}) == {
        str(path): {
            "training_args.per_device_train_batch_size": 2,
            "env": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"},
        }
    }


@pytest.mark.parametrize(
    ("config", "settings"),
    [
        (TRAINER, LORA),
        (FACTORY, {"allocator": "expandable"}),
        (AXOLOTL, {"gpus": 4, "sharding": "fsdp"}),
        (AXOLOTL, {"precision": "amp-bf16"}),
        ({"model": "llama"}, {"batch_size": 1}),
    ],
)
def test_a_change_that_the_file_cannot_express_has_no_edits(write, config, settings):
    assert file_edits(load_job(write("a.yaml", config)), settings) is None


@pytest.mark.parametrize("config", [TRL, FACTORY], ids=["trl", "llama-factory"])
def test_real_advice_holds_once_it_is_applied(write, config):
    config = config | {"per_device_train_batch_size": 256}
    path = write("a.yaml", config)
    job = load_job(path)
    advice = [(each, file_edits(job, each.set)) for each in preflight(job, gpu="2GiB").suggestions]
    assert advice[0][1]
    for suggestion, files in (pair for pair in advice if pair[1]):
        write("a.yaml", config)
        apply(files)
        verdict = preflight(path, gpu="2GiB")
        assert (verdict.verdict, verdict.estimate.required_bytes) == ("fits", suggestion.required_bytes)
