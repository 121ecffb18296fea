"""Follows what a script is doing: its models' passes, its backward passes and its optimizers' steps."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from ..faults import calling_line
from ..hollow import leaves
from .ledger import HOST
from .session import Session

_STAGES = {
    "forward": "the forward pass",
    "backward": "the backward pass",
    "optimizer": "the optimizer's step",
    "evaluation": "evaluation",
    "generation": "generation",
}
_PARTS = {"backward": "temporaries", "optimizer": "temporaries"}


class Pass(NamedTuple):
    """One call of a model from outside any model."""

    model: int
    # The elements of its inputs.
    size: int
    phase: str
    # How many token ids it was given first, if that is what it runs on without gradients.
    tokens: int | None


class Activity:
    def __init__(self, session: Session) -> None:
        self._session, self._device, self._ledger = session, session.device, session.device.ledger
        self.passes: list[Pass] = []
        self.backwards = self.batches = self._steps = 0
        # The sum of those counts. A loop in whose iteration it does not change is left alone.
        self.ticks = 0
        self._phases = {"load"}
        self.has_optimizer = False
        # Of the batch that a loader gave last, and of the one that the first training pass used.
        self.last_batch_size: int | None = None
        self.batch_size: int | None = None
        # Parameter's id -> its elements, and whether it is trained.
        self.parameters: dict[int, tuple[int, bool]] = {}
        # Set by the loops: whether the innermost one has been running models without training them.
        self.in_inference_loop: Callable[[], bool] = lambda: False
        self.after_step: Callable[[], None] = lambda: None
        # While this is a list, a model runs once more and then gives the same output again.
        self.reused_outputs: list[Any] | None = None
        self._models: weakref.WeakKeyDictionary[Any, bool] = weakref.WeakKeyDictionary()
        self._trained: set[int] = set()
        self._stepping = 0

    @property
    def phases(self) -> list[str]:
        """Those that were seen, in their usual order."""
        return [phase for phase in ("load", *_STAGES) if phase in self._phases]

    @property
    def steps(self) -> int:
        """A script that has no optimizer updates its weights by hand, after each backward pass."""
        return self._steps if self.has_optimizer else self.backwards

    @property
    def is_busy(self) -> bool:
        """Whether the running code is inside a model, a backward pass, an optimizer or a dataset."""
        in_optimizer = self._stepping and self._ledger.phase == "optimizer"
        call = self._device.call
        return bool(call.module_depth or call.in_dataset or self._device.in_backward or in_optimizer)

    def install(self) -> None:
        call, start = torch.nn.Module._call_impl, torch.optim.Optimizer.__init__

        def call_module(module: Any, *args: Any, **kwargs: Any) -> Any:
            if not (self._device.call.module_depth or self._device.in_backward):
                self._begin_pass(module, (args, kwargs))
                if self.reused_outputs is not None and self.passes[-1].model == id(module):
                    if not self.reused_outputs:
                        self.reused_outputs.append(run_module(module, args, kwargs))
                    return self.reused_outputs[0]
            return run_module(module, args, kwargs)

        def run_module(module: Any, args: Any, kwargs: Any) -> Any:
            self._device.call.module_depth += 1
            try:
                return call(module, *args, **kwargs)
            finally:
                self._device.call.module_depth -= 1

        def start_optimizer(optimizer: Any, *args: Any, **kwargs: Any) -> None:
            self.has_optimizer = True
            start(optimizer, *args, **kwargs)

        torch.nn.Module._call_impl = call_module
        torch.optim.Optimizer.__init__ = start_optimizer
        torch.autograd.Variable._execution_engine = _Engine(torch.autograd.Variable._execution_engine, self)
        register_optimizer_step_pre_hook(self._begin_step)
        register_optimizer_step_post_hook(self._end_step)

    def enter(self, phase: str) -> None:
        self._ledger.phase, self._ledger.part = phase, _PARTS.get(phase, "activations")
        self._phases.add(phase)
        self._session.enter(_STAGES[phase])

    def took_batch(self, size: int | None) -> None:
        self.batches += 1
        self.ticks += 1
        self.last_batch_size = size

    def _begin_pass(self, model: Any, inputs: Any) -> None:
        tensors = list(leaves(inputs))
        if not self._is_on_gpu(model, tensors):
            return
        phase = self._phase_of(model)
        self.enter(phase)
        reads_tokens = tensors and not tensors[0].is_floating_point() and not torch.is_grad_enabled()
        tokens = tensors[0].numel() if reads_tokens else None
        self.passes.append(Pass(id(model), sum(each.numel() for each in tensors), phase, tokens))
        self.ticks += 1

    def _is_on_gpu(self, model: Any, inputs: list[Any]) -> bool:
        """Whether this is a model on a GPU, and not a transform or a loss. Labels its weights the first time."""
        try:
            is_model = self._models.get(model)
        except TypeError:  # It cannot be hashed.
            is_model = None
        if is_model is not None:
            return is_model
        weights = [each for each in model.parameters() if not torch.nn.parameter.is_lazy(each)]
        if weights and all(self._device.gpu_of(each) is HOST for each in (*inputs, *weights)):
            return False
        for buffer in model.buffers():
            self._ledger.count_as(buffer, "buffers")
        for weight in weights:
            self._ledger.count_as(weight, "weights")
            self.parameters[id(weight)] = getattr(weight, "ds_numel", weight.numel()), weight.requires_grad
        if isinstance(model, Hashable):
            self._models[model] = bool(weights)
        return bool(weights)

    def _phase_of(self, model: Any) -> str:
        learns = torch.is_grad_enabled()
        if learns and model.training:
            self._trained.update(() if id(model) in self._trained else map(id, model.modules()))
            return "forward"
        if not learns and _is_generating():
            return "generation"
        if not (self.has_optimizer or self.backwards):
            return "forward"
        # A frozen teacher or encoder runs in evaluation mode too, but as a part of a training step.
        is_evaluated = not model.training and id(model) in self._trained
        return "evaluation" if is_evaluated or self.in_inference_loop() else "forward"

    @contextmanager
    def backward(self) -> Iterator[None]:
        device = self._device
        if device.in_backward:  # Reentrant checkpointing runs one inside another.
            with device.showing_devices():
                yield
            return
        phase = self._ledger.phase
        if device.ledger.used_on_gpus:
            self.enter("backward")
        device.in_backward, device.ledger.backward_line = True, calling_line()
        try:
            with device.showing_devices():
                yield
        finally:
            device.in_backward, device.ledger.backward_line = False, None
        self.backwards += 1
        self.ticks += 1
        self.batch_size = self.batch_size or self.last_batch_size
        if device.call.module_depth and phase in _STAGES:
            self.enter(phase)
        elif self._stepping and device.ledger.used_on_gpus:
            self.enter("optimizer")

    def _begin_step(self, optimizer: Any, *_: Any) -> None:
        self._stepping += 1
        for group in optimizer.param_groups:
            for weight in group["params"]:
                self._ledger.count_as(weight.grad, "gradients")
        if self._ledger.used_on_gpus:
            self.enter("optimizer")

    def _end_step(self, optimizer: Any, *_: Any) -> None:
        self._stepping = max(0, self._stepping - 1)
        for value in leaves(list(optimizer.state.values())):
            self._ledger.count_as(value, "optimizer state")
        if not self._stepping:
            self._steps += 1
            self.ticks += 1
            self.after_step()


def _is_generating() -> bool:
    frame: Any = sys._getframe()
    while frame and not frame.f_code.co_name.lstrip("_").startswith("generate"):
        if "/diffusers/pipelines/" in frame.f_code.co_filename:
            break
        frame = frame.f_back
    return bool(frame)


class _Engine:
    """Autograd's engine, through which every backward pass starts."""

    def __init__(self, engine: Any, activity: Activity) -> None:
        self._engine, self._activity = engine, activity

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        with self._activity.backward():
            return self._engine.run_backward(*args, **kwargs)
