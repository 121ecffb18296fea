"""The variables and the interpreter that a job will start with."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import TYPE_CHECKING

from gpuprobe.errors import InputError
from gpuprobe.job.spec import Job

if TYPE_CHECKING:
    from gpuprobe.job.command import Command


def readable_command(job: Job) -> Command | None:
    """None for a command that cannot be read. That is an error only where the command is what gets sized."""
    if job.command:
        from gpuprobe.job.command import command_of

        with suppress(InputError):
            return command_of(job)
    return None


def variables_of(job: Job) -> dict[str, str]:
    """Ours, with those that the job's command sets in front of its program."""
    command = readable_command(job)
    return command.environment() if command else dict(os.environ)


def interpreter_of(job: Job) -> str | None:
    """The job's `python`, or else its command's, or else the one on PATH."""
    import shutil

    if job.python:
        return job.python
    command = readable_command(job)
    return (command and command.python) or shutil.which("python") or shutil.which("python3")
