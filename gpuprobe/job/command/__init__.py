"""A command line, read without running it: the program inside its wrappers and launchers, and what they give it."""

from gpuprobe.job.command.flags import find_flag, set_flag
from gpuprobe.job.command.mismatches import contradictions, visible_device_warnings
from gpuprobe.job.command.parse import command_of, parse_command
from gpuprobe.job.command.spec import Command

__all__ = [
    "Command",
    "command_of",
    "contradictions",
    "find_flag",
    "parse_command",
    "set_flag",
    "visible_device_warnings",
]
