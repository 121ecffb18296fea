"""axolotl's YAML."""

from __future__ import annotations

import math
from collections.abc import Mapping

from gpuprobe.job import values
from gpuprobe.job.allocator import CUDA_VARIABLE, EXPANDABLE, GENERIC_VARIABLE, reads_generic_variable
from gpuprobe.job.foreign import common, deepspeed, fsdp, peft
from gpuprobe.job.foreign.facts import Facts
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for
from gpuprobe.job.schema import KEYS

MARKS = {"base_model", "micro_batch_size", "sequence_len", "sample_packing", "lora_target_linear"}

_ATTENTION_FLAGS = {
    "eager_attention": "eager",
    "sdp_attention": "sdpa",
    "xformers_attention": "sdpa",
    "flash_attention": "flash",
}
# Those of `loss: chunked`.
_CHUNKS = 8
_HARMLESS = (
    r"lora_(?:r|dropout|target_modules|target_linear|model_dir)|peft_layers_pattern|model_revision|ddp|dp_shard_size"
    r"|fsdp_final_state_dict_type|qlora_sharded_model_loading|base_model_ignore_patterns|cut_cross_entropy"
    r"|chunked_cross_entropy_num_chunks|resize_token_embeddings_to_32x|embeddings_skip_upcast|tokens"
    r"|experimental_skip_move_to_device|relora\w*|jagged_restart_\w+|gptq_disable_exllama|eaft_(?:alpha|k)|lm_eval_\w+"
)
# Kernels that join several operations into one, and so keep no more than those would. axolotl turns on the LoRA ones
# by itself where it can.
_FUSED_KERNELS = (
    "lora_mlp_kernel", "lora_qkv_kernel", "lora_o_kernel", "lora_embedding_kernel", "fused_attn_kernel",
    "flash_attn_fuse_mlp", "flash_attn_rms_norm",
)  # fmt: skip
_MESH = ("dp_shard_size", "dp_replicate_size", "tensor_parallel_size", "context_parallel_size", "expert_parallel_size")
_ON_PAIRS = ("dpo", "ipo", "kto", "orpo", "simpo")


def read(section: Section, facts: Facts) -> None:
    facts.tool, facts.trainer = "axolotl", section
    common.read_model(section, facts, "base_model_config", "base_model")
    facts.copy("model_args", section, "overrides_of_model_config", "model_config")
    head = section.first("type_of_model", "model_type")
    if "classification" in (section.word(head) or ""):
        facts.cannot_model(section, head, "a classification head")
    if section.is_on("rl"):
        what = "preference or reinforcement training, with its reference model, pairs or generation"
        facts.cannot_model(section, "rl", what, adds=section.word("rl") in _ON_PAIRS)
    if fused := [key for key in _FUSED_KERNELS if section.flag(key)]:
        facts.note(f"{', '.join(fused)}: counted as the plain operations, which keep a little more")
    _read_sizes(section, facts)
    _read_precision(section, facts)
    _read_adapter(section, facts)
    _read_attention(section, facts)
    _read_loss(section, facts)
    common.read_optimizer(section, facts, "optimizer")
    common.read_checkpointing(section, facts)
    deepspeed.read_linked(section, facts, "deepspeed")
    fsdp.read_from_trainer(section, facts, config_enables=True)
    _read_loading(section, facts)
    _read_parallelism(section, facts)
    facts.note("axolotl trains on every GPU it sees; give `gpus` for more than one", unless="gpus")
    account_for(section, facts, _HARMLESS)


def variables(environ: Mapping[str, str], torch: str | None) -> dict[str, str]:
    """What `axolotl train` adds to its environment.

    https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/utils/__init__.py#L81
    """
    if reads_generic_variable(torch) and GENERIC_VARIABLE not in environ:
        return {GENERIC_VARIABLE: EXPANDABLE}
    return {} if CUDA_VARIABLE in environ else {CUDA_VARIABLE: f"{EXPANDABLE},roundup_power2_divisions:16"}


def _read_loading(section: Section, facts: Facts) -> None:
    """https://github.com/axolotl-ai-cloud/axolotl/blob/v0.19.0/src/axolotl/loaders/model.py#L968"""
    if facts.value("sharding") != "fsdp" or not (config := section.linked("fsdp_config", fsdp.PREFIX)):
        return
    has_own_loader = fsdp.is_second(config, section) or section.flag("qlora_sharded_model_loading")
    facts.loads_on_host = bool(has_own_loader and config.flag("cpu_ram_efficient_loading"))


def _read_parallelism(section: Section, facts: Facts) -> None:
    """Its device mesh takes a GPU for each combination of the sizes."""
    asked = set(section.asked)
    sizes = {key: section.get(key, KEYS["gpus"].parse) or 1 for key in _MESH}
    section.asked = asked | {"tensor_parallel_size"}  # The others are not modelled, and are reported as such.
    if sizes["tensor_parallel_size"] > 1:
        facts.put("tensor_parallel", sizes["tensor_parallel_size"], section, "tensor_parallel_size")
    if 1 < (gpus := math.prod(sizes.values())) <= KEYS["gpus"].json_schema["maximum"]:
        facts.default("gpus", gpus, section, f"gpus {gpus}, the fewest that the config's parallel sizes allow")


def _read_sizes(section: Section, facts: Facts) -> None:
    facts.copy("seq_len", section, "sequence_len")
    facts.default("seq_len", 512, section, "seq_len 512, axolotl's default")
    facts.copy("batch_size", section, "micro_batch_size")
    facts.copy("gradient_accumulation", section, "gradient_accumulation_steps")
    # axolotl's batch_size is one GPU's samples in an optimizer step.
    if step := section.get("batch_size", KEYS["batch_size"].parse):
        micro = section.get("micro_batch_size", KEYS["batch_size"].parse) or 1
        facts.default("gradient_accumulation", max(1, step // micro), section)
    facts.default("batch_size", 1, section, "batch_size 1, axolotl's default")
    section.skip("eval_batch_size", "eval_strategy", "evaluation_strategy")
    if section.is_on("val_set_size") | section.is_on("test_datasets"):
        facts.copy("eval_batch_size", section, "eval_batch_size")
    longest = section.get("eval_sequence_len", KEYS["seq_len"].parse) or 0
    if longest > facts.value("seq_len"):
        facts.cannot_model(section, "eval_sequence_len", "evaluation on longer sequences than training", adds=True)


def _read_precision(section: Section, facts: Facts) -> None:
    """axolotl loads the weights in the type that it computes in."""
    flags = {key: section.flag(key) for key in ("bf16", "bfloat16", "fp16", "float16", "float32")}
    chosen = next((key for key, on in flags.items() if on), "bf16" if flags["bf16"] is False else None)
    if chosen is None:
        facts.default("weights", "bf16", section, "weights in bf16, which axolotl picks on any card that has it")
        facts.default("autocast", "bf16", section)
        return
    kind = "fp32" if not flags[chosen] or chosen == "float32" else "bf16" if chosen.startswith("b") else "fp16"
    facts.put("weights", kind, section, chosen)
    facts.put("autocast", kind if chosen in ("bf16", "fp16") else "fp32", section, chosen)


def _read_adapter(section: Section, facts: Facts) -> None:
    adapter = section.word("adapter") if section.is_on("adapter") else None
    if adapter not in (None, "lora", "qlora"):
        facts.cannot_model(section, "adapter", "this kind of adapter", unless="lora_rank")
    if adapter:
        facts.put("adapters", True, section, "adapter")
        peft.read_lora(section, facts, "PEFT", ("lora_r", 8), ("lora_dropout", 0.0), "lora_target_modules")
        if section.flag("lora_target_linear"):
            extra = [name for name in facts.value("lora_targets") or () if name in ("lm_head", "embed_tokens")]
            facts.found.pop("lora_targets", None)
            facts.put("lora_targets", ("all-linear", *extra), section, "lora_target_linear")
        peft.read_existing(section, facts, "lora_model_dir")
    options = section.child("bnb_config_kwargs")
    four_bit = "nf4" if options.flag("bnb_4bit_use_double_quant") is False else "nf4-dq"
    account_for(options, facts, r"llm_int8_threshold")
    for key, needs, kind in (("load_in_4bit", "qlora", four_bit), ("load_in_8bit", "lora", "int8")):
        if section.flag(key) and adapter == needs:
            facts.put("quantization", kind, section, key)
        elif section.flag(key):
            facts.note(f"{section.label(key)} is not used: axolotl takes it only with `adapter: {needs}`")
    if section.flag("gptq"):
        facts.put("quantization", "gptq-int4", section, "gptq")


def _read_attention(section: Section, facts: Facts) -> None:
    for key, kind in _ATTENTION_FLAGS.items():
        if section.flag(key):
            facts.put("attention", kind, section, key)
    common.read_attention(section, facts, "attn_implementation")
    if section.flag("sample_packing") and facts.value("attention") != "flash" and facts.value("batch_size") > 1:
        facts.cannot_model(
            section, "sample_packing", "a batch packed into one long row without flash attention", adds=True
        )


def _read_loss(section: Section, facts: Facts) -> None:
    if section.flag("chunked_cross_entropy"):
        facts.put("loss", "chunked", section, "chunked_cross_entropy")
        if (section.get("chunked_cross_entropy_num_chunks", values.whole(1, 2**20)) or _CHUNKS) < _CHUNKS:
            facts.cannot_model(
                section, "chunked_cross_entropy_num_chunks", "larger chunks of logits", unless="loss", adds=True
            )
    for plugin in section.get("plugins", values.each(values.text)) or ():
        name = plugin.rpartition(".")[2]
        if name == "CutCrossEntropyPlugin":
            facts.put("loss", None if section.flag("cut_cross_entropy") is False else "fused", section, "plugins")
        elif name == "LigerPlugin" and section.flag("liger_fused_linear_cross_entropy"):
            common.use_liger(section, facts, "liger_fused_linear_cross_entropy")
        elif name == "LigerPlugin":
            facts.note("Liger's norm and activation kernels save a little, which is not counted")
        elif name != "SwanLabPlugin":
            facts.cannot_model(section, "plugins", f"the plugin {name[:60]}")
