"""A GGUF file's figures, read by their keys and checked, since any of them may be missing or of the wrong type."""

from __future__ import annotations

from typing import Any

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.llama_cpp.gguf import MOST_LAYERS, Header

_LARGEST = 2**32 - 1


class Metadata:
    """The keys under one prefix, which for a language model is its architecture."""

    def __init__(self, header: Header, prefix: str) -> None:
        self._header, self._prefix = header, prefix

    def get(self, key: str) -> Any:
        return self._header.metadata.get(f"{self._prefix}.{key}")

    def number(self, key: str, default: int | None = None) -> int:
        """A whole number. The key is required when there is no default."""
        value = self.get(key)
        return self._checked(key, default if value is None else value)

    def positive(self, key: str, default: int | None = None) -> int:
        if number := self.number(key, default):
            return number
        raise self._error(key, "is 0")

    @property
    def layers(self) -> int:
        if (count := self.positive("block_count")) > MOST_LAYERS:
            raise self._error("block_count", f"is {count:,}, and llama.cpp's limit is {MOST_LAYERS}")
        return count

    def by_layer(self, key: str, default: tuple[int, ...] | None = None) -> tuple[int, ...]:
        """A number for each layer, from one number or an array. They are 0 without the key or a default."""
        value = self.get(key)
        if value is None and default:
            return default
        if not isinstance(value, tuple):
            return (self.number(key, 0),) * self.layers
        if len(value) < self.layers:
            raise self._error(key, f"has {len(value)} entries for {self.layers} layers")
        return tuple(self._checked(key, each) for each in value[: self.layers])

    def _checked(self, key: str, value: Any) -> int:
        if value is None:
            raise self._error(key, "is missing")
        # Some converters write counts as floats.
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if not isinstance(value, int) or not 0 <= value <= _LARGEST:
            raise self._error(key, "is not a whole number of 32 bits")
        return int(value)

    def _error(self, key: str, problem: str) -> InputError:
        return InputError(problem, file=self._header.file, key=f"{self._prefix}.{key}")
