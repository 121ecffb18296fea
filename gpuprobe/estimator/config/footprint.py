"""The footprint of a job whose model is a Hugging Face config."""

from __future__ import annotations

from functools import cache
from math import prod

from msgspec.structs import replace

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.config import runs
from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.assumptions import note_assumptions
from gpuprobe.estimator.config.families import describe, foreign_class
from gpuprobe.estimator.config.model import Pass, forward_pass
from gpuprobe.estimator.config.pointwise import ACTIVATION_RULES
from gpuprobe.estimator.config.profiles import as_built, drift, profile_of
from gpuprobe.estimator.config.settings import Settings, settings_of
from gpuprobe.estimator.core.autograd import Stage
from gpuprobe.estimator.core.config_fields import Config, UndescribedError
from gpuprobe.estimator.core.host import host_bytes
from gpuprobe.estimator.core.likely_error import allowance_error, likely_error
from gpuprobe.estimator.core.peaks import Peaks, measure
from gpuprobe.estimator.core.plan import TORCH_TYPES, Plan, resolve
from gpuprobe.estimator.core.states import outside_pool
from gpuprobe.estimator.core.timeline import LOGITS
from gpuprobe.footprint import Footprint, Layer
from gpuprobe.job.spec import Job

_FRAMEWORKS = ("transformers", "pytorch", "litgpt")


def adjustable_keys(job: Job) -> frozenset[str]:
    keys = {"batch_size", "seq_len", "new_tokens", "precision", "quantization", "gpus"}
    keys |= {"eval_batch_size", "gradient_accumulation", "gradient_checkpointing", "optimizer", "lora"}
    keys |= {"attention", "loss", "allocator", "sharding"}
    return frozenset(keys if job.framework == "litgpt" else keys | {"offload", "tensor_parallel", "pipeline_parallel"})


def described_footprint(job: Job, config: Config, *, layers: bool = False, need_only: bool = False) -> Footprint:
    """Raises UndescribedError for a sound job that only a trace can size."""
    if job.framework not in (None, *_FRAMEWORKS):
        raise job.error("framework", f"a Hugging Face config is run by {', '.join(_FRAMEWORKS)}, not {job.framework}")
    published = describe(config)
    if published.activation not in ACTIVATION_RULES:
        raise UndescribedError(f"the activation {published.activation[:40]!r}")
    if job.inputs or job.step:
        raise UndescribedError("a job with its own `inputs` or `step`")
    if job.memory_fraction:
        raise job.error(
            "memory_fraction", "transformers takes no share at start; to serve, give the engine's `framework`"
        )
    stored_type = config.word("dtype") or config.word("torch_dtype")
    plan = resolve(job, stored_type=stored_type)
    framework = plan.notes.default("framework", job.framework, "transformers")
    if not plan.versions:
        plan.notes.assumptions.append("versions: current releases")
    profile = profile_of(framework, plan)
    if profile.name != "transformers" and (published.body != "decoder" or published.head != "language"):
        raise CannotTellError(f"only text generation models can be sized under {framework}; give `memory` instead")
    a = as_built(_with_input_shape(job, published), profile, plan)
    settings = settings_of(plan, a, config, profile)
    _check_overrides(job, config, plan)
    if name := foreign_class(config):
        plan.notes.left_out(f"whatever the class {name!r} adds to its family")
    work = _work(job, a, plan)
    note_assumptions(plan, a, settings)

    works = _pipeline_ends(job, a, settings, work, plan)
    expandable = job.allocator == "expandable"
    run, peaks = _fullest(a, settings, works, expandable, need_only)
    old_card = replace(settings, before_ampere=True, attention="sdpa")
    falls_back = settings.attention != "eager" and not old_card.fuses_attention(a.heads != a.kv_heads)

    @cache
    def fallback() -> int:
        return max(0, _fullest(a, old_card, works, expandable, need_only=True)[1].need - peaks.need)

    outgrown = 0 if expandable else run.outgrown
    if outgrown > peaks.tensor:
        plan.notes.assumptions.append("a growing KV cache makes the pool take what is free; it gives way when pressed")
    whole = run.stages
    if job.tensor_parallel or job.pipeline_parallel or a.tied != published.tied:
        one_gpu = replace(settings, tensor_parallel=1)
        smallest = Pass(batch=1, length=work.length, encoded=1, training=settings.training)
        whole = forward_pass(replace(a, tied=published.tied), one_gpu, smallest)
    parameters = [(each, stage.times) for stage in whole for each in stage.parameters]
    libraries = outside_pool(settings.placement, settings.tensor_parallel, job.pipeline_parallel or 1)
    return Footprint(
        method="config",
        framework=framework,
        versions=plan.versions,
        batch_size=work.batch,
        seq_len=job.seq_len,
        parameters=sum(each.count * times for each, times in parameters if not each.adapter),
        trainable_parameters=sum(each.count * times for each, times in parameters if each.trainable),
        tensor_peak_bytes=peaks.tensor,
        pool_peak_bytes=peaks.pool and peaks.pool + outgrown,
        breakdown=peaks.breakdown,
        outside_pool=libraries,
        attention_fallback=fallback if falls_back else None,
        largest_allocation_bytes=peaks.largest,
        likely_error=likely_error(plan, peaks),
        allowance_error_bytes=allowance_error(
            peaks, libraries, drift(a, profile, plan), _kept_logits(run, plan, peaks)
        ),
        peak_at=peaks.at,
        host_bytes=host_bytes(plan, run.stages, copies_on_load=_casts_on_load(plan, settings, stored_type)),
        only_adds=frozenset(plan.notes.only_adds),
        assumptions=tuple(plan.notes.assumptions),
        unmodelled=tuple(plan.notes.unmodelled),
        layers=_layer_table(run.stages, 2 if settings.autocast else settings.itemsize) if layers else (),
    )


def _fullest(
    a: Architecture, settings: Settings, works: list[runs.Workload], expandable: bool, need_only: bool
) -> tuple[runs.Rank, Peaks]:
    if _window_hides_fallback(a, settings, works[0]):
        works = works + [replace(each, length=a.window - 1) for each in works]
    ranks = (runs.simulate_rank(a, settings, each) for each in works)
    measured = ((run, measure(run.timeline, expandable=expandable, need_only=need_only)) for run in ranks)
    return max(measured, key=lambda pair: pair[1].need)


def _kept_logits(rank: runs.Rank, plan: Plan, peaks: Peaks) -> int:
    """The logits that the loop is assumed to keep at the peak. Trainer's does not."""
    kept = sum(each.nbytes for each in rank.stages[-1].returned if each.part == LOGITS)
    return min(kept, peaks.breakdown.get(LOGITS, 0)) if plan.training else 0


def _casts_on_load(plan: Plan, settings: Settings, stored_type: str) -> bool:
    """Whether the weights are copied in host memory. Those of the checkpoint's own type stay mapped from its files."""
    widened = plan.scheme == "amp" or (plan.placement.master_weights and plan.placement.sharding == "fsdp")
    loaded = TORCH_TYPES["fp32" if widened else plan.width]
    return not settings.quantization and stored_type in TORCH_TYPES.values() and stored_type != loaded


def _check_overrides(job: Job, config: Config, plan: Plan) -> None:
    if config.defaulted:
        plan.notes.assumptions.append("the family's defaults for " + ", ".join(config.defaulted))
    for name in (name for name in job.model_args if name not in config.asked):
        import difflib

        close = difflib.get_close_matches(name[:100].lower(), config.asked, n=1, cutoff=0.85)
        if close and name not in config.fields:
            raise job.error("model_args", f"the config has no field {name[:60]!r}; did you mean {close[0]!r}?")
        plan.notes.assumptions.append(f"model_args {name[:60]} does not change memory")


def _with_input_shape(job: Job, a: Architecture) -> Architecture:
    if job.input_shape is None:
        return a
    if a.image is None:
        raise job.error("input_shape", "this model takes tokens; give `seq_len` instead")
    if len(job.input_shape) != 3 or job.input_shape[0] != a.image.channels or min(job.input_shape[1:]) < a.image.patch:
        raise job.error("input_shape", f"expected [{a.image.channels}, height, width], {a.image.patch} or more a side")
    return replace(a, image=replace(a.image, height=job.input_shape[1], width=job.input_shape[2]))


def _work(job: Job, a: Architecture, plan: Plan) -> runs.Workload:
    length = a.image.patches + 1 if a.image else job.seq_len
    if job.batch_size is None or length is None:
        key = "seq_len" if job.batch_size else "batch_size"
        raise job.error(key, f"is needed to size this model, and has no default; set it, as with --set {key}=N")
    if a.image and job.seq_len:
        plan.notes.assumptions.append(f"seq_len is not used: an image makes {length} tokens")
    if job.new_tokens and a.head != "language":
        raise job.error("new_tokens", "this model does not generate text")
    total = length + (job.new_tokens or 0)
    if 0 < a.longest < total and a.positions:
        plan.notes.left_out(f"{total} tokens, since the model has learned {a.longest} positions and fails beyond")
    elif 0 < a.longest < total:
        plan.notes.assumptions.append(
            f"{total} tokens is over the model's {a.longest} positions, so it needs rope scaling"
        )
    return runs.Workload(
        batch=job.batch_size, length=length, new_tokens=job.new_tokens or 0, eval_batch=job.eval_batch_size or 0
    )


def _pipeline_ends(
    job: Job, a: Architecture, settings: Settings, work: runs.Workload, plan: Plan
) -> list[runs.Workload]:
    """The workloads of the stages that can be fullest: the first holds the most passes, and the last has the head."""
    stages = job.pipeline_parallel or 1
    if stages == 1 or a.body == "encoder-decoder":
        return [work]
    share = -(-a.layers // stages)
    in_flight = min(stages, job.gradient_accumulation or stages) if settings.training else 1
    if settings.training:
        plan.notes.assumptions.append(f"the pipeline's schedule is 1F1B, so its first stage holds {in_flight} passes")
    return [
        replace(work, layers=range(share), in_flight=in_flight),
        replace(work, layers=range(a.layers - share, a.layers)),
    ]


def _window_hides_fallback(a: Architecture, settings: Settings, work: runs.Workload) -> bool:
    """Beyond a sliding window sdpa is given a mask and repeated keys, for which it may have the fused kernel that it
    lacks for shared ones. A batch just short of the window may then need more than a longer one."""
    unfused = settings.attention == "sdpa" and not settings.fuses_attention(shared_keys=True)
    return unfused and a.heads != a.kv_heads and 1 < a.window <= work.length


def _layer_table(stages: list[Stage], itemsize: int) -> tuple[Layer, ...]:
    order = {name: place for place, name in enumerate(dict.fromkeys(stage.name for stage in stages))}
    rows = {}
    for stage in stages:
        assert stage.output is not None
        for index in stage.indices or (-1,):
            rows[order[stage.name], index] = Layer(
                name=f"{stage.name}.{index}" if stage.indices else stage.name,
                type=stage.type,
                shape=stage.shape,
                parameters=sum(each.count for each in stage.parameters if not each.adapter),
                weight_bytes=sum(sum(each.stored) for each in stage.parameters),
                output_bytes=prod(stage.shape) * (stage.output.itemsize if stage.name != "head" else itemsize),
            )
    return tuple(rows[key] for key in sorted(rows))
