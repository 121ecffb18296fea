"""Kernels that the `kernels` package would download from the Hugging Face Hub. A dry run downloads none."""

from __future__ import annotations

from functools import partial
from typing import Any

from ..script.imports import after_import
from ..script.session import Session
from . import flash_attn, fp8, mamba, mxfp4
from .extensions import StandIn, refuse


def install(session: Session) -> None:
    def replace_loader(kernels: Any) -> None:
        kernels.get_kernel = partial(_get_kernel, session, kernels.get_kernel)

    after_import("kernels", replace_loader)


def _get_kernel(session: Session, load: Any, repo_id: str, *args: Any, **kwargs: Any) -> Any:
    name = repo_id.rpartition("/")[2]
    if "flash-attn" in name:
        return StandIn(repo_id, **flash_attn.public_functions(session))
    if name == "finegrained-fp8":
        return fp8.kernels(repo_id)
    if name in ("gpt-oss-triton-kernels", "triton_kernels"):
        return mxfp4.kernels(repo_id)
    if name in ("causal-conv1d", "mamba-ssm"):
        return StandIn(repo_id, **mamba.FUNCTIONS)
    if name == "deep-gemm":
        # transformers then takes the FP8 kernels above, whose outputs are the same.
        raise FileNotFoundError(f"{repo_id} is not compiled in a dry run")
    try:
        return load(repo_id, *args, **kwargs)
    except Exception:
        # A caller's fallback would size plain torch code, which the real run does not use.
        refuse(repo_id)
