"""Which jobs go to a tool's dry run. Light to import, since every command asks."""

from __future__ import annotations

from gpuprobe.estimator.trace.recipes import PROGRAMS
from gpuprobe.job.spec import Job

# The keys worth another dry run of a config, as advice.
CONFIG_KEYS = frozenset({"batch_size", "eval_batch_size", "gradient_accumulation", "seq_len", "gpus"})


def claims(job: Job) -> bool:
    """Whether the job is a command of TRL, axolotl or LLaMA-Factory that trains."""
    from gpuprobe.job.command import command_of

    if not job.is_command or (command := command_of(job)).name not in PROGRAMS:
        return False
    from gpuprobe.estimator.trace.recipes.launch import launch_of

    return launch_of(command) is not None
