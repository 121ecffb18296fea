"""Builds a Keras model's graph: sequential, functional, and either inside the other."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from gpuprobe.estimator.graph.json_file import JsonFile
from gpuprobe.estimator.graph.keras import layers as keras_layers
from gpuprobe.estimator.graph.keras import operations as keras_operations
from gpuprobe.estimator.graph.keras import sequences as keras_sequences
from gpuprobe.estimator.graph.keras.call import ITEMSIZES, Arguments, KerasCall, leaves
from gpuprobe.estimator.graph.keras.wiring import (
    Link,
    Node,
    WiringError,
    arguments_of,
    in_order,
    linked,
    numbered,
    resolved,
)
from gpuprobe.estimator.graph.model import Net, batch_of, unknown_layer
from gpuprobe.estimator.graph.network import Tensor
from gpuprobe.estimator.graph.options import Options, whole_number
from gpuprobe.estimator.graph.shapes import LayerError, show
from gpuprobe.job.spec import Job
from gpuprobe.text import fold

_RULES = keras_layers.RULES | keras_sequences.RULES
_DEEPEST = 32


class Scope(NamedTuple):
    """Where a layer stands among nested models and wrappers."""

    path: tuple[Hashable, ...] = ()
    prefix: str = ""
    trainable: bool = True


def config_of(spec: Options) -> Options:
    # Until Keras 2.2.3 a Sequential's config was the bare list of its layers.
    config = spec.values.get("config")
    return Options({"layers": config}) if isinstance(config, list) else spec.group("config")


def is_model(spec: Options) -> bool:
    config = config_of(spec)
    return "layers" in config and (spec.text("class_name") == "Sequential" or "output_layers" in config)


def _name_of(spec: Options) -> str:
    return spec.text("name", "") or config_of(spec).text("name", "") or spec.text("class_name")


def _built_for(spec: Options) -> list[Any]:
    return spec.group("build_config").items("input_shape")


class KerasNet(Net):
    def __init__(self, job: Job, file: JsonFile) -> None:
        super().__init__()
        self.job = job
        self.file = file
        self.batch: int | None = None
        self.unmodelled: list[str] = []
        self._calls: Counter[str] = Counter()
        self._first_named: dict[tuple[str, str], Hashable] = {}

    def model(self, spec: Options, given: Sequence[Tensor] | None, scope: Scope) -> list[Tensor]:
        """The model's outputs. `given` are a nested model's inputs; the outermost makes its own."""
        config = config_of(spec)
        scope = scope._replace(trainable=scope.trainable and config.flag("trainable", True))
        if "output_layers" in config:
            return self._functional(config, given, scope)
        return self._sequential(spec, given, scope)

    def _sequential(self, spec: Options, given: Sequence[Tensor] | None, scope: Scope) -> list[Tensor]:
        layers = config_of(spec).groups("layers")
        if given is None:
            built = config_of(spec).items("build_input_shape") or _built_for(spec)
            given = [self._input(layers[0], built)]
        outputs = list(given)
        for index, layer in enumerate(layers):
            if layer.text("class_name") != "InputLayer":
                recorded = _built_for(layer), _built_for(layers[index + 1]) if index + 1 < len(layers) else None
                arguments = Arguments([outputs[0] if len(outputs) == 1 else outputs], {}, recorded)
                outputs = self._layer(layer, arguments, scope, index)
        return outputs

    def _functional(self, config: Options, given: Sequence[Tensor] | None, scope: Scope) -> list[Tensor]:
        layers = {_name_of(layer): layer for layer in config.groups("layers")}
        starts, ends = (list(leaves(linked(config.values.get(key)), Link)) for key in ("input_layers", "output_layers"))
        if not starts or not ends or any(link.layer not in layers for link in starts + ends):
            raise LayerError("input_layers and output_layers must name layers of the model")
        if given is None:
            given = [self._input(layers[link.layer], []) for link in starts]
        if len(given) < len(starts):
            raise LayerError(f"takes {len(starts)} inputs, but is given {len(given)}")
        inputs = {link.layer: tensor for link, tensor in zip(starts, given, strict=False)}
        made: dict[tuple[str, int], list[Tensor]] = {}

        def find(link: Link) -> Tensor:
            outputs = [inputs[link.layer]] if link.layer in inputs else made.get((link.layer, link.call), [])
            if not 0 <= link.output < len(outputs):
                raise LayerError(f"reads output {link.output} of '{link.layer[:80]}', which has {len(outputs)}")
            return outputs[link.output]

        nodes = self._nodes(layers, ends, set(inputs))
        recorded = {link[:2]: link.shape for node in nodes for link in node.links() if link.output == 0}
        for node in nodes:
            try:
                positional, named = resolved([node.arguments.positional, node.arguments.named], find)
            except LayerError as error:
                raise self.file.error(node.layer, error) from None
            shapes = next((link.shape for link in node.links()), None), recorded.get(node[:2])
            made[node[:2]] = self._layer(layers[node.layer], Arguments(positional, named, shapes), scope, node.layer)
        return [find(link) for link in ends]

    def _nodes(self, layers: dict[str, Options], ends: list[Link], inputs: set[str]) -> list[Node]:
        nodes = []
        for name, layer in layers.items():
            try:
                nodes += [
                    Node(name, call, arguments_of(each)) for call, each in enumerate(layer.items("inbound_nodes"))
                ]
            except LayerError as error:
                raise self.file.error(name, error) from None
        try:
            return in_order(numbered(nodes, ends), inputs)
        except WiringError as error:
            raise self.file.error(error.layer, error) from None

    def _input(self, layer: Options, built: list[Any]) -> Tensor:
        config, name = config_of(layer), _name_of(layer)
        try:
            written = config.items("batch_shape") or config.items("batch_input_shape") or built
            sides = [None if side is None else whole_number(side, "the input's shape", 1) for side in written]
            self.batch = self.batch or batch_of(self.job, sides[0] if sides else None)
            sample = sides[1:]
            if self.job.input_shape and not self.inputs:
                sample = list(self.job.input_shape)
            if sample.count(None) == 1 and self.job.seq_len:
                sample[sample.index(None)] = self.job.seq_len
            if None in sample or not (sides or sample):
                key = "seq_len" if sample.count(None) == 1 else "input_shape"
                has = f"has the shape {show(side or '?' for side in sample)}" if sample else "has no shape"
                raise self.job.error(key, f"is needed, since the model's input '{name[:80]}' {has}")
            dtype = str(config.one("dtype", "float32")) if layer.text("class_name") == "InputLayer" else "float32"
            shape = (self.batch, *(side or 0 for side in sample))
            return self.input(shape, ITEMSIZES.get(dtype, 4), "float" in dtype)
        except LayerError as error:
            raise self.file.error(name, error) from None

    def _layer(self, spec: Options, arguments: Arguments, scope: Scope, key: Hashable) -> list[Tensor]:
        name = _name_of(spec)
        try:
            call = self._call(spec, arguments, scope, key)
            inner = Scope((call.identity,), f"{call.name}/", call.trainable)
            if call.name.count("/") > _DEEPEST + name.count("/") and is_model(spec):
                raise LayerError("is nested too deeply")
            result = self.model(spec, call.inputs, inner) if is_model(spec) else self._apply(call, spec, inner)
            if not result:
                raise LayerError("has no output")
            return call.finish(result)
        except LayerError as error:
            raise self.file.error(name, error) from None

    def _call(self, spec: Options, arguments: Arguments, scope: Scope, key: Hashable) -> KerasCall:
        config, name = config_of(spec), scope.prefix + _name_of(spec)
        self._calls[name] += 1
        name += f" (call {self._calls[name]})" if self._calls[name] > 1 else ""
        # A registered class is saved as `package>Name`.
        call = KerasCall(self, name, spec.text("class_name").rpartition(">")[2], arguments.tensors(), config)
        call.arguments = arguments
        # A layer that two models share is marked where it appears again, but not always where it first does.
        first = self._first_named.setdefault((call.label, _name_of(spec)), (*scope.path, key))
        call.identity = first if "shared_object_id" in spec else (*scope.path, key)
        call.trainable = scope.trainable and config.flag("trainable", True)
        policy = config.one("dtype", "float32")
        policy = Options(policy).group("config").values if isinstance(policy, dict) else {"name": policy}
        dtype = str(policy.get("name") or policy.get("source_name"))
        call.itemsize = ITEMSIZES.get(dtype.removeprefix("mixed_"), 4)
        call.weight_itemsize = ITEMSIZES.get(dtype, 4)
        if "mode" in policy or "_from_" in dtype:
            self.unmodelled.append("the model's quantized layers")
        if "lora_rank" in config:
            self.unmodelled.append("the model's LoRA adapters")
        return call

    def _apply(self, call: KerasCall, spec: Options, inner: Scope) -> Tensor | list[Tensor]:
        def wrap(key: str, layer: Options, inputs: Sequence[Tensor]) -> list[Tensor]:
            first = len(self.rows)
            outputs = self._layer(layer, Arguments(list(inputs)), inner, key)
            call.own_weights += [weight for row in self.rows[first:] for weight in row.weights]
            del self.rows[first:]
            return outputs

        call.wrap = wrap
        operation = keras_operations.operation_name(call.label, call.options, spec.text("module", ""))
        if operation is None and call.label not in _RULES and "trainable" not in call.options:
            # An HDF5 file does not mark its operations, but only layers say whether they are trainable.
            operation = fold(call.label) if fold(call.label) in keras_operations.RULES else None
        if rule := keras_operations.RULES.get(operation) if operation else _RULES.get(call.label):
            return rule(call)
        # These have no weights, so a shape is all that must be known of them.
        output = keras_layers.declared_lambda(call) if call.label == "Lambda" else None
        if output is None and (operation or call.label == "Lambda"):
            output = _as_recorded(call)
        label = call.options.text("function") if call.label == "TFOpLambda" else call.label
        return output or unknown_layer(self.job, label, _RULES)(call)


def _as_recorded(call: KerasCall) -> Tensor | None:
    """The output that Keras 3 wrote down, if it still holds for this input."""
    before, after = call.arguments.recorded
    if not before or not after:
        return None
    if before == after:
        return call.emit("activation")
    if before[1:] != list(call.shape[1:]) or after[0] != before[0] or None in after[1:]:
        return None
    return call.emit("activation", (*call.shape[:1], *(whole_number(side, "a shape") for side in after[1:])))
