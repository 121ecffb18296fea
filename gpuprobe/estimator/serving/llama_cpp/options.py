"""Reads and changes llama.cpp's arguments. As in common/arg.cpp, LLAMA_ARG_* variables come first and flags win."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.llama_cpp.flags import BY_SPELLING, FLAGS

_ON, _OFF = ("on", "enabled", "true", "1"), ("off", "disabled", "false", "0")
_AUTO = ("auto", "-1")
_LARGEST_NUMBER = 2**31 - 1


class Option(Struct, frozen=True):
    """One use of a flag or variable."""

    # The flag's first spelling, and what the user wrote for it.
    name: str
    written: str
    # `on` or `off` for a switch.
    value: str
    # Where its words are among the arguments. A variable has none.
    words: range = range(0)

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.value[:60]!r} {problem}", key=self.written)

    def number(self, least: int = 0) -> int:
        if not re.fullmatch(r"\s*[-+]?\d{1,10}\s*", self.value) or not least <= int(self.value) <= _LARGEST_NUMBER:
            raise self.error(f"is not a whole number from {least} to {_LARGEST_NUMBER:,}")
        return int(self.value)

    def choice(self, choices: Collection[str]) -> str:
        if self.value not in choices:
            raise self.error(f"is not one of {', '.join(choices)}")
        return self.value


class Options:
    """The options of one command. Methods take a flag's first spelling in flags.py."""

    def __init__(self, arguments: Sequence[str], environ: Mapping[str, str]) -> None:
        self.arguments = tuple(arguments)
        self.unknown: list[str] = []
        # Flags written as --flag=value.
        self.joined: list[str] = []
        self._options = [*_from_variables(environ), *self._from_arguments()]

    def every(self, *names: str) -> list[Option]:
        return [option for option in self._options if option.name in names]

    def last(self, name: str) -> Option | None:
        return next(reversed(self.every(name)), None)

    def text(self, name: str) -> str | None:
        return option.value if (option := self.last(name)) else None

    def number(self, name: str, least: int = 0) -> int | None:
        return option.number(least) if (option := self.last(name)) else None

    def switch(self, name: str, *, default: bool = False) -> bool:
        """Whether it is on. For flash attention, `auto` is on until the card is known."""
        option = self.last(name)
        return option.choice((*_ON, *_OFF, *(_AUTO if name == "-fa" else ()))) not in _OFF if option else default

    def is_automatic(self, name: str) -> bool:
        return self.text(name) in (None, *_AUTO)

    def changed(self, changes: Mapping[str, object]) -> tuple[str, ...]:
        """The arguments with each flag set to its value, in place where it was written. None removes a flag.

        A switch is given by the spelling to write, with True.
        """
        words = [[word] for word in self.arguments]
        for spelling, value in changes.items():
            uses = [use for use in self.every(BY_SPELLING[spelling].spellings[0]) if use.words]
            for use in uses:
                for index in use.words:
                    words[index] = []
            if value is None:
                continue
            written = [spelling] if value is True else [uses[-1].written if uses else spelling, str(value)]
            if uses:
                words[uses[-1].words.start] = written
            else:
                words.append(written)
        return tuple(word for group in words for word in group)

    def _from_arguments(self) -> Iterator[Option]:
        at = 0
        while at < len(self.arguments):
            start, (written, equals, joined) = at, self.arguments[at].partition("=")
            at += 1
            spelling = written.replace("_", "-") if written.startswith("--") else written
            following = self.arguments[at:]
            if (flag := BY_SPELLING.get(spelling)) is None:
                self.unknown.append(written)
                at += bool(following and not equals and not following[0].startswith("-"))
                continue
            value = "off" if spelling in flag.negations else "on"
            if equals:
                self.joined.append(written)
                value = joined if flag.values else value
            elif flag.values and not _lacks_optional_value(spelling, following):
                if len(following) < flag.values:
                    raise InputError("needs a value", key=written)
                value, at = following[0], at + flag.values
            # Older builds take the scale as a word of its own.
            if spelling == "--lora-scaled" and ":" not in value and len(following) > 1:
                value, at = f"{value}:{following[1]}", at + 1
            yield Option(flag.spellings[0], written, value, range(start, at))


def _lacks_optional_value(spelling: str, following: Sequence[str]) -> bool:
    """These were switches in older builds, and many commands still write them so."""
    if spelling not in ("-fa", "--flash-attn", "-co", "--color", "--log-colors"):
        return False
    return not following or (following[0].startswith("-") and following[0] not in _AUTO)


def _from_variables(environ: Mapping[str, str]) -> Iterator[Option]:
    for flag in FLAGS:
        if flag.variable is None:
            continue
        variable, negated = f"LLAMA_ARG_{flag.variable}", f"LLAMA_ARG_NO_{flag.variable}"
        if flag.negations and negated in environ:
            yield Option(flag.spellings[0], negated, "off")
        elif (value := environ.get(variable)) and (flag.values or flag.negations or value in _ON):
            yield Option(flag.spellings[0], variable, value)
