"""Job keys as each tool spells them: what to write in its files to get a job's value of a key.

A spelling may be incomplete for an unusual file. `edits.py` reads the result back, and drops one that does not hold.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gpuprobe.job.allocator import CUDA_VARIABLE, EXPANDABLE
from gpuprobe.job.foreign import trl
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.spec import Job

Keys = dict[str, Any]


class Edit(NamedTuple):
    section: Section
    key: str
    # None removes the key.
    value: Any


_TRAINER_NAMES = {
    "model": "model_name_or_path",
    "batch_size": "per_device_train_batch_size",
    "eval_batch_size": "per_device_eval_batch_size",
    "gradient_accumulation": "gradient_accumulation_steps",
    "seq_len": "max_length",
}
# Tool -> job key -> the tool's key that takes the same value.
NAMES: dict[str | None, dict[str, str]] = {
    None: _TRAINER_NAMES,
    "trl": _TRAINER_NAMES,
    "llama-factory": _TRAINER_NAMES | {"seq_len": "cutoff_len"},
    "llama-factory-v1": {"model": "model", "batch_size": "micro_batch_size", "seq_len": "cutoff_len"},
    "axolotl": {
        "model": "base_model",
        "model_args": "overrides_of_model_config",
        "batch_size": "micro_batch_size",
        "eval_batch_size": "eval_batch_size",
        "gradient_accumulation": "gradient_accumulation_steps",
        "seq_len": "sequence_len",
    },
}
_OPTIMIZERS = {"adamw": "adamw_torch", "adamw-8bit": "adamw_bnb_8bit", "paged-adamw": "paged_adamw_32bit"}
_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}
_LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"


def edits_for(key: str, job: Job, facts: Facts) -> Iterator[Edit]:
    """The edits that give the files behind `facts` the job's value of `key`."""
    if key in NAMES[facts.tool]:
        yield from _same_value(key, job, facts)
    elif key in ("gpus", "nodes"):
        yield from _processes(job, facts)
    elif key in ("sharding", "offload"):
        yield from _sharding(job, facts)
    elif facts.trainer and facts.tool != "llama-factory-v1":
        spell = {"axolotl": _for_axolotl, "llama-factory": _for_llama_factory}.get(facts.tool or "", _for_trainer)
        yield from _in(facts.trainer, spell(key, job, facts, facts.trainer))


def _in(section: Section, keys: Keys) -> Iterator[Edit]:
    """Leaves out a switch that would be turned off where it is not on, other than one that is on by default."""
    for key, value in keys.items():
        is_default = value is None or (value is False and key.startswith(("load_in", "fp16", "pure_", "use_")))
        if section.raw(key) != value and not (is_default and section.raw(key) is None):
            yield Edit(section, key, value)


def _same_value(key: str, job: Job, facts: Facts) -> Iterator[Edit]:
    value, sources = getattr(job, key), facts.sources.get(key, [])
    yield from (Edit(section, name, value) for section, name in sources)
    if facts.trainer and not any(section is facts.trainer for section, _ in sources):
        yield Edit(facts.trainer, NAMES[facts.tool][key], value)
    if key in ("batch_size", "gradient_accumulation"):
        yield from _global_batch(job, facts)


def _global_batch(job: Job, facts: Facts) -> Iterator[Edit]:
    samples = (job.batch_size or 1) * (job.gradient_accumulation or 1)
    for section, name in facts.sources.get("global_batch", ()):
        yield from _in(section, {name: samples * job.world_size})
        if not facts.trainer:
            yield from _in(section, {"train_micro_batch_size_per_gpu": job.batch_size})
    if facts.tool == "axolotl" and facts.trainer and facts.trainer.raw("batch_size") is not None:
        # axolotl refuses `batch_size` beside the accumulation.
        yield from _in(facts.trainer, {"batch_size": None, "gradient_accumulation_steps": job.gradient_accumulation})


def _processes(job: Job, facts: Facts) -> Iterator[Edit]:
    if launcher := facts.launcher:
        yield from _in(launcher, {"num_processes": job.world_size})
        if (job.nodes or 1) != (facts.value("nodes") or 1):
            yield Edit(launcher, "num_machines", job.nodes or 1)
        if job.world_size > 1 and launcher.word("distributed_type") in ("no", "false"):
            yield Edit(launcher, "distributed_type", "MULTI_GPU")
        if launcher.word("gpu_ids") not in (None, "all"):
            yield Edit(launcher, "gpu_ids", "all")
        yield from _global_batch(job, facts)


def _sharding(job: Job, facts: Facts) -> Iterator[Edit]:
    stage = int(job.sharding[-1]) if job.sharding and job.sharding.startswith("zero") else None
    parts = [name for name, part in (("optimizer", "optimizer"), ("param", "parameters")) if part in job.offload]
    zero: Keys = {"stage": stage} | {f"offload_{part}": {"device": "cpu"} for part in parts}
    if stage and facts.deepspeed and isinstance(facts.deepspeed.raw("zero_optimization"), dict):
        yield from _in(
            facts.deepspeed.child("zero_optimization"), {"offload_optimizer": None, "offload_param": None} | zero
        )
    elif stage and facts.launcher and facts.launcher.word("distributed_type") == "deepspeed":
        devices = {f"offload_{part}_device": "cpu" if part in parts else "none" for part in ("optimizer", "param")}
        yield from _in(facts.launcher.child("deepspeed_config"), {"zero_stage": stage, **devices})
    elif facts.trainer and "sharding" not in facts.found and not facts.deepspeed:
        yield from _in(facts.trainer, _new_sharding(job, facts, zero))


def _new_sharding(job: Job, facts: Facts, zero: Keys) -> Keys:
    if zero["stage"]:
        automatic = dict.fromkeys(("train_micro_batch_size_per_gpu", "gradient_accumulation_steps"), "auto")
        halves = {half: {"enabled": "auto"} for half in ("bf16", "fp16")}
        return {"deepspeed": {"zero_optimization": zero, **halves, **automatic}}
    if job.sharding == "fsdp" and facts.tool == "axolotl":
        wrapping = {"auto_wrap_policy": "TRANSFORMER_BASED_WRAP", "reshard_after_forward": True}
        return {"fsdp_version": 2, "fsdp_config": {**wrapping, "offload_params": bool(job.offload)}}
    return {"fsdp": "full_shard auto_wrap" + " offload" * bool(job.offload)} if job.sharding == "fsdp" else {}


def _precision(job: Job) -> tuple[str, str]:
    """The types of the weights and of the arithmetic."""
    scheme, _, half = (job.precision or "fp32").rpartition("-")
    return "fp32" if scheme == "amp" or (not scheme and not job.lora) else half, half


def _optimizer(job: Job) -> str | None:
    return _OPTIMIZERS.get(job.optimizer or "", job.optimizer)


def _attention(job: Job) -> str | None:
    return "flash_attention_2" if job.attention == "flash" else job.attention


def _targets(job: Job) -> list[str] | None:
    return list(job.lora.targets) if job.lora and job.lora.targets else None


def _bits(job: Job) -> Keys:
    return {"load_in_4bit": job.quantization in ("nf4", "nf4-dq"), "load_in_8bit": job.quantization == "int8"}


def _for_any_trainer(key: str, job: Job) -> Keys:
    """The fields of TrainingArguments."""
    if key == "precision":
        return {half: half == _precision(job)[1] for half in ("bf16", "fp16")}
    if key == "gradient_checkpointing":
        return {key: bool(job.gradient_checkpointing)}
    return {"optim": _optimizer(job)} if key == "optimizer" else {}


def _for_trainer(key: str, job: Job, facts: Facts, section: Section) -> Keys:
    if key == "loss":
        return {section.first("use_liger_kernel", "use_liger"): job.loss == "fused"}
    more = _for_trl(key, job, section)
    # A script of the user's takes only the arguments that it declares, so none is added that its file does not show.
    if facts.tool is None and more and section.raw(next(iter(more))) is None:
        more = {}
    return _for_any_trainer(key, job) | more


def _for_trl(key: str, job: Job, section: Section) -> Keys:
    if key == "precision":
        return {section.first("dtype", "torch_dtype"): _TYPES[_precision(job)[0]]}
    if key == "attention":
        return {"attn_implementation": _attention(job)}
    if key == "allocator" and job.allocator == "expandable":
        variables = section.raw("env")
        return {"env": (variables if isinstance(variables, dict) else {}) | {CUDA_VARIABLE: EXPANDABLE}}
    if key == "quantization":
        return _bits(job) | {"use_bnb_nested_quant": job.quantization == "nf4-dq"}
    if key != "lora":
        return {}
    switch = {section.first(*trl.ADAPTER_SWITCHES): job.lora is not None}
    if job.lora is None:
        return switch
    rank = section.first("lora_r", "lora_rank")
    return switch | {rank: job.lora.rank, "lora_dropout": job.lora.dropout or 0.0, "lora_target_modules": _targets(job)}


def _for_llama_factory(key: str, job: Job, facts: Facts, section: Section) -> Keys:
    if key == "precision":
        pure = job.precision == "pure-bf16" and not job.lora
        return _for_any_trainer(key, job) | {"pure_bf16": pure}
    if key == "lora" and job.lora:
        targets = ",".join(_targets(job) or ("q_proj", "v_proj")).replace("all-linear", "all")
        sizes = {"lora_rank": job.lora.rank, "lora_dropout": job.lora.dropout, "lora_target": targets}
        return {"finetuning_type": "lora", **sizes}
    bits = {"int8": 8, "nf4": 4, "nf4-dq": 4}.get(job.quantization or "")
    spellings: dict[str, Keys] = {
        "lora": {"finetuning_type": "full"},
        "gradient_checkpointing": {"disable_gradient_checkpointing": not job.gradient_checkpointing},
        "attention": {"flash_attn": {"eager": "disabled", "flash": "fa2"}.get(job.attention or "", job.attention)},
        "loss": {"enable_liger_kernel": job.loss == "fused"},
        "quantization": {"quantization_bit": bits, "double_quantization": False if job.quantization == "nf4" else None},
    }
    return spellings.get(key) or _for_any_trainer(key, job)


def _for_axolotl(key: str, job: Job, facts: Facts, section: Section) -> Keys:
    adapter = job.lora and ("qlora" if _bits(job)["load_in_4bit"] else "lora")
    if key == "lora" and job.lora:
        every = "all-linear" in (job.lora.targets or ())
        targets = {"lora_target_linear": every or None, "lora_target_modules": None if every else _targets(job)}
        # It has no default for alpha.
        alpha = {"lora_alpha": section.raw("lora_alpha") or 2 * job.lora.rank}
        return {
            "adapter": adapter,
            "lora_r": job.lora.rank,
            **alpha,
            "lora_dropout": job.lora.dropout or 0.0,
            **targets,
        }
    if key == "loss" and job.loss == "fused":
        plugins = section.raw("plugins")
        others = [name for name in plugins if name != _LIGER_PLUGIN] if isinstance(plugins, list) else []
        switches = {"liger_cross_entropy": None, "chunked_cross_entropy": None}
        return {"plugins": [*others, _LIGER_PLUGIN], "liger_fused_linear_cross_entropy": True, **switches}
    flags = ("eager_attention", "sdp_attention", "xformers_attention", "flash_attention")
    spellings: dict[str, Keys] = {
        "lora": {"adapter": None},
        "loss": {"chunked_cross_entropy": job.loss == "chunked"},
        "optimizer": {"optimizer": _optimizer(job)},
        "attention": {"attn_implementation": _attention(job), **dict.fromkeys(flags)},
        "quantization": {"adapter": adapter, **_bits(job)},
    }
    return spellings.get(key) or _for_any_trainer(key, job)
