"""A model's config.json, with fields that are checked as they are read."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import msgspec

from gpuprobe.errors import InputError
from gpuprobe.job.document import parse_document
from gpuprobe.job.spec import Job
from gpuprobe.text import read_text
from gpuprobe.units import MIB

LARGEST_CONFIG = 16 * MIB
_LARGEST_SIZE = 2**31
_BOOLEANS = {"true": True, "false": False}


class UndescribedError(Exception):
    """The config is sound, but asks for something that no family here describes."""


def read_config(path: str) -> tuple[dict[str, Any], str]:
    """The file's fields, and its text."""
    text = read_text(path, LARGEST_CONFIG)
    try:
        data = msgspec.json.decode(text)
    except (msgspec.DecodeError, RecursionError):
        # Slower, but it forgives trailing commas and Infinity, and its errors name the line.
        data = parse_document(text, path).data
    if not isinstance(data, dict):
        raise InputError("is not a model's config: expected a JSON object with a model_type", file=path, line=1)
    return data, text


class Config:
    """Fields by name. A name may list its other spellings, as in `n_embd|hidden_size`."""

    def __init__(self, fields: Mapping[str, Any], overrides: Mapping[str, Any], file: str, text: str, job: Job) -> None:
        self.fields = {name.strip().lower(): value for name, value in fields.items()}
        self.as_written = {**fields, **overrides}
        self.overrides = overrides
        self.file = file
        self._text = text
        self._job = job
        # Every name that was asked for.
        self.asked: set[str] = set()
        # The main sizes that it left to the family's defaults.
        self.defaulted: list[str] = []

    def section(self, name: str, *, inherits: bool = False) -> Config:
        """A nested config. One that `inherits` also takes the overrides given at the top level."""
        self.mapping(name)
        own = self.fields.get(name)
        overrides = {**(self.overrides if inherits else {}), **(self.overrides.get(name) or {})}
        inner = Config(own if isinstance(own, dict) else {}, overrides, self.file, self._text, self._job)
        if inherits:
            inner.asked, inner.defaulted = self.asked, self.defaulted
        return inner

    def error(self, names: str, problem: str) -> InputError:
        name = self._find(names)[0]
        if name in self.overrides:
            return self._job.error("model_args", f"{name}: {problem}")
        match = re.search(rf'"{re.escape(name)}"\s*:', self._text)
        line = self._text.count("\n", 0, match.start()) + 1 if match else None
        return InputError(problem, file=self.file, line=line, key=name)

    def has(self, names: str) -> bool:
        name = self._find(names)[0]
        return name in self.overrides or name in self.fields

    def raw(self, names: str) -> Any:
        return self._find(names)[1]

    def size(self, names: str, default: int, least: int = 1, most: int = _LARGEST_SIZE) -> int:
        value = self.raw(names)
        if value is None:
            return default
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,12}\s*", value):
            value = int(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value <= most or value % 1:
            raise self.error(names, f"expected a whole number from {least} to {most:,}, found {_shown(value)}")
        return int(value)

    def main_size(self, names: str, default: int, most: int = _LARGEST_SIZE) -> int:
        if self.raw(names) is None:
            self.defaulted.append(f"{names.partition('|')[0]} {default}")
        return self.size(names, default, most=most)

    def nullable_size(self, names: str, default: int) -> int:
        """A size where null means 0, and only its absence means the default."""
        return self.size(names, 0 if self.has(names) else default, least=0)

    def number(self, names: str, default: float, most: float = 1.0) -> float:
        value = self.raw(names)
        if value is None:
            return 0.0 if self.has(names) else default
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,9}(\.[0-9]*)?", value):
            value = float(value)
        if isinstance(value, bool) or not isinstance(value, int | float) or not 0 <= value <= most:
            raise self.error(names, f"expected a number from 0 to {most:g}, found {_shown(value)}")
        return float(value)

    def nonzero(self, names: str, default: float = 0.0, most: float = 1.0) -> bool:
        return self.number(names, default, most) > 0

    def flag(self, names: str, default: bool = False) -> bool:
        value = self.raw(names)
        value = _BOOLEANS.get(value.lower(), value) if isinstance(value, str) else value
        if value not in (None, True, False):
            raise self.error(names, f"expected true or false, found {_shown(value)}")
        return default if value is None else bool(value)

    def word(self, names: str, default: str = "") -> str:
        return str(self._typed(names, str, "text") or default).strip()

    def items(self, names: str) -> list[Any]:
        return list(self._typed(names, list, "a list") or ())

    def mapping(self, names: str) -> dict[str, Any]:
        return dict(self._typed(names, dict, "an object") or {})

    def _typed(self, names: str, kind: type, described: str) -> Any:
        value = self.raw(names)
        if value is not None and not isinstance(value, kind):
            raise self.error(names, f"expected {described}, found {_shown(value)}")
        return value

    def _find(self, names: str) -> tuple[str, Any]:
        spellings = names.split("|")
        self.asked.update(spellings)
        for source in (self.overrides, self.fields):
            for name in spellings:
                if name in source:
                    return name, source[name]
        return spellings[0], None


def _shown(value: object) -> str:
    if isinstance(value, dict | list):
        return "an object" if isinstance(value, dict) else "a list"
    return ascii(value)[:40]
