"""Triton. A launch allocates nothing, so it is skipped, and the tensors around it are counted as any others are.

That carries the libraries that are all Triton, such as cut-cross-entropy and most of Liger.
https://github.com/triton-lang/triton/tree/v3.8.0/python/triton/runtime
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import torch

from ..hollow import leaves
from ..script.imports import after_import
from ..script.session import Session

# The autotuner overwrites a buffer of this size between timings, to empty the L2 cache.
# https://github.com/triton-lang/triton/blob/v3.8.0/third_party/nvidia/backend/driver.py
_CACHE_FLUSH_BYTES = 256 << 20
_LANGUAGE = ("tl", "triton")


def install(session: Session) -> None:
    after_import("triton", partial(_skip_launches, session))


def _skip_launches(session: Session, triton: Any) -> None:
    def launch(kernel: Any, *args: Any, **kwargs: Any) -> None:
        arguments = {**dict(zip(kernel.arg_names, args)), **kwargs}  # noqa: B905
        for tensor in leaves([arguments.get(name) for name in written_parameters(kernel.src)]):
            session.device.forget(tensor)

    def tune_and_launch(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        arguments = {**dict(zip(tuner.arg_names, args)), **kwargs}  # noqa: B905
        key = str([arguments.get(name) for name in getattr(tuner, "keys", ())])
        if len(tuner.configs) > 1 and key not in tuner.cache:
            _time_configs([arguments[name] for name in getattr(tuner, "restore_value", ())])
        tuner.cache[key] = tuner.best_config = tuner.configs[0]
        return tuner.fn.run(*args, **{**tuner.best_config.kwargs, **kwargs})

    triton.runtime.JITFunction.run = launch
    triton.runtime.Autotuner.run = tune_and_launch
    if hasattr(triton.runtime.driver.__class__, "set_active"):
        triton.runtime.driver.set_active(_Driver())


def _time_configs(restored: list[Any]) -> list[Any]:
    """What the autotuner holds while it times a kernel: its buffer, and copies of what the kernel overwrites."""
    return [torch.empty(_CACHE_FLUSH_BYTES, dtype=torch.uint8, device="cuda"), *(each.clone() for each in restored)]


class _Driver:
    """Answers the questions that libraries ask before a launch. The real driver compiles a module to do that."""

    def __init__(self) -> None:
        self.utils = self

    def __getattr__(self, name: str) -> Any:
        answers = {"get_current_device": torch.cuda.current_device, "get_device_interface": lambda: torch.cuda}
        return answers.get(name, lambda *_: None)

    def get_active_torch_device(self) -> Any:
        return torch.device("cuda", torch.cuda.current_device())

    def get_current_target(self) -> Any:
        card = torch.cuda.get_device_properties(0)
        if torch.version.hip:
            return SimpleNamespace(backend="hip", arch=card.gcnArchName.partition(":")[0], warp_size=card.warp_size)
        return SimpleNamespace(backend="cuda", arch=10 * card.major + card.minor, warp_size=card.warp_size)

    def get_device_properties(self, device: Any) -> dict[str, int]:
        card = torch.cuda.get_device_properties(device)
        return {
            "multiprocessor_count": card.multi_processor_count,
            "max_shared_mem": card.shared_memory_per_block_optin,
            "max_num_regs": card.regs_per_multiprocessor,
            "warpSize": card.warp_size,
        }


@cache
def written_parameters(source: str) -> frozenset[str]:
    """The names that a kernel with this source may write through. The others, such as labels, keep their values."""
    nodes = list(ast.walk(ast.parse(source)))
    written: set[str] = set()
    for call in nodes:
        if not isinstance(call, ast.Call):
            continue
        owner, _, name = ast.unparse(call.func).rpartition(".")
        arguments = [*call.args, *(keyword.value for keyword in call.keywords)]
        if name in ("store", "scatter") or name.startswith("atomic_"):
            written.update(_pointers(arguments[0] if owner.startswith(_LANGUAGE) else call.func))
        elif not owner.startswith(_LANGUAGE) and name not in ("load", "to"):
            # Another kernel function may write through whatever it is given.
            written.update(pointer for argument in arguments for pointer in _pointers(argument))
    assignments = [node for node in nodes if isinstance(node, (ast.Assign, ast.AugAssign))]
    count = 0
    while count < (count := len(written)):
        for node in assignments:
            if written.intersection(_pointers(node.targets[0] if isinstance(node, ast.Assign) else node.target)):
                written.update(_pointers(node.value))
    return frozenset(written)


def _pointers(expression: ast.AST) -> Iterator[str]:
    """The names in an expression, but for those that it only loads from."""
    if isinstance(expression, ast.Name):
        yield expression.id
    elif not (isinstance(expression, ast.Call) and ast.unparse(expression.func).endswith("load")):
        for child in ast.iter_child_nodes(expression):
            yield from _pointers(child)
