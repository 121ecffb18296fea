"""Arguments of Hugging Face's Trainer, which TRL and LLaMA-Factory extend."""

from __future__ import annotations

from gpuprobe.job.foreign import accelerate, common, deepspeed, fsdp
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section, is_off
from gpuprobe.job.foreign.unread_keys import account_for

DEFAULT_BATCH = 8


def read_arguments(section: Section, facts: Facts, *, evaluates: bool = False) -> None:
    """The fields of TrainingArguments."""
    facts.trainer = section
    _read_batches(section, facts, evaluates)
    facts.copy("gradient_accumulation", section, "gradient_accumulation_steps")
    for half in ("bf16", "fp16"):
        if section.flag(half):
            facts.put("autocast", half, section, half)
    if section.flag("bf16") and section.flag("fp16"):
        raise section.error("fp16", "cannot be true together with bf16")
    common.read_optimizer(section, facts, "optim")
    if section.flag("adafactor"):
        facts.put("optimizer", "adafactor", section, "adafactor")
    common.read_checkpointing(section, facts)
    if section.flag(liger := section.switch("use_liger_kernel", "use_liger", "enable_liger_kernel")):
        _read_liger(section, facts, liger)
    deepspeed.read_linked(section, facts, "deepspeed")
    fsdp.read_from_trainer(section, facts)
    accelerate.read_parallelism(section, facts)


def _read_batches(section: Section, facts: Facts, evaluates: bool) -> None:
    train = ("per_device_train_batch_size", "per_gpu_train_batch_size")
    evaluation = ("per_device_eval_batch_size", "per_gpu_eval_batch_size")
    strategy = section.agreed(_evaluates, "eval_strategy", "evaluation_strategy")
    asked = [section.flag("do_eval"), section.flag("do_predict"), section.is_on(strategy), evaluates]
    section.skip(*train, *evaluation)
    if section.flag("do_train") is False and any(asked) and section.raw(section.first(*train)) is None:
        facts.put("task", "infer", section, "do_train")
        train = evaluation
    facts.copy("batch_size", section, *train)
    facts.default("batch_size", DEFAULT_BATCH, section, f"batch_size {DEFAULT_BATCH}, the Trainer's default")
    # A script may evaluate by itself, so a size that is written counts unless evaluation is turned off.
    if any(asked) or (section.raw(strategy) is None and section.flag("do_eval") is None):
        facts.copy("eval_batch_size", section, *evaluation)
    if any(asked):
        assumption = f"eval_batch_size {DEFAULT_BATCH}, the Trainer's default"
        facts.default("eval_batch_size", DEFAULT_BATCH, section, assumption)


def _evaluates(strategy: object) -> bool:
    return not is_off(strategy)


def _read_liger(section: Section, facts: Facts, key: str) -> None:
    config = section.child("liger_kernel_config")
    if config.flag("fused_linear_cross_entropy") is False:
        facts.cannot_model(config, "fused_linear_cross_entropy", "Liger's kernels without its fused loss")
    else:
        common.use_liger(section, facts, key)
    account_for(config, facts, r"rope|rms_norm|layer_norm|swiglu|geglu|cross_entropy")
