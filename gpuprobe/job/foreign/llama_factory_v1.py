"""The YAML of LLaMA-Factory's second trainer, which `USE_V1=1` selects. It has its own loop, so a dry run sizes it."""

from __future__ import annotations

from gpuprobe.job.foreign import common
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.schema import KEYS

_MARKS = {"train_dataset", "model_class", "dist_config", "kernel_config", "micro_batch_size", "cutoff_len"}


def is_config(names: set[str]) -> bool:
    return {"model", "train_dataset"} <= names and len(names & _MARKS) > 1


def read(section: Section, facts: Facts) -> None:
    facts.tool, facts.trainer = "llama-factory-v1", section
    common.read_model(section, facts, "model")
    facts.copy("batch_size", section, "micro_batch_size")
    facts.default("batch_size", 1, section, "batch_size 1, LLaMA-Factory's default")
    facts.copy("seq_len", section, "cutoff_len")
    facts.default("seq_len", 2048, section, "seq_len 2048, LLaMA-Factory's default")
    if (ways := section.get("cp_size", KEYS["gpus"].parse) or 1) > 1:
        facts.default("gpus", ways, section, f"gpus {ways}, the fewest that cp_size allows")
    facts.note("LLaMA-Factory trains on every GPU it sees; give `gpus` for more than one", unless="gpus")
    facts.cannot_model(section, "train_dataset", "the training loop of LLaMA-Factory's v1 trainer")
