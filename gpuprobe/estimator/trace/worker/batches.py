"""A step's inputs and loss, where the job gives no `inputs` or no `step`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn import functional

from . import pretrained
from .faults import BadSetting
from .hollow import leaves


def example(model: Any, recipe: dict[str, Any], batch_size: int) -> Any:
    if pretrained.is_pretrained(model):
        return pretrained.example(model, recipe, batch_size)
    if recipe["input_shape"]:
        return torch.empty(batch_size, *recipe["input_shape"])
    if recipe["seq_len"]:
        return pretrained.token_ids(batch_size, recipe["seq_len"])
    raise BadSetting(
        "input_shape", "is needed to trace this model; or give `seq_len` for token ids, or `inputs` for anything else"
    )


def to_device(batch: Any, dtype: Any) -> Any:
    """A copy of the batch, as a data loader's would be moved to the GPU, with floats in the weights' type."""
    if isinstance(batch, torch.Tensor):
        return batch.to(dtype if dtype and batch.dtype == torch.float32 else batch.dtype, copy=True)
    if isinstance(batch, Mapping):
        moved = {name: to_device(item, dtype) for name, item in batch.items()}
        # Tokenizers return a mapping whose items are also attributes.
        return type(batch)(moved) if hasattr(batch, "data") else moved  # type: ignore[call-arg]
    if isinstance(batch, (tuple, list)):
        items = [to_device(item, dtype) for item in batch]
        return type(batch)(*items) if hasattr(batch, "_fields") else type(batch)(items)
    return batch


def call(model: Any, batch: Any) -> Any:
    if isinstance(batch, Mapping):
        return model(**batch)
    return model(*batch) if isinstance(batch, (tuple, list)) else model(batch)


def usual_loss(output: Any, batch: Any, *, cheapest: bool) -> tuple[Any, str]:
    """The loss that such an output is usually trained with, and its name."""
    own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    if isinstance(own, torch.Tensor):
        return own.mean() if own.dim() else own, "the model's own"
    results = [tensor for tensor in leaves(output) if tensor.requires_grad]
    if not results:
        raise BadSetting("step", "is needed: the model returned no tensor that has a gradient, to take a loss from")
    if scalars := [result for result in results if not result.dim()]:
        # What comes beside a loss, such as logits, is for the caller's metrics.
        return sum(scalars[1:], scalars[0]), "the model's own"
    if hasattr(output, "to_tuple"):
        # After its first field, an output of transformers holds hidden states and caches.
        results = results[:1]
    tokens = any(not tensor.is_floating_point() for tensor in leaves(batch))
    losses, names = zip(*(_loss_of(result, tokens, cheapest) for result in results))  # noqa: B905
    return sum(losses[1:], losses[0]), " and ".join(dict.fromkeys(names))


def _loss_of(result: Any, tokens: bool, cheapest: bool) -> tuple[Any, str]:
    if cheapest:
        return result.sum(), "the sum of the output"
    if result.shape[-1] > 1 and (result.dim() == 2 or (tokens and result.dim() == 3)):
        logits = result.flatten(0, -2)
        return functional.cross_entropy(logits, logits.new_zeros(len(logits), dtype=torch.long)), "cross-entropy"
    return functional.mse_loss(result, torch.empty_like(result)), "mean squared error"
