"""Keras 2 and 3: a model and its optimizer, from the config that Keras saves."""

from __future__ import annotations

from pathlib import Path

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.keras.files import open_config
from gpuprobe.estimator.graph.keras.net import KerasNet, Scope, is_model
from gpuprobe.estimator.graph.model import Model
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError
from gpuprobe.job.spec import Job, Optimizer
from gpuprobe.text import printable

# Each under the name of the optimizer that keeps as much.
_OPTIMIZERS: dict[str, Optimizer] = {
    "sgd": "sgd", "rmsprop": "rmsprop", "adagrad": "adagrad", "adafactor": "adafactor", "adamw": "adamw",
    "lion": "sgd-momentum", **dict.fromkeys(("adam", "adamax", "nadam", "adadelta", "ftrl", "lamb", "muon"), "adam"),
}  # fmt: skip
# Each of these settings keeps one more tensor for each weight.
_COPIES = ("use_ema", "amsgrad", "centered", "gradient_accumulation_steps")


def read(job: Job, path: Path, training: bool) -> Model:
    file = open_config(path)
    net = KerasNet(job, file)
    try:
        spec = Options(file.document)
        if not is_model(spec):
            raise LayerError("has no layers: only Sequential and Functional models list them, not subclassed ones")
        outputs = net.model(spec, None, Scope())
        if not net.ops:
            raise LayerError("has no layers beyond its input")
        model = Model(graph=net.graph(), rows=net.rows, batch_size=net.batch or 1, outputs=tuple(outputs))
        model.unmodelled = net.unmodelled
        if training and job.optimizer is None:
            _read_optimizer(model, spec.group("compile_config").one("optimizer", {}))
    except LayerError as error:
        raise InputError(printable(str(error)), file=file.file) from None
    except RecursionError:
        raise InputError("is nested too deeply", file=file.file) from None
    return model


def _read_optimizer(model: Model, written: object) -> None:
    spec = Options({"class_name": written} if isinstance(written, str) else written)
    config = spec.group("config")
    if "inner_optimizer" in config:
        _read_optimizer(model, config.one("inner_optimizer"))
        return
    name = spec.text("class_name", "").rpartition(">")[2].lower()
    model.optimizer = _OPTIMIZERS.get(name)
    if name and not model.optimizer:
        model.unmodelled.append(f"the model's optimizer, {printable(name[:60])}")
    model.weight_copies = sum(bool(config.values.get(key)) for key in _COPIES)
    if config.number("momentum", 0) and name == "sgd":
        model.optimizer = "sgd-momentum"
    elif config.number("momentum", 0) and name == "rmsprop":
        model.weight_copies += 1
