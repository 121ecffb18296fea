"""One mapping in another tool's config. It remembers which keys were read, so that none is passed over unseen."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpuprobe.errors import InputError
from gpuprobe.job import values
from gpuprobe.job.document import Document, KeyPath, dotted, parse_document, read_document
from gpuprobe.job.spec import Place
from gpuprobe.job.values import Parser

Opener = Callable[[str], Document]

_OFF = ("", "none", "null", "no", "false", "off", "0", "0.0", "[]", "{}")


def is_off(value: object) -> bool:
    if isinstance(value, dict) and "enabled" in value:
        value = value["enabled"]
    return str(value).strip().lower() in _OFF


def normal_name(key: str) -> str:
    return "_".join(key.lower().replace("-", " ").split())


def names_within(value: object) -> Iterator[str]:
    """The keys of a mapping, and of the mappings inside it, that have a value."""
    for key, item in value.items() if isinstance(value, dict) else ():
        if item is not None:
            yield normal_name(key)
            yield from names_within(item)


class _Entry(NamedTuple):
    path: KeyPath
    value: object


class Section:
    def __init__(
        self,
        document: Document,
        path: KeyPath = (),
        data: object = None,
        prefix: str = "",
        opener: Opener = read_document,
    ) -> None:
        """Keys are known without `prefix`, which some tools put on every one. `opener` reads the files it names."""
        self.document = document
        self.opener = opener
        # The keys that a reader has asked for, whether or not the file has them.
        self.asked: set[str] = set()
        self._path = path
        self._entries: dict[str, _Entry] = {}
        # Entries under a name that an earlier one has, as in another spelling or inside a group.
        self._repeats: dict[str, list[_Entry]] = {}
        data = data if path else document.data
        if not isinstance(data, dict):
            raise document.error(path, f"expected `key: value` settings, found {values.shown(data)}")
        self._add(path, data, prefix)

    def _add(self, path: KeyPath, data: dict[str, object], prefix: str = "") -> None:
        for written, value in data.items():
            name, entry = normal_name(written).removeprefix(prefix), _Entry((*path, written), value)
            if name not in self._entries or self._entries[name].value is None:
                self._entries[name] = entry
            elif value is not None:
                self._repeats.setdefault(name, []).append(entry)

    def flatten(self, is_group: Callable[[str, object], bool]) -> None:
        """Takes the keys of each mapping that `is_group` accepts as this section's own."""
        while groups := [name for name, entry in self._entries.items() if is_group(name, entry.value)]:
            found = [entry for name in groups for entry in (self._entries.pop(name), *self._repeats.pop(name, ()))]
            for path, value in found:
                if not isinstance(value, dict):
                    raise self.document.error(path, "is also the name of a group of settings")
                self._add(path, value)

    def names(self) -> set[str]:
        return set(self._entries)

    def raw(self, key: str) -> object:
        self.asked.add(key)
        if key not in self._entries:
            return None
        entry = self._entries[key]
        for other in self._repeats.get(key, ()):
            if str(other.value).lower() != str(entry.value).lower():
                raise self._disagreement(entry, other)
        return entry.value

    def skip(self, *keys: str) -> None:
        """Marks keys as read, where they take no effect."""
        self.asked.update(keys)

    def first(self, *keys: str) -> str:
        """The first of several keys that has a value, or else the first key."""
        given = [key for key in keys if self.raw(key) is not None]
        return (given or keys)[0]

    def agreed(self, parse: Parser, *keys: str) -> str:
        """As `first`, for names of one setting. Raises InputError when two of them disagree."""
        given = [(key, value) for key in keys if (value := self.get(key, parse)) is not None]
        for key, value in given[1:]:
            if value != given[0][1]:
                raise self._disagreement(self._entries[given[0][0]], self._entries[key])
        return given[0][0] if given else self.first(*keys)

    def switch(self, *keys: str) -> str:
        """The key to read of several names for one boolean."""
        return self.agreed(values.boolean, *keys)

    def get(self, key: str, parse: Parser) -> Any:
        """The parsed value. None when it is missing, empty or `auto`, all of which leave the choice to others."""
        value = self.raw(key)
        if value is None or str(value).strip().lower() in ("", "auto") or value == "None":
            return None
        try:
            return parse(value)
        except ValueError as error:
            raise self.error(key, str(error)) from None

    def flag(self, key: str) -> bool | None:
        found: bool | None = self.get(key, values.boolean)
        return found

    def word(self, key: str) -> str | None:
        found: str | None = self.get(key, lambda value: values.text(value).lower())
        return found

    def is_on(self, key: str) -> bool:
        return not is_off(self.raw(key))

    def child(self, key: str, prefix: str = "") -> Section:
        """The mapping under a key, which Hugging Face's tools also take as JSON text. Empty where there is none."""
        value = self.raw(key)
        if isinstance(value, str) and value.lstrip().startswith("{"):
            try:
                value = parse_document(value, self.document.file).data
            except InputError as error:
                raise self.error(key, error.problem) from None
        data = value if isinstance(value, dict) or not is_off(value) else {}
        return Section(self.document, self.path_to(key), data, prefix, self.opener)

    def linked(self, key: str, prefix: str = "") -> Section | None:
        """As `child`, but the value may name a file. None when there is no such file."""
        value = self.raw(key)
        if not isinstance(value, str) or is_off(value) or value.lstrip().startswith("{"):
            return self.child(key, prefix)
        path = next(filter(os.path.isfile, self.candidates(key)), None)
        return Section(self.opener(path), prefix=prefix, opener=self.opener) if path else None

    def candidates(self, key: str) -> Iterator[str]:
        """Where a path may lead. It is relative to where the tool is started: often a folder above the file."""
        name = os.path.expanduser(self.get(key, values.text) or "")
        for folder in (*Path(os.path.abspath(self.document.file)).parents, Path()):
            yield os.path.abspath(os.path.join(folder, name))

    def unread(self) -> list[tuple[str, object]]:
        return [(key, entry.value) for key, entry in self._entries.items() if key not in self.asked]

    def path_to(self, key: str) -> KeyPath:
        return self._entries[key].path if key in self._entries else (*self._path, key)

    def paths_to(self, key: str) -> list[KeyPath]:
        """Every place where the key is written, or else where it would be."""
        return [self.path_to(key), *(entry.path for entry in self._repeats.get(key, ()))]

    def place(self, key: str) -> Place:
        return self.document.place(*self.path_to(key))

    def label(self, key: str) -> str:
        """The setting as a report names it."""
        return self._label(self._entries.get(key) or _Entry(self.path_to(key), None))

    def error(self, key: str, problem: str) -> InputError:
        return self.document.error(self.path_to(key), problem)

    def _label(self, entry: _Entry) -> str:
        place, value, name = self.document.place(*entry.path), entry.value, dotted(entry.path)[:80]
        text = str(value).lower() if isinstance(value, bool) else str(value)[:40]
        setting = name if value is None or isinstance(value, dict | list) else f"{name}: {text}"
        return f"{setting} ({os.path.basename(place.file)}{f':{place.line}' if place.line else ''})"

    def _disagreement(self, one: _Entry, other: _Entry) -> InputError:
        problem = f"{values.shown(other.value)} disagrees with {self._label(one)}; keep one of them"
        return self.document.error(other.path, problem)
