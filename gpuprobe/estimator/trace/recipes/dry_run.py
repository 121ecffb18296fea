"""The dry run of one launch of a tool."""

from __future__ import annotations

import os
from collections.abc import Callable

from msgspec.structs import replace

from gpuprobe.estimator.trace.command import footprint as dry_run
from gpuprobe.estimator.trace.recipes.launch import Launch, launcher_words, program_words
from gpuprobe.footprint import Footprint
from gpuprobe.job.command import Command, parse_command
from gpuprobe.job.command.flags import Words
from gpuprobe.job.foreign import llama_factory
from gpuprobe.job.foreign.settings import tool_variables
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Device


def launched(launch: Launch, outer: Command, python: str) -> Command:
    """The launcher's command that the tool would start. `outer` gives its folder and variables."""
    words = (*launcher_words(launch, python, outer.environment()), *program_words(launch))
    return parse_command(_inside(outer, words))


def _inside(outer: Command, words: Words) -> Words:
    removed = [word for name in sorted(outer.unset) for word in ("-u", name)]
    return ("env", "-C", os.path.abspath(outer.folder), *removed, *map("=".join, outer.environ.items()), *words)


def footprint(
    job: Job,
    launch: Launch,
    outer: Command,
    python: str,
    *,
    device: Device,
    progress: Callable[[str], None] | None,
    need_only: bool,
) -> Footprint:
    """Runs it on the job's GPUs and nodes."""
    gpus, nodes, environ = job.gpus or 1, job.nodes or 1, outer.environment()
    added = tool_variables(launch.tool, job, environ, distributed=job.world_size > 1)
    outer = replace(outer, environ=outer.environ | added)
    is_alone = job.world_size == 1 and not llama_factory.is_enabled(environ, "FORCE_TORCHRUN")
    if is_alone and launch.tool.startswith("llama"):
        words = _inside(outer, (python, *program_words(launch)))
    else:
        words = launched(launch, outer, python).rebuild(gpus=gpus, nodes=nodes)
    own = Job(command=words, gpus=gpus, nodes=nodes, allocator=job.allocator, file=job.file, folder=job.folder)
    own = replace(own, allow_network=job.allow_network, sandbox=job.sandbox)
    found = dry_run.footprint(own, device=device, progress=progress, need_only=need_only)
    return replace(found, batch_size=job.batch_size or found.batch_size, seq_len=job.seq_len or found.seq_len)
