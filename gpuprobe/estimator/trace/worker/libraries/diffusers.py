"""diffusers' pipelines. Every denoising step takes the same memory, so only the first few are run.

https://github.com/huggingface/diffusers/blob/v0.43.0/src/diffusers/pipelines/pipeline_utils.py
"""

from __future__ import annotations

from itertools import count
from typing import Any

from ..script.external.patching import replaces
from ..script.imports import after_import
from ..script.session import Session

# The second step begins with what the first left behind.
_STEPS = 2


def install(session: Session) -> None:
    after_import("diffusers.pipelines.pipeline_utils", _shorten_denoising)


def _shorten_denoising(module: Any) -> None:
    @replaces(module.DiffusionPipeline, "progress_bar")
    def _(make: Any, pipeline: Any, iterable: Any = None, total: int | None = None) -> Any:
        if iterable is not None:
            is_timesteps = iterable is getattr(getattr(pipeline, "scheduler", None), "timesteps", None)
            return make(pipeline, iterable[:_STEPS] if is_timesteps else iterable, total)
        bar, steps = make(pipeline, None, total), count(1)
        # A pipeline skips its remaining steps once this is set, and clears it when it is next called.
        bar.update = lambda *_: setattr(pipeline, "_interrupt", next(steps) >= _STEPS)
        return bar
