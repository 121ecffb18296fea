"""Stands in for exporting a model, which cannot follow hollow tensors. It runs once, as it would to be traced."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import partial
from typing import Any

import torch

from .imports import after_import


def _run_once(model: Any, inputs: Any) -> None:
    inputs = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
    # The inputs may be meant as keywords.
    with suppress(TypeError):
        model(*inputs)


def _save(model: Any, file: Any, *_: Any, **__: Any) -> None:
    torch.save(model.state_dict(), file)


def _with_save(model: Any) -> Any:
    """With TorchScript off, a model comes back as it was given, and lacks a compiled one's `save`."""
    if isinstance(model, torch.nn.Module) and not hasattr(model, "save"):
        vars(model)["save"] = partial(_save, model)
    return model


def _export_onnx(model: Any, args: Any = (), f: Any = None, *_: Any, **__: Any) -> None:
    _run_once(model, args)
    if isinstance(f, (str, os.PathLike)):
        open(f, "wb").close()


def _add_graph(_writer: Any, model: Any, input_to_model: Any = None, *_: Any, **__: Any) -> None:
    _run_once(model, tuple(input_to_model) if isinstance(input_to_model, list) else input_to_model)


def install() -> None:
    def script(obj: Any, *_: Any, **__: Any) -> Any:
        return _with_save(obj)

    def trace(func: Any, example_inputs: Any = None, *_: Any, **__: Any) -> Any:
        _run_once(func, example_inputs)
        return _with_save(func)

    torch.jit.script, torch.jit.trace, torch.jit.save = script, trace, _save
    after_import("torch.onnx", lambda module: setattr(module, "export", _export_onnx))
    after_import(
        "torch.utils.tensorboard.writer", lambda module: setattr(module.SummaryWriter, "add_graph", _add_graph)
    )
