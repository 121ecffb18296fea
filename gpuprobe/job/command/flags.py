"""Finding and changing options in a list of words, in the spellings that argparse, Hydra and their like accept."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuprobe.errors import InputError

Words = tuple[str, ...]


class Flag(NamedTuple):
    """One option. Its value is the end of `words[position]`, and is None for a switch."""

    name: str
    value: str | None
    position: int


def plain_name(flag: str) -> str:
    """`--batch-size`, `-batch_size` and Hydra's `+batch_size` all give `batch_size`."""
    return flag.lstrip("-+").replace("-", "_")


def is_option(word: str) -> bool:
    return word.startswith("-") and word != "-" and not re.match(r"-\.?\d", word)


def flags_in(words: Sequence[str]) -> Iterator[Flag]:
    """Every `--name value`, `--name=value`, `--switch` and `name=value` among a program's arguments."""
    taken = -1
    for position, word in enumerate(words):
        name, equals, value = word.partition("=")
        if position == taken or word == "--":
            continue
        if equals and re.fullmatch(r"[-+]*[A-Za-z_][\w.-]*", name):
            yield Flag(name, value, position)
        elif is_option(word) and position + 1 < len(words) and _is_value(words[position + 1]):
            taken = position + 1
            yield Flag(word, words[taken], taken)
        elif is_option(word):
            yield Flag(word, None, position)


def _is_value(word: str) -> bool:
    return not is_option(word) and not re.fullmatch(r"\+*[A-Za-z_][\w.]*=[\w.+-]*", word)


def last_flag(words: Sequence[str], names: Iterable[str]) -> Flag | None:
    wanted = {plain_name(name) for name in names}
    found = [flag for flag in flags_in(words) if flag.value is not None and plain_name(flag.name) in wanted]
    return found[-1] if found else None


def find_flag(words: Sequence[str], names: Iterable[str]) -> str | None:
    """The value of the last option that has one of these names."""
    flag = last_flag(words, names)
    return flag.value if flag else None


def set_flag(words: Sequence[str], names: Sequence[str], value: object) -> Words:
    """The words with that option's value changed. When it is absent, the first name is added at the end."""
    flag = last_flag(words, names)
    if flag:
        return with_value(words, flag, value)
    return (*words, names[0], str(value)) if is_option(names[0]) else (*words, f"{names[0]}={value}")


def with_value(words: Sequence[str], flag: Flag, value: object) -> Words:
    word = words[flag.position]
    changed = word[: len(word) - len(flag.value or "")] + str(value)
    return (*words[: flag.position], changed, *words[flag.position + 1 :])


class Options:
    """The options that a wrapper or launcher takes for itself, and the `rest` that it runs.

    Give either the names that take a value or the `switches` that take none, whichever list is shorter.
    """

    def __init__(
        self, words: Sequence[str], *, valued: Collection[str] = (), switches: Collection[str] | None = None
    ) -> None:
        self.flags: list[Flag] = []
        at = 0
        while at < len(words) and is_option(words[at]) and words[at] != "--":
            word = words[at]
            name, equals, value = word.partition("=")
            if re.fullmatch(r"-[A-Za-z]\d[\d-]*", word):  # As in `srun -N2`.
                self.flags.append(Flag(word[:2], word[2:], at))
            elif equals:
                self.flags.append(Flag(name, value, at))
            elif plain_name(word) in valued if switches is None else plain_name(word) not in switches:
                at += 1
                if at == len(words):
                    raise InputError("needs a value", key=word)
                self.flags.append(Flag(word, words[at], at))
            else:
                self.flags.append(Flag(word, None, at))
            at += 1
        self.words = tuple(words[:at])
        self.rest = tuple(words[at + (words[at : at + 1] in (["--"], ("--",))) :])

    def flag(self, *names: str) -> Flag | None:
        return next((flag for flag in reversed(self.flags) if plain_name(flag.name) in names), None)

    def value(self, *names: str) -> str | None:
        flag = self.flag(*names)
        return flag.value if flag else None

    def values(self, *names: str) -> list[str]:
        return [flag.value for flag in self.flags if flag.value is not None and plain_name(flag.name) in names]

    def count(self, *names: str) -> int | None:
        flag = self.flag(*names)
        return whole_number(flag.value or "", flag.name) if flag else None

    def changed(self, names: Sequence[str], value: object) -> Words:
        """These options with one changed or added. The first name is spelled as it should be added."""
        flag = self.flag(*map(plain_name, names))
        return with_value(self.words, flag, value) if flag else (*self.words, f"{names[0]}={value}")


def whole_number(text: str, flag: str) -> int:
    if not re.fullmatch(r"[0-9]{1,6}", text.strip()) or not int(text):
        raise InputError(f"expected a whole number from 1 to 999999, found '{text[:40]}'", key=flag)
    return int(text)
