"""The settings that an error message itself tells its reader to change."""

from __future__ import annotations

import re

from gpuprobe.text import fold

_REQUEST = re.compile(
    r"\b(?:try|consider|please|set|setting|raise|lower|lowering|increase|increasing|decrease|decreasing|reduce|reducing)\b",
    re.IGNORECASE,
)
# A flag, a name in quotes with an underscore in it, or a variable with its value.
_SETTING = re.compile(r"(?<![\w-])--[a-z][\w-]+|(?<=[`'])[a-z]+(?:_[a-z]+)+(?=[`'])|\b[A-Z]+(?:_[A-Z]+)+=[\w:,]+")
# Libraries append these hints to every such error, whatever its cause.
_BOILERPLATE = ("if ", "for debugging", "compile with", "see ", "please use `empty_cache`")


def settings_named(message: str) -> list[str]:
    """The settings in the sentences that ask for a change, in their order."""
    sentences = (each for each in re.split(r"(?<=[.!])\s+", message) if not each.lower().startswith(_BOILERPLATE))
    asks = (each[match.end() :] for each in sentences if (match := _REQUEST.search(each)))
    return list(dict.fromkeys(setting for ask in asks for setting in _SETTING.findall(ask)))


def missing_from(advice: str, settings: list[str]) -> list[str]:
    """`max_num_seqs` and `--max-num-seqs` are the same setting."""
    return [setting for setting in settings if fold(setting) not in fold(advice)]
