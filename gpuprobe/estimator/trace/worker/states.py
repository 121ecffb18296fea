"""A model's weights, gradients and optimizer state, in one of two ways.

On one GPU with one of torch's optimizers, they are traced like everything else. Otherwise they are left out, and the
trace marks the moments at which `gpuprobe.estimator.trace.placing` puts this rank's share of them in.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .adapt import blocks
from .hollow import leaves
from .ledger import Ledger

_STATE = "optimizer state"


def _children_first(module: Any) -> Any:
    """The order in which `model.to(device)` moves them."""
    for child in module.children():
        yield from _children_first(child)
    yield module


class TracedStates:
    def __init__(self, model: Any, recipe: dict[str, Any], ledger: Ledger) -> None:
        self._model, self._recipe, self._ledger = model, recipe, ledger
        self.units: list[Any] = []
        for module in _children_first(model):
            for weight in module.parameters(recurse=False):
                ledger.block(weight).known = False
                ledger.place(weight, "weights")
            for buffer in module.buffers(recurse=False):
                ledger.place(buffer, "buffers")
        self._trained = [weight for weight in model.parameters() if weight.requires_grad]
        self._optimizer = None
        if recipe["optimizer"]:
            name, options = recipe["optimizer"]
            # On a GPU torch steps all the weights at once, which takes temporaries as large as all of them.
            ledger.part = _STATE
            foreach = not recipe["before_torch_2"]
            self._optimizer = getattr(torch.optim, name)(self._trained, lr=1e-3, foreach=foreach, **options)

    def mark(self, moment: str) -> None:
        if moment == "step":
            self._step()
        # Before torch 2, zero_grad kept the gradients and wrote zeros.
        elif moment == "clear" and not self._recipe["before_torch_2"]:
            self._model.zero_grad(set_to_none=True)

    def _step(self) -> None:
        for weight in self._trained:
            self._ledger.count_as(weight.grad, "gradients")
        if self._optimizer:
            self._optimizer.step()
            for value in leaves(list(self._optimizer.state.values())):
                self._ledger.count_as(value, _STATE)


class MarkedStates:
    """Unit 0 holds the weights that are in no repeated block. Each block is a unit after it."""

    def __init__(self, model: Any, recipe: dict[str, Any], ledger: Ledger) -> None:
        self._ledger = ledger
        self._in_backward = False
        modules = list(dict.fromkeys(blocks(model)))
        unit_of = {weight: unit for unit, block in enumerate(modules, 1) for weight in block.parameters()}
        self.units: list[Any] = [[] for _ in range(len(modules) + 1)]
        for unit, block in enumerate(modules, 1):
            block.register_forward_pre_hook(partial(self._entered, unit))
            block.register_forward_hook(partial(self._left, unit))
        for weight in model.parameters():
            unit = unit_of.get(weight, 0)
            self.units[unit].append([list(weight.shape), weight.element_size(), weight.requires_grad])
            ledger.block(weight).known = False
            ledger.place(weight, "weights", nbytes=0)
            if weight.requires_grad:
                weight.register_post_accumulate_grad_hook(partial(self._hand_over, unit))
        for buffer in model.buffers():
            ledger.place(buffer, "buffers")

    def mark(self, moment: str, unit: int = 0, nbytes: int = 0) -> None:
        if moment in ("forward", "backward"):
            self._in_backward = moment == "backward"
        self._ledger.marks.append([len(self._ledger.events), moment, unit, nbytes])

    def _entered(self, unit: int, *_: Any) -> None:
        if not self._in_backward:
            self.mark("unit", unit)

    def _left(self, unit: int, module: Any, args: Any, output: Any) -> None:
        if self._in_backward:
            return
        self.mark("leave", unit)
        if (result := next((tensor for tensor in leaves(output) if tensor.requires_grad), None)) is not None:
            result.register_hook(lambda _: self.mark("unit", unit))

    def _hand_over(self, unit: int, weight: Any) -> None:
        weight.grad = None
        self.mark("gradient", unit, weight.numel() * weight.element_size())
