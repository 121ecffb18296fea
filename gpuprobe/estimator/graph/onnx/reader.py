"""ONNX models. Weights in external files are never opened."""

from __future__ import annotations

import re
from pathlib import Path
from typing import TYPE_CHECKING

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.model import KEEP_SHAPE, Model, batch_of
from gpuprobe.estimator.graph.options import whole_number
from gpuprobe.estimator.graph.shapes import LayerError, show
from gpuprobe.job.spec import Job
from gpuprobe.text import printable, read_bytes
from gpuprobe.units import GIB

if TYPE_CHECKING:
    from onnx import ModelProto, ValueInfoProto

# No protocol buffer is larger.
_LARGEST = 2 * GIB
_SEQUENCE = re.compile(r"(?!.*past).*(seq|len|token)", re.IGNORECASE)


def read(job: Job, path: Path, training: bool) -> Model:
    proto = _load(path)
    from gpuprobe.estimator.graph.onnx.net import OnnxNet

    given = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in given]
    try:
        sizes = _Sizes(job, inputs)
        net = OnnxNet(job, proto, path, sizes.named)
        for value in inputs:
            net.feed(value, sizes.of(value))
        outputs = net.run(proto.graph)
    except LayerError as error:
        raise InputError(printable(str(error)), file=path) from None
    model = Model(graph=net.graph(), rows=net.rows, batch_size=sizes.batch, outputs=tuple(outputs))
    model.assumptions, model.left_out = net.assumptions, net.left_out
    if training and job.task is None:
        model.assumptions.append("to size a session that only runs the model, add `task: infer`")
    return model


def _load(path: Path) -> ModelProto:
    try:
        import onnx
        import onnx.inliner
        from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
    except ImportError:
        raise InputError("reading ONNX needs the onnx package: pip install 'gpuprobe[onnx]'", file=path) from None
    data = read_bytes(path, _LARGEST)
    try:
        proto = onnx.load_model_from_string(data)
    except (DecodeError, UnicodeDecodeError):
        pointer = data.startswith(b"version https://git-lfs")
        problem = "is a Git LFS pointer; run `git lfs pull`" if pointer else "is not an ONNX model, or is cut short"
        raise InputError(problem, file=path) from None
    if not proto.graph.node or not proto.opset_import:
        raise InputError("has no graph or no opset: it is not an ONNX model, or is cut short", file=path)
    try:
        return onnx.inliner.inline_local_functions(proto) if proto.functions else proto
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise InputError(f"its functions cannot be expanded: {printable(str(error)[:200])}", file=path) from None


class _Sizes:
    """Numbers for the inputs' sides: from `model_args` by name, then from the job's batch, shape and length."""

    def __init__(self, job: Job, inputs: list[ValueInfoProto]) -> None:
        self.job = job
        self.first = inputs[0] if inputs else None
        self.named: dict[str, int] = {}
        known = {side for value in inputs for side in _sides(value) if isinstance(side, str)}
        for name in job.model_args.keys() - {KEEP_SHAPE}:
            try:
                if not any(name in side for side in known):
                    raise LayerError(
                        f"the inputs have no dimension '{name}', only: {', '.join(sorted(known)) or 'none'}"
                    )
                self.named[name] = whole_number(job.model_args[name], name, least=0)
            except LayerError as error:
                raise job.error("model_args", printable(str(error))) from None
        self.leading, *sample = (_sides(self.first) if self.first else None) or [1]
        fixed = self.leading if isinstance(self.leading, int) else self.named.get(self.leading)
        self.batch = batch_of(job, fixed)
        if job.input_shape and sample and len(sample) != len(job.input_shape):
            raise job.error("input_shape", f"has {len(job.input_shape)} axes, but one sample has {len(sample)}")
        for side, size in zip([self.leading, *sample], [self.batch, *(job.input_shape or ())], strict=False):
            if side and isinstance(side, str):
                self.named[side] = size

    def of(self, value: ValueInfoProto) -> list[int]:
        sides = _sides(value)
        if value is self.first and self.job.input_shape:
            return [self.batch, *self.job.input_shape]
        if not value.type.tensor_type.HasField("shape"):
            raise self.job.error("input_shape", f"is needed, since input '{printable(value.name)}' has no shape")
        # A file with a fixed batch has it on each input; a lone value, such as a flag, is no batch.
        batched = sides[:1] in ([self.leading], [""]) and (value is self.first or sides != [1])
        return [self.batch if batched and not axis else self._side(value, side) for axis, side in enumerate(sides)]

    def _side(self, value: ValueInfoProto, side: int | str) -> int:
        if isinstance(side, int):
            return side
        if side not in self.named and "+" in side:
            terms = [term.strip() for term in side.split("+")]
            return sum(self._side(value, int(term[:18]) if term.isdecimal() else term) for term in terms)
        lone = sum(isinstance(each, str) for each in _sides(value)[1:]) == 1 and "past" not in side
        sequence = bool(_SEQUENCE.match(side)) or lone
        size = self.batch if "batch" in side.lower() else self.job.seq_len if sequence else None
        if (size := self.named.get(side, size)) is None:
            key = "seq_len" if sequence else "input_shape" if value is self.first else "model_args"
            problem = f"input '{value.name}' has the shape {show(each or '?' for each in _sides(value))}"
            hint = f", or give `model_args: {{{side}: SIZE}}`" if side else ""
            raise self.job.error(key, printable(f"is needed, since {problem}; set it{hint}"))
        if side:
            self.named[side] = size
        return size


def _sides(value: ValueInfoProto) -> list[int | str]:
    """Each a number, a name, or "" for a side that is simply unknown."""
    dimensions = value.type.tensor_type.shape.dim
    return [each.dim_value if each.dim_value > 0 else str(each.dim_param) for each in dimensions]
