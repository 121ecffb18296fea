"""Settings that every tool built on Hugging Face's libraries spells alike."""

from __future__ import annotations

import os
import re

from gpuprobe.job import values
from gpuprobe.job.foreign.facts import Facts, Rank
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for

_OPTIMIZERS = {
    **dict.fromkeys(("adamw", "adamw_hf", "adamw_torch", "adamw_torch_fused", "adamw_apex_fused"), "adamw"),
    **dict.fromkeys(("adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"), "adamw-8bit"),
    "paged_adamw_32bit": "paged-adamw",
    **{name: name for name in ("adam", "adafactor", "adagrad", "rmsprop", "sgd")},
}
_TYPES = {"float32": "fp32", "float": "fp32", "float16": "fp16", "half": "fp16", "bfloat16": "bf16"}
_TYPES |= {f"torch{name}": kind for name, kind in _TYPES.items()}


def read_model(section: Section, facts: Facts, *keys: str, rank: Rank = Rank.WRITTEN) -> None:
    """The first of `keys` that is given names the model."""
    key = section.first(*keys)
    if not (name := section.get(key, values.text)):
        return
    places = list(section.candidates(key))
    local = next((path for path in places if os.path.isfile(path) or os.path.isfile(f"{path}/config.json")), None)
    if not local and not re.fullmatch(r"\w[\w.-]*(?:/[\w.-]+)?", name):
        # Never left as written: in a job, `module:callable` would run code.
        if ":" in name and "model" not in facts.own:
            raise section.error(key, "is neither a Hugging Face id nor a model's folder; give `model` in the job")
        local = places[0]
    facts.put("model", local or name, section, key, rank)


def read_optimizer(section: Section, facts: Facts, key: str) -> None:
    if not (name := section.word(key)):
        return
    if name == "adamw_torch_4bit" and facts.value("adapters"):
        # Beside a frozen model the adapters' states are small in either width.
        facts.note(f"{section.label(key)} is counted as adamw-8bit, whose states are larger", unless="optimizer")
        name = "adamw_8bit"
    if name not in _OPTIMIZERS:
        facts.cannot_model(section, key, "this optimizer", unless="optimizer")
    elif name == "paged_adamw_8bit":
        facts.note(f"{section.label(key)} is counted with its states on the GPU", unless="optimizer")
    elif name.endswith("_fused"):
        facts.note(f"{section.label(key)} is counted as adamw, whose step may take more", unless="optimizer")
    facts.put("optimizer", _OPTIMIZERS.get(name), section, key)


def read_attention(section: Section, facts: Facts, key: str) -> None:
    if not (name := section.word(key)):
        return
    # xFormers' kernel is the one that SDPA uses where flash attention does not apply.
    kind = "flash" if "flash" in name else {"eager": "eager", "sdpa": "sdpa", "xformers": "sdpa"}.get(name)
    if not kind:
        facts.cannot_model(section, key, "this attention kernel", unless="attention")
    facts.put("attention", kind, section, key)


def read_weights_type(section: Section, facts: Facts, *keys: str) -> None:
    key = section.first(*keys)
    if str(section.raw(key)).strip().lower() == "auto":
        facts.put("weights", "checkpoint", section, key)
    facts.copy("weights", section, *keys, parse=values.choice(("fp32", "fp16", "bf16"), _TYPES))


def read_checkpointing(section: Section, facts: Facts) -> None:
    for key in ("gradient_checkpointing_kwargs", "activation_checkpointing_kwargs"):
        options = section.child(key)
        if (options.get("every_n_layers", values.whole(1, 2**20)) or 1) > 1:
            facts.cannot_model(options, "every_n_layers", "checkpointing only some layers", adds=True)
        account_for(options, facts, "use_reentrant|preserve_rng_state|determinism_check")
    key = section.first("gradient_checkpointing", "activation_checkpointing")
    if not section.is_on(key) and section.is_on("activation_checkpointing"):
        key = "activation_checkpointing"
    if "offload" in (section.word(key) or "") or section.word(key) == "unsloth":
        facts.cannot_model(section, key, "checkpoints kept on the host", unless="gradient_checkpointing")
        facts.put("gradient_checkpointing", True, section, key)
    elif section.flag(key) is False:
        # FSDP's own checkpointing is turned on with this one off.
        facts.put("gradient_checkpointing", False, section, key, Rank.FALLBACK)
    else:
        facts.copy("gradient_checkpointing", section, key)


def use_liger(section: Section, facts: Facts, key: str) -> None:
    facts.put("loss", "fused", section, key)
    facts.note(f"{section.label(key)} is counted as a fused loss; Liger's other kernels save a little more")
