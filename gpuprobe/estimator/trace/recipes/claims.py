"""Which jobs go to a tool's dry run. Light to import, since every command asks."""

from __future__ import annotations

from gpuprobe.job.command import command_of
from gpuprobe.job.spec import Job, Tool

# The programs and modules that start a launcher by themselves.
PROGRAMS: dict[str, Tool] = {
    **dict.fromkeys(("trl", "trl.cli"), "trl"),
    **dict.fromkeys(("axolotl", "axolotl.cli.main"), "axolotl"),
    **dict.fromkeys(("llamafactory-cli", "lmf", "llamafactory.cli"), "llama-factory"),
}
# The keys worth another dry run of a config, as advice.
CONFIG_KEYS = frozenset({"batch_size", "eval_batch_size", "gradient_accumulation", "seq_len", "gpus"})


def claims(job: Job) -> bool:
    """Whether the job is a command of TRL, axolotl or LLaMA-Factory that trains."""
    if not job.is_command or (command := command_of(job)).name not in PROGRAMS:
        return False
    from gpuprobe.estimator.trace.recipes.launch import launch_of

    return launch_of(command) is not None
