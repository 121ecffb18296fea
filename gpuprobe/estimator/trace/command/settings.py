"""Which of a script's flags stand for the job's keys, and the command with them changed."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from msgspec.structs import replace

from gpuprobe.job.allocator import CUDA_VARIABLE, EXPANDABLE
from gpuprobe.job.command import Command, command_of, find_flag, set_flag
from gpuprobe.job.command.flags import with_value
from gpuprobe.job.command.settings import SPELLINGS, best_named, setting_flag
from gpuprobe.job.schema import KEYS
from gpuprobe.job.spec import Job


class Option(NamedTuple):
    """A whole-number option of the script's own parser, and the value that it had in a dry run."""

    flags: tuple[str, ...]
    # Where the parser stores it, which names it when its flag is only a letter.
    name: str
    value: int


# A dry run shows a script's options. They are kept here for `with_settings`, which is given only the job.
_options: dict[tuple[str, str], Sequence[Option]] = {}


def remember_options(command: Command, options: Sequence[Option]) -> None:
    _options[command.folder, command.target] = options


def _option(command: Command, key: str) -> Option | None:
    options = _options.get((command.folder, command.target), ())
    names = [(name, option) for option in options for name in (option.name, *option.flags) if len(name.strip("-")) > 1]
    return best_named(key, names)


def value_of(command: Command, key: str) -> int | None:
    """What the command gives a key, by its arguments or else by the script's default."""
    if option := _option(command, key):
        given = find_flag(command.arguments, option.flags) or ""
        return int(given) if given.isdecimal() else option.value
    flag = setting_flag(command.arguments, key)
    return int(flag.value or 0) if flag else None


def adjustable_keys(job: Job) -> frozenset[str]:
    command = command_of(job)
    keys = {key for key in SPELLINGS if value_of(command, key)}
    # Advice multiplies the job's own accumulation, so it must not replace a default that the job does not show.
    if value_of(command, "gradient_accumulation") != (job.gradient_accumulation or 1):
        keys.discard("gradient_accumulation")
    if command.has_gpu_count:
        keys |= {"gpus", "nodes"}
    return frozenset(keys | {"allocator"})


def with_settings(job: Job, settings: dict[str, Any]) -> Job:
    """The job with these keys changed, in its command too. Raises InputError for one that has no flag."""
    values = {key: KEYS[key].parse(value) for key, value in settings.items()}
    command = command_of(job)
    arguments, environ = command.arguments, {}
    for key, value in values.items():
        if key in SPELLINGS:
            arguments = _with_flag(job, command, arguments, key, value)
        elif key == "allocator":
            kept = [part for part in command.environment().get(CUDA_VARIABLE, "").split(",") if part]
            kept = [part for part in kept if not part.startswith("expandable_segments")]
            environ[CUDA_VARIABLE] = ",".join([*kept, EXPANDABLE] if value == "expandable" else kept)
        elif key not in ("gpus", "nodes"):
            raise job.error(key, "cannot be changed in this command")
        elif not command.has_gpu_count and value != (getattr(job, key) or 1):
            raise job.error(key, "cannot be changed, because the command has no launcher that takes a count")
    counts = {key: values.get(key, getattr(job, key)) for key in ("gpus", "nodes") if {"gpus", "nodes"} & values.keys()}
    return replace(job, **values, command=command.rebuild(arguments=arguments, environ=environ, **counts))


def _with_flag(job: Job, command: Command, arguments: tuple[str, ...], key: str, value: int) -> tuple[str, ...]:
    if option := _option(command, key):
        return set_flag(arguments, sorted(option.flags, key=len, reverse=True), value)
    if flag := setting_flag(arguments, key):
        return with_value(arguments, flag, value)
    raise job.error(key, "cannot be changed, because the command has no flag for it")
