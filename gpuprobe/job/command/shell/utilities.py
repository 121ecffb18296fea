"""What `test` and the small utilities that scripts use to build paths and counts would answer."""

from __future__ import annotations

import fnmatch
import operator
import os
import re
from collections.abc import Callable

from gpuprobe.job.command.context import Context
from gpuprobe.job.command.launchers import EVERY_GPU
from gpuprobe.job.command.shell.expansion import UNKNOWN
from gpuprobe.job.command.spec import count_visible

_COUNTS_GPUS = r"nvidia-smi.*\|\s*(wc\s+-l|grep\s+-c)|nvidia-smi.*query-gpu=count|cuda\.device_count\(\)"
_FILE_TESTS: dict[str, Callable[[str], bool]] = {
    "-d": os.path.isdir,
    "-f": os.path.isfile,
    "-L": os.path.islink,
    **dict.fromkeys(("-e", "-r", "-s", "-w", "-x"), os.path.exists),
}
_COMPARISONS = ("-eq", "-ne", "-lt", "-le", "-gt", "-ge")


def gpu_count(script: str, context: Context) -> str | None:
    """The answer of a command that counts the GPUs, or None for any other command."""
    if re.search(r"VISIBLE_DEVICES.*\|.*(wc\s+-[lw]|\bNF\b)", script) or re.search(_COUNTS_GPUS, script):
        visible = None if "nvidia-smi" in script else count_visible(context.environ)
        return str(visible or context.allocated_gpus or EVERY_GPU)
    return None


def output(words: list[str], context: Context) -> str:
    """What a utility prints."""
    name = os.path.basename(words[0])
    operands = [word for word in words[1:] if not word.startswith("-")]
    first = operands[0] if operands else ""
    if name == "echo":
        return " ".join(words[2:] if words[1:2] in (["-n"], ["-e"]) else words[1:])
    if name == "basename":
        return os.path.basename(first.rstrip("/")).removesuffix("".join(operands[1:2]))
    if name == "seq" and 0 < len(operands) < 3 and all(re.fullmatch(r"\d{1,3}", word) for word in operands):
        return "\n".join(map(str, range(int(first) if operands[1:] else 1, int(operands[-1]) + 1)))
    answers: dict[str, Callable[[], str]] = {
        "pwd": lambda: context.folder,
        "dirname": lambda: os.path.dirname(first.rstrip("/")) or ".",
        "nproc": lambda: str(os.cpu_count()),
        # These name runs and ports. A fixed answer keeps a repeated check the same.
        "date": lambda: "0",
        "shuf": lambda: "29500",
        **dict.fromkeys(("hostname", "scontrol"), lambda: "localhost"),
        **dict.fromkeys(("realpath", "readlink"), lambda: os.path.realpath(context.absolute(first))),
        **dict.fromkeys(("which", "command"), lambda: context.which(first) or ""),
    }
    return answers[name]() if name in answers else UNKNOWN


def test(words: list[str], context: Context) -> bool:
    """The result of `[ words ]`."""
    for joiners, combine in ((("||", "-o"), any), (("&&", "-a"), all)):
        if at := next((at for at, word in enumerate(words[:-1]) if at and word in joiners), None):
            return combine([test(words[:at], context), test(words[at + 1 :], context)])
    words = [word for word in words if word not in ("(", ")")]
    if words[:1] == ["!"] and len(words) > 1:
        return not test(words[1:], context)
    if len(words) == 2:
        sign, value = words
        if sign in _FILE_TESTS:
            return bool(value) and _FILE_TESTS[sign](context.absolute(value))
        return (context.get(value) is not None) if sign == "-v" else bool(value) == (sign == "-n")
    if len(words) >= 3:
        return _compare(words[0], words[1], "".join(words[2:]))
    return any(words)


def _compare(left: str, sign: str, right: str) -> bool:
    if sign in _COMPARISONS:
        # A script that counts GPUs mostly asks whether there is any, or more than one.
        numbers = [word.strip() for word in (left.replace(EVERY_GPU, "2"), right.replace(EVERY_GPU, "2"))]
        is_whole = all(re.fullmatch(r"-?\d{1,18}", number) for number in numbers)
        return is_whole and bool(getattr(operator, sign[1:])(*map(int, numbers)))
    if sign == "=~":
        try:
            return bool(re.search(right, left))
        except re.error:
            return False
    return (left == right or fnmatch.fnmatchcase(left, right)) == (sign != "!=")
