"""Gives small tensors of unknown values something that a healthy run could hold, for the script to read.

They stay unknown: the values let logging, metrics and stopping rules go on, and never set a size.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from ..device import Kind
from ..hollow import leaves
from ..values import NOISE
from .ledger import HOST, ScriptLedger

# It passes for a loss, an accuracy, a probability or a norm, and has a logarithm and an inverse.
FLOAT = 0.5
_MOST_FLOATS = 64
# Enough for predictions and token ids. Larger ones are packed weights.
_MOST_INTEGERS = 2**19
_MOST_PROBABILITIES = 2**17
# Counted from made-up predictions these could be 0, and a script saves no model whose accuracy is 0.
_TOTALS = {"sum", "mean"}
_CHOICES = {"argmax", "argmin", "multinomial", "max", "min"}
_TRUE = {"all", "_is_all_true"}


def _is_small(tensor: Any) -> bool:
    if tensor.numel() <= _MOST_FLOATS:
        return True
    return not (tensor.is_floating_point() or tensor.is_complex()) and tensor.numel() <= _MOST_INTEGERS


def fill(
    op: Any, kind: Kind, args: Any, kwargs: Any, inputs: list[Any], outputs: list[Any], ledger: ScriptLedger
) -> None:
    """Works `outputs` out from the plausible values of small inputs, or else makes them up."""
    name = kind.name
    if outputs[0].numel() <= _MOST_PROBABILITIES and outputs[0].is_floating_point():
        # NumPy's sampling and scikit-learn's metrics check that probabilities add up to 1.
        if name == "_softmax" and not _is_small(outputs[0]):
            outputs[0].fill_(1 / outputs[0].shape[args[1]])
            return
        if name == "cat" or (name == "_to_copy" and ledger.here.gpu is HOST):
            outputs[0].copy_(op(*args, **kwargs))
            return
    if not any(map(_is_small, outputs)) or name in NOISE or kind.shape_from_values:
        return
    if name not in _TOTALS and name != "topk" and all(map(_is_small, (*inputs, *outputs))):
        # Made-up values may be out of an operation's range.
        with suppress(RuntimeError, IndexError):
            if not kind.writes:
                for output, real in zip(outputs, leaves(op(*args, **kwargs))):  # noqa: B905
                    output.copy_(real)
            elif not any(ledger.block(output).is_weight for output in outputs):
                op(*args, **kwargs)
            return
    if not kind.writes:
        _make_up(name, inputs, outputs)


def _make_up(name: str, inputs: list[Any], outputs: list[Any]) -> None:
    for output in filter(_is_small, outputs):
        if output.is_floating_point():
            output.fill_(FLOAT)
        elif output.dtype == torch.bool:
            output.fill_(name in _TRUE)
        elif name in _TOTALS:
            output.fill_(1)
        elif name in _CHOICES and inputs[0].is_floating_point():
            # The middle of a vocabulary holds ordinary tokens, so generation does not end early.
            output.fill_((inputs[0].numel() // max(1, output.numel()) - 1) // 2)
