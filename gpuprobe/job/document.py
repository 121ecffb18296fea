"""YAML or JSON text, read into plain values that remember their lines. Expanded size and depth are limited."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml
from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.job.spec import Place
from gpuprobe.text import decode, read_bytes
from gpuprobe.units import MIB, format_size

LARGEST_DOCUMENT = MIB
DEEPEST = 32
MOST_VALUES = 50_000

KeyPath = tuple[str | int, ...]

# Editors and chat programs put these in place of a plain space, or leave them behind unseen.
_LOOKALIKES = {0xA0: " ", 0x2009: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}
# A file name's bytes that are not UTF-8 reach Python as lone surrogates, which YAML refuses. They pass through it as
# private characters.
_HIDE_BYTES = {0xDC80 + offset: 0x10FF00 + offset for offset in range(128)}
_SHOW_BYTES = {private: surrogate for surrogate, private in _HIDE_BYTES.items()}
_WORDS = {"true": True, "false": False, "null": None, "~": None, "": None}
_Loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Document(Struct, frozen=True):
    file: str
    data: Any
    lines: dict[KeyPath, int]
    spellings: dict[KeyPath, str] = {}

    def as_typed(self, value: object, *path: str | int) -> object:
        """The value at `path` with its numbers and booleans as written, since version 2.10 is not 2.1."""
        if isinstance(value, dict):
            return {key: self.as_typed(item, *path, key) for key, item in value.items()}
        if isinstance(value, list):
            return [self.as_typed(item, *path, index) for index, item in enumerate(value)]
        return None if value is None else self.spellings.get(path, value)

    def place(self, *path: str | int) -> Place:
        """Where the value at `path` stands, or its nearest parent."""
        while path and path not in self.lines:
            path = path[:-1]
        return Place(self.file, self.lines.get(path))

    def error(self, path: KeyPath, problem: str) -> InputError:
        return InputError(problem, file=self.file, line=self.place(*path).line, key=dotted(path)[:200])


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def read_document(path: str | os.PathLike[str]) -> Document:
    return parse_document(decode(read_bytes(path, LARGEST_DOCUMENT)), os.fspath(path))


def parse_document(text: str, file: str) -> Document:
    has_tabs = "\n\t" in text and "\n " in text
    # YAML forbids tabs as indentation, but JSON is full of them and people type them.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text.translate(_LOOKALIKES))
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)  # Pasted with its Markdown fence.
    if "//" in text or "\\ud" in text.lower():
        text = _json_for_yaml(text)
    hidden = text.translate(_HIDE_BYTES)
    try:
        events = yaml.parse(hidden, _Loader)
        return _Builder(events, file, max(LARGEST_DOCUMENT, len(text)), hides_bytes=hidden != text).document()
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else None
        hint = "; tabs and spaces may be mixed in its indentation" if has_tabs else ""
        raise InputError(f"not valid YAML or JSON: {error.problem}{hint}", file=file, line=line) from None
    except (yaml.YAMLError, UnicodeError):
        raise InputError("not a text file: it holds control characters", file=file) from None


def _json_for_yaml(text: str) -> str:
    """YAML lacks two things that JSON files have: `//` comments, and escaped surrogate pairs."""
    if not re.match(r"(?:\s|//[^\n]*\n)*\{", text):
        return text
    text = re.sub(r'(?m)("(?:[^"\\\n]|\\.)*"?)|(?<![^\s,])//.*', lambda found: found[1] or "", text)

    def joined(found: re.Match[str]) -> str:
        return bytes.fromhex(found[1] + found[2]).decode("utf-16-be") if found[1] else found[0]

    return re.sub(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})|\\.", joined, text)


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

    def document(self) -> Document:
        data = None
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                value = self._build(event, ())
                if data is not None and value is not None:
                    raise self._error(event, "a second document starts here; keep one to a file")
                data = value if data is None else data
        return Document(self._file, data, self._lines, self._spellings)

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
