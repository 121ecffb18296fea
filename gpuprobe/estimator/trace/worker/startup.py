"""What the worker does before any of the job's code runs."""

from __future__ import annotations

import gc
import signal
import sys
from typing import Any

from .faults import BadSetting, Untraceable

# How long the job's code gets to notice the time limit, before the worker ends itself.
_GRACE_SECONDS = 5
_OLDEST_TORCH = (2, 1)


def limit_time(seconds: float) -> None:
    def expire(*_: Any) -> None:
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(_GRACE_SECONDS)
        raise Untraceable(None, "it ran out of time")

    signal.signal(signal.SIGALRM, expire)
    signal.setitimer(signal.ITIMER_REAL, max(seconds, 0.001))


def import_torch() -> Any:
    """Returns torch, with the garbage collector off."""
    # Imports make many objects and no garbage. And a real run cannot count on a collection to free its tensors.
    gc.disable()
    try:
        import torch
    except ModuleNotFoundError as error:
        if error.name != "torch":
            raise
        raise BadSetting("python", f"{sys.executable} has no torch; name the job's own interpreter") from None
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        raise BadSetting("python", f"tracing needs torch 2.1 or later, and {sys.executable} has {torch.__version__}")
    # A pool of threads would not survive a fork.
    torch.set_num_threads(1)
    return torch
