"""LLaMA-Factory's YAML."""

from __future__ import annotations

from collections.abc import Mapping

from gpuprobe.job import values
from gpuprobe.job.allocator import CUDA_VARIABLE, EXPANDABLE
from gpuprobe.job.foreign import common, peft, trainer
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for
from gpuprobe.job.spec import ENGINES

MARKS = {
    "finetuning_type", "cutoff_len", "lora_target", "quantization_bit", "infer_backend", "export_dir", "stage",
    "template",
}  # fmt: skip

_TOOL = "LLaMA-Factory"
_ATTENTION = {"disabled": "eager", "false": "eager", "sdpa": "sdpa", "fa2": "flash", "fa3": "flash", "true": "flash"}
# Among them, options that take effect only through `stage`, `finetuning_type` or a `use_` switch.
_HARMLESS = (
    r"lora_(?:rank|dropout|target)|adapter_name_or_path|model_revision|use_kv_cache|\w+_enforce_eager"
    r"|(?:pref|ppo|galore|apollo|badam|oft|freeze_trainable)_\w+"
)


def read(section: Section, facts: Facts) -> None:
    common.read_model(section, facts, "model_name_or_path")
    _read_quantization(section, facts)
    facts.copy("attention", section, "flash_attn", parse=values.choice(("eager", "sdpa", "flash"), _ATTENTION))
    facts.copy("seq_len", section, "cutoff_len")
    if section.names() & {"infer_backend", "export_dir"} and not section.flag("do_train"):
        _read_inference(section, facts)
    else:
        _read_training(section, facts)
    account_for(section, facts, _HARMLESS)


def is_enabled(environ: Mapping[str, str], name: str, default: str = "0") -> bool:
    """A variable as LLaMA-Factory reads it."""
    return environ.get(name, default).lower() in ("true", "y", "1")


def variables(environ: Mapping[str, str], *, distributed: bool) -> dict[str, str]:
    """What `llamafactory-cli train` sets when it starts torchrun, whatever the variable held before.

    https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/launcher.py#L82
    """
    launches = distributed or is_enabled(environ, "FORCE_TORCHRUN")
    return {CUDA_VARIABLE: EXPANDABLE} if launches and is_enabled(environ, "OPTIM_TORCH", "1") else {}


def _read_training(section: Section, facts: Facts) -> None:
    facts.tool = "llama-factory"
    trainer.read_arguments(section, facts, evaluates=section.is_on("val_size"))
    facts.default("seq_len", 2048, section, f"seq_len 2048, {_TOOL}'s default")
    if section.word("stage") not in (None, "pt", "sft"):
        facts.cannot_model(section, "stage", "preference or reward training, with its reference model or pairs",
                           adds=section.word("stage") in ("dpo", "kto"))  # fmt: skip
    # It is on whatever the Trainer's own setting says.
    if section.flag("disable_gradient_checkpointing"):
        facts.default("gradient_checkpointing", False, section)
    elif not section.flag("gradient_checkpointing"):
        facts.found.pop("gradient_checkpointing", None)
        facts.default("gradient_checkpointing", True, section, f"gradient checkpointing, {_TOOL}'s default")
    method = section.word("finetuning_type")
    if method in (None, "lora", "oft"):
        facts.default("adapters", True, section, "" if method else f"LoRA, {_TOOL}'s default")
        peft.read_lora(section, facts, _TOOL, ("lora_rank", 8), ("lora_dropout", 0.0), "lora_target")
        facts.default("lora_targets", ("all-linear",), section, f"LoRA on every linear layer, {_TOOL}'s default")
    if method != "full" and not section.flag("create_new_adapter"):
        peft.read_existing(section, facts, "adapter_name_or_path")
    if method not in (None, "lora", "full"):
        facts.cannot_model(section, "finetuning_type", "this way of tuning")
    # It loads the checkpoint's type, and casts what it trains to fp32 unless `pure_bf16` is set.
    # https://github.com/hiyouga/LLaMA-Factory/blob/v0.9.5/src/llamafactory/model/adapter.py
    if section.flag("pure_bf16"):
        facts.put("weights", "bf16", section, "pure_bf16")
    elif facts.value("adapters"):
        facts.default("weights", "checkpoint", section)
    facts.note(f"{_TOOL} trains on every GPU it sees; give `gpus` for more than one", unless="gpus")


def _read_inference(section: Section, facts: Facts) -> None:
    facts.put("task", "infer", section, "infer_backend")
    facts.default("batch_size", 1, section, "batch_size 1: one request at a time")
    common.read_weights_type(section, facts, "infer_dtype")
    section.skip("stage", "finetuning_type")
    backend = section.word("infer_backend")
    if backend in ENGINES:
        # Each engine's keys start with its name, and have the same defaults.
        facts.put("framework", backend, section, "infer_backend")
        facts.copy("seq_len", section, f"{backend}_maxlen")
        facts.default("seq_len", 4096, section, f"seq_len 4096, {_TOOL}'s default for {backend}")
        facts.copy("memory_fraction", section, f"{backend}_gpu_util", f"{backend}_mem_fraction")
        facts.default("memory_fraction", 0.7, section, f"memory_fraction 0.7, {_TOOL}'s default for {backend}")
    elif backend not in (None, "huggingface"):
        facts.cannot_model(section, "infer_backend", "this engine")


def _read_quantization(section: Section, facts: Facts) -> None:
    bits = section.get("quantization_bit", values.whole(0, 16))
    method, double = section.word("quantization_method"), section.flag("double_quantization")
    if not bits:
        return
    if bits not in (4, 8) or method not in (None, "bnb", "bitsandbytes"):
        key = "quantization_method" if bits in (4, 8) else "quantization_bit"
        facts.cannot_model(section, key, "this kind of quantization", unless="quantization")
    kind = "int8" if bits > 4 else "nf4" if double is False else "nf4-dq"
    facts.put("quantization", kind, section, "quantization_bit")
