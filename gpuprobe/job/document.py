"""YAML or JSON text, read into plain values that remember their lines."""

from __future__ import annotations

import os
import re
from typing import Any

from msgspec import Struct

from gpuprobe.errors import InputError
from gpuprobe.job.spec import Place
from gpuprobe.text import decode, read_bytes
from gpuprobe.units import MIB

LARGEST_DOCUMENT = MIB

KeyPath = tuple[str | int, ...]

# Editors and chat programs put these in place of a plain space, or leave them behind unseen.
_LOOKALIKES = {0xA0: " ", 0x2009: " ", 0x202F: " ", 0x200B: None, 0xFEFF: None, 0x1A: None}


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
    from gpuprobe.job.yaml_values import read_values  # A bare command needs no YAML, and starts sooner without it.

    has_tabs = "\n\t" in text and "\n " in text
    # YAML forbids tabs as indentation, but JSON is full of them and people type them.
    text = re.sub(r"(?m)^[ \t]+", lambda indent: indent[0].expandtabs(8), text.translate(_LOOKALIKES))
    text = re.sub(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", r"\1\2", text, flags=re.DOTALL)  # Pasted with its Markdown fence.
    if "//" in text or "\\ud" in text.lower():
        text = _json_for_yaml(text)
    return Document(file, *read_values(text, file, max(LARGEST_DOCUMENT, len(text)), mixes_tabs=has_tabs))


def _json_for_yaml(text: str) -> str:
    """YAML lacks two things that JSON files have: `//` comments, and escaped surrogate pairs."""
    if not re.match(r"(?:\s|//[^\n]*\n)*\{", text):
        return text
    text = re.sub(r'(?m)("(?:[^"\\\n]|\\.)*"?)|(?<![^\s,])//.*', lambda found: found[1] or "", text)

    def joined(found: re.Match[str]) -> str:
        return bytes.fromhex(found[1] + found[2]).decode("utf-16-be") if found[1] else found[0]

    return re.sub(r"(?i)\\u(d[89ab][0-9a-f]{2})\\u(d[c-f][0-9a-f]{2})|\\.", joined, text)
