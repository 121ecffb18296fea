"""For each format, files written for these tests and the job file that means the same."""

TRAINER = """\
model_name_or_path: llama
output_dir: out
per_device_train_batch_size: 3
gradient_accumulation_steps: 2
block_size: 384
fp16: true
optim: adafactor
eval_strategy: steps
learning_rate: 3.0e-5
"""

TRL = """\
model_name_or_path: llama
dtype: bfloat16
attn_implementation: flash_attention_2
dataset_name: someone/chat
max_length: 640
per_device_train_batch_size: 2
optim: adamw_8bit
use_peft: true
lora_r: 32
lora_target_modules: [q_proj, k_proj, down_proj]
load_in_4bit: true
use_bnb_nested_quant: true
"""

AXOLOTL = """\
base_model: llama
model_type: LlamaForCausalLM
plugins:
  - axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin
load_in_8bit: false
load_in_4bit: true
adapter: qlora
lora_model_dir:
lora_r: 24
lora_alpha: 48
lora_dropout: 0.1
lora_target_linear: true
datasets:
  - {path: someone/chat, type: alpaca}
sequence_len: 768
sample_packing: true
micro_batch_size: 2
gradient_accumulation_steps: 4
optimizer: paged_adamw_32bit
bf16: auto
gradient_checkpointing: true
flash_attention: true
wandb_project:
deepspeed:
"""

LLAMA_FACTORY = """\
### model
model_name_or_path: llama
flash_attn: fa2
### method
stage: sft
do_train: true
finetuning_type: lora
lora_target: q_proj,v_proj
template: llama3
cutoff_len: 1024
per_device_train_batch_size: 1
gradient_accumulation_steps: 8
bf16: true
ddp_timeout: 180000000
"""

ACCELERATE = """\
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
downcast_bf16: 'no'
fsdp_config:
  fsdp_activation_checkpointing: true
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_offload_params: true
  fsdp_reshard_after_forward: true
  fsdp_version: 2
mixed_precision: bf16
num_machines: 2
num_processes: 8
use_cpu: false
"""

DEEPSPEED = """\
{
  "train_batch_size": 48,
  "gradient_accumulation_steps": 2,
  "fp16": {"enabled": true, "loss_scale": 0},
  "optimizer": {"type": "AdamW", "params": {"lr": 0.0001}},
  "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}, "reduce_bucket_size": 5e8}
}
"""

DEEPSPEED_AUTO = """\
{
  "train_batch_size": "auto",
  "train_micro_batch_size_per_gpu": "auto",
  "gradient_accumulation_steps": "auto",
  "fp16": {"enabled": "auto"},
  "bf16": {"enabled": "auto"},
  "zero_optimization": {"stage": 3, "stage3_prefetch_bucket_size": "auto", "offload_param": {"device": "none"}}
}
"""

PEFT = """\
{
  "base_model_name_or_path": "llama",
  "bias": "none",
  "inference_mode": true,
  "lora_alpha": 8,
  "lora_dropout": 0.05,
  "modules_to_save": null,
  "peft_type": "LORA",
  "r": 4,
  "rank_pattern": {},
  "target_modules": ["o_proj", "up_proj"],
  "task_type": "CAUSAL_LM"
}
"""

_SHAPE = {"batch_size": 2, "seq_len": 256}
_TRAINER_JOB = {"batch_size": 3, "eval_batch_size": 8, "gradient_accumulation": 2, "seq_len": 384}

# Format -> its files, the keys that the job adds, and the keys that the files stand for.
EQUIVALENTS = {
    "trainer": ([TRAINER], {}, _TRAINER_JOB | {"precision": "fp16", "optimizer": "adafactor"}),
    "trl": (
        [TRL],
        {},
        {
            "batch_size": 2,
            "seq_len": 640,
            "precision": "bf16",
            "attention": "flash",
            "optimizer": "adamw-8bit",
            "loss": "fused",
            "quantization": "nf4-dq",
            "gradient_checkpointing": True,
            "lora": {"rank": 32, "targets": ["q_proj", "k_proj", "down_proj"], "dropout": 0.05},
        },
    ),
    "axolotl": (
        [AXOLOTL],
        {},
        {
            "batch_size": 2,
            "gradient_accumulation": 4,
            "seq_len": 768,
            "precision": "bf16",
            "attention": "flash",
            "loss": "fused",
            "allocator": "expandable",
            "optimizer": "paged-adamw",
            "quantization": "nf4-dq",
            "gradient_checkpointing": True,
            "lora": {"rank": 24, "targets": "all-linear", "dropout": 0.1},
        },
    ),
    "llama-factory": (
        [LLAMA_FACTORY],
        {},
        {
            "batch_size": 1,
            "gradient_accumulation": 8,
            "seq_len": 1024,
            "precision": "bf16",
            "attention": "flash",
            "gradient_checkpointing": True,
            "lora": {"rank": 8, "targets": ["q_proj", "v_proj"]},
        },
    ),
    "accelerate": (
        [ACCELERATE],
        {"model": "llama", **_SHAPE},
        {
            "gpus": 4,
            "nodes": 2,
            "sharding": "fsdp",
            "offload": ["optimizer", "parameters"],
            "precision": "bf16",
            "gradient_checkpointing": True,
        },
    ),
    "deepspeed": (
        [DEEPSPEED],
        {"model": "llama", "seq_len": 256, "gpus": 4},
        {"batch_size": 6, "gradient_accumulation": 2, "precision": "fp16", "sharding": "zero2", "offload": "optimizer"},
    ),
    "deepspeed-auto": (
        [DEEPSPEED_AUTO, TRAINER],
        {"gpus": 2},
        _TRAINER_JOB | {"precision": "mixed-fp16", "optimizer": "adafactor", "sharding": "zero3"},
    ),
    "peft": ([PEFT], _SHAPE, {"lora": {"rank": 4, "targets": ["o_proj", "up_proj"], "dropout": 0.05}}),
}
