"""DeepSpeed's JSON. A value of `auto` leaves the choice to the job's other files, as it does under the Trainer."""

from __future__ import annotations

from gpuprobe.job import values
from gpuprobe.job.foreign.facts import Facts, Rank
from gpuprobe.job.foreign.section import Section
from gpuprobe.job.foreign.unread_keys import account_for
from gpuprobe.job.schema import KEYS
from gpuprobe.units import GIB, format_size

MARKS = {"zero_optimization", "train_micro_batch_size_per_gpu", "train_batch_size", "zero_allow_untested_optimizer"}

_SIZES = {"batch_size": "train_micro_batch_size_per_gpu", "gradient_accumulation": "gradient_accumulation_steps"}
_OPTIMIZERS = {"adam": "adamw", "adamw": "adamw", "fusedadam": "adamw", "adagrad": "adagrad", "rmsprop": "rmsprop"}
# Buffers' sizes in elements, at DeepSpeed's defaults.
_BUFFERS = {
    "reduce_bucket_size": 5 * 10**8,
    "allgather_bucket_size": 5 * 10**8,
    "prefetch_bucket_size": 5 * 10**7,
    "param_persistence_threshold": 10**5,
    "max_live_parameters": 10**9,
    "max_reuse_distance": 10**9,
    "sub_group_size": 10**9,
}
_COUNTED_BUCKET = _BUFFERS["reduce_bucket_size"]
_HARMLESS = (
    r"scheduler|steps_per_print|wall_clock_breakdown|dump_state|prescale_gradients|gradient_predivide_factor"
    r"|zero_allow_untested_optimizer|zero_force_ds_cpu_optimizer|flops_profiler|tensorboard|csv_monitor|comms_logger"
    r"|checkpoint|aio|memory_breakdown|comms_config|monitor_config"
)
_HARMLESS_IN_ZERO = (
    r"allgather_partitions|reduce_scatter|contiguous_gradients|round_robin_gradients"
    r"|gather_(?:16bit|fp16)_weights_on_model_save|ignore_unused_parameters|cpu_offload_use_pin_memory"
    r"|memory_efficient_linear|load_from_fp32_weights|elastic_checkpoint"
)


def read_linked(section: Section, facts: Facts, key: str) -> None:
    """The config that another tool's file holds, or names, under `key`."""
    if not section.is_on(key):
        return
    if config := section.linked(key):
        _check_agreement(config, facts)
        read(config, facts)
    elif "sharding" in facts.own:
        facts.note(f"{section.label(key)} was not found, so the job's own sharding stands")
    elif not facts.has_deepspeed_file:
        raise section.error(key, "names a file that is not there; list the file under `from`, or give `sharding`")


def _check_agreement(config: Section, facts: Facts) -> None:
    """The Trainer refuses to start when the DeepSpeed config that it is given has other sizes than its own."""
    for name, key in _SIZES.items():
        size, fact = config.get(key, KEYS[name].parse), facts.found.get(name)
        if size and fact and fact.rank is Rank.WRITTEN and fact.value != size and not facts.settled(name):
            raise config.error(key, f"{size} disagrees with {fact.origin}; write `auto` here")


def read(section: Section, facts: Facts) -> None:
    facts.deepspeed = section
    facts.put("deepspeed", True, section, "zero_optimization")
    for name, key in _SIZES.items():
        facts.copy(name, section, key)
    facts.copy("global_batch", section, "train_batch_size", parse=values.whole(1, 2**40))
    _read_precision(section, facts)
    _read_optimizer(section.child("optimizer"), facts)
    if section.raw("zero_optimization") is True:
        facts.put("sharding", "zero1", section, "zero_optimization")
    else:
        _read_zero(section.child("zero_optimization", prefix="stage3_"), facts)
    # It takes effect only in a model that calls DeepSpeed's own checkpoint function.
    checkpointing = section.child("activation_checkpointing")
    for key in ("partition_activations", "cpu_checkpointing"):
        if checkpointing.flag(key):
            facts.cannot_model(checkpointing, key, "DeepSpeed's own activation checkpointing")
    account_for(section, facts, _HARMLESS, all_suspect=True)


def read_stage(section: Section, facts: Facts, key: str, default: int) -> int:
    stage = section.get(key, values.whole(0, 3))
    if stage:
        facts.put("sharding", f"zero{stage}", section, key)
    elif stage is None and default:
        facts.default("sharding", f"zero{default}", section, f"ZeRO stage {default}, accelerate's default")
    return default if stage is None else int(stage)


def put_offload(section: Section, facts: Facts, key: str, stage: int, optimizer: bool, parameters: bool) -> None:
    """DeepSpeed ignores an offload that its stage does not have."""
    parts = ("optimizer",) * (optimizer and stage > 0) + ("parameters",) * (parameters and stage == 3)
    facts.put("offload", parts or None, section, key)


def account_for_overlap(facts: Facts, precision: str | None) -> None:
    """With overlap_comm, ZeRO 1 and 2 fill two reduce buckets in turn. The estimate holds one of the default size."""
    bucket = facts.found.get("overlapped_bucket")
    if not bucket or facts.value("sharding") not in ("zero1", "zero2"):
        return
    itemsize = 2 if precision and precision.endswith("16") and not precision.startswith("amp") else 4
    extra = (2 * bucket.value - _COUNTED_BUCKET) * itemsize
    if extra <= 0:
        return
    what = f"a second reduce bucket, {format_size(extra)} beyond the estimate"
    if (headroom := facts.own.get("headroom")) and headroom.size >= extra:
        facts.note(f"{bucket.origin} takes {what}, out of the job's headroom")
    else:
        facts.unmodelled[f"{bucket.origin}: {what}; `headroom: {-(-extra // GIB)}GiB` covers it"] = True


def _read_precision(section: Section, facts: Facts) -> None:
    switches = []
    for key, half in (("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16")):
        options = section.child(key)
        switches.append(str(options.raw("enabled")).lower())
        if options.flag("enabled"):
            facts.put("autocast", half, options, "enabled")
        account_for(options, facts, r"\w*(?:loss_scale|hysteresis)\w*|initial_scale_power|auto_cast")
    if "auto" in switches:
        facts.default("autocast", None, section, "precision fp32: DeepSpeed's is `auto`, and no other file sets it")
    for key in ("amp", "torch_autocast"):
        if section.child(key).flag("enabled"):
            facts.cannot_model(section, key, "autocast inside DeepSpeed", unless="precision")


def _read_optimizer(section: Section, facts: Facts) -> None:
    name = section.word("type")
    if name == "sgd":
        facts.put("optimizer", "sgd-momentum" if section.child("params").is_on("momentum") else "sgd", section, "type")
    elif name in _OPTIMIZERS:
        facts.put("optimizer", _OPTIMIZERS[name], section, "type")
        options = section.child("params")
        for key in filter(options.is_on, ("amsgrad", "torch_adam", "momentum", "centered")):
            facts.cannot_model(
                options, key, "an optimizer option that takes more memory", unless="optimizer", adds=True
            )
    elif name:
        facts.cannot_model(section, "type", "this optimizer", unless="optimizer")


def _read_zero(zero: Section, facts: Facts) -> None:
    if str(zero.raw("stage")).lower() == "auto":
        facts.default("sharding", None, zero, "no ZeRO stage: DeepSpeed's is `auto`, and no other file sets it")
    stage = read_stage(zero, facts, "stage", 0)
    optimizer = zero.child("offload_optimizer")
    put_offload(
        zero,
        facts,
        "offload_optimizer",
        stage,
        optimizer.word("device") in ("cpu", "nvme") or bool(zero.flag("cpu_offload")),
        zero.child("offload_param").word("device") in ("cpu", "nvme") or bool(zero.flag("cpu_offload_param")),
    )
    if (optimizer.get("ratio", values.fraction) or 1) < 1:
        facts.cannot_model(optimizer, "ratio", "offloading part of the optimizer", unless="offload", adds=True)
    sizes = {key: zero.get(key, values.whole(0, 2**64)) for key in _BUFFERS}
    for key, size in sizes.items():
        if stage and size is not None and size > _BUFFERS[key]:
            facts.cannot_model(
                zero, key, f"a buffer above DeepSpeed's default of {_BUFFERS[key]:,} elements", adds=True
            )
    if stage and (changed := [key for key in _BUFFERS if key in zero.names() and sizes[key] != _BUFFERS[key]]):
        facts.note(f"DeepSpeed's buffers are counted at their usual sizes, not as set by {', '.join(changed)}")
    if zero.flag("overlap_comm"):
        # The Trainer makes `auto` the square of the hidden size, and two of those fit in the default.
        bucket = sizes["reduce_bucket_size"] if zero.raw("reduce_bucket_size") is not None else _COUNTED_BUCKET
        facts.put("overlapped_bucket", bucket, zero, "overlap_comm")
    if stage == 3 and zero.flag("memory_efficient_linear") is False:
        facts.cannot_model(zero, "memory_efficient_linear", "gathered weights kept for the backward pass", adds=True)
    account_for(zero, facts, _HARMLESS_IN_ZERO, all_suspect=True)
