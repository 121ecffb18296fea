"""From a model file to its footprint: read it, settle the job's defaults, and apply the framework's rules."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from msgspec.structs import replace

from gpuprobe.estimator.core.plan import resolve
from gpuprobe.estimator.core.timeline import GRADIENTS, OPTIMIZER
from gpuprobe.estimator.graph.model import Model, Row
from gpuprobe.estimator.graph.settings import FRAMEWORKS, apply_precision, framework_for
from gpuprobe.estimator.graph.usage import GraphJob, Usage
from gpuprobe.footprint import Footprint, Layer
from gpuprobe.job.spec import Job


def graph_footprint(job: Job, path: Path, file_format: str, layers: bool) -> Footprint:
    name = framework_for(job, file_format)
    framework, training = FRAMEWORKS[file_format][name], job.trains
    reader = import_module(f"gpuprobe.estimator.graph.{file_format}.reader")
    model: Model = reader.read(job, path, training)
    usual = (
        (model.optimizer, "from the model file") if model.optimizer else (framework.usual_optimizer, "the usual one")
    )
    run = GraphJob(plan=resolve(job, optimizer=usual), model=model, framework=name)
    if framework.halves:
        apply_precision(run.plan, model)
    used: Usage = import_module(f"gpuprobe.estimator.graph.{framework.profile}.rules").usage(run)
    if training and job.eval_batch_size and not model.resident:
        _add_evaluation(used, graph_footprint(_evaluation(job), path, file_format, layers=False))

    weights = [weight for weight in model.graph.weights() if weight.is_parameter]
    tensors = sum(used.parts.values())
    need = tensors + sum(used.overhead.values())
    return Footprint(
        method="graph",
        framework=name,
        versions=job.versions,
        batch_size=model.batch_size,
        parameters=sum(weight.count for weight in weights),
        trainable_parameters=sum(weight.count for weight in weights if weight.trainable and training),
        tensor_peak_bytes=tensors,
        pool_peak_bytes=max(need, used.pool_peak or 0),
        breakdown={part: size for part, size in (used.parts | used.overhead).items() if size},
        outside_pool=used.outside_pool,
        pool=used.pool,
        largest_allocation_bytes=used.largest,
        likely_error=used.likely_error,
        assumptions=tuple(dict.fromkeys(_defaults(run) + model.assumptions + used.assumptions)),
        unmodelled=tuple(dict.fromkeys(model.unmodelled + model.left_out)),
        only_adds=frozenset(model.left_out),
        layers=tuple(map(_layer, model.rows)) if layers else (),
    )


def _evaluation(job: Job) -> Job:
    return replace(job, task="infer", batch_size=job.eval_batch_size, eval_batch_size=None, optimizer=None)


def _add_evaluation(used: Usage, evaluation: Footprint) -> None:
    """Evaluation runs between steps, beside the weights and the optimizer's state, and may be the higher peak."""
    persistent = used.parts.get(OPTIMIZER, 0) + used.parts.get(GRADIENTS, 0)
    used.add("evaluation", max(0, persistent + (evaluation.tensor_peak_bytes or 0) - sum(used.parts.values())))


def _defaults(run: GraphJob) -> list[str]:
    job, model = run.job, run.model
    listed = {
        f"framework {run.framework}, from the model's format": job.framework is None,
        f"batch_size {model.batch_size}, from the model file": job.batch_size is None,
        f"allocator is PyTorch's setting, and does nothing under {run.framework}": (
            "allocator" in job.places and run.framework != "pytorch"
        ),
    }
    return run.plan.notes.assumptions + [text for text, applies in listed.items() if applies]


def _layer(row: Row) -> Layer:
    return Layer(
        name=row.name,
        type=row.type,
        shape=row.output.shape if row.output else (),
        parameters=sum(weight.count for weight in row.weights if weight.is_parameter),
        weight_bytes=sum(weight.nbytes for weight in row.weights),
        output_bytes=row.output.nbytes if row.output else 0,
    )
