"""Answers requests for traces, one JSON object a line.

torch and the job's modules are imported once. Each trace then runs in a fork, which leaves nothing behind for the next.
"""

from __future__ import annotations

import gc
import importlib
import json
import mmap
import os
import select
import signal
import sys
from typing import Any, NoReturn

from . import sources
from .faults import describe
from .startup import import_torch, limit_time

# A worker that is left alone this long gives its memory back.
_IDLE_SECONDS = 20


class _Channel:
    """Takes over standard input and output, so that the job's code can neither read nor garble them."""

    def __init__(self) -> None:
        self.requests, self._replies = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        self.stage = "starting"
        # One byte that forks share.
        self.has_answered = mmap.mmap(-1, 1)

    def send(self, kind: str, **fields: Any) -> None:
        self._replies.write(json.dumps({"type": kind, **fields}) + "\n")
        self._replies.flush()
        self.has_answered[0] = kind != "Stage"

    def enter(self, stage: str) -> None:
        self.stage = stage
        self.send("Stage", stage=stage)

    def fail(self, error: BaseException) -> NoReturn:
        self.send("Failure", **describe(error, self.stage))
        os._exit(0)


def serve() -> NoReturn:
    channel = _Channel()
    # The job's code may parse arguments when it is imported.
    del sys.argv[1:]
    device = None
    while select.select([channel.requests], [], [], _IDLE_SECONDS)[0] and (line := channel.requests.readline()):
        request = json.loads(line)
        try:
            limit_time(request["seconds"])
            device = device or _start(channel)
            channel.enter("importing the job's code")
            code = _import(request["recipe"], device)
        except BaseException as error:
            channel.fail(error)
        seconds = signal.setitimer(signal.ITIMER_REAL, 0)[0]
        _trace_in_fork(channel, device, code, request["recipe"], request["batch_size"], seconds)
    os._exit(0)


def _start(channel: _Channel) -> Any:
    channel.enter("importing torch")
    import_torch()
    from .device import HollowDevice

    sys.path.insert(0, os.getcwd())
    sources.watch()
    return HollowDevice()


def _import(recipe: dict[str, Any], device: Any) -> dict[str, Any]:
    from .cuda_shim import as_cuda

    with as_cuda(device):
        code = {key: sources.load(key, recipe[key]) for key in ("model", "inputs", "step") if recipe[key]}
        if recipe["config"]:
            from .pretrained import model_class

            model_class(recipe["config"])
    # torch's meta kernels and optimizers import these on first use. Every fork would pay for that again, and the import
    # leaves a cycle of frames, which would keep the tensors of every call that is under way.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.fx.experimental.symbolic_shapes")
    gc.freeze()
    return code


def _trace_in_fork(
    channel: _Channel, device: Any, code: dict[str, Any], recipe: dict[str, Any], batch_size: int, seconds: float
) -> None:
    from .cuda_shim import as_cuda
    from .steps import trace

    channel.has_answered[0] = False
    if child := os.fork():
        status = os.waitpid(child, 0)[1]
        if not channel.has_answered[0]:  # Even with status 0, since the job's code can call os._exit.
            channel.send("Crash", status=os.waitstatus_to_exitcode(status))
        return
    try:
        limit_time(seconds)
        with as_cuda(device):
            result = trace(device, code, recipe, batch_size, channel.enter)
        signal.alarm(0)
        channel.send("Traced", trace=result, dependencies=sources.dependencies())
    except BaseException as error:
        channel.fail(error)
    os._exit(0)
