"""`bash script`, `bash -c` and `sbatch`: choosing the job among the programs that a script starts."""

from __future__ import annotations

import os
import re
from collections.abc import Callable

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.job.command import slurm
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Options, Words
from gpuprobe.job.command.shell.expansion import UNKNOWN
from gpuprobe.job.command.shell.interpreter import Call, Shell
from gpuprobe.job.command.spec import Command
from gpuprobe.job.command.wrappers import variables_wrapper
from gpuprobe.text import read_text
from gpuprobe.units import MIB

Reader = Callable[[Words, Context], Command]

# Python programs that prepare or follow a job, and are never the job.
_HELPERS = frozenset(
    """pip pip3 venv wandb tensorboard huggingface-cli hf gdown conda nvitop gpustat aws gsutil kaggle setup.py
    accelerate json.tool http.server""".split()  # noqa: SIM905
)
# Programs that can be the job although they are not Python, or are not installed here.
_KNOWN_JOBS = ("llama-", "vllm", "sglang", "trl", "axolotl", "llamafactory-cli", "tune", "litgpt", "ollama")
_MOST_CALLS, _MOST_SCRIPTS = 500, 30


def read_shell(words: Words, context: Context, read: Reader) -> Command | None:
    """The last job that a shell or sbatch command starts, or None when it starts none. `read` parses each call."""
    is_batch = os.path.basename(words[0]) == "sbatch"
    options = slurm.read_options(words[1:]) if is_batch else _shell_options(words[1:])
    inline, rest = options.value("wrap") if is_batch else None, options.rest
    if not is_batch and rest and any(flag.name[1:2] != "-" and "c" in flag.name for flag in options.flags):
        inline, rest = rest[0], rest[1:]
    if inline is None and not rest:
        return None
    context, file = context.fork(), None
    if inline is None:
        file = context.absolute(rest[0])
        file = file if os.path.exists(file) else context.which(rest[0]) or file
        context.read.append(file)
    context.scripts.append(file or "")
    if len(context.scripts) > _MOST_SCRIPTS:
        raise InputError(f"runs more than {_MOST_SCRIPTS} shell scripts, which is too many to follow", key="command")
    text = read_text(file, MIB) if file else (inline or "").replace("\r\n", "\n")
    requested = (slurm.directives(text, file) if file else ()) + (_without_wrap(options) if is_batch else ())
    if requested or is_batch:
        slurm.allocate(requested, context)
        context.wrappers.append(slurm.wrapper(("sbatch",), requested, ("--wrap",)))
        context.folder = context.absolute((is_batch and slurm.read_options(requested).value("D", "chdir")) or ".")

    calls = Shell(context.fork(), rest[0] if rest else words[0], rest[1:]).calls_in(text, file)
    commands, unread = _jobs(calls[-_MOST_CALLS:], rest[1:], context, read)
    if not commands:
        return None
    # `python -c` is mostly a one-line check or report beside the job.
    commands = [command for command in commands if command.kind != "code"] or commands
    last = commands[-1]
    flat = [one for command in commands for one in (*command.earlier, replace(command, earlier=()))]
    others = {command.words: command for command in flat if command.words != last.words}
    return replace(last, earlier=tuple(others.values()), notes=(*last.notes, *unread))


def _jobs(calls: list[Call], arguments: Words, outer: Context, read: Reader) -> tuple[list[Command], list[str]]:
    """The calls that can be jobs, and notes on earlier ones that could not be read. A later one is an error."""
    commands: list[Command] = []
    errors: list[InputError] = []
    notes: list[str] = []
    for call in calls:
        try:
            command = _job(call, arguments, outer, read)
        except InputError as error:
            errors.append(error)
        else:
            if command:
                commands.append(command)
                notes += [f"an earlier line of the script was passed over: {error}" for error in errors]
                errors.clear()
    if errors:
        raise errors[-1]
    return commands, notes


def _shell_options(words: Words) -> Options:
    # In `-euo pipefail`, the last letter takes a value.
    valued = [word[1:] for word in words if word.startswith("-") and word.endswith(("o", "O"))]
    return Options(words, valued=[*valued, "rcfile", "init_file"])


def _without_wrap(options: Options) -> Words:
    wrap = options.flag("wrap")
    return tuple(
        word for at, word in enumerate(options.words) if word != "--wrap" and not (wrap and at == wrap.position)
    )


def _job(call: Call, arguments: Words, outer: Context, read: Reader) -> Command | None:
    """The call as a command, if it can be a job."""
    context, source = call.context, call.context.source
    changed = [f"{name}={value}" for name, value in context.environ.items() if outer.get(name) != value]
    removed = [word for name in sorted(context.unset - outer.unset) for word in ("-u", name)]
    moved = ["-C", context.folder] if context.folder != outer.folder else []
    context.wrappers.append(variables_wrapper(("env", *moved, *removed, *changed)))
    try:
        command = read(call.words, context) if call.words[0] else None
    except InputError as error:
        if "not followed by" in error.problem:
            return None  # As when `env` lists the variables, or `exec` only redirects.
        if error.file or not source:
            raise
        problem = error.problem.replace(f"'{UNKNOWN}'", "a value that is known only when the script runs")
        raise InputError(problem, file=source.file, line=source.line, key=error.key) from None
    if not command or command.name in _HELPERS:
        return None
    is_job = command.python or command.name.startswith(_KNOWN_JOBS) or _wraps_python(command)
    if command.kind == "program" and not is_job:
        return None
    if unknown := [word for word in command.words if UNKNOWN in word]:
        note = f"the script works out part of {', '.join(unknown)} as it runs, so '{UNKNOWN}' stood in for that"
        command = replace(command, notes=(*command.notes, note))
    count = len(arguments)
    handed_on = call.forwards and (command.forwarded is not None or command.source == source)
    ends_alike = count <= len(command.arguments) and command.arguments[len(command.arguments) - count :] == arguments
    return replace(command, forwarded=count if handed_on and ends_alike and source else None)


def _wraps_python(command: Command) -> bool:
    """Whether a program that is not known here, such as a container's, seems to run a Python job."""
    runs_script = re.search(
        r"\b(python[\d.]*|torchrun|deepspeed|accelerate) .*(\.py\b|-m )", " ".join(command.arguments)
    )
    return bool(runs_script) and command.name not in ("echo", "printf", "grep", "pgrep", "pkill", "sed")
