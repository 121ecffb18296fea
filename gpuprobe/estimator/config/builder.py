"""Records a forward pass, an operation at a time. Only sizes matter, so a tensor is a count and an itemsize."""

from __future__ import annotations

from math import prod

from gpuprobe.estimator.config.architecture import Architecture
from gpuprobe.estimator.config.settings import Settings
from gpuprobe.estimator.core.autograd import Operation, Parameter, Stage, Value
from gpuprobe.estimator.core.timeline import ACTIVATIONS, LOGITS

WEIGHT_COPIES = "weight copies"

Sizes = tuple[int, ...]


class Builder:
    def __init__(self, architecture: Architecture, settings: Settings, batch: int, training: bool) -> None:
        self.architecture = architecture
        self.settings = settings
        self.profile = settings.profile
        self.batch = batch
        self.training = training
        # The itemsize of matrix products.
        self.compute = 2 if settings.autocast else settings.itemsize
        # A classifier is new, so LoRA trains it whole.
        self.in_classifier = False
        self.stages: list[Stage] = []
        # Tensors held by local variables of the function that runs the layers, and freed when it returns.
        self.around_layers: list[Value] = []

    def begin(self, name: str, kind: str, indices: tuple[int, ...] = ()) -> None:
        self.stage = Stage(name, kind, indices)
        self.stages.append(self.stage)

    def end(self, output: Value, *shape: int) -> Value:
        self.stage.output, self.stage.shape = output, (self.batch, *shape)
        return output

    def given(self, count: int, itemsize: int, part: str = ACTIVATIONS, needs_gradient: bool = False) -> Value:
        value = Value(count, itemsize, needs_gradient, part)
        self.stage.given.append(value)
        return value

    def parameter(self, *shape: int, itemsize: int = 0, adapter: bool = False, stored: Sizes = ()) -> Parameter:
        count, itemsize = prod(shape), itemsize or self.settings.itemsize
        trained = self.training and (adapter or self.settings.adapters is None or self.in_classifier)
        parameter = Parameter(count, itemsize, trained, shape=shape, stored=stored or (count * itemsize,))
        parameter.adapter, parameter.trainable = adapter, trained
        self.stage.parameters.append(parameter)
        return parameter

    def op(
        self,
        inputs: tuple[Value, ...],
        count: int,
        itemsize: int,
        saves: tuple[Value, ...] = (),
        *,
        keeps: Sizes = (),
        scratch: Sizes = (),
        backward: Sizes = (),
        passes_gradient: bool = False,
        saves_output: bool = False,
        part: str = ACTIVATIONS,
    ) -> Value:
        output = Value(count, itemsize, False, part, None, 1)
        reads, differentiated = [output], []
        for value in inputs:
            if value.needs_gradient:
                differentiated.append(value)
            storage = value.base or value
            if type(storage) is not Parameter:
                storage.uses += 1
                reads.append(storage)
            elif value.needs_gradient:
                storage.uses += 1
        saved = [output] if saves_output else []
        if differentiated:
            output.needs_gradient = True
            for value in saves:
                if type(value) is not Parameter:
                    saved.append(value.base or value)
        self.stage.ops.append(
            Operation((output,), reads, differentiated, saved, keeps, scratch, backward, passes_gradient)
        )
        return output

    def hold(self, *values: Value) -> None:
        """Keeps `values` alive up to this point, as a Python variable would."""
        reads = [value.base or value for value in values]
        for value in reads:
            value.uses += 1
        self.stage.ops.append(Operation((), reads, [], []))

    def keep(self, value: Value) -> Value:
        """Keeps `value` alive until the step is over, and returns it."""
        storage = value.base or value
        storage.uses += 1
        self.stage.returned.append(storage)
        return value

    def keep_in_graph(self, value: Value) -> None:
        """Keeps `value` alive for as long as this step's autograd graph is."""
        storage = value.base or value
        storage.uses += 1
        self.stage.in_graph.append(storage)

    def share(self, value: Value) -> Value:
        """Keeps `value` alive for as long as any layer may read or save it, and returns it."""
        if self.training:
            return self.keep(value)
        self.around_layers.append(value)
        return value

    def split(self, x: Value, *counts: int) -> tuple[Value, ...]:
        """Returns views of `x` with these element counts. Each keeps all of `x` alive."""
        storage = x.base or x
        views = tuple(Value(count, x.itemsize, x.needs_gradient, x.part, storage) for count in counts)
        self.stage.ops.append(Operation(views, [], [x] if x.needs_gradient else [], []))
        return views

    def copy(self, x: Value, part: str = ACTIVATIONS) -> Value:
        return self.op((x,), x.count, x.itemsize, passes_gradient=True, part=part)

    def scale(self, x: Value) -> Value:
        return self.op((x,), x.count, x.itemsize, part=LOGITS if x.part == LOGITS else ACTIVATIONS)

    def cast(self, x: Value, itemsize: int) -> Value:
        if x.itemsize == itemsize:
            return x
        if type(x) is not Parameter:
            return self.op((x,), x.count, itemsize, part=LOGITS if x.part == LOGITS else ACTIVATIONS)
        cast = self.op((x,), x.count, itemsize, part=WEIGHT_COPIES)
        if self.settings.autocast and (x.adapter or self.settings.adapters is None):
            cast.uses += 1
            self.stage.cached.append(cast)
        return cast

    def add(self, x: Value, y: Value) -> Value:
        return self.op((x, y), max(x.count, y.count), max(x.itemsize, y.itemsize), passes_gradient=True)

    def multiply(self, x: Value, y: Value) -> Value:
        return self.op((x, y), max(x.count, y.count), max(x.itemsize, y.itemsize), self.factors(x, y))

    @staticmethod
    def factors(x: Value, y: Value) -> tuple[Value, ...]:
        """What a product saves: each factor, if the other needs a gradient."""
        if x.needs_gradient:
            return (x, y) if y.needs_gradient else (y,)
        return (x,) if y.needs_gradient else ()

    def dropout(self, x: Value, on: bool = True) -> Value:
        if not (on and self.training):
            return x
        return self.op((x,), x.count, x.itemsize, keeps=(x.count,))
