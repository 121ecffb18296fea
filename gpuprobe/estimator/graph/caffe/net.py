"""One Caffe net in one state: the layers that the state includes, fed from the file's inputs or the job's."""

from __future__ import annotations

from collections.abc import Hashable
from pathlib import Path

from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.caffe.layers import RULES
from gpuprobe.estimator.graph.caffe.prototxt import Message, line_at
from gpuprobe.estimator.graph.model import Call, Net, about, unknown_layer
from gpuprobe.estimator.graph.network import Shape, Tensor
from gpuprobe.estimator.graph.options import Options
from gpuprobe.estimator.graph.shapes import LayerError, show
from gpuprobe.job.spec import Job
from gpuprobe.text import did_you_mean, fold

# V1 spells INNER_PRODUCT what V2 spells InnerProduct.
_RULES = {fold(name): rule for name, rule in RULES.items()}
# A layer that reads samples from outside -> its options, and whether it keeps batches ready on the card.
_DATA_LAYERS = {
    "data": ("data_param", True),
    "imagedata": ("image_data_param", True),
    "windowdata": ("window_data_param", True),
    "annotateddata": ("data_param", True),
    "imagesegdata": ("image_data_param", True),
    "denseimagedata": ("dense_image_data_param", True),
    "hdf5data": ("hdf5_data_param", False),
    "memorydata": ("memory_data_param", False),
    "python": ("python_param", False),
}
_PREFETCHED_BATCHES = 4


class Source(Struct, frozen=True):
    """A net's message, and the file that it stands in."""

    path: Path
    text: str
    net: Message

    def error(self, problem: str, at: object = None) -> InputError:
        line = line_at(self.text, at.offset) if isinstance(at, Message) else None
        return InputError(problem, file=self.path, line=line)

    def layers(self) -> list[Options]:
        try:
            return Options(self.net).groups("layer") + Options(self.net).groups("layers")
        except LayerError as error:
            raise self.error(f"`layer` {error}") from None


class State(Struct, frozen=True):
    phase: str
    stages: frozenset[str] = frozenset()
    level: int = 0

    def meets(self, rule: Options) -> bool:
        return (
            ("phase" not in rule or rule.choice("phase", "train", "test") == self.phase)
            and rule.signed("min_level", self.level) <= self.level <= rule.signed("max_level", self.level)
            and self.stages.issuperset(rule.texts("stage"))
            and self.stages.isdisjoint(rule.texts("not_stage"))
        )

    def includes(self, layer: Options) -> bool:
        if rules := layer.groups("include"):
            return any(map(self.meets, rules))
        return not any(map(self.meets, layer.groups("exclude")))


class _Call(Call):
    def weight_key(self, index: int) -> Hashable:
        specs = self.options.items("param")
        spec = specs[index] if index < len(specs) else ""
        return (spec if isinstance(spec, str) else Options(spec).text("name", "")) or (self, index)

    def freeze(self) -> None:
        """Weights whose learning rate is 0 are not trained."""
        rates = [Options({"lr_mult": rate}) for rate in self.options.items("blobs_lr")]
        rates = rates or [Options({} if isinstance(spec, str) else spec) for spec in self.options.items("param")]
        for weight, rate in zip(self.net.ops[-1].weights, rates, strict=False):
            weight.trainable = weight.trainable and rate.number("lr_mult", 1) != 0


class CaffeNet(Net):
    def __init__(self, source: Source, state: State, job: Job, batch: int | None) -> None:
        super().__init__()
        self.job = job
        self.batch = batch
        self.assumptions: list[str] = []
        self._batch_in_file: int | None = None
        self._blobs: dict[str, Tensor] = {}
        try:
            self._declare_inputs(Options(source.net))
        except LayerError as error:
            raise source.error(f"input: {error}") from None
        layers = source.layers()
        for index, layer in enumerate(layers):
            try:
                if state.includes(layer):
                    self._add(layer, layers, index)
            except LayerError as error:
                raise source.error(about((layer.items("name") or [index])[0], error), layer.values) from None
        if not self.ops:
            raise source.error(f"has no layers in the {state.phase.upper()} phase")

    def _declare_inputs(self, net: Options) -> None:
        names, legacy = net.texts("input"), net.wholes("input_dim", least=1)
        given = [shape.wholes("dim", least=1) for shape in net.groups("input_shape")]
        given = given or [legacy[start : start + 4] for start in range(0, len(legacy), 4)]
        if len(given) != len(names) or len(legacy) % 4:
            raise LayerError("each needs one input_shape, or four input_dim lines")
        self._blobs = {name: self.input(self._fed(shape)) for name, shape in zip(names, given, strict=True)}

    def _fed(self, shape: Shape) -> Shape:
        """An input's shape under the job's batch. The job's `input_shape` is that of the net's first input."""
        if not shape:
            return shape
        if self._batch_in_file is None:
            self._batch_in_file = shape[0]
            self.batch = self.batch or shape[0]
            return (self.batch, *(self.job.input_shape or shape[1:]))
        return (self.batch or 1, *shape[1:]) if shape[0] == self._batch_in_file else shape

    def _add(self, layer: Options, layers: list[Options], index: int) -> None:
        if "layer" in layer:
            raise LayerError("is in Caffe's V0 format; convert the file with Caffe's upgrade_net_proto_text")
        label, bottoms, tops = layer.text("type"), layer.texts("bottom"), layer.texts("top")
        for bottom in bottoms:
            if bottom not in self._blobs:
                raise LayerError(self._missing(bottom, layers[index:]))
        call = _Call(self, layer.text("name", label), label, [self._blobs[name] for name in bottoms], layer)
        kind = fold(label)
        if kind in ("input", "dummydata"):
            outputs = self._declared(call, len(tops))
        elif kind in _DATA_LAYERS and not bottoms:
            outputs = self._data(call, *_DATA_LAYERS[kind], len(tops))
        else:
            result = (_RULES.get(kind) or unknown_layer(self.job, label, RULES))(call)
            outputs = result if isinstance(result, list) else [result]
        if len(tops) > len(outputs):
            raise LayerError(f"names {len(tops)} tops, but makes {len(outputs)}")
        for position, (top, bottom) in enumerate(zip(tops, bottoms, strict=False)):
            if top == bottom and outputs[position].shape == self._blobs[top].shape:
                outputs[position] = self._blobs[top]
        op = self.ops[-1]
        op.outputs = tuple(outputs)
        op.attrs["is_loss"] = layer.items("loss_weight")[:1] not in (["0"], ["0.0"]) and (
            op.kind == "loss" or "loss_weight" in layer
        )
        call.freeze()
        self._blobs.update(zip(tops, call.finish(outputs), strict=False))

    def _missing(self, bottom: str, later: list[Options]) -> str:
        if any(bottom in layer.items("top") for layer in later):
            return f"its bottom '{bottom}' is not made until this layer or a later one: a cycle, or layers out of order"
        return f"no layer of this phase makes its bottom '{bottom}'{did_you_mean(bottom, self._blobs)}"

    def _declared(self, call: Call, tops: int) -> list[Tensor]:
        options = call.options.group("input_param" if "input_param" in call.options else "dummy_data_param")
        given = [shape.wholes("dim", least=1) for shape in options.groups("shape")]
        if not given and "num" in options:
            columns = [options.sides(key, tops) for key in ("num", "channels", "height", "width")]
            given = list(zip(*columns, strict=True))
        if not given:
            given = [(self._need_batch(call, None), *self._need_sample(call))]
        if len(given) not in (1, tops):
            raise LayerError(f"has {len(given)} shapes for {tops} tops")
        return call.emit_many("data", map(self._fed, given if len(given) == tops else given * tops))

    def _data(self, call: Call, group: str, prefetches: bool, tops: int) -> list[Tensor]:
        options = call.options.group(group)
        batch = self._need_batch(call, options.whole("batch_size", 0) or None)
        shape = self._fed((batch, *self._sample(call, options)))
        if tops > 1 and not prefetches and group != "memory_data_param":
            self.assumptions.append(f"the further tops of '{call.name}' hold one value a sample")
        ready = options.whole("prefetch", _PREFETCHED_BATCHES) if prefetches else 1
        return call.emit_many("data", [shape, *[shape[:1]] * (tops - 1)], batches=ready)

    def _sample(self, call: Call, options: Options) -> Shape:
        transform = call.options.group("transform_param")
        resize = transform.group("resize_param")
        crop = transform.whole("crop_size", options.whole("crop_size", 0, least=0), least=0)
        height, width = (
            crop or resize.whole(key, 0) or options.whole(f"new_{key}", 0, least=0) or options.whole(key, 0)
            for key in ("height", "width")
        )
        if not (height and width):
            return self._need_sample(call)
        gray = transform.flag("force_gray") or not options.flag("is_color", True)
        channels = options.whole("channels", 0) or (1 if gray else 0)
        if not channels and len(transform.items("mean_value")) > 1:
            channels = len(transform.items("mean_value"))
        if not channels and not self.job.input_shape:
            self.assumptions.append(f"input_shape: {show((3, height, width))}, taking the images to have 3 channels")
        return channels or 3, height, width

    def _need_sample(self, call: Call) -> Shape:
        if self.job.input_shape is None:
            problem = f"is needed, since layer '{call.name}' takes its size from the data; write it like [3, 224, 224]"
            raise self.job.error("input_shape", problem)
        return self.job.input_shape

    def _need_batch(self, call: Call, in_file: int | None) -> int:
        if batch := in_file or self._batch_in_file or self.batch or self.job.batch_size:
            return batch
        raise self.job.error("batch_size", f"is needed, since layer '{call.name}' does not give one")
