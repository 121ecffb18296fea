"""One layer's options, checked as they are read. The formats spell the same number as 3, "3", [3] or "(3,)"."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from gpuprobe.estimator.graph.shapes import MOST_AXES, LayerError

_LARGEST = 2**63
_FLAGS = {"true": True, "t": True, "1": True, "false": False, "f": False, "0": False}
_WHOLE = re.compile(r"([-+]?\d{1,19})(?:\.0*|L)?", re.ASCII)


def brief(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def whole_number(value: object, key: str, least: int | None = None) -> int:
    if isinstance(value, str) and (match := _WHOLE.fullmatch(value.strip())):
        value = int(match[1])
    elif isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or abs(value) > _LARGEST:
        raise LayerError(f"{key} is {brief(value)}, not a whole number")
    if least is not None and value < least:
        raise LayerError(f"{key} is {value}, but must be at least {least}")
    return int(value)


def items_of(value: object) -> list[Any]:
    """A list, a lone value, or Keras's spelling of a tuple, as a list."""
    if isinstance(value, dict) and value.get("class_name") in ("__tuple__", "TensorShape"):
        inner = value.get("config", value)
        value = inner.get("value", inner.get("items")) if isinstance(inner, dict) else inner
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]


class Options:
    """A default of None makes an option required."""

    def __init__(self, values: object) -> None:
        if not isinstance(values, Mapping):
            raise LayerError(f"has {brief(values)} where a group of options belongs")
        self.values: Mapping[str, Any] = values

    def __contains__(self, key: str) -> bool:
        return bool(self.items(key))

    def items(self, key: str) -> list[Any]:
        return items_of(self.values.get(key))

    def one(self, key: str, default: object = None) -> Any:
        items = self.items(key)
        if len(items) > 1:
            raise LayerError(f"{key} has {len(items)} values, but takes one")
        if not items and default is None:
            raise LayerError(f"{key} is missing")
        return items[0] if items else default

    def group(self, key: str) -> Options:
        return Options(self.one(key, {}))

    def groups(self, key: str) -> list[Options]:
        return [Options(item) for item in self.items(key)]

    def whole(self, key: str, default: int | None = None, least: int | None = 1) -> int:
        return whole_number(self.one(key, default), key, least) if key in self or default is None else default

    def signed(self, key: str, default: int | None = None) -> int:
        return self.whole(key, default, least=None)

    def wholes(self, key: str, least: int | None = None) -> tuple[int, ...]:
        return tuple(whole_number(item, key, least) for item in self.items(key))

    def sides(self, key: str, axes: int, default: int | None = None, least: int = 1) -> tuple[int, ...]:
        """One number for each of `axes`; a lone one stands for them all."""
        sides = self.wholes(key, least) or (self.whole(key, default, least),)
        if len(sides) not in (1, axes) or axes > MOST_AXES:
            raise LayerError(f"{key} has {len(sides)} values, but the input has {axes} such axes")
        return sides if len(sides) == axes else sides * axes

    def number(self, key: str, default: float | None = None) -> float:
        value = self.one(key, default)
        try:
            number = float(value.removesuffix("f") if isinstance(value, str) else value)
        except (TypeError, ValueError, OverflowError):
            number = math.nan
        if not abs(number) < _LARGEST:
            raise LayerError(f"{key} is {brief(value)}, not a number")
        return number

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.one(key, default)
        if (flag := _FLAGS.get(str(value).strip().lower())) is None:
            raise LayerError(f"{key} is {brief(value)}, not true or false")
        return flag

    def text(self, key: str, default: str | None = None) -> str:
        if not isinstance(value := self.one(key, default), str):
            raise LayerError(f"{key} is {brief(value)}, not a name")
        return value

    def texts(self, key: str) -> list[str]:
        return [Options({key: item}).text(key) for item in self.items(key)]

    def choice(self, key: str, *choices: str) -> str:
        """One of `choices`, in any case. The first is the default."""
        if (value := self.text(key, choices[0]).strip().lower()) not in choices:
            raise LayerError(f"{key} is {brief(value)}, not one of {', '.join(choices)}")
        return value
