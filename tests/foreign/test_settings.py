import pytest

from gpuprobe.errors import InputError
from gpuprobe.job.load import load_job
from gpuprobe.job.spec import Lora
from tests.foreign import samples

TRAINER = {"per_device_train_batch_size": 2}
TRL = {"packing": True}
AXOLOTL = {"micro_batch_size": 2}
FACTORY = {"finetuning_type": "lora"}
FULL_FACTORY = {"finetuning_type": "full", "bf16": True}
LAUNCH = {"distributed_type": "MULTI_GPU", "num_processes": 2}
ADAPTER = {"peft_type": "LORA"}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, **more}}


@pytest.mark.parametrize(
    ("configs", "expected"),
    [
        # Each tool's defaults.
        ([{"output_dir": "o"}], {"batch_size": 8, "gradient_checkpointing": None, "precision": None}),
        ([TRL], {"seq_len": 1024, "gradient_checkpointing": True, "precision": "amp-bf16"}),
        ([TRL | {"max_length": None}], {"seq_len": None}),
        ([TRL | {"max_seq_length": 99}], {"seq_len": 99, "gradient_checkpointing": None, "precision": "fp32"}),
        ([TRL | {"gradient_checkpointing": False}], {"gradient_checkpointing": False}),
        ([{"use_peft": True}], {"lora": Lora(rank=16, dropout=0.05), "precision": "amp-bf16"}),
        ([TRL | {"lora_r": 4}], {"lora": None}),
        ([{"base_model": "a/b"}], {"batch_size": 1, "seq_len": 512, "precision": "pure-bf16"}),
        ([FACTORY], {"seq_len": 2048, "gradient_checkpointing": True, "lora": Lora(rank=8, targets=("all-linear",))}),
        ([FACTORY | {"gradient_checkpointing": False}], {"gradient_checkpointing": True}),
        ([FACTORY | {"disable_gradient_checkpointing": True}], {"gradient_checkpointing": False}),
        ([FACTORY | {"quantization_bit": 4}], {"quantization": "nf4-dq"}),
        ([{"distributed_type": "DEEPSPEED", "num_processes": 2}], {"sharding": "zero2"}),
        # Precision.
        ([FULL_FACTORY], {"precision": "bf16", "lora": None}),
        ([FULL_FACTORY | {"pure_bf16": True}], {"precision": "pure-bf16"}),
        ([AXOLOTL | {"bf16": False}], {"precision": "fp32"}),
        ([AXOLOTL | {"bf16": "auto", "fp16": True}], {"precision": "pure-fp16"}),
        ([AXOLOTL | {"fsdp_config": {"offload_params": False}}], {"precision": "mixed-bf16", "sharding": "fsdp"}),
        ([TRAINER | {"bf16": True, "torch_dtype": "torch.bfloat16"}], {"precision": "pure-bf16"}),
        ([TRAINER, LAUNCH | {"mixed_precision": "fp16"}], {"precision": "fp16", "gpus": 2}),
        ([TRAINER | {"bf16": True}, LAUNCH | {"mixed_precision": "fp16"}], {"precision": "bf16"}),
        ([samples.DEEPSPEED_AUTO, TRL], {"precision": "mixed-bf16"}),
        ([samples.DEEPSPEED_AUTO], {"precision": None, "batch_size": None}),
        ([zero(0) | {"bf16": {"enabled": True}}], {"precision": "mixed-bf16", "sharding": None}),
        ([{"use_peft": True, "dtype": "auto"}], {"precision": "amp-bf16"}),
        # Settings that are counted as one that needs no less.
        ([AXOLOTL | {"adapter": "lora", "optimizer": "adamw_torch_4bit"}], {"optimizer": "adamw-8bit"}),
        ([AXOLOTL | {"adapter": "lora", "lora_mlp_kernel": True, "relora": True}], {"lora": Lora(rank=8)}),
        # Batches.
        ([TRAINER | {"per_device_eval_batch_size": 32, "eval_strategy": "no"}], {"eval_batch_size": None}),
        ([TRAINER | {"per_device_eval_batch_size": 32}], {"eval_batch_size": 32}),
        ([{"train_batch_size": 32}, TRAINER, LAUNCH], {"batch_size": 2, "gradient_accumulation": 8}),
        ([AXOLOTL | {"batch_size": 16}], {"batch_size": 2, "gradient_accumulation": 8}),
        ([TRAINER, {"per_device_train_batch_size": 5}], {"batch_size": 5}),
        # Sharding.
        ([AXOLOTL | {"dp_shard_size": 4, "tensor_parallel_size": 2}], {"gpus": 8, "tensor_parallel": 2}),
        ([TRAINER | {"fsdp": "full_shard auto_wrap offload"}], {"offload": ("optimizer", "parameters")}),
        ([TRAINER | {"fsdp": "", "fsdp_config": {"min_num_params": 0}}], {"sharding": None}),
        ([TRAINER | {"fsdp": True, "fsdp_config": '{"reshard_after_forward": true}'}], {"sharding": "fsdp"}),
        ([zero(2, overlap_comm=True, reduce_bucket_size=2e8)], {"sharding": "zero2"}),
        ([zero(2, overlap_comm=True, reduce_bucket_size="auto")], {"sharding": "zero2"}),
        ([zero(3, overlap_comm=True)], {"sharding": "zero3"}),
        ([TRAINER | {"deepspeed": zero(1)}], {"sharding": "zero1"}),
        ([zero(2, offload_param={"device": "cpu"}, cpu_offload=True)], {"offload": ("optimizer",)}),
        ([{"distributed_type": "MULTI_GPU", "gpu_ids": "0,2,3"}], {"gpus": 3}),
        ([samples.ACCELERATE, TRAINER | {"gradient_checkpointing": False}], {"gradient_checkpointing": True}),
        # Inference.
        ([{"infer_backend": "vllm"}], {"framework": "vllm", "memory_fraction": 0.7, "seq_len": 4096}),
        ([{"output_dir": "o", "do_train": False, "do_eval": True, "fp16": True}], {"task": "infer"}),
    ],
)
def test_reads(job_from, configs, expected):
    job = job_from(*configs)
    assert {key: getattr(job, key) for key in expected} == expected
    assert job.unmodelled == ()


@pytest.mark.parametrize(
    ("config", "named"),
    [
        (TRL | {"beta": 0.1}, "beta"),
        (TRL | {"loss_type": "sigmoid"}, "loss_type"),
        (TRL | {"num_generations": 8}, "num_generations"),
        (TRL | {"output_dir": "runs/chat-DPO"}, "DPO"),
        (TRL | {"activation_offloading": True}, "activation_offloading"),
        (TRAINER | {"optim": "lion_8bit"}, "optim: lion_8bit"),
        (TRAINER | {"torch_compile": True}, "torch_compile"),
        (TRAINER | {"attn_implementation": "flex_attention"}, "flex_attention"),
        (TRAINER | {"fsdp": "hybrid_shard auto_wrap"}, "hybrid_shard"),
        (TRAINER | {"fsdp": "shard_grad_op auto_wrap"}, "shard_grad_op"),
        (TRAINER | {"fsdp": "full_shard"}, "no auto_wrap"),
        (TRAINER | {"fsdp": True, "fsdp_config": {"reshard_after_forward": False}}, "reshard_after_forward"),
        (TRAINER | {"fsdp": True, "fsdp_config": {"limit_all_gathers": False}}, "limit_all_gathers"),
        (TRAINER | {"optim_args": "momentum=0.9"}, "optim_args"),
        (LAUNCH | {"distributed_type": "FSDP"}, "auto_wrap_policy"),
        (AXOLOTL | {"chunked_cross_entropy": True, "chunked_cross_entropy_num_chunks": 2}, "num_chunks"),
        (zero(1, overlap_comm=True), "overlap_comm"),
        (zero(3, memory_efficient_linear=False), "memory_efficient_linear"),
        (zero(2) | {"optimizer": {"type": "Adam", "params": {"torch_adam": True}}}, "torch_adam"),
        (TRAINER | {"gradient_checkpointing_kwargs": {"offload": True}}, "gradient_checkpointing_kwargs.offload"),
        (TRAINER | {"model_init_kwargs": {"device_map": "auto"}}, "device_map"),
        (TRAINER | {"micro_batches": 64}, "micro_batches"),
        (TRAINER | {"teacher_model": {"model_name_or_path": "a/b"}}, "teacher_model"),
        (TRAINER | {"extras": {"freeze_layers": 4}}, "extras"),
        (AXOLOTL | {"training_args": {"micro_batch_size": 64}}, "training_args"),
        (TRL | {"padding_free": True}, "padding_free"),
        (AXOLOTL | {"rl": "dpo"}, "rl: dpo"),
        (AXOLOTL | {"optimizer": "adamw_torch_4bit"}, "adamw_torch_4bit"),
        (AXOLOTL | {"adapter": "lora", "lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (AXOLOTL | {"adapter": "lora", "lora_target_modules": r"layers\.[0-3]\..*"}, "lora_target_modules"),
        (AXOLOTL | {"context_parallel_size": 2}, "context_parallel_size"),
        (AXOLOTL | {"plugins": ["somewhere.NewPlugin"]}, "NewPlugin"),
        (AXOLOTL | {"sample_packing": True}, "sample_packing"),
        (FACTORY | {"use_galore": True}, "use_galore"),
        (FACTORY | {"finetuning_type": "freeze"}, "finetuning_type: freeze"),
        (FACTORY | {"quantization_bit": 4, "quantization_method": "hqq"}, "hqq"),
        (FACTORY | {"adapter_name_or_path": "someone/adapter"}, "adapter_name_or_path"),
        (LAUNCH | {"distributed_type": "MEGATRON_LM"}, "MEGATRON_LM"),
        (LAUNCH | {"mixed_precision": "fp8"}, "fp8"),
        (zero(3, zero_hpz_partition_size=8), "zero_hpz_partition_size"),
        (zero(2, reduce_bucket_size=2e9), "reduce_bucket_size"),
        (zero(2) | {"data_types": {"grad_accum_dtype": "fp32"}}, "data_types"),
        (ADAPTER | {"use_dora": True}, "use_dora"),
        (ADAPTER | {"peft_type": "IA3"}, "IA3"),
        (ADAPTER | {"task_type": "SEQ_CLS"}, "SEQ_CLS"),
    ],
)
def test_names_what_is_not_modelled(job_from, config, named):
    (unmodelled,) = job_from(config).unmodelled
    assert named in unmodelled


def test_headroom_covers_a_second_reduce_bucket(job_from):
    config, half = zero(2, overlap_comm=True), TRAINER | {"bf16": True}
    assert "`headroom: 1GiB`" in job_from(config, half).unmodelled[0]
    assert job_from(config, half, headroom="1GiB").unmodelled == ()
    assert "`headroom: 2GiB`" in job_from(config, headroom="1GiB").unmodelled[0]
    assert job_from(config, sharding="zero3").unmodelled == ()


def test_a_setting_that_is_off_is_not_named(job_from):
    config = AXOLOTL | {"rl": None, "torch_compile": False, "context_parallel_size": 1, "unfrozen_parameters": []}
    assert job_from(config, zero(2) | {"hybrid_engine": {"enabled": False}}).unmodelled == ()


def test_defaults_disagreements_and_unknown_keys_are_listed(job_from):
    listed = "\n".join(job_from(TRL | {"greeting": "hello", "bf16": True}, {"fp16": True}).assumptions)
    for words in ("batch_size 8", "seq_len 1024", "greeting", "fp16: true (config1.yaml:2) overrides bf16: true"):
        assert words in listed


def test_a_section_that_its_tool_ignores_is_listed(job_from):
    job = job_from(samples.ACCELERATE.replace("FSDP", "MULTI_GPU"))
    assert job.sharding is None
    assert "fsdp_config (config0.yaml:4) is not used" in job.assumptions[0]


def test_the_jobs_keys_override_its_files(job_from):
    config = TRL | {"optim": "lion_8bit", "use_peft": True, "lora_target_modules": ["k_proj"]}
    job = job_from(config, optimizer="sgd", batch_size=1, lora={"rank": 2})
    assert (job.optimizer, job.batch_size, job.lora) == ("sgd", 1, Lora(rank=2, targets=("k_proj",), dropout=0.05))
    assert job.unmodelled == ()
    assert not [line for line in job.assumptions if "batch_size" in line or "rank" in line]


def test_overriding_the_sharding_or_the_task_leaves_no_conflict(job_from):
    assert job_from(samples.ACCELERATE, sharding="zero2").offload == ("optimizer",)
    job = job_from(samples.ACCELERATE, samples.TRAINER, task="infer")
    assert (job.offload, job.optimizer, job.precision) == ((), None, "fp16")


def test_paths_are_found_from_the_folder_that_the_tool_starts_in(write, tmp_path):
    write("ds/z3.json", zero(3))
    write("saved/adapter_config.json", ADAPTER | {"r": 64})
    config = FACTORY | {"model_name_or_path": "llama", "deepspeed": "ds/z3.json", "adapter_name_or_path": "saved"}
    job = load_job(write("recipes/sft/a.yaml", config))
    assert (job.model, job.sharding, job.lora.rank) == (str(tmp_path / "llama"), "zero3", 64)
    assert load_job(write("b.yaml", {"base_model": "someone/model-7b"})).model == "someone/model-7b"


def test_a_missing_deepspeed_file_can_be_supplied(job_from):
    config = TRAINER | {"deepspeed": "elsewhere/ds.json"}
    assert job_from(config, zero(3)).sharding == "zero3"
    assert job_from(config, sharding="zero1").sharding == "zero1"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("base_model: a/b\nmicro_batch_size: four\n", "a.yaml:2: micro_batch_size: expected a whole number"),
        ("base_model: a/b\n\ndeepspeed: gone.json\n", "a.yaml:3: deepspeed: names a file that is not there"),
        ("base_model: a/b\ndeepspeed:\n  zero_optimization:\n    stage: 4\n", "a.yaml:4: deepspeed.zero_optimization"),
        ("model_name_or_path: a/b\nbf16: true\nfp16: true\n", "a.yaml:3: fp16: cannot be true together"),
        ("model_name_or_path: os:abort\n", "a.yaml:1: model_name_or_path: is neither"),
        ("model_name_or_path: a/b\nload_in_4bit: true\n", "a.yaml:2: quantization: quantized weights cannot"),
        ("num_processes: 3\nnum_machines: 2\n", "a.yaml:1: num_processes"),
        ("model: a/b\nlearning_rate: 0.1\n", "a.yaml:2: learning_rate: unknown key"),
    ],
)
def test_an_error_names_the_file_and_line(write, text, message):
    with pytest.raises(InputError) as error:
        load_job(write("a.yaml", text))
    assert message in str(error.value)


@pytest.mark.parametrize("config", ["", "- a\n", "colour: red\n"])
def test_a_file_of_no_known_tool_is_refused(job_from, config):
    with pytest.raises(InputError, match=r"config0\.yaml: is not a config of"):
        job_from(config)
