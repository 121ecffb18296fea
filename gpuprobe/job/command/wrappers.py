"""Programs that only run another: `env`, `nohup`, `time` and their like."""

from __future__ import annotations

import os
import shlex
from itertools import takewhile

from gpuprobe.errors import InputError
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.flags import Options, Words
from gpuprobe.job.command.spec import VISIBLE_DEVICES, Wrapper, is_assignment

# Name -> the options that take a value, and how many plain words come before the command.
PLAIN: dict[str, tuple[tuple[str, ...], int]] = {
    "chrt": ((), 1),
    "command": ((), 0),
    "exec": (("a",), 0),
    "ionice": (("c", "class", "n", "classdata"), 0),
    "nice": (("n", "adjustment"), 0),
    "nohup": ((), 0),
    "numactl": (("N", "cpunodebind", "m", "membind", "C", "physcpubind", "i", "interleave", "p", "preferred"), 0),
    "setsid": ((), 0),
    "stdbuf": (("i", "o", "e", "input", "output", "error"), 0),
    "taskset": ((), 1),
    "time": (("f", "format", "o", "output"), 0),
    "timeout": (("s", "signal", "k", "kill_after"), 1),
    "unbuffer": ((), 0),
    "xvfb-run": (("s", "server_args", "n", "server_num", "e", "error_file", "f", "auth_file"), 0),
}


def plain(words: Words, context: Context) -> Words:
    name = os.path.basename(words[0])
    valued, operands = PLAIN[name]
    old_style_niceness = name == "nice" and len(words) > 1 and words[1].lstrip("-").isdigit()
    rest = Options(words[1 + old_style_niceness :], valued=valued).rest[operands:]
    if name not in ("exec", "command"):  # These two exist only inside a shell.
        context.wrappers.append(Wrapper(words[: len(words) - len(rest)]))
    return rest


def assignments(words: Words, context: Context, lead: Words = ()) -> Words:
    """`NAME=value` words in front of a command. `lead` is the `env` and its options before them, if any."""
    given = tuple(takewhile(is_assignment, words))
    context.environ |= dict(word.split("=", 1) for word in given)
    context.wrappers.append(variables_wrapper((*lead, *given)))
    return words[len(given) :]


def variables_wrapper(words: Words) -> Wrapper:
    def recount(gpus: int, _nodes: int) -> Words:
        return tuple(_with_visible(word, gpus) for word in words)

    return Wrapper(words, recount if any(word.startswith(VISIBLE_DEVICES) for word in words) else None)


def _with_visible(word: str, gpus: int) -> str:
    name, equals, listed = word.partition("=")
    return f"{name}={resized_list(listed, gpus)}" if equals and name in VISIBLE_DEVICES else word


def resized_list(listed: str, gpus: int) -> str:
    """A list of GPU indices, cut to `gpus` entries or filled with the lowest indices that it lacks."""
    entries = [entry for entry in listed.split(",") if entry]
    entries += [str(index) for index in range(gpus) if str(index) not in entries]
    return ",".join(entries[:gpus])


def env(words: Words, context: Context) -> Words:
    options = Options(words[1:], valued=("u", "unset", "C", "chdir", "S", "split_string"))
    if (line := options.value("S", "split_string")) is not None:
        try:
            return (words[0], *shlex.split(line), *options.rest)
        except ValueError as error:
            raise InputError(str(error).lower(), key="env -S") from None
    removed = [*context.base, *context.environ] if options.flag("i", "ignore_environment") else []
    for name in (*removed, *options.values("u", "unset")):
        context.remove(name)
    context.folder = context.absolute(options.value("C", "chdir") or ".")
    return assignments(options.rest, context, ("env", *options.words))
