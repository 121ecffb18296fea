"""Builds the job's model and runs its steps, as an ordinary training loop would."""

from __future__ import annotations

import inspect
import random
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from . import adapt, batches, lora, pretrained
from .faults import BadSetting
from .hollow import leaves
from .layers import listing_layers
from .states import MarkedStates, TracedStates

# The optimizer's state appears during the first step, so the second is the first that holds everything.
_STEPS = 2

Report = Callable[[str], None]


def trace(device: Any, code: dict[str, Any], recipe: dict[str, Any], batch_size: int, enter: Report) -> dict[str, Any]:
    """The fields of `gpuprobe.estimator.trace.messages.Trace`."""
    random.seed(0)
    torch.default_generator.manual_seed(0)
    enter("building the model")
    run = _Loop(device, code, recipe)
    enter("making the inputs")
    evaluation_size = batch_size if recipe["evaluates_alike"] else recipe["eval_batch_size"]
    # Each step gets a copy of these, so they stay on the host wherever they were made.
    with device.from_host():
        batch = run.example(batch_size)
        evaluation = run.example(evaluation_size) if evaluation_size else None
    run.prepare(batch)

    ledger = device.ledger
    ledger.recording = True
    states = (MarkedStates if recipe["marks_states"] else TracedStates)(run.model, recipe, ledger)
    device.place_sent()
    if recipe["train"]:
        run.train(batch, evaluation, states.mark, enter)
    else:
        enter("the forward pass")
        run.infer(batch, states.mark, "generation" if recipe["new_tokens"] else "forward")
    ledger.recording = False
    if recipe["attention"] and not (device.attends or pretrained.is_pretrained(run.model)):
        device.assumptions[f"attention {recipe['attention']} is not used: the model never calls sdpa"] = None

    versions = {"torch": torch.__version__, "cuda": torch.version.cuda}
    versions["transformers"] = getattr(sys.modules.get("transformers"), "__version__", None)
    return {
        "batch_size": batch_size,
        "sizes": ledger.sizes,
        "parts": ledger.parts,
        "events": ledger.events,
        "convolutions": ledger.convolutions,
        "units": states.units,
        "marks": ledger.marks,
        "phases": run.phases,
        "layers": run.layers,
        "parameters": run.parameters,
        "trainable_parameters": sum(each.numel() for each in run.model.parameters() if each.requires_grad),
        "versions": {name: str(version) for name, version in versions.items() if version},
        "assumptions": list(device.assumptions),
        "unmodelled": run.unmodelled,
        "left_out": run.left_out,
        "is_pretrained": pretrained.is_pretrained(run.model),
    }


def _called(key: str, function: Any, *args: Any, **kwargs: Any) -> Any:
    """Calls `function`. Arguments that do not fit its signature are reported as an error in the job's `key`."""
    try:
        inspect.signature(function).bind(*args, **kwargs)
    except TypeError as error:
        raise BadSetting(key, f"{getattr(function, '__name__', 'it')}() cannot be called: {error}") from None
    except ValueError:  # It has no signature to check.
        pass
    return function(*args, **kwargs)


class _Loop:
    def __init__(self, device: Any, code: dict[str, Any], recipe: dict[str, Any]) -> None:
        self._device, self._code, self._recipe = device, code, recipe
        self._dtype = getattr(torch, recipe["weight_type"]) if recipe["weight_type"] else None
        self.layers: list[dict[str, Any]] = []
        self.parameters = 0
        self.unmodelled: list[str] = []
        self.left_out: list[str] = []
        self.phases = [(0, "load")]
        if recipe["config"]:
            self.model = pretrained.from_config(recipe["config"], self._dtype or torch.float32, recipe["attention"])
            names = [str(name) for name in recipe["config"].get("architectures") or ()]
            if names and (built := type(self.model).__name__).lower() not in map(str.lower, names):
                self.left_out.append(f"the class {names[0][:80]!r}, in whose place {built} was traced")
            return
        self.model = _called("model_args", code["model"], **recipe["model_args"])
        if not isinstance(self.model, torch.nn.Module):
            raise BadSetting("model", f"it returned a {type(self.model).__name__}, not a torch.nn.Module")
        if self._dtype:
            self.model.to(self._dtype)
        if recipe["attention"]:
            adapt.choose_attention(self.model, recipe["attention"])

    def example(self, batch_size: int) -> Any:
        if "inputs" in self._code:
            batch = _called("inputs", self._code["inputs"], batch_size)
            if batch is None:
                raise BadSetting("inputs", "it returned None, not a tensor, a tuple or a dict")
            return batch
        if pretrained.is_pretrained(self.model) and pretrained.takes_tokens(self.model):
            if self._recipe["input_shape"]:
                raise BadSetting("input_shape", "this model is given tokens; to add images or sound, give `inputs`")
            if any(getattr(self.model.config, f"{kind}_config", None) for kind in ("vision", "audio")):
                self._device.assumptions["the inputs are text alone; to add images or sound, give `inputs`"] = None
        return batches.example(self.model, self._recipe, batch_size)

    def prepare(self, batch: Any) -> None:
        model, recipe = self.model, self._recipe
        if any(map(torch.nn.parameter.is_lazy, model.parameters())):
            # Lazy modules learn their sizes from a first pass.
            with torch.no_grad():
                self._forward(batches.to_device(batch, self._dtype))
        if any(weight.is_meta for weight in model.parameters()):
            model.to_empty(device="cpu")
        self.parameters = sum(weight.numel() for weight in model.parameters())
        if recipe["lora"]:
            lora.add_adapters(model, **recipe["lora"])
        if recipe["train"] and not any(weight.requires_grad for weight in model.parameters()):
            raise BadSetting("task", "the model has no trainable parameter; did you mean `task: infer`?")
        if recipe["checkpointing"] and (how := adapt.checkpoint_activations(model)):
            self._device.assumptions[how] = None
            for block in adapt.blocks(model):
                block.register_forward_hook(self._count_checkpoint)
        elif recipe["checkpointing"]:
            self.unmodelled.append("gradient_checkpointing: the model has no repeated blocks to recompute")
        if recipe["train"] and pretrained.is_pretrained(model):
            for module in model.modules():
                if hasattr(getattr(module, "config", None), "use_cache"):
                    module.config.use_cache = False
        # A model in training mode may have parts that its builder froze in evaluation mode.
        if not (recipe["train"] and model.training):
            model.train(recipe["train"])

    def _count_checkpoint(self, module: Any, args: Any, output: Any) -> None:
        if torch.is_grad_enabled() and not self._device.in_backward:
            self._device.ledger.count_as(next(leaves(output), None), "checkpoints")

    def _begin(self, phase: str) -> None:
        self.phases.append((len(self._device.ledger.sizes), phase))

    def _autocast(self) -> Any:
        name = self._recipe["autocast_type"]
        return torch.autocast("cuda", getattr(torch, name)) if name else nullcontext()

    def _forward(self, batch: Any) -> Any:
        with self._autocast():
            if "step" in self._code:
                return _called("step", self._code["step"], self.model, batch)
            if "inputs" in self._code:
                _check_arguments(self.model, batch)
            return batches.call(self.model, batch)

    def _loss(self, output: Any, batch: Any) -> Any:
        if "step" not in self._code:
            with self._autocast():
                loss, name = batches.usual_loss(output, batch, cheapest=self._recipe["loss"] == "none")
            self._device.assumptions[f"the loss is {name}"] = None
            return loss
        # Several losses, as a detector returns, are summed.
        terms = leaves(output["loss"] if isinstance(output, Mapping) and "loss" in output else output)
        losses = [term for term in terms if term.numel() == 1 and term.requires_grad]
        if not losses:
            raise BadSetting("step", "it must return the loss: a tensor of one number, which has a gradient")
        return sum(losses[1:], losses[0])

    def _on_device(self, batch: Any) -> Any:
        ledger = self._device.ledger
        ledger.part = "inputs"
        with self._device.from_host():
            batch = batches.to_device(batch, self._dtype)
        ledger.part = "activations"
        return batch

    def train(self, example: Any, evaluation: Any, mark: Report, enter: Report) -> None:
        # Trainer clears the gradients after a step. Many hand-written loops clear them just before the backward
        # pass, which is the order that needs more.
        by_trainer = pretrained.is_pretrained(self.model)
        moment = "after the optimizer's step" if by_trainer else "between the forward and the backward pass"
        self._device.assumptions[f"gradients are cleared {moment}"] = None
        for step in range(1, _STEPS + 1):
            for earlier_passes in range(2 if self._recipe["accumulates"] else 1):
                enter(f"the forward pass of step {step}")
                self._begin("forward")
                # These names hold the last pass's tensors until they are rebound.
                batch = self._on_device(example)
                mark("forward")
                with nullcontext() if self.layers else listing_layers(self.model, self.layers):
                    output = self._forward(batch)
                loss = self._loss(output, batch)
                mark("end")
                if not (by_trainer or earlier_passes):
                    mark("clear")
                enter(f"the backward pass of step {step}")
                self._device.ledger.part = "temporaries"
                self._begin("backward")
                mark("backward")
                self._backward(loss)
                mark("end")
            enter(f"the optimizer's step {step}")
            self._begin("optimizer")
            mark("step")
            if by_trainer:
                mark("clear")
        if evaluation is not None:
            enter("the evaluation pass")
            if by_trainer:
                del batch, output, loss
            mark("evaluation")
            self.model.eval()
            self.infer(evaluation, mark, "evaluation")

    def _backward(self, loss: Any) -> None:
        # Tensor.backward would switch the CUDA shim off, and checkpointed code runs again in here.
        self._device.in_backward = True
        torch.autograd.Variable._execution_engine.run_backward(
            (loss,), (torch.ones_like(loss),), False, False, (), allow_unreachable=True, accumulate_grad=True
        )
        self._device.in_backward = False

    def infer(self, example: Any, mark: Report, phase: str) -> None:
        self._begin(phase)
        with torch.no_grad(), nullcontext() if self.layers else listing_layers(self.model, self.layers):
            batch = self._on_device(example)
            mark("forward")
            if phase == "generation":
                with self._autocast():
                    pretrained.generate(self.model, batch, self._recipe["new_tokens"], self._device.ledger)
            else:
                pretrained.count_cache(self._forward(batch), self._device.ledger)
            mark("end")


def _check_arguments(model: Any, batch: Any) -> None:
    args, kwargs = (
        ((), batch) if isinstance(batch, Mapping) else (batch if isinstance(batch, (tuple, list)) else [batch], {})
    )
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except TypeError as error:
        raise BadSetting(
            "inputs", f"the model does not take these ({error}); if they hold labels, add `step`"
        ) from None
    except ValueError:  # It has no signature to check.
        pass
