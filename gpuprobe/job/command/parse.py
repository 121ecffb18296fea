"""Taking a command line apart, one wrapper at a time, down to the program that does the work."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.job.command import accelerate, environments, launchers, slurm, wrappers
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Words
from gpuprobe.job.command.spec import Command, Kind, Wrapper, count_visible, is_assignment
from gpuprobe.job.spec import Job

SHELLS = ("sh", "bash", "dash", "zsh", "ksh")
_SHELL_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm")
_PYTHON = r"(python|pypy)[\d.]*[dtm]?"
_MOST_WRAPPERS = 32

# Each takes a command's words, and gives the words that it runs, or None when this use of it runs nothing.
_WRAPPERS: dict[str, Callable[[Words, Context], Words | None]] = {
    **dict.fromkeys(wrappers.PLAIN, wrappers.plain),
    **dict.fromkeys(("conda", "mamba", "micromamba"), environments.conda_run),
    **dict.fromkeys(("poetry", "pdm", "pipenv", "pixi"), environments.project_tool),
    **dict.fromkeys(("mpirun", "mpiexec"), launchers.mpirun),
    "env": wrappers.env,
    "srun": slurm.srun,
    "uv": environments.uv,
}
# Launchers, by the words or the module that start them. Each takes those words, and the ones after them.
_LAUNCHERS: dict[Words, Callable[[Words, Words, Context], Words]] = {
    ("torchrun",): launchers.torchrun,
    ("torch.distributed.run",): launchers.torchrun,
    ("torch.distributed.launch",): partial(launchers.torchrun, legacy=True),
    ("accelerate", "launch"): accelerate.launch,
    ("accelerate-launch",): accelerate.launch,
    ("accelerate.commands.launch",): accelerate.launch,
    ("accelerate.commands.accelerate_cli", "launch"): accelerate.launch,
    ("deepspeed",): launchers.deepspeed,
    ("ds",): launchers.deepspeed,
    ("deepspeed.launcher.runner",): launchers.deepspeed,
}


def command_of(job: Job) -> Command:
    """The job's command, as `run` would start it from the current folder."""
    return parse_command(job.command or ())


def parse_command(words: Sequence[str], *, folder: str = ".", environ: Mapping[str, str] | None = None) -> Command:
    """Read a command without running any of it. Raises InputError when it cannot be read."""
    if not words or not words[0]:
        raise InputError("is empty", key="command")
    if any("\0" in word for word in words):
        raise InputError("holds a NUL character", key="command")
    context = Context(os.environ if environ is None else environ, os.path.abspath(folder))
    return replace(read_words(tuple(words), context), whole=tuple(words))


def read_words(words: Words, context: Context) -> Command:
    while len(context.wrappers) <= _MOST_WRAPPERS:
        inner = _unwrap(words, context)
        if isinstance(inner, Command):
            return inner
        if not inner:
            raise InputError("is not followed by a command to run", key=words[0])
        words = inner
    raise InputError(f"has more than {_MOST_WRAPPERS} wrappers and scripts inside each other", key="command")


def _unwrap(words: Words, context: Context) -> Words | Command:
    """The words that the first program runs, or the command when that program is the innermost."""
    if is_assignment(words[0]):
        return wrappers.assignments(words, context)
    name = os.path.basename(words[0])
    if not words[0] or re.fullmatch(_PYTHON, name):
        return _python(words, context)
    if name in _WRAPPERS and (inner := _WRAPPERS[name](words, context)) is not None:
        return inner
    path = context.which(words[0])
    if not path and name.endswith((".py", *_SHELL_SUFFIXES)):
        path = context.which(os.path.join(".", words[0]))
    interpreter = _interpreter(path, context) if path else None
    is_python = bool(interpreter and re.fullmatch(_PYTHON, os.path.basename(interpreter)))
    python = interpreter if is_python else None
    if (inner := _launch((name, *words[1:]), words[:1], python, context)) is not None:
        return inner
    if name.endswith(".py"):
        return _command("script", words, context, path, python or context.which("python") or context.which("python3"))
    is_script = name.endswith(_SHELL_SUFFIXES) or (os.sep in words[0] and os.path.basename(interpreter or "") in SHELLS)
    if name in (*SHELLS, "sbatch") or is_script:
        from gpuprobe.job.command.shell import read_shell

        if command := read_shell(("bash", *words) if is_script else words, context, read_words):
            return command
    return _command("program", words, context, path, python)


def _launch(words: Words, lead: Words, python: str | None, context: Context) -> Words | None:
    for length in (1, 2):
        if launcher := _LAUNCHERS.get(words[:length]):
            context.python = python
            return launcher((*lead, *words[1:length]), words[length:], context)
    return None


def _python(words: Words, context: Context) -> Words | Command:
    """An interpreter and its options. An empty name stands for the one that a launcher starts by itself."""
    python = context.which(words[0]) if words[0] else context.python
    options: list[str] = []
    kind: Kind = "script"
    rest = list(words[1:])
    while kind == "script" and rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        found = re.fullmatch(r"-([A-Za-z]*?)([cmWX])(.*)", word, re.DOTALL)
        if word == "--":
            break
        if not found:
            options.append(word)
            continue
        options += [f"-{found[1]}"] if found[1] else []
        rest[:0] = [found[3]] if found[3] else []
        if found[2] in "WX":
            options += [f"-{found[2]}", *rest[:1]]
            del rest[:1]
        else:
            kind = "module" if found[2] == "m" else "code"
    if not rest or rest[0] == "-":
        return _command("program", words, context, python, None)
    lead = (words[0], *options, *{"module": ["-m"], "code": ["-c"]}.get(kind, [])) if words[0] else ()
    if kind == "module" and (inner := _launch(tuple(rest), (*lead, rest[0]), python, context)) is not None:
        return inner
    context.wrappers.append(Wrapper(lead))
    path = context.absolute(rest[0]) if kind == "script" and os.path.exists(context.absolute(rest[0])) else None
    return replace(_command(kind, tuple(rest), context, path, python), python_options=tuple(options))


def _interpreter(path: str, context: Context) -> str | None:
    """The program that a file's `#!` line names."""
    beside = os.path.join(os.path.dirname(path), "python")
    if beside.endswith("/shims/python") and os.path.exists(beside):  # pyenv and asdf wrap every console script.
        return beside
    try:
        with open(path, "rb") as file:
            head = os.fsdecode(file.read(1024).removeprefix(b"\xef\xbb\xbf"))
    except OSError:
        return None
    # Installers start a console script through sh when its interpreter's path is long or has spaces.
    if through_shell := re.match(r"#!/bin/sh\n'''exec' (.+) \"\$0\"", head):
        named = through_shell[1].strip("'\"")
        return beside if "$(" in named else named
    words = head[2:].partition("\n")[0].split() if head.startswith("#!") else []
    if words and os.path.basename(words[0]) == "env":
        words = [word for word in words[1:] if not word.startswith("-") and not is_assignment(word)]
    return (context.which(words[0]) or words[0]) if words else None


def _command(kind: Kind, words: Words, context: Context, path: str | None, python: str | None) -> Command:
    gpus = context.processes
    if context.all_gpus:
        gpus = count_visible(context.environ) or context.allocated_gpus
    elif context.launcher in (None, "srun"):
        gpus = context.allocated_gpus or gpus
    return Command(
        whole=words,
        kind=kind,
        target=words[0],
        arguments=words[1:],
        path=path,
        python=python,
        folder=context.folder,
        environ=context.environ,
        unset=frozenset(context.unset),
        launcher=context.launcher,
        processes=context.processes,
        gpus=gpus,
        nodes=context.nodes,
        all_gpus=context.all_gpus,
        passes_local_rank=context.passes_local_rank,
        ignores_visible_devices=context.ignores_visible_devices,
        source=context.source,
        notes=tuple(dict.fromkeys(context.notes)),
        read=tuple(context.read),
        wrappers=tuple(context.wrappers),
    )
