"""The file that `accelerate config` writes. Where a trainer's own file disagrees, the trainer's stands."""

from __future__ import annotations

from gpuprobe.job import values
from gpuprobe.job.foreign import deepspeed, fsdp
from gpuprobe.job.foreign.facts import Facts, Rank
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for
from gpuprobe.job.schema import KEYS

MARKS = {"compute_environment", "distributed_type", "num_processes"}

_HARMLESS = (
    r"compute_environment|machine_rank|same_network|enable_cpu_affinity|downcast_bf16|commands?|mpirun_config"
    r"|ipex_config|fp8_config"
)
_HARMLESS_IN_DEEPSPEED = (
    r"zero3_init_flag|zero3_save_16bit_model|\w+_nvme_path|deepspeed_(?:hostfile|multinode_launcher|\w+_filter)"
)


def read(section: Section, facts: Facts) -> None:
    facts.launcher = section
    kind = section.word("distributed_type")
    _read_processes(section, facts, alone=kind in ("no", "false"))
    _read_precision(section, facts)
    deepspeed_config, fsdp_config = section.child("deepspeed_config"), section.child("fsdp_config", fsdp.PREFIX)
    if kind == "deepspeed":
        _read_deepspeed(deepspeed_config, facts)
    elif kind == "fsdp":
        fsdp.read_from_accelerate(fsdp_config, facts)
    elif kind not in (None, "no", "false", "multi_gpu"):
        facts.cannot_model(section, "distributed_type", "this kind of launch")
    for needs in ("deepspeed", "fsdp"):
        if kind != needs and section.is_on(f"{needs}_config"):
            facts.note(f"{section.label(f'{needs}_config')} is not used, since distributed_type is not {needs.upper()}")
    for config in (section, section.child("dynamo_config")):
        if config.is_on("dynamo_backend"):
            facts.cannot_model(
                config, "dynamo_backend", "compilation, which changes what is kept for the backward pass"
            )
    read_parallelism(section, facts)
    account_for(section, facts, _HARMLESS)


def read_parallelism(section: Section, facts: Facts) -> None:
    config = section.child("parallelism_config", prefix="parallelism_config_")
    if (config.get("tp_size", KEYS["tensor_parallel"].parse) or 1) > 1:
        facts.copy("tensor_parallel", config, "tp_size")
    account_for(config, facts, r"dp_shard_size|\w+_comm_strategy|\w+_backend")


def _read_processes(section: Section, facts: Facts, *, alone: bool) -> None:
    machines = section.get("num_machines", KEYS["nodes"].parse) or 1
    processes = section.get("num_processes", values.whole(-1, 2**20))
    ids = section.get("gpu_ids", values.each(values.text, r"[\s,]+")) or ("all",)
    if alone:
        processes, machines = 1, 1
    elif not processes or processes < 0:
        processes = None if ids[0].lower() == "all" else len(ids) * machines
    if processes is None:
        facts.note("accelerate starts a process for every GPU it sees; give `gpus` for more than one", unless="gpus")
    elif processes % machines or processes // machines > 1024:
        raise section.error("num_processes", f"counts all hosts' GPUs, and {processes} do not go on {machines} hosts")
    else:
        facts.put("gpus", processes // machines, section, "num_processes")
    facts.put("nodes", machines if machines > 1 else None, section, "num_machines")


def _read_precision(section: Section, facts: Facts) -> None:
    word = section.word("mixed_precision")
    if word == "fp8":
        facts.cannot_model(section, "mixed_precision", "fp8 training", unless="precision")
        facts.put("autocast", "bf16", section, "mixed_precision", Rank.FALLBACK)
    elif section.is_on("mixed_precision"):
        halves = values.choice(("fp16", "bf16"), {})
        facts.copy("autocast", section, "mixed_precision", parse=halves, rank=Rank.FALLBACK)


def _read_deepspeed(config: Section, facts: Facts) -> None:
    facts.put("deepspeed", True, config, "zero_stage")
    facts.copy("gradient_accumulation", config, "gradient_accumulation_steps", rank=Rank.FALLBACK)
    deepspeed.read_linked(config, facts, "deepspeed_config_file")
    stage = deepspeed.read_stage(config, facts, "zero_stage", 0 if config.is_on("deepspeed_config_file") else 2)
    optimizer, parameters = (config.is_on(f"offload_{part}_device") for part in ("optimizer", "param"))
    deepspeed.put_offload(config, facts, "offload_optimizer_device", stage, optimizer, parameters)
    account_for(config, facts, _HARMLESS_IN_DEEPSPEED)
