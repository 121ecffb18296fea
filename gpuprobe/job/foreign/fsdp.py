"""FSDP's settings, as the Trainer, axolotl and accelerate write them."""

from __future__ import annotations

from gpuprobe.job import values
from gpuprobe.job.environment import interpreter_of
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for
from gpuprobe.versions import installed_versions, is_before

PREFIX = "fsdp_"
_ONE_UNIT = "the whole model is gathered at once"

# By name, by FSDP 1's number, or by FSDP 2's reshard_after_forward. ZeRO 2 and DDP are only the nearest that a job
# can say: FSDP holds more than they do.
_STRATEGIES = {
    **dict.fromkeys(("full_shard", "1", "true"), "fsdp"),
    **dict.fromkeys(("shard_grad_op", "2", "false"), "zero2"),
    **dict.fromkeys(("no_shard", "3"), "ddp"),
}
_HARMLESS = (
    r"version|(?:final_)?state_dict_type|sync_module_states|cpu_ram_efficient_loading|cpu_offload_pin_memory"
    r"|(?:transformer_)?layer_cls_to_wrap|(?:backward|forward)_prefetch(?:_policy)?|xla_fsdp_settings"
)


def read_from_trainer(section: Section, facts: Facts, *, config_enables: bool = False) -> None:
    """`fsdp` is true or a list of options, and `fsdp_config` a mapping or a file."""
    section.raw("fsdp_config")
    if not (section.is_on("fsdp") or (config_enables and section.is_on("fsdp_config"))):
        return
    config = section.linked("fsdp_config", PREFIX)
    if config is None:
        raise section.error("fsdp_config", "names a file that is not there")
    options = section.get("fsdp", values.each(values.text, r"[\s,]+")) if section.is_on("fsdp") else ()
    words = {option.lower() for option in options or ()}
    strategy = min(words - {"auto_wrap", "offload", "true"}, default="full_shard")
    if words - {"true"} and "auto_wrap" not in words and config.raw("auto_wrap_policy") is None:
        facts.cannot_model(section, "fsdp", f"no auto_wrap, so before transformers 5 {_ONE_UNIT}", adds=True)
    if config.names() & {"sharding_strategy", "reshard_after_forward"}:
        _read_config(config, facts, "offload" in words, section)
    else:
        _shard(section, "fsdp", strategy, facts)
        _read_rest(config, facts, "offload" in words, section)


def read_from_accelerate(config: Section, facts: Facts) -> None:
    if config.word("auto_wrap_policy") is None:
        facts.cannot_model(config, "fsdp_auto_wrap_policy", f"not set, so {_ONE_UNIT}", adds=True)
    _read_config(config, facts, offload=False, parent=config)


def is_second(config: Section, parent: Section) -> bool:
    """Whether it is FSDP2. axolotl has the version beside the config."""
    return "2" in (config.word("version"), parent.word("fsdp_version"))


def _checkpoints_each_part(facts: Facts) -> bool:
    """https://github.com/huggingface/accelerate/blob/v1.14.0/src/accelerate/utils/fsdp_utils.py (fsdp2_apply_ac)"""
    if facts.tool in ("axolotl", "llama-factory"):  # These hold accelerate to an older release.
        return True
    python = interpreter_of(facts.job)
    return bool(python and is_before(installed_versions(python, ["accelerate"]).get("accelerate"), (1, 15)))


def _read_config(config: Section, facts: Facts, offload: bool, parent: Section) -> None:
    key = config.first("sharding_strategy", "reshard_after_forward")
    _shard(config, key, config.word(key) or "full_shard", facts)
    _read_rest(config, facts, offload, parent)


def _shard(section: Section, key: str, strategy: str, facts: Facts) -> None:
    if _STRATEGIES.get(strategy) != "fsdp":
        facts.cannot_model(
            section, key, "FSDP without full sharding", unless="sharding", adds=strategy.startswith("hybrid")
        )
    facts.put("sharding", _STRATEGIES.get(strategy, "fsdp"), section, key)


def _read_rest(config: Section, facts: Facts, offload: bool, parent: Section) -> None:
    key = config.first("offload_params", "cpu_offload")
    if config.flag(key) or offload:
        where = (config, key) if config.flag(key) else (parent, "fsdp")
        if facts.found["sharding"].value == "fsdp":
            facts.put("offload", ("optimizer", "parameters"), *where)
        else:
            facts.cannot_model(*where, "offloading without full sharding", unless="offload")
    if config.flag("activation_checkpointing"):
        facts.put("gradient_checkpointing", True, config, "activation_checkpointing")
        if is_second(config, parent) and _checkpoints_each_part(facts):
            what = "under FSDP2, accelerate before 1.15 keeps the input of each part of a layer"
            facts.cannot_model(config, "activation_checkpointing", what, adds=True)
    if config.word("auto_wrap_policy") not in (None, "transformer_based_wrap"):
        facts.cannot_model(config, "auto_wrap_policy", "units other than one for each layer")
    if config.is_on("min_num_params"):
        facts.cannot_model(config, "min_num_params", "units other than one for each layer")
    if config.flag("limit_all_gathers") is False:
        facts.cannot_model(config, "limit_all_gathers", "any number of layers gathered ahead", adds=True)
    account_for(config, facts, _HARMLESS, all_suspect=True)
