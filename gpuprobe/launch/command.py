"""What `run` must know of a command before it starts it."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import takewhile

from gpuprobe.backends.registry import VARIABLES
from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.gpu_choice import chosen_gpus
from gpuprobe.job.command import parse_command
from gpuprobe.job.command.spec import is_assignment
from gpuprobe.job.spec import Job
from gpuprobe.text import printable, read_text
from gpuprobe.units import MIB

SHELLS = frozenset({"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh", "fish"})


def split_assignments(words: Sequence[str]) -> tuple[dict[str, str], Sequence[str]]:
    """The leading `VAR=x` words, which a shell would put in the environment, and the words after them."""
    leading = list(takewhile(is_assignment, words[:-1]))
    return dict(word.split("=", 1) for word in leading), words[len(leading) :]


def check_startable(job: Job) -> None:
    """Raises InputError for a command that the kernel would refuse."""
    if not job.command:
        raise InputError("there is nothing to run; add `-- COMMAND...`, or give the job a `command`", file=job.file)
    variables, (program, *_) = split_assignments(job.command)
    if (path := shutil.which(program, path=variables.get("PATH"))) is None:
        problem = "is not executable" if os.sep in program and os.path.exists(program) else "was not found"
        hint = "; the command runs with no shell, so give its words apart" if " " in program else ""
        raise InputError(f"the command {program!r} {problem}{hint}")
    with suppress(OSError), open(path, "rb") as file:
        _check_first_line(path, file.readline(256))


def _check_first_line(path: str, line: bytes) -> None:
    if line.startswith(b"\xef\xbb\xbf#!"):
        raise InputError("has a byte-order mark before its #! line; save it as plain UTF-8", file=path, line=1)
    if not line.startswith(b"#!"):
        return
    if line.endswith(b"\r\n"):
        problem = "has Windows (CRLF) line ends, so its #! line names no interpreter; convert it, as with dos2unix"
        raise InputError(problem, file=path, line=1)
    interpreter = os.fsdecode(next(iter(line[2:].split()), b""))
    if interpreter and not os.path.exists(interpreter):
        raise InputError(f"cannot be run: No such file as its interpreter, {printable(interpreter)}", file=path, line=1)


def own_choice_of_devices(words: Sequence[str]) -> Mapping[str, str] | None:
    """The environment that selects the command's GPUs, when the command selects them itself and not through us."""
    with suppress(InputError):
        command = parse_command(words)
        if (chosen := chosen_gpus(command)) is not None:
            return chosen
        if command.ignores_visible_devices:
            return {name: value for name, value in os.environ.items() if name not in VARIABLES} | _slots(command.whole)
        if any(name in command.environ and command.environ[name] != os.environ.get(name) for name in VARIABLES):
            return command.environment()
    return None


def _slots(words: Sequence[str]) -> dict[str, str]:
    """The GPUs that DeepSpeed's `--include localhost:2,3` names."""
    listed = re.search(r"(?:--include|-i)[ =][\w.-]+:([\d,]+)", " ".join(words))
    return {"CUDA_VISIBLE_DEVICES": listed[1]} if listed else {}


def may_hide_failure(words: Sequence[str]) -> bool:
    """Whether a shell in the command could exit with 0 after the program that it started has failed."""
    try:
        command = parse_command(words)
        scripts = [read_text(path, MIB) for path in command.read if not path.endswith((".yaml", ".yml", "/activate"))]
    except InputError:
        return True
    if any(os.path.basename(word) in SHELLS for word in words):
        scripts += [word for word in words if " " in word]
    return any(_hides(script, command.name, " ".join(words)) for script in scripts)


def _hides(script: str, program: str, launch_line: str) -> bool:
    code = re.sub(r"(?m)(^|\s)#(?!!).*", "", script).replace("\\\n", " ")
    statements = [each for each in re.split(r"[;\n]", code) if each.strip()]
    own = [each for each in statements if program in each] or statements[-1:]
    options = f"{launch_line} {code}"
    if any(re.search(r"\|\||(?<![&>])&\s*$", each) or ("|" in each and "pipefail" not in options) for each in own):
        return True
    stops_at_errors = re.search(r"(?:set|sh) +-[a-z]*e|-o errexit", options)
    return bool(own) and own[-1] != statements[-1] and not stops_at_errors
