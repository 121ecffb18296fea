"""Which job keys each framework takes, and what it does when the job is silent."""

from __future__ import annotations

from typing import NamedTuple

from gpuprobe.estimator.core.optimizers import OPTIMIZERS
from gpuprobe.estimator.core.plan import Plan
from gpuprobe.estimator.graph.model import KEEP_SHAPE, Model
from gpuprobe.estimator.graph.network import Tensor, Weight
from gpuprobe.job.spec import Job, Optimizer


class Framework(NamedTuple):
    # The module of this package that profiles it.
    profile: str
    usual_optimizer: Optimizer
    optimizers: tuple[Optimizer, ...]
    # Whether tensors shrink under a 16-bit precision.
    halves: bool = True


_CLASSIC: tuple[Optimizer, ...] = ("none", *(name for name, rules in OPTIMIZERS.items() if rules.in_torch))
_CAFFE = Framework("caffe", "sgd-momentum", _CLASSIC, halves=False)
_DARKNET = Framework("darknet", "sgd-momentum", ("none", "sgd", "sgd-momentum", "adam", "adamw"), halves=False)
_KERAS = Framework("keras", "adam", (*_CLASSIC, "adafactor"))
# Format -> the frameworks that run it. The first is the default.
FRAMEWORKS = {
    "caffe": {"caffe": _CAFFE, "hipcaffe": _CAFFE},
    "darknet": {"darknet": _DARKNET, "darknet-original": _DARKNET},
    "keras": {"tensorflow": _KERAS, "jax": _KERAS, "pytorch": _KERAS},
    "mxnet": {"mxnet": Framework("mxnet", "sgd-momentum", _CLASSIC)},
    "onnx": {"onnxruntime": Framework("onnx", "adamw", _CLASSIC)},
}
# Key -> the values with which it asks for nothing, for the keys that no model file supports.
_FOREIGN_KEYS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("inputs", "step", "lora", "quantization", "new_tokens", "attention"), (None,)),
    **dict.fromkeys(("tensor_parallel", "pipeline_parallel"), (None, 1)),
    "loss": (None, "full", "none"),
    "gradient_checkpointing": (None, False),
    "sharding": (None, "ddp"),
    "offload": ((),),
}


def framework_for(job: Job, file_format: str) -> str:
    """The framework's name, once the job is known to ask nothing of it that is not modelled."""
    choices = FRAMEWORKS[file_format]
    usual = next(iter(choices))
    name = job.framework or usual
    if name not in choices:
        raise job.error("framework", f"{name} does not run {file_format} models; use {' or '.join(choices)}")
    for key, idle in _FOREIGN_KEYS.items():
        if getattr(job, key) not in idle:
            raise job.error(key, f"is not modelled for {file_format} models; remove it, or declare `memory`")
    if job.optimizer and job.optimizer not in choices[name].optimizers:
        raise job.error("optimizer", f"{name} has no {job.optimizer}; use one of {', '.join(choices[name].optimizers)}")
    if job.memory_fraction and name not in ("tensorflow", "jax"):
        raise job.error("memory_fraction", f"{name} takes no share of the card at start")
    if name in ("caffe", "hipcaffe", "darknet-original") and job.precision not in (None, "fp32"):
        raise job.error("precision", f"{name} computes in fp32 only")
    if file_format != "onnx" and job.model_args.keys() - {KEEP_SHAPE}:
        raise job.error("model_args", f"takes only {KEEP_SHAPE} for {file_format} models")
    return name


def apply_precision(plan: Plan, model: Model) -> None:
    """Give the model's floating-point tensors the job's types in place of the file's."""
    if not plan.width:
        return
    mixed, itemsize = plan.scheme in ("amp", "mixed"), 4 if plan.width == "fp32" else 2
    for op in model.graph.ops:
        held: tuple[Tensor | Weight, ...] = (*op.inputs, *op.outputs, *op.weights)
        for each in held:
            if each.floating:
                each.itemsize = 4 if mixed and isinstance(each, Weight) else itemsize
