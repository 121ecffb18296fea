"""A training script's whole argument file: the Trainer's own, with the model and data that TRL or a script adds."""

from __future__ import annotations

import glob
import os
import re

from gpuprobe.job import values
from gpuprobe.job.allocator import VARIABLES
from gpuprobe.job.environment import interpreter_of
from gpuprobe.job.foreign import accelerate, common, peft, trainer
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section, names_within
from gpuprobe.job.foreign.unread_keys import account_for, may_change_memory
from gpuprobe.versions import installed_versions, is_before

_TRL_MARKS = {
    "use_peft", "packing", "dataset_text_field", "dataset_num_proc", "dataset_train_split", "completion_only_loss",
    "assistant_only_loss", "padding_free", "use_bnb_nested_quant", "chat_template_path", "model_init_kwargs",
    "reward_funcs", "dataset_config", "accelerate_config",
}  # fmt: skip
MARKS = _TRL_MARKS | {
    "model_name_or_path", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    "output_dir", "num_train_epochs", "learning_rate", "optim", "bf16", "fp16", "deepspeed", "fsdp", "max_seq_length",
    "max_length",
}  # fmt: skip

LENGTHS = ("max_length", "max_seq_length", "block_size", "model_max_length", "max_seq_len")
ADAPTER_SWITCHES = ("use_peft", "use_lora", "lora_enable")
_DOUBLE_QUANTIZATION = ("use_bnb_nested_quant", "bnb_4bit_use_double_quant", "double_quant")
_HARMLESS = r"lora_(?:r|rank|dropout|target_modules|task_type)|model_revision|config_name"

# The arguments that `trl` hands to torchrun, and those that it hands to either launcher.
TORCHRUN_OPTIONS = r"nproc_per_node|nnodes|node_rank|master_(?:addr|port)|rdzv_\w+|standalone|max_restarts"
LAUNCHER_OPTIONS = (
    rf"{TORCHRUN_OPTIONS}|num_(?:processes|machines)|machine_rank|main_process_\w+|mixed_precision|config_file|gpu_ids"
    r"|accelerate_config|multi_gpu|use_(?:deepspeed|fsdp)|zero3?_\w+|deepspeed_\w+|offload_\w+_device|dynamo_\w+"
    r"|fsdp_(?!config)\w+"
)

# Scripts gather their arguments in groups, named as these are or holding one of these keys.
_GROUP = (
    r"(?:hf_|sft_)?(?:train|trainer|training|sft|dpo|grpo|model|script|optimizer|quantization|bnb)"
    r"(?:_(?:args|arguments|config|params|settings))?"
)
_IN_GROUPS = {
    *MARKS, *LENGTHS, *ADAPTER_SWITCHES, "gradient_checkpointing", "attn_implementation", "torch_dtype", "load_in_4bit",
    "load_in_8bit",
} - {"learning_rate", "num_train_epochs", "output_dir"}  # fmt: skip
# Mappings that are one setting's value.
_NOT_GROUPS = r"\w+_kwargs|generat\w+|env|accelerator_config|deepspeed"
_ADAPTER_GROUPS = ("peft_config", "lora_config", "peft", "lora")

# Method -> the keys that only its trainer has. Any of the preference trainers may have `beta`.
_METHODS = {
    "grpo": ("num_generations", "reward_funcs", "reward_model_name_or_path", "max_completion_length"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "dpo": ("beta", "precompute_ref_log_probs"),
}
_OTHER_METHODS = {*_METHODS, "orpo", "cpo", "ppo", "rloo", "gkd", "reward"}
_ON_PAIRS = ("dpo", "kto", "orpo", "cpo")
_SFT_LOSSES = ("nll", "dft", "chunked_nll")

# The first releases with each default: trl/trainer/sft_config.py and sft_trainer.py at
# https://github.com/huggingface/trl/tree/v0.19.0, v0.22.0, v1.7.0 and v1.15.0.
_BF16_SINCE = (0, 19)
_CHECKPOINTING_SINCE = (0, 22)
_CHUNKED_BY_DEFAULT_SINCE = (1, 7)
_ALWAYS_CHUNKED_SINCE = (1, 15)


def is_group(name: str, value: object) -> bool:
    """Whether a value is a mapping of further arguments, as under `training_args`."""
    if not isinstance(value, dict) or re.fullmatch(_NOT_GROUPS, name[:100]):
        return False
    if re.fullmatch(_GROUP, name[:100]):
        return True
    # Settings under `teacher_model` or `eval_batching` are not the trained model's.
    return not may_change_memory(name) and not _IN_GROUPS.isdisjoint(names_within(value))


def read(section: Section, facts: Facts) -> None:
    section.flatten(is_group)
    common.read_model(section, facts, "model_name_or_path", "model_name", "model_id", "model")
    trainer.read_arguments(section, facts)
    facts.copy("seq_len", section, *LENGTHS)
    for loading in (section, section.child("model_init_kwargs")):
        common.read_weights_type(loading, facts, "dtype", "torch_dtype")
        common.read_attention(loading, facts, "attn_implementation")
        if loading is not section:
            account_for(loading, facts)
    _read_adapters(section, facts)
    _read_quantization(section, facts)
    _read_method(section, facts)
    _read_variables(section, facts)
    _read_launch(section, facts)
    if section.flag("padding_free") and facts.value("attention") != "flash" and facts.value("batch_size") > 1:
        what = "a batch joined into one long row without flash attention"
        facts.cannot_model(section, "padding_free", what, adds=True)
    if _is_trl(section, facts):
        facts.tool = "trl"
        _apply_trl_defaults(section, facts)
    account_for(section, facts, _HARMLESS)


def _is_trl(section: Section, facts: Facts) -> bool:
    names = section.names()
    if (
        facts.tool == "trl"
        or names & _TRL_MARKS
        or "trl" in facts.job.versions
        or section.word("loss_type") == "chunked_nll"
    ):
        return True
    # The example scripts of transformers also take `dataset_name`, but train only with `do_train`.
    return "dataset_name" in names and "do_train" not in names and facts.value("seq_len") is None


def _read_adapters(section: Section, facts: Facts) -> None:
    switch = section.switch(*ADAPTER_SWITCHES)
    rank = section.agreed(values.whole(0, 2**16), "lora_r", "lora_rank")
    group = next((name for name in _ADAPTER_GROUPS if isinstance(section.raw(name), dict)), None)
    section.asked -= {name for name in _ADAPTER_GROUPS if name != group}
    if group and section.flag(switch) is not False and section.is_on(group):
        peft.read(section.child(group, prefix="lora_"), facts, dropout="dropout")
    elif section.flag(switch):
        facts.put("adapters", True, section, switch)
        peft.read_lora(section, facts, "TRL", (rank, 16), ("lora_dropout", 0.05), "lora_target_modules")
        peft.read_task_type(section, facts, "lora_task_type")
    elif section.flag(switch) is None and section.is_on(rank):
        facts.note(f"{section.label(rank)} is not used, since `use_peft` is not set", unless="lora")


def _read_quantization(section: Section, facts: Facts) -> None:
    double = section.flag(section.switch(*_DOUBLE_QUANTIZATION))
    if section.flag("load_in_8bit") and section.flag("load_in_4bit") and not facts.settled("quantization"):
        raise section.error("load_in_8bit", "cannot be true together with load_in_4bit")
    if section.flag("load_in_8bit"):
        facts.put("quantization", "int8", section, "load_in_8bit")
    if section.flag("load_in_4bit"):
        facts.put("quantization", "nf4-dq" if double else "nf4", section, "load_in_4bit")


def _read_method(section: Section, facts: Facts) -> None:
    """TRL's command picks the trainer, so a file shows which one only by its keys, or by its names."""
    if facts.tool == "trl":
        if facts.method != "sft":
            facts.unmodelled[f"{facts.method.upper()} training"] = facts.method in _ON_PAIRS
        section.skip("loss_type")
        return
    by_keys = next((method for method, keys in _METHODS.items() if section.names() & set(keys)), None)
    if str(section.raw("loss_type")).lower() not in ("none", *_SFT_LOSSES):
        by_keys = by_keys or "dpo"
        what = "a loss of preference or reinforcement training"
        facts.cannot_model(section, "loss_type", what, adds=by_keys in _ON_PAIRS)
    facts.method = by_keys or "sft"
    for name in (os.path.basename(section.document.file), os.path.basename(str(section.raw("output_dir")))):
        words = set(re.findall(r"[a-z]+", name.lower()))
        if "sft" not in words and (others := words & _OTHER_METHODS):
            facts.method = method = facts.method if facts.method in others else min(others)
            facts.unmodelled[f"{method.upper()} training, to judge by the name {name[:60]}"] = method in _ON_PAIRS
            break


def _read_variables(section: Section, facts: Facts) -> None:
    variables = section.raw("env")
    for name in VARIABLES:
        if isinstance(variables, dict) and name in variables:
            facts.variables[name] = (str(variables[name]), f"{name} in {section.label('env')}")


def shipped_accelerate_config(name: str, python: str) -> str | None:
    """The file that TRL installs under a name such as `zero2`."""
    prefix = glob.escape(os.path.dirname(os.path.dirname(python)))
    return min(
        glob.glob(f"{prefix}/lib/python3*/*-packages/trl/accelerate_configs/{glob.escape(name)}.yaml"), default=None
    )


def _read_launch(section: Section, facts: Facts) -> None:
    """The launcher's arguments, which `trl` also takes from the file."""
    key = section.first("accelerate_config", "config_file")
    if name := section.get(key, values.text):
        python = interpreter_of(facts.job)
        files = [*section.candidates(key), python and shipped_accelerate_config(name, python)]
        if file := next(filter(os.path.isfile, filter(None, files)), None):
            accelerate.read(Section(section.opener(file), opener=section.opener), facts)
        else:
            facts.cannot_model(section, key, "a config of Accelerate that is not here", unless="sharding")
    facts.copy("nodes", section, "num_machines", "nnodes")
    if processes := section.get("num_processes", values.whole(1, 1024)):
        facts.put("gpus", max(1, processes // (facts.value("nodes") or 1)), section, "num_processes")
    if section.word("nproc_per_node") != "gpu":
        facts.copy("gpus", section, "nproc_per_node")


def _apply_trl_defaults(section: Section, facts: Facts) -> None:
    release = _release(section, facts)
    facts.default("weights", "fp32", section, "weights loaded in fp32, TRL's default where `dtype` is not set")
    if "max_length" not in section.names():
        facts.default("seq_len", 1024, section, "seq_len 1024, TRL's default")
    loss = section.word("loss_type") if facts.method == "sft" else None
    if loss == "chunked_nll":
        facts.put("loss", "fused", section, "loss_type")
    # Releases that knew this name kept the Trainer's defaults.
    if "max_seq_length" in section.names() and "max_length" not in section.names():
        return
    if not is_before(release, _CHECKPOINTING_SINCE):
        facts.default("gradient_checkpointing", True, section, "gradient checkpointing, TRL's default")
    if section.flag("bf16") is None and not is_before(release, _BF16_SINCE):
        facts.default("autocast", "bf16", section, "bf16 autocast, TRL's default")
    since = _CHUNKED_BY_DEFAULT_SINCE if loss is None and facts.method == "sft" else _ALWAYS_CHUNKED_SINCE
    if not is_before(release, since):
        older = "" if release else "; for an older one, give `versions: {trl: ...}`"
        facts.default("loss", "fused", section, f"loss fused: TRL from {since[0]}.{since[1]} holds no logits{older}")


def _release(section: Section, facts: Facts) -> str | None:
    """TRL's version, as the job gives it or as its interpreter has it."""
    if "trl" in facts.job.versions:
        return facts.job.versions["trl"]
    python = interpreter_of(facts.job)
    release = installed_versions(python, ["trl"]).get("trl") if python else None
    if release:
        facts.default("versions", {"trl": release}, section)
        facts.note(f"TRL {release}, as installed beside {python}")
    return release
