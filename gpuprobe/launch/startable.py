"""Whether a job's command can be started at all."""

from __future__ import annotations

import os
import shutil

from gpuprobe.errors import InputError
from gpuprobe.job.spec import Job


def check_startable(job: Job) -> None:
    """Raises InputError."""
    if not (words := job.command):
        raise InputError("there is nothing to run; add `-- COMMAND...`, or give the job a `command`", file=job.file)
    if shutil.which(words[0]) is None:
        problem = "is not executable" if os.sep in words[0] and os.path.exists(words[0]) else "was not found"
        hint = "; the command runs with no shell, so give its words apart" if " " in words[0] else ""
        raise InputError(f"the command {words[0]!r} {problem}{hint}")
