"""One mapping of the web configuration, with errors that name the file and the line."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpuprobe.errors import InputError
from gpuprobe.job.document import Document, KeyPath
from gpuprobe.job.values import match_name


class Section:
    """One mapping of the file. Its errors never repeat a value that may be a secret."""

    def __init__(
        self, document: Document, path: KeyPath, data: object, known: Sequence[str] | None, refused: Sequence[str] = ()
    ) -> None:
        """`known` is None where the keys are the user's own."""
        self._document = document
        self._path = path
        if data is not None and not isinstance(data, dict):
            raise document.error(path, "expected `key: value` lines")
        self._data = data or {}
        self._written: dict[str, str] = {}
        for written in self._data:
            try:
                key = written if known is None else match_name(written, [*known, *refused], "setting")
            except ValueError as error:
                raise document.error((*path, written), str(error)) from None
            if key in refused:
                raise document.error((*path, written), "gpuprobe does not support this setting; remove it")
            if self._written.setdefault(key, written) != written:
                raise document.error((*path, written), "is given twice")

    def names(self) -> list[str]:
        return list(self._written)

    def error(self, key: str, problem: str) -> InputError:
        return self._document.error((*self._path, self._written.get(key, key)), problem)

    def _value(self, key: str) -> object:
        return self._data.get(self._written.get(key))

    def section(self, key: str, known: Sequence[str] | None, refused: Sequence[str] = ()) -> Section:
        return Section(self._document, (*self._path, self._written.get(key, key)), self._value(key), known, refused)

    def text(self, key: str) -> str:
        value = self._value(key)
        if isinstance(value, dict | list):
            raise self.error(key, "expected one value")
        return "" if value is None else str(value).strip()

    def texts(self, key: str) -> list[str]:
        value = self._value(key)
        items = value if isinstance(value, list) else [] if value is None else [value]
        if not all(isinstance(item, str) for item in items):
            raise self.error(key, "expected a list of names")
        return [str(item).strip() for item in items]

    def file(self, key: str) -> str:
        """A path, taken from the folder of the configuration."""
        name = self.text(key)
        return name and os.path.join(os.path.dirname(os.path.abspath(self._document.file)), name)

    def choice(self, key: str, word: str, names: Sequence[str]) -> str:
        try:
            return match_name(word, names, "value")
        except ValueError as error:
            raise self.error(key, str(error).replace("unknown value", "unsupported value", 1)) from None

    def flag(self, key: str, *, default: bool) -> bool:
        word = self.text(key)
        yes, no = ("true", "yes", "on"), ("false", "no", "off")
        return self.choice(key, word, yes + no) in yes if word else default
