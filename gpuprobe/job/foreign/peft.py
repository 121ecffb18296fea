"""PEFT's adapter_config.json, and the LoRA settings that other tools pass on to PEFT."""

from __future__ import annotations

import os
import re

from gpuprobe.job import values
from gpuprobe.job.foreign.common import read_model
from gpuprobe.job.foreign.facts import Facts, Rank
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for

MARKS = {"peft_type", "base_model_name_or_path", "target_modules"}

_GENERATING_TASKS = (None, "causal_lm", "seq_2_seq_lm")
_NAME = r"(?:(?:self_attn|self_attention|attention|attn|mlp)\.)?([\w-]+)"
_HARMLESS = (
    "enabled|inference_mode|auto_mapping|megatron_core|qalora_group_size|layers_pattern|loftq_config|runtime_config"
)


def read(section: Section, facts: Facts, dropout: str = "lora_dropout") -> None:
    read_model(section, facts, "base_model_name_or_path", rank=Rank.FALLBACK)
    if section.word("peft_type") not in (None, "lora"):
        facts.cannot_model(section, "peft_type", "this kind of adapter", unless="lora_rank")
    facts.put("adapters", True, section, "peft_type")
    read_lora(section, facts, "PEFT", (section.agreed(str, "r", "rank"), 8), (dropout, 0.0), "target_modules")
    read_task_type(section, facts, "task_type")
    if section.is_on("bias"):
        facts.cannot_model(section, "bias", "biases trained beside LoRA", unless="lora", adds=True)
    account_for(section, facts, _HARMLESS, all_suspect=True)


def read_lora(
    section: Section, facts: Facts, tool: str, rank: tuple[str, int], dropout: tuple[str, float], targets: str
) -> None:
    """`rank` and `dropout` are each the tool's key and its default."""
    facts.copy("lora_rank", section, rank[0], parse=values.whole(1, 2**16))
    facts.default("lora_rank", rank[1], section, f"LoRA rank {rank[1]}, {tool}'s default")
    facts.copy("lora_dropout", section, dropout[0], parse=values.fraction)
    assumption = f"LoRA dropout {dropout[1]}, {tool}'s default" if dropout[1] else ""
    facts.default("lora_dropout", dropout[1], section, assumption)
    facts.put("lora_targets", _targets(section, facts, targets), section, targets)


def read_existing(section: Section, facts: Facts, key: str) -> None:
    """Training goes on from a saved adapter, whose own rank and targets stand."""
    if not section.is_on(key):
        return
    saved = next(filter(os.path.isfile, (f"{path}/adapter_config.json" for path in section.candidates(key))), None)
    if saved:
        read(Section(section.opener(saved)), facts)
    else:
        facts.cannot_model(section, key, "an adapter whose adapter_config.json is not here", unless="lora_rank")


def read_task_type(section: Section, facts: Facts, key: str) -> None:
    if section.word(key) not in _GENERATING_TASKS:
        facts.cannot_model(section, key, "a head other than the language model's")


def _targets(section: Section, facts: Facts, key: str) -> tuple[str, ...] | None:
    written = section.get(key, values.each(values.text, r"[\s,]+"))
    if not written:
        return None
    matches = [re.fullmatch(_NAME, name) for name in written]
    if not all(matches):
        facts.cannot_model(section, key, "targets given by path or pattern", unless="lora_targets")
        return ("all-linear",)
    names = (match[1] for match in matches if match)
    return tuple(dict.fromkeys("all-linear" if name.lower() in ("all", "all_linear") else name for name in names))
