"""No setting that matters is passed over: nested, misspelled, or given twice."""

import pytest

from gpuprobe.errors import InputError
from gpuprobe.job.load import load_job
from gpuprobe.job.spec import Lora

TRL = {"model_name_or_path": "llama", "packing": True}
SIZES = {"per_device_train_batch_size": 64, "max_length": 8192}


@pytest.mark.parametrize(
    "config",
    [
        TRL | {"training_args": SIZES},
        TRL | {"run": {"stage_one": SIZES}},
        TRL | {"trainer": {"per_device_train_batch_size": 64}, "tokenizer": {"model_max_length": 8192}},
        TRL | SIZES | {"sft_config": SIZES},
        {"model": {"model_name_or_path": "llama"}, "training": SIZES},
    ],
)
def test_nested_settings_are_read(write, config):
    job = load_job(write("a.yaml", config))
    assert (job.batch_size, job.seq_len, job.unmodelled) == (64, 8192, ())


def test_nested_adapters_and_quantization_are_read(job_from):
    adapters = {"r": 4, "lora_alpha": 8, "lora_dropout": 0.1, "target_modules": ["k_proj"], "bias": "none"}
    job = job_from(TRL | {"peft_config": adapters, "quantization_config": {"load_in_4bit": True}})
    assert (job.lora, job.quantization) == (Lora(rank=4, targets=("k_proj",), dropout=0.1), "nf4")
    assert job.unmodelled == ()


def test_a_length_for_generation_is_not_the_length_for_training(job_from):
    assert job_from(TRL | {"max_length": 4096, "generation_config": {"max_length": 20}}).seq_len == 4096


@pytest.mark.parametrize(
    ("base", "typed", "meant"),
    [
        (TRL, {"max_lenght": 16384}, "max_length"),
        (TRL, {"training_args": {"maxlength": 16384}}, "max_length"),
        (TRL, {"gradient_acumulation_steps": 4}, "gradient_accumulation_steps"),
        (TRL, {"gradient_checkpointng": False}, "gradient_checkpointing"),
        (TRL, {"use_pfet": True}, "use_peft"),
        ({"base_model": "llama"}, {"sequence_lne": 16384}, "sequence_len"),
        ({"finetuning_type": "lora"}, {"cutof_len": 16384}, "cutoff_len"),
        ({"distributed_type": "MULTI_GPU"}, {"num_proceses": 8}, "num_processes"),
        ({}, {"zero_optimization": {"stgae": 3}}, "stage"),
    ],
)
def test_a_near_miss_is_an_error(job_from, base, typed, meant):
    with pytest.raises(InputError, match=rf"config0.yaml:\d+: .*did you mean '{meant}'"):
        job_from(base | typed)


@pytest.mark.parametrize(
    ("more", "names"),
    [
        ({"max_length": 1024, "max_seq_length": 16384}, "max_seq_length.*max_length: 1024"),
        ({"max_length": 1024, "max-length": 16384}, "max-length.*max_length: 1024"),
        ({"max_length": 1024, "training_args": {"max_length": 16384}}, "training_args.max_length.*max_length: 1024"),
        ({"dtype": "bfloat16", "torch_dtype": "float32"}, "torch_dtype.*dtype: bfloat16"),
        ({"use_peft": True, "use_lora": False}, "use_lora.*use_peft: true"),
        ({"use_peft": True, "lora_r": 8, "lora_rank": 256}, "lora_rank.*lora_r: 8"),
        ({"load_in_4bit": True, "load_in_8bit": True}, "load_in_8bit.*load_in_4bit"),
        (SIZES | {"deepspeed": {"train_micro_batch_size_per_gpu": 1}}, "micro_batch.*per_device_train_batch_size: 64"),
    ],
)
def test_keys_that_disagree_are_an_error(job_from, more, names):
    with pytest.raises(InputError, match=names):
        job_from(TRL | more)


def test_the_job_settles_a_disagreement(job_from):
    assert job_from(TRL | {"max_length": 1024, "max_seq_length": 16384}, seq_len=99).seq_len == 99


def test_repeated_text_counts_towards_the_limit(job_from):
    with pytest.raises(InputError, match="larger than"):
        job_from(f"packing: true\nx: &x {'x' * 32_000}\nenv: [{'*x,' * 11_000}]")
