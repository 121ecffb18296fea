"""A training script's whole argument file: the Trainer's own, with the model and data that TRL or a script adds."""

from __future__ import annotations

import os
import re

from gpuprobe.job.foreign import common, peft, trainer
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for

_TRL_MARKS = {
    "use_peft", "packing", "dataset_text_field", "dataset_num_proc", "dataset_train_split", "completion_only_loss",
    "assistant_only_loss", "padding_free", "use_bnb_nested_quant", "chat_template_path", "model_init_kwargs",
}  # fmt: skip
MARKS = _TRL_MARKS | {
    "model_name_or_path", "per_device_train_batch_size", "per_device_eval_batch_size", "gradient_accumulation_steps",
    "output_dir", "num_train_epochs", "learning_rate", "optim", "bf16", "fp16", "deepspeed", "fsdp", "max_seq_length",
    "max_length",
}  # fmt: skip

_LENGTHS = ("max_length", "max_seq_length", "block_size", "model_max_length", "max_seq_len")
_DOUBLE_QUANTIZATION = ("use_bnb_nested_quant", "bnb_4bit_use_double_quant", "double_quant")
_OTHER_TRAINERS = {"dpo", "grpo", "kto", "orpo", "cpo", "ppo", "rloo", "gkd", "reward"}


def read(section: Section, facts: Facts) -> None:
    common.read_model(section, facts, "model_name_or_path", "model_name", "model_id", "model")
    trainer.read_arguments(section, facts)
    facts.copy("seq_len", section, *_LENGTHS)
    for loading in (section, section.child("model_init_kwargs")):
        common.read_weights_type(loading, facts, "dtype", "torch_dtype")
        common.read_attention(loading, facts, "attn_implementation")
        if loading is not section:
            account_for(loading, facts)
    _read_adapters(section, facts)
    _read_objective(section, facts)
    if re.search(r"expandable_segments\s*:\s*True", str(section.raw("env"))):
        facts.put("allocator", "expandable", section, "env")
    if section.names() & _TRL_MARKS:
        _apply_trl_defaults(section, facts)
    account_for(section, facts, r"lora_(?:r|rank|dropout|target_modules|task_type)|model_revision|config_name")


def _read_adapters(section: Section, facts: Facts) -> None:
    switch = section.first("use_peft", "use_lora", "lora_enable")
    rank = section.first("lora_r", "lora_rank")
    if section.flag(switch):
        facts.put("adapters", True, section, switch)
        peft.read_lora(section, facts, "TRL", (rank, 16), ("lora_dropout", 0.05), "lora_target_modules")
        peft.read_task_type(section, facts, "lora_task_type")
    elif section.flag(switch) is None and section.is_on(rank):
        facts.note(f"{section.label(rank)} is not used, since `use_peft` is not set", unless="lora")
    double = section.flag(section.first(*_DOUBLE_QUANTIZATION))
    if section.flag("load_in_8bit"):
        facts.put("quantization", "int8", section, "load_in_8bit")
    if section.flag("load_in_4bit"):
        facts.put("quantization", "nf4-dq" if double else "nf4", section, "load_in_4bit")


def _read_objective(section: Section, facts: Facts) -> None:
    loss = str(section.raw("loss_type")).lower()
    if loss == "chunked_nll":
        facts.put("loss", "fused", section, "loss_type")
    elif loss not in ("none", "nll", "dft"):
        facts.cannot_model(section, "loss_type", "a loss of preference or reinforcement training")
    # TRL's command picks the trainer, so a file that keeps every default shows which one only by its names.
    for name in (os.path.basename(section.document.file), os.path.basename(str(section.raw("output_dir")))):
        words = set(re.findall(r"[a-z]+", name.lower()))
        if "sft" not in words and (others := words & _OTHER_TRAINERS):
            facts.unmodelled.append(f"{min(others).upper()} training, to judge by the name {name[:60]}")
            break


def _apply_trl_defaults(section: Section, facts: Facts) -> None:
    facts.default("weights", "fp32", section, "weights loaded in fp32, TRL's default where `dtype` is not set")
    if "max_length" not in section.names():
        facts.default("seq_len", 1024, section, "seq_len 1024, TRL's default")
    # Releases that knew this name kept the Trainer's defaults.
    if "max_seq_length" in section.names():
        return
    facts.default("gradient_checkpointing", True, section, "gradient checkpointing, TRL's default")
    if section.flag("bf16") is None:
        facts.default("autocast", "bf16", section, "bf16 autocast, TRL's default")
    facts.default("loss", None, section, "full logits; recent TRL releases never hold them, which is `loss: fused`")
