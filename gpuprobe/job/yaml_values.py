"""Plain values from PyYAML's events. Their number, size and depth are limited, counting what aliases expand to."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import yaml

from gpuprobe.errors import InputError
from gpuprobe.units import format_size

if TYPE_CHECKING:
    from gpuprobe.job.document import KeyPath

DEEPEST = 32
MOST_VALUES = 50_000

# A file name's bytes that are not UTF-8 reach Python as lone surrogates, which YAML refuses. They pass through it as
# private characters.
_HIDE_BYTES = {0xDC80 + offset: 0x10FF00 + offset for offset in range(128)}
_SHOW_BYTES = {private: surrogate for surrogate, private in _HIDE_BYTES.items()}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Values(NamedTuple):
    data: Any
    # The line of each value, and each scalar as it was typed.
    lines: dict[KeyPath, int]
    spellings: dict[KeyPath, str]


def read_values(text: str, file: str, most_characters: int, *, mixes_tabs: bool) -> Values:
    """Raises InputError. `mixes_tabs` says that some lines were indented with tabs and others with spaces."""
    hidden = text.translate(_HIDE_BYTES)
    try:
        return _Builder(yaml.parse(hidden, _Loader), file, most_characters, hides_bytes=hidden != text).values()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = "; tabs and spaces may be mixed in its indentation" if mixes_tabs else ""
        raise InputError(f"not valid YAML or JSON: {error.problem}{hint}", file=file, line=line) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError("not a text file: it holds control characters", file=file) from None


def _scalar(text: str) -> object:
    """An unquoted value by JSON's rules. YAML 1.1 would read 010 as eight and 1:30 as ninety."""
    if text.lower() in _WORDS:
        return _WORDS[text.lower()]
    if re.fullmatch(r"[-+]?[0-9]{1,30}", text):
        return int(text)
    if len(text) < 40 and re.fullmatch(r"[-+]?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?", text):
        return float(text)
    return text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


class _Anchor(NamedTuple):
    """A value that aliases can repeat, and what each repeat adds to the document."""

    value: object
    values: int
    characters: int
    depth: int


class _Builder:
    def __init__(self, events: Iterator[Any], file: str, most_characters: int, *, hides_bytes: bool) -> None:
        self._events = events
        self._file = file
        self._most_characters = most_characters
        self._hides_bytes = hides_bytes
        self._lines: dict[KeyPath, int] = {}
        self._spellings: dict[KeyPath, str] = {}
        self._anchors: dict[str, _Anchor] = {}
        self._values = 0
        self._characters = 0
        self._deepest = 0

    def values(self) -> Values:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._build(event, ())
                if data is not None and value is not None:
                    raise self._error(event, "a second document starts here; keep one to a file")
                data = value if data is None else data
        return Values(data, self._lines, self._spellings)

    def _error(self, event: Any, problem: str, key: str | None = None) -> InputError:
        return InputError(problem, file=self._file, line=_line(event), key=key)

    def _count(self, event: Any, values: int, characters: int, depth: int) -> None:
        self._values += values
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > DEEPEST:
            raise self._error(event, f"nested more than {DEEPEST} deep")
        if self._values > MOST_VALUES:
            raise self._error(event, f"holds more than {MOST_VALUES:,} values, counting what aliases expand to")
        if self._characters > self._most_characters:
            limit = format_size(self._most_characters)
            raise self._error(event, f"is larger than the limit of {limit}, counting what aliases expand to")

    def _text(self, event: Any) -> str:
        self._count(event, 0, len(event.value), 0)
        return str(event.value.translate(_SHOW_BYTES) if self._hides_bytes else event.value)

    def _build(self, event: Any, path: KeyPath) -> object:
        if isinstance(event, yaml.AliasEvent):
            if not (anchor := self._anchors.get(name := str(event.anchor))):
                raise self._error(event, f"the alias *{name[:60]} refers to nothing that ends before it")
            self._count(event, anchor.values, anchor.characters, len(path) + anchor.depth)
            return anchor.value
        values, characters, deepest_outside, self._deepest = self._values, self._characters, self._deepest, 0
        self._count(event, 1, 0, len(path))
        if isinstance(event, yaml.ScalarEvent):
            text = self._spellings[path] = self._text(event)
            value = text if event.style or event.tag == "tag:yaml.org,2002:str" else _scalar(text)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = self._sequence(path)
        else:
            value = self._mapping(path)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(
                value, self._values - values, self._characters - characters, self._deepest - len(path)
            )
        self._deepest = max(self._deepest, deepest_outside)
        return value

    def _sequence(self, path: KeyPath) -> list[object]:
        items: list[object] = []
        while not isinstance(event := next(self._events), yaml.SequenceEndEvent):
            self._lines[(*path, len(items))] = _line(event)
            items.append(self._build(event, (*path, len(items))))
        return items

    def _mapping(self, path: KeyPath) -> dict[str, object]:
        entries: dict[str, object] = {}
        while not isinstance(event := next(self._events), yaml.MappingEndEvent):
            if not isinstance(event, yaml.ScalarEvent):
                raise self._error(event, "a key must be a plain name")
            key = self._text(event)
            if key in entries:
                raise self._error(event, f"is given twice; the first is on line {self._lines[(*path, key)]}", key)
            self._lines[(*path, key)] = _line(event)
            entries[key] = self._build(next(self._events), (*path, key))
        merged = entries.pop("<<", [])
        for defaults in merged if isinstance(merged, list) else [merged]:
            if not isinstance(defaults, dict):
                raise self._error(event, "only mappings can be merged", "<<")
            entries = defaults | entries
        return entries
