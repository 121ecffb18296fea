"""The job's `command`, as a list of words or as text that is split the way a shell splits it."""

from __future__ import annotations

import re

from gpuprobe.job.values import shown

# The parts of a command line that shlex does not treat as a shell does. Quotes come first, since they hide the rest.
_PARTS = r"""(?sx)
    '[^']*'
  | (?P<double> "(?:[^"\\]|\\.)*" )
  | (?P<continuation> \\[ \t]*(?:\n|\Z) | (?<!\S)\\[ \t] )  # YAML's folded style leaves a space for the line's end.
  | \\.
  | (?P<comment> (?<!\S)\#[^\n]* )
  | (?P<operator> (?<!\S)(?:\|\|?|&&?|;|>>?|<|2>&1)(?!\S) )
  | (?P<end> \n )
"""
_NO_SHELL = "runs with no shell, so {}; write [sh, -c, '...']"


def command_words(value: object) -> tuple[str, ...]:
    """Raises ValueError for anything but one command."""
    words = _split(value) if isinstance(value, str) else value
    if not isinstance(words, list) or not words:
        raise ValueError(f"expected a command line or a list of its words, found {shown(value)}")
    if any(not isinstance(word, str | int | float) or "\0" in str(word) for word in words):
        raise ValueError("every word must be text; quote the ones that are not")
    return tuple(map(str, words))


def _split(text: str) -> list[str]:
    import shlex

    if "\0" in text:
        raise ValueError("holds a NUL character")

    def plain(part: re.Match[str]) -> str:
        if part["operator"]:
            raise ValueError(_NO_SHELL.format(f"'{part[0]}' would be an argument"))
        if part["double"]:
            return re.sub(r"(?s)\\.", lambda escape: "" if escape[0] == "\\\n" else escape[0], part[0])
        if part["continuation"] or (part["comment"] and "\n" in text):
            return ""
        return "\0" if part["end"] else part[0]

    lines = [words for words in map(shlex.split, re.sub(_PARTS, plain, text).split("\0")) if words]
    # No program's name starts with a dash, so such a line can only be more options.
    for words in lines[1:]:
        if not words[0].startswith("-"):
            problem = _NO_SHELL.format(f"the line that starts with {shown(words[0])} cannot be a second command")
            raise ValueError(f"{problem}, or end the line before it with a backslash")
    return [word for words in lines for word in words]
