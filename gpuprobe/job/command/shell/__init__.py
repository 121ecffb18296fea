"""Finding the command that a shell script ends in, without running the script."""

from gpuprobe.job.command.shell.script import read_shell

__all__ = ["read_shell"]
