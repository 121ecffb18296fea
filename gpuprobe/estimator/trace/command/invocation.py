"""How the worker is started for a command: its interpreter, its request, and the variables that rank 0 would have."""

from __future__ import annotations

import os
from collections.abc import Mapping

from msgspec import Struct

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.trace.cache import WORKER_ENVIRONMENT
from gpuprobe.estimator.trace.command.messages import Card, Request
from gpuprobe.job.command import Command
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device

# Logging services and hubs are told that there is no network, so that they neither fail nor wait for it.
_NO_SERVICES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "COMET_MODE": "offline",
    "COMET_START_ONLINE": "0",
    "COMET_OFFLINE_DIRECTORY": "/tmp",
    "NEPTUNE_MODE": "debug",
    "CLEARML_OFFLINE_MODE": "1",
    "SWANLAB_MODE": "disabled",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "NO_ALBUMENTATIONS_UPDATE": "1",
    "TOKENIZERS_PARALLELISM": "false",
    "MPLBACKEND": "agg",
    "PYTHONUNBUFFERED": "1",
    "PYTHONDONTWRITEBYTECODE": "1",
}
_NO_NETWORK = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "YOLO_OFFLINE": "true"}
_INSTALLED_SCRIPT = """\
import os, runpy, sys, sysconfig
sys.argv[0] = os.path.join(sysconfig.get_path("scripts"), {name!r})
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Invocation(Struct, frozen=True, kw_only=True):
    name: str
    # The program and its options.
    interpreter: tuple[str, ...]
    request: Request
    folder: str
    # The worker's, and the one that the command would really have.
    environ: dict[str, str]
    user_environ: dict[str, str]
    # The files and folders that the command names.
    files: tuple[str, ...]
    folders: tuple[str, ...]


def invocation_of(job: Job, command: Command, device: Device) -> Invocation:
    """Raises CannotTellError for a command that is not Python, and InputError for one that could not start."""
    python = _interpreter(command)
    gpus, nodes = job.gpus or 1, job.nodes or 1
    ranks = command.processes or (gpus if command.all_gpus else 1)
    world_size = ranks * nodes if command.launcher else 1
    kind, target = command.kind, command.path or command.target
    if kind == "program" and os.path.dirname(target).endswith("/shims"):
        kind, target = "code", _INSTALLED_SCRIPT.format(name=command.name)
    elif kind == "script":
        target = command.target
    local_rank = "--local_rank=0" if command.launcher == "deepspeed" else "--local-rank=0"
    user_environ = command.environment() | {"PWD": command.folder}
    own = _NO_SERVICES | ({} if job.allow_network else _NO_NETWORK) | WORKER_ENVIRONMENT
    named = (os.path.join(command.folder, word.rpartition("=")[2]) for word in command.arguments)
    return Invocation(
        name=command.name,
        interpreter=(python, *(option for option in command.python_options if option != "-i")),
        request=Request(
            kind="module" if kind == "module" else "code" if kind == "code" else "path",
            target=target,
            arguments=(local_rank, *command.arguments) if command.passes_local_rank else command.arguments,
            card=Card.of(device),
            gpus=gpus,
            world_size=world_size,
            seconds=0,
        ),
        folder=command.folder,
        environ=user_environ | _rank_variables(command, ranks, nodes, user_environ) | own,
        user_environ=user_environ,
        files=command.files(),
        folders=tuple(dict.fromkeys(os.path.normpath(path) for path in named if os.path.isdir(path))),
    )


def _interpreter(command: Command) -> str:
    file, line = (command.source.file, command.source.line) if command.source else (None, None)
    if not os.path.isdir(command.folder):
        raise InputError(f"the command runs in {command.folder}, which is not a folder", file=file, line=line)
    if command.kind in ("script", "program") and not command.path:
        missing = "is not a file" if command.kind == "script" or os.sep in command.target else "is not on PATH"
        raise InputError(missing, key=command.target, file=file, line=line)
    if command.python and os.access(command.python, os.X_OK):
        return command.python
    if command.kind != "program" or command.python:
        raise InputError(f"the Python interpreter for {command.name} was not found", file=file, line=line)
    raise CannotTellError(
        f"{command.name} is not a Python program, nor a script that ends in one, so it was not run; only PyTorch "
        "commands and serving engines are sized from a command, so describe this job with `model` or `memory`"
    )


def _rank_variables(command: Command, ranks: int, nodes: int, environ: Mapping[str, str]) -> dict[str, str]:
    """What the launcher gives to the first process on the first node."""
    total, address = ranks * nodes, {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": environ.get("MASTER_PORT", "29500")}
    variables: dict[str, object]
    if command.launcher in (None, "srun") or (command.launcher == "accelerate" and _is_alone(total, environ)):
        variables = {}
    elif command.launcher == "mpirun":
        counts = {"SIZE": total, "LOCAL_SIZE": ranks, "RANK": 0, "LOCAL_RANK": 0}
        variables = {f"OMPI_COMM_WORLD_{name}": count for name, count in counts.items()}
    elif command.launcher == "deepspeed":
        variables = {"RANK": 0, "LOCAL_RANK": 0, "WORLD_SIZE": total, "LOCAL_SIZE": ranks, **address}
        variables |= {"CROSS_RANK": 0, "CROSS_SIZE": nodes}
    else:
        # https://github.com/pytorch/pytorch/blob/v2.9.0/torch/distributed/elastic/agent/server/local_elastic_agent.py
        variables = dict.fromkeys(("RANK", "LOCAL_RANK", "GROUP_RANK", "ROLE_RANK", "TORCHELASTIC_RESTART_COUNT"), 0)
        variables |= {"WORLD_SIZE": total, "ROLE_WORLD_SIZE": total, "LOCAL_WORLD_SIZE": ranks, **address}
        variables |= {"GROUP_WORLD_SIZE": nodes, "ROLE_NAME": "default", "TORCHELASTIC_RUN_ID": "none"}
    return {name: str(value) for name, value in variables.items()}


def _is_alone(total: int, environ: Mapping[str, str]) -> bool:
    """Whether Accelerate would run the script as a plain process."""
    return total == 1 and not {"ACCELERATE_USE_FSDP", "ACCELERATE_USE_DEEPSPEED"} & environ.keys()
