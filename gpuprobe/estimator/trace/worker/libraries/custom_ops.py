"""Operators that a library registers with torch and writes in Python, as bitsandbytes and flash-attn do.

The GPU's kernel is run, so that its temporaries count. Its fake kernel would give only its outputs.
"""

from __future__ import annotations

from typing import Any

import torch

from ..script.session import Session

# The dispatch keys that can serve a tensor on a GPU, best first.
_KEYS = ("CUDA", "CompositeExplicitAutograd")


def install(session: Session) -> None:
    kernels: dict[tuple[str, str], Any] = {}
    register = torch.library.Library.impl

    def register_and_keep(library: Any, op_name: Any, fn: Any, dispatch_key: str = "", **options: Any) -> Any:
        key = dispatch_key or library.dispatch_key
        if key in _KEYS and not options.get("with_keyset") and fn is not torch.library.fallthrough_kernel:
            name = op_name if isinstance(op_name, str) else op_name.name()
            kernels[name if "::" in name else f"{library.ns}::{name}", key] = fn
        return register(library, op_name, fn, dispatch_key, **options)

    def find(op: Any) -> Any:
        return next((kernels[op.name(), key] for key in _KEYS if (op.name(), key) in kernels), None)

    torch.library.Library.impl = register_and_keep
    session.device.rule_finders.append(find)
