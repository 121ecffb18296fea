"""A server's argparse command line and its `--config` file: read, and written again with changes."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuprobe.errors import InputError
from gpuprobe.job.spec import Place

_COUNT = re.compile(r"(\d{1,15}(?:\.\d{1,9})?)([kKmMgGtT]?)", re.ASCII)
_NEGATIVE = re.compile(r"-[\d.]+")
_LARGEST_COUNT = 2**31
# The engines read their files as YAML 1.1, where `no` and `off` are false too.
_OFF = ("false", "0", "no", "off")
_SWITCH_PREFIXES = ("enable-", "disable-", "trust-", "skip-", "no-")


class Syntax:
    """An engine's flags, as words without dashes. Further spellings follow a `|`.

    `harmless` flags do not change GPU memory, and `adding` ones can only add to it. Those may start or end with `*`.
    """

    def __init__(self, *, values: str, switches: str, harmless: str, adding: str) -> None:
        entries = [entry.split("|") for entry in (values + " " + switches).split()]
        self.spellings = {spelling: entry[0] for entry in entries for spelling in entry}
        self._switches = {entry.partition("|")[0] for entry in switches.split()}
        self._harmless, self._adding = harmless.split(), adding.split()

    def resolve(self, written: str) -> str | None:
        """The modelled flag that `written` spells or, as argparse allows, abbreviates."""
        if written in self.spellings or _listed(written, self._harmless):
            return self.spellings.get(written)
        names = {name for spelling, name in self.spellings.items() if spelling.startswith(written)}
        return names.pop() if len(names) == 1 and len(written) > 1 else None

    def is_switch(self, name: str) -> bool:
        return name in self._switches or (name not in self.spellings and name.startswith(_SWITCH_PREFIXES))

    def is_harmless(self, name: str) -> bool:
        name = name.removeprefix("no-")
        abbreviated = [pattern for pattern in self._harmless if pattern.startswith(name)]
        return _listed(name, self._harmless) or (len(abbreviated) == 1 and "-" in name)

    def only_adds(self, name: str) -> bool:
        return _listed(name, self._adding)


def _listed(name: str, patterns: list[str]) -> bool:
    """Like fnmatch, without compiling a hundred patterns at each start."""
    marked = f"^{name}$"
    return any(f"^{pattern}$".replace("^*", "").replace("*$", "") in marked for pattern in patterns)


class _Flag(NamedTuple):
    name: str
    known: bool
    # The keys after the name, as in --compilation-config.mode.
    keys: tuple[str, ...]
    values: tuple[str, ...]
    # The words that it takes up.
    span: range
    place: Place | None = None


def _scan(words: Sequence[str], syntax: Syntax) -> Iterator[_Flag]:
    """Each flag with the words that follow it. A word that no flag can take comes with an empty name."""
    at = 0
    while at < len(words):
        start, word = at, words[at]
        at += 1
        if not _is_flag(word):
            yield _Flag("", True, (), (word,), range(start, at))
            continue
        written, equals, value = re.sub(r"^-O(?=\d$)", "-O=", word).partition("=")
        written, *keys = written.lstrip("-").split(".")
        written = written.replace("_", "-")
        name = syntax.resolve(written)
        if name is None and written.startswith("no-") and (name := syntax.resolve(written[3:])):
            equals, value = "=", "false"
        elif not equals and not syntax.is_switch(name or written):
            while at < len(words) and not _is_flag(words[at]):
                at += 1
        elif not equals and at < len(words) and words[at].lower() in ("true", "false"):  # As older releases take them.
            at += 1
        values = (value,) if equals else tuple(words[start + 1 : at])
        yield _Flag(name or written, name is not None, tuple(keys), values, range(start, at))


def _is_flag(word: str) -> bool:
    return word.startswith("-") and not _NEGATIVE.fullmatch(word) and len(word) > 1


def with_flags(words: Sequence[str], syntax: Syntax, changes: Mapping[str, object]) -> tuple[str, ...]:
    """The words with these flags set, each where it stood or else at the end. True stands for a switch."""
    changed, left = [*words], dict(changes)
    for flag in reversed([*_scan(words, syntax)]):
        if flag.name in changes:
            at, inline = flag.span.start, "=" in words[flag.span.start]
            name, value = words[at].partition("=")[0], left.pop(flag.name, None)
            name = name.partition(".")[0]  # The whole value replaces any that were given by dotted keys.
            own = [] if value is None else [f"{name}={value}"] if inline else [name, str(value)]
            changed[at : at + min(2, len(flag.span))] = [f"--{flag.name}"] if value is True else own
    for name, value in left.items():
        changed += [f"--{name}"] if value is True else [f"--{name}", str(value)]
    return tuple(changed)


class Flags:
    """The values of a command's flags, checked as they are read. The command line overrides the `--config` file."""

    def __init__(self, words: Sequence[str], syntax: Syntax, locate: Callable[[str], str]) -> None:
        self._flags = [*_scan(words, syntax)]
        self._last = {flag.name: flag for flag in self._flags}
        if config := self.text("config"):
            self._flags[:0] = _config_flags(locate(config), syntax)
            self._last = {flag.name: flag for flag in self._flags}
        # A model's name may follow a flag's own value.
        first = [flag.values[0] for flag in self._flags if not flag.name]
        self.positional = next(iter(first or [flag.values[-1] for flag in self._flags if len(flag.values) > 1]), None)
        self.positional_is_certain = bool(first)
        unknown = dict.fromkeys(f.name for f in self._flags if not f.known and not syntax.is_harmless(f.name))
        self.unmodelled = {f"--{name}": syntax.only_adds(name) for name in unknown}

    def error(self, name: str, problem: str) -> InputError:
        place = flag.place if (flag := self._last.get(name)) else None
        return InputError(problem, file=place and place.file, line=place.line if place else None, key=f"--{name}")

    def has(self, name: str) -> bool:
        return name in self._last

    def words(self, name: str) -> tuple[str, ...]:
        return flag.values if (flag := self._last.get(name)) else ()

    def switch(self, name: str, default: bool = False) -> bool:
        flag = self._last.get(name)
        return default if flag is None else "".join(flag.values).lower() not in _OFF

    def text(self, name: str) -> str | None:
        flag = self._last.get(name)
        if flag and not flag.values:
            raise self.error(name, "needs a value")
        return flag.values[0] if flag and flag.values[0] != "None" else None

    def choice(self, name: str, choices: Sequence[str]) -> str | None:
        text = self.text(name)
        if text is not None and text not in choices:
            raise self.error(name, f"expected one of {', '.join(choices)}, found {text[:40]!r}")
        return text

    def count(self, name: str, *, least: int = 1, most: int = _LARGEST_COUNT) -> int | None:
        """A whole number, where 32k is 32,000 and 32K is 32,768."""
        text = self.text(name)
        return None if text is None else self._count(name, text, least, most)

    def counts(self, name: str) -> list[int]:
        return [self._count(name, text, 1, _LARGEST_COUNT) for text in self.words(name)]

    def _count(self, name: str, text: str, least: int, most: int) -> int:
        match = _COUNT.fullmatch(text.strip().replace("_", "").removeprefix("-"))
        if match and (match[2] or "." not in match[1]):
            power = "_kmgt".find(match[2].lower())
            count = int(float(match[1]) * (1024 if match[2].isupper() else 1000) ** power)
            if least <= (count := -count if text.strip().startswith("-") else count) <= most:
                return count
        raise self.error(name, f"expected a whole number from {least} to {most:,}, found {text[:40]!r}")

    def number(self, name: str, *, most: float, zero: bool = False) -> float | None:
        if (text := self.text(name)) is None:
            return None
        try:
            if 0 < (value := float(text)) <= most or (zero and value == 0):
                return value
        except ValueError:
            pass
        raise self.error(name, f"expected a number above 0 and up to {most:g}, found {text[:40]!r}")

    def mapping(self, name: str) -> dict[str, Any]:
        """A JSON object, given whole, as `key=value,key=value`, or by dotted keys. A bare number is under `level`."""
        merged: dict[str, Any] = {}
        for flag in (flag for flag in self._flags if flag.name == name):
            text = flag.values[0] if flag.values else ""
            value = _json_value(text)
            for key in reversed(flag.keys):
                value = {key.replace("-", "_"): value}
            if isinstance(value, int):
                value = {"level": value}
            elif isinstance(value, str) and re.fullmatch(r"\w+=\w+(,\w+=\w+)*", text):
                value = {key: _json_value(item) for key, item in (pair.split("=") for pair in text.split(","))}
            if not isinstance(value, dict):
                raise self.error(name, f"expected a JSON object, found {text[:40]!r}")
            merged = _merged(merged, value)
        return merged


def _json_value(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _merged(old: Any, new: Any) -> Any:
    if isinstance(old, dict) and isinstance(new, dict):
        return old | {key: _merged(old.get(key), value) for key, value in new.items()}
    return new


def _config_flags(path: str, syntax: Syntax) -> Iterator[_Flag]:
    from gpuprobe.job.document import read_document

    document = read_document(path)
    if not isinstance(document.data, dict):
        raise InputError("expected flags and their values, as in `max-model-len: 8192`", file=path, line=1)
    for key, value in document.data.items():
        items = value if isinstance(value, list) else [value]
        values = tuple(item if isinstance(item, str) else json.dumps(item) for item in items)
        flag = next(_scan([f"--{key}"], syntax))
        if value not in (None, []) and (flag.known or str(value).lower() not in ("false", "no", "off")):
            yield flag._replace(values=flag.values or values, place=document.place(key))
