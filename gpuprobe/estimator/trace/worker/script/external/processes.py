"""Scripts that start their own ranks. Rank 0 runs in this process, and the others do not run."""

from __future__ import annotations

import inspect
import multiprocessing.process
import os
import re
import runpy
import shlex
import subprocess
import sys
from types import SimpleNamespace
from typing import Any

import torch

from ...faults import Untraceable
from ..imports import after_import
from ..session import Session
from .patching import replaces

_RANK_PARAMETERS = {"rank", "local_rank", "gpu", "gpu_id", "device_id"}
_LAUNCHER = re.compile(r"(^|[\s/])(torchrun|torch\.distributed\.(run|launch)|accelerate launch|deepspeed)\s.*\s")
_LONGEST_SCRIPT = 1 << 20


def install(session: Session) -> None:
    def uses(ranks: int) -> None:
        session.gpus = max(session.gpus, ranks)

    @replaces(sys.modules["torch.multiprocessing.spawn"], "start_processes", torch.multiprocessing)
    def _(_start: Any, fn: Any, args: Any = (), nprocs: int = 1, join: bool = True, *_: Any, **__: Any) -> Any:
        uses(nprocs)
        fn(0, *args)
        return None if join else SimpleNamespace(join=lambda *_, **__: True, pids=list, processes=[])

    _follow_rank_processes(uses)
    _follow_subprocesses(session, uses)
    after_import("torch.distributed.launcher.api", lambda module: _follow_elastic_launch(module, uses))


def _follow_rank_processes(uses: Any) -> None:
    """A `Process` whose function takes a rank. The first runs when it is started, and the rest end at once."""
    started: dict[Any, int] = {}

    @replaces(multiprocessing.process.BaseProcess, "start")
    def _(start: Any, process: Any) -> None:
        target = getattr(process, "_target", None)
        if not (inspect.isfunction(target) and _RANK_PARAMETERS & inspect.signature(target).parameters.keys()):
            start(process)
            return
        started[target] = started.get(target, 0) + 1
        uses(started[target])
        process._popen = SimpleNamespace(pid=None, sentinel=None, terminate=int, kill=int, close=int)
        process._popen.poll = process._popen.wait = lambda *_: 0
        if started[target] == 1:
            process.run()


def _follow_subprocesses(session: Session, uses: Any) -> None:
    def check(command: Any) -> None:
        words = [command] if isinstance(command, (str, bytes, os.PathLike)) else command
        line = " ".join(os.fsdecode(word) for word in words)
        if _LAUNCHER.search(line + " "):
            raise Untraceable(None, f"it starts its work in other processes; check that command instead: {line}")
        for script in re.findall(r"python[\d.]*\s+(?:-\w+\s+)*(\S+\.py)\b", line):
            if os.path.isfile(script):
                with open(script, "rb") as file:
                    if re.search(rb"\bcuda\b|\b(Trainer|Accelerator)\(", file.read(_LONGEST_SCRIPT)):
                        session.leave_out(f"{script}, which the script runs in another process", only_adds=True)

    @replaces(subprocess.Popen, "__init__")
    def _(init: Any, process: Any, args: Any, *more: Any, **options: Any) -> None:
        process._child_created = False  # Its finalizer reads this, even if `check` raises.
        rank = str((options.get("env") or {}).get("LOCAL_RANK", "0"))
        if rank.isdigit() and int(rank):  # As Lightning starts its other ranks.
            uses(int(rank) + 1)
            args, options = [sys.executable, "-S", "-c", ""], {**options, "shell": False}
        check(args)
        init(process, args, *more, **options)

    @replaces(os, "system")
    def _(system: Any, command: Any) -> Any:
        check(command)
        return system(command)

    def refuse(_execute: Any, _path: Any, words: Any, *_: Any) -> None:
        raise Untraceable(None, f"it replaces itself with another command; check that instead: {shlex.join(words)}")

    worker = os.getpid()
    for name in ("execv", "execve"):
        replaces(os, name)(lambda run, *args: refuse(run, *args) if os.getpid() == worker else run(*args))


def _follow_elastic_launch(module: Any, uses: Any) -> None:
    """torchrun's own code, called from a tool such as `tune run`."""

    @replaces(module.elastic_launch, "__call__")
    def _(_launch: Any, launch: Any, *args: Any) -> dict[int, Any]:
        ranks, nodes = launch._config.nproc_per_node, launch._config.min_nodes
        uses(ranks)
        os.environ.update(RANK="0", LOCAL_RANK="0", GROUP_RANK="0", TORCHELASTIC_RUN_ID="none")
        os.environ.update(WORLD_SIZE=str(ranks * nodes), LOCAL_WORLD_SIZE=str(ranks))
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29500")
        if callable(launch._entrypoint):
            return {0: launch._entrypoint(*args)}
        words = [word for word in args[:1] if word != "-u"] + list(args[1:])
        if words[0] == "-m":
            sys.argv[:] = words[1:]
            return {0: runpy.run_module(words[1], run_name="__main__", alter_sys=True)}
        sys.argv[:], sys.path[0] = words, os.path.dirname(os.path.abspath(words[0]))
        return {0: runpy.run_path(words[0], run_name="__main__")}
