"""`accelerate launch`: its flags and config file, and the variables that it hands to the script.

https://github.com/huggingface/accelerate/blob/v1.10.0/src/accelerate/commands/launch.py
https://github.com/huggingface/accelerate/blob/v1.10.0/src/accelerate/utils/launch.py
"""

from __future__ import annotations

import os
from typing import Any

from gpuprobe.errors import InputError
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Options, Words, plain_name, whole_number
from gpuprobe.job.command.launchers import EVERY_GPU, launched
from gpuprobe.job.command.spec import Wrapper

_SWITCHES = (
    "cpu", "multi_gpu", "tpu", "ipex", "use_deepspeed", "use_fsdp", "use_parallelism_config", "use_megatron_lm",
    "use_xpu", "m", "module", "no_python", "q", "quiet", "debug", "same_network", "enable_cpu_affinity",
    "dynamo_use_fullgraph", "dynamo_use_dynamic", "dynamo_use_regional_compilation", "downcast_bf16", "tpu_cluster",
    "no_tpu_cluster", "tpu_use_sudo", "fp8_use_autocast_during_eval",
)  # fmt: skip
_FSDP_DEFAULTS = {
    "fsdp_version": "1",
    "fsdp_sharding_strategy": "FULL_SHARD",
    "fsdp_reshard_after_forward": "true",
    "fsdp_offload_params": "false",
    "fsdp_min_num_params": "100000000",
    "fsdp_forward_prefetch": "false",
    "fsdp_use_orig_params": "true",
    "fsdp_cpu_ram_efficient_loading": "true",
    "fsdp_sync_module_states": "true",
    "fsdp_activation_checkpointing": "false",
}
_DEEPSPEED_VARIABLES = {
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
    "gradient_clipping": "GRADIENT_CLIPPING",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
    "deepspeed_config_file": "DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "DEEPSPEED_MOE_LAYER_CLS_NAMES",
}
_MODES = {"multi_gpu": "MULTI_GPU", "use_deepspeed": "DEEPSPEED", "use_fsdp": "FSDP", "use_megatron_lm": "MEGATRON_LM"}


def launch(lead: Words, words: Words, context: Context) -> Words:
    options = Options(words, switches=_SWITCHES)
    config = _config(options, context)
    settings = _flattened(config or {}) | {plain_name(flag.name): flag.value or "true" for flag in options.flags}
    chosen = next((mode for switch, mode in _MODES.items() if options.flag(switch)), None)
    mode = chosen or settings.get("distributed_type", "NO" if config is not None else "MULTI_GPU").upper()
    on_cpu = "true" in (settings.get("cpu"), settings.get("use_cpu"))
    if settings.get("gpu_ids", "all") != "all":
        context.environ["CUDA_VISIBLE_DEVICES"] = settings["gpu_ids"]

    nodes = whole_number(settings.get("num_machines", "1"), "num_machines")
    total = settings.get("num_processes", EVERY_GPU)
    if mode == "NO" or on_cpu:
        processes: int | None = 1
    else:
        processes = None if total == EVERY_GPU else max(1, whole_number(total, "num_processes") // nodes)
    context.launcher, context.processes, context.nodes, context.all_gpus = "accelerate", processes, nodes, not processes

    # YAML reads an unquoted `no` as false.
    context.environ["ACCELERATE_MIXED_PRECISION"] = settings.get("mixed_precision", "no").lower().replace("false", "no")
    if (compiler := settings.get("dynamo_backend", "no").upper()) not in ("NO", "FALSE"):
        context.environ["ACCELERATE_DYNAMO_BACKEND"] = compiler
    if on_cpu:
        context.environ["ACCELERATE_USE_CPU"] = "True"
    elif mode == "FSDP":
        context.environ |= _fsdp_variables(settings)
    elif mode == "DEEPSPEED":
        context.environ |= _deepspeed_variables(settings, config, options, context)
    elif mode == "MEGATRON_LM":
        context.environ["ACCELERATE_USE_MEGATRON_LM"] = "true"
    if parallelism := {key.upper(): value for key, value in settings.items() if key.startswith("parallelism_config_")}:
        context.environ |= {"ACCELERATE_USE_PARALLELISM_CONFIG": "true", **parallelism}

    def recount(gpus: int, nodes: int) -> Words:
        changed = options.changed(("--num_processes",), gpus * nodes)
        if nodes > 1 or settings.get("num_machines", "1") != "1":
            changed = Options(changed, switches=_SWITCHES).changed(("--num_machines",), nodes)
        if gpus * nodes == 1:  # It refuses --multi_gpu with one process.
            changed = tuple(word for word in changed if plain_name(word) != "multi_gpu")
        return (*lead, *(("--multi_gpu",) if mode == "NO" and gpus * nodes > 1 else ()), *changed)

    context.wrappers.append(Wrapper((*lead, *options.words), recount))
    return launched(options, context)


def _config(options: Options, context: Context) -> dict[str, Any] | None:
    """The config file that is named, else the user's default one if it exists."""
    from gpuprobe.job.document import read_document

    cache = context.get("XDG_CACHE_HOME") or os.path.join(context.get("HOME") or "", ".cache")
    default = os.path.join(context.get("HF_HOME") or f"{cache}/huggingface", "accelerate", "default_config.yaml")
    named = options.value("config_file", "config")
    if not named and (options.flag("cpu") or not os.path.isfile(default)):
        return None
    path = context.absolute(named or default)
    context.read.append(path)
    data = read_document(path).data
    if not isinstance(data, dict):
        raise InputError("is not an Accelerate config: it holds no keys", file=path)
    return data


def _flattened(config: dict[str, Any]) -> dict[str, str]:
    """A config's values as text, under the names of the flags that they stand for."""
    prefixes = {"fsdp_config": "fsdp_", "dynamo_config": "dynamo_"}
    flat = {}
    for name, value in config.items():
        prefix = prefixes.get(name, "")
        for key, item in value.items() if isinstance(value, dict) else [(name, value)]:
            if item is not None:
                flat[prefix + str(key).removeprefix(prefix)] = (
                    str(item).lower() if isinstance(item, bool) else str(item)
                )
    return flat


def _fsdp_variables(settings: dict[str, str]) -> dict[str, str]:
    given = _FSDP_DEFAULTS | {key: value for key, value in settings.items() if key.startswith("fsdp_")}
    variables = {key.upper().replace("_LAYER_CLS_", "_CLS_"): value for key, value in given.items()}
    return {"ACCELERATE_USE_FSDP": "true", **variables}


def _deepspeed_variables(
    settings: dict[str, str], config: dict[str, Any] | None, options: Options, context: Context
) -> dict[str, str]:
    section = (config or {}).get("deepspeed_config")
    fields = list(map(str, section)) if isinstance(section, dict) else []
    if (config or {}).get("mixed_precision") is not None and not options.flag("mixed_precision"):
        fields.append("mixed_precision")
    if file := settings.get("deepspeed_config_file"):
        context.read.append(context.absolute(file))
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(fields).lower(),
        "PYTHONPATH": os.pathsep.join(filter(None, [context.get("PYTHONPATH"), context.folder])),
        **{f"ACCELERATE_{name}": settings[key] for key, name in _DEEPSPEED_VARIABLES.items() if key in settings},
    }
