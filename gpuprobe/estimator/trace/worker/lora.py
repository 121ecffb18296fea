"""Adds LoRA adapters to a built model, where PEFT would put them and with the operations that it would run."""

from __future__ import annotations

import importlib
from typing import Any

import torch
from torch import nn

from .faults import BadSetting
from .pretrained import is_pretrained

_FUSED_QKV = ("query_key_value", "qkv", "qkv_proj", "c_attn", "Wqkv")
# What other families call the modules of a Llama.
_ALSO_CALLED = {
    "q_proj": ("query", "q", "q_lin", *_FUSED_QKV),
    "k_proj": ("key", "k", "k_lin", *_FUSED_QKV),
    "v_proj": ("value", "v", "v_lin", *_FUSED_QKV),
    "o_proj": ("out_proj", "o", "out_lin", "attn.c_proj", "attn.proj", "attention.dense", "attention.output.dense"),
    "gate_proj": ("gate_up_proj", "wi_0", "w1"),
    "up_proj": ("gate_up_proj", "fc1", "c_fc", "wi", "wi_1", "w3", "lin1", "dense_h_to_4h", "intermediate.dense"),
    "down_proj": ("fc2", "mlp.c_proj", "wo", "w2", "lin2", "dense_4h_to_h", "output.dense"),
}
_MLP = ("gate_proj", "up_proj", "down_proj")
# The heads that are new in a model of transformers that classifies. PEFT trains them whole.
_CLASSIFIERS = ("classifier", "score", "qa_outputs")
# A bare weight of a mixture of experts -> the targets that name it, and how many layers are fused in it.
# https://github.com/huggingface/peft/blob/v0.22.0/src/peft/utils/transformers_weight_conversion.py
_EXPERT_WEIGHTS = {
    "gate_up_proj": (("gate_proj", "up_proj", "gate_up_proj", "w1", "w3", "mlp", "all-linear"), 2),
    "down_proj": (("down_proj", "w2", "mlp", "all-linear"), 1),
    "gate.weight": (("gate", "all-linear"), 1),
}


class _Adapter(nn.Module):  # type: ignore[misc]
    """The adapter of a linear layer, which adds to the layer's result."""

    def __init__(self, inputs: int, outputs: int, rank: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.down, self.up = nn.Linear(inputs, rank, bias=False), nn.Linear(rank, outputs, bias=False)

    def forward(self, source: Any, result: Any) -> Any:
        source = source.to(self.down.weight.dtype)
        return (result + self.up(self.down(self.dropout(source))) * 2).to(result.dtype)


def _adapt_layer(module: Any, rank: int, dropout: float, in_fp32: bool) -> None:
    shape = module.weight.shape
    inputs, outputs = reversed(shape) if isinstance(module, nn.Linear) else shape
    module.adapter = _Adapter(inputs, outputs, rank, dropout).to(torch.float32 if in_fp32 else module.weight.dtype)
    module.register_forward_hook(lambda layer, args, result: layer.adapter(args[0], result))


def _adapt_weight(module: Any, name: str, rank: int, in_fp32: bool) -> None:
    """While `module` runs, its weight `name` is a copy with the adapter added in."""
    weight = getattr(module, name)
    *stack, rows, columns = weight.shape
    dtype = torch.float32 if in_fp32 else weight.dtype
    left, right = (nn.Parameter(torch.empty(*stack, *shape, dtype=dtype)) for shape in ((rows, rank), (rank, columns)))
    module.register_parameter(f"{name}_left", left)
    module.register_parameter(f"{name}_right", right)

    def merge(*_: Any) -> None:
        with torch.autocast("cuda", enabled=False):
            add = torch.baddbmm if stack else torch.addmm
            vars(module)[name] = add(weight, left.to(weight.dtype), right.to(weight.dtype))

    def restore(*_: Any) -> None:
        vars(module).pop(name, None)

    module.register_forward_pre_hook(merge)
    module.register_forward_hook(restore, always_call=True)


def add_adapters(model: Any, rank: int, targets: list[str], dropout: float, in_fp32: bool) -> None:
    pretrained = is_pretrained(model)
    head = model.get_output_embeddings() if pretrained else None
    classifiers = [child for name, child in model.named_children() if pretrained and name in _CLASSIFIERS]
    whole = {module for classifier in classifiers for module in classifier.modules()}
    # MultiheadAttention never calls its subclass of Linear, so an adapter there would not run.
    linears = {
        f".{name}": module
        for name, module in model.named_modules()
        if (type(module) is nn.Linear or type(module).__name__.endswith(("Conv1D", "FalconLinear")))
        and module not in whole
    }
    weights = _expert_weights(model) if pretrained else []
    chosen: dict[str, None] = {}
    for target in targets:
        if target == "all-linear":
            found = [name for name, module in linears.items() if module is not head]
        else:
            found = [name for each in (_MLP if target == "mlp" else [target]) for name in _named(each, linears)]
        names_experts = any(target in _EXPERT_WEIGHTS[kind][0] for _, kind in weights)
        # An MLP without a gate has nothing in that place.
        if not (found or names_experts or (target == "gate_proj" and "up_proj" in targets)):
            names = ", ".join(list(dict.fromkeys(name.rpartition(".")[2] for name in linears))[:12]) or "none"
            raise BadSetting("lora", f"no linear layer is called {target!r}; the model has {names}")
        chosen.update(dict.fromkeys(found))
    model.requires_grad_(False)
    for classifier in classifiers:
        classifier.requires_grad_(True)
    for name in chosen:
        _adapt_layer(linears[name], rank, dropout, in_fp32)
    for module, kind in weights:
        naming, fused = _EXPERT_WEIGHTS[kind]
        if any(target in naming for target in targets):
            _adapt_weight(module, kind.rpartition(".")[2], rank * fused, in_fp32)


def _expert_weights(model: Any) -> list[tuple[Any, str]]:
    """The stacked experts and their routers, each as its module and its key in `_EXPERT_WEIGHTS`."""
    found = [
        (module, kind)
        for path, module in model.named_modules()
        for name, _ in module.named_parameters(recurse=False)
        for kind in _EXPERT_WEIGHTS
        if f"{path}.{name}".endswith(f".{kind}") and type(module) is not nn.Linear
    ]
    return found if found and _peft_adapts_experts(model.config.model_type) else []


def _peft_adapts_experts(family: str) -> bool:
    """PEFT adapts them in the families whose experts were linear layers before transformers 5."""
    try:
        patterns = importlib.import_module("transformers.conversion_mapping")._MODEL_TO_CONVERSION_PATTERN
    except (ImportError, AttributeError):
        return True
    return patterns.get(family, family) in ("mixtral", "qwen2_moe")


def _named(target: str, names: dict[str, Any]) -> list[str]:
    own = [name for name in names if name.endswith(f".{target}")]
    found = own or [name for name in names if name.endswith(tuple(f".{each}" for each in _ALSO_CALLED.get(target, ())))]
    # BERT has an output.dense in its attention too.
    return [name for name in found if target != "down_proj" or ".attention." not in name]
