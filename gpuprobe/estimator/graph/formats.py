"""Which model files the readers take. Light to import, since every job with a model asks."""

from __future__ import annotations

import gc
import os
import re
from typing import Literal

from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job
from gpuprobe.text import decode

Format = Literal["caffe", "darknet", "keras", "mxnet", "onnx"]

_BY_SUFFIX: dict[str, Format] = {
    ".prototxt": "caffe",
    ".cfg": "darknet",
    ".keras": "keras",
    ".h5": "keras",
    ".hdf5": "keras",
    ".onnx": "onnx",
}
# Both frameworks write these keys in the first lines. A Hugging Face config has neither.
_JSON_MARKS: tuple[tuple[Format, str], ...] = (
    ("keras", r'"class_name"\s*:'),
    ("mxnet", r'"(nodes|arg_nodes)"\s*:\s*\['),
)
_HEAD_BYTES = 4096


def format_of(path: str | os.PathLike[str]) -> Format | None:
    suffix = os.path.splitext(path)[1].lower()
    if suffix != ".json":
        return _BY_SUFFIX.get(suffix)
    try:
        with open(path, "rb") as file:
            head = decode(file.read(_HEAD_BYTES))
    except (OSError, ValueError):
        return None
    return next((name for name, mark in _JSON_MARKS if re.search(mark, head)), None)


def claims(path: str | os.PathLike[str]) -> bool:
    return format_of(path) is not None


def file_footprint(job: Job, path: str | os.PathLike[str], *, layers: bool = False) -> Footprint:
    from pathlib import Path

    from gpuprobe.estimator.graph.footprint import graph_footprint

    file_format = format_of(path)
    assert file_format is not None
    # A graph is many small objects that all stay alive. Collecting them over and over makes deep models cost extra.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return graph_footprint(job, Path(path), file_format, layers)
    finally:
        if collecting:
            gc.enable()


def adjustable(job: Job, footprint: Footprint) -> frozenset[str]:
    """The job keys with which this model can be made smaller."""
    training, framework = job.task != "infer", footprint.framework
    applies = {
        "batch_size": True,
        "eval_batch_size": training and (framework in ("caffe", "hipcaffe") or job.eval_batch_size is not None),
        "optimizer": training,
        "precision": framework not in ("caffe", "hipcaffe", "darknet", "darknet-original"),
        "memory_fraction": framework in ("tensorflow", "jax"),
        "allocator": framework == "pytorch",
    }
    return frozenset(key for key, does in applies.items() if does)
