"""The header of a GGUF file: its metadata and its tensors' shapes (ggml/include/gguf.h). No weight is read."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from typing import Any

from msgspec import Struct

from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.serving.llama_cpp.tensor_types import BY_NUMBER, TensorType
from gpuprobe.units import KIB, LARGEST_SIZE, MIB, format_size, round_up

# llama.cpp's own limit (src/llama-hparams.h). A longer array is a vocabulary, of which only the length is kept.
MOST_LAYERS = 512
# Limits on time and memory, far above any real model: those have about 50 keys, 1,500 tensors and a 15 MiB header.
_LARGEST_HEADER = 128 * MIB
_MOST_KEYS = 4096
_MOST_TENSORS = 65536
_MOST_STRINGS = 4_000_000
_LONGEST_TEXT = KIB
_MOST_DIMENSIONS = 4
# Types are numbered upwards from 0, by forks as well. A larger number is damage, not a new type.
_LARGEST_TYPE = 2048

_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_LENGTH = struct.Struct("<Q")
_HIGH_BYTES = bytes(7)
_BLOCK = 8 * KIB


class Tensor(Struct, frozen=True):
    name: str
    # The length of a row comes first.
    shape: tuple[int, ...]
    type: TensorType
    size: int


class LongArray(Struct, frozen=True):
    """An array that was passed over."""

    length: int


class Header(Struct, frozen=True, eq=False):
    """Compared by identity, so that it is a cheap key for caches."""

    file: str
    metadata: dict[str, Any]
    tensors: tuple[Tensor, ...]


def read_header(read: Callable[[int, int], bytes], size: int, file: str, *, chunk: int = MIB) -> Header:
    """The header of a file of `size` bytes. `read(start, length)` is asked for about `chunk` bytes at a time."""
    try:
        return _header(_Reader(read, size, file, chunk, quick=True), size, file)
    except InputError:
        # Counting can be misled, and what follows then reads as damage. Only a walk tells the two apart.
        return _header(_Reader(read, size, file, chunk, quick=False), size, file)


def _header(reader: _Reader, size: int, file: str) -> Header:
    if reader.take(min(4, size)) != b"GGUF":
        raise reader.error("is not a GGUF file: it does not start with GGUF")
    (version,) = reader.unpack("I")
    if version not in (2, 3):
        kind = "is big-endian" if version and version % 2**16 == 0 else f"has GGUF version {version}"
        raise reader.error(f"{kind}; only little-endian versions 2 and 3 are read")
    tensor_count = reader.count("tensors", _MOST_TENSORS)
    metadata = {}
    for _ in range(reader.count("metadata keys", _MOST_KEYS)):
        key = reader.name()
        metadata[key] = reader.value(key)
    placed = [reader.tensor() for _ in range(tensor_count)]

    alignment = metadata.get("general.alignment", 32)
    if not isinstance(alignment, int) or alignment < 1 or alignment & (alignment - 1):
        raise reader.error("has a general.alignment that is not a power of two")
    data_start = round_up(reader.position, alignment)
    end = max((data_start + offset + tensor.size for tensor, offset in placed), default=0)
    if end > size:
        raise reader.error(f"is cut off: it has {size:,} bytes, and its tensors end at {end:,}; download it again")
    return Header(file, metadata, tuple(tensor for tensor, _ in placed))


class _Reader:
    """Reads forwards through a window of the file, so that memory does not grow with the header."""

    def __init__(self, read: Callable[[int, int], bytes], size: int, file: str, chunk: int, *, quick: bool) -> None:
        self._quick = quick
        self._read, self._size, self._file, self._chunk = read, size, file, chunk
        self._window = b""
        self._window_start = 0
        self._strings_left = _MOST_STRINGS
        self.position = 0

    def error(self, problem: str) -> InputError:
        return InputError(problem, file=self._file)

    def skip(self, length: int) -> None:
        self.position += length
        if self.position > self._size:
            raise self.error(f"is cut off or damaged: its header runs past its {self._size:,} bytes")
        if self.position > _LARGEST_HEADER:
            raise self.error(f"has a header larger than the limit of {format_size(_LARGEST_HEADER)}")

    def take(self, length: int) -> bytes:
        start = self.position
        self.skip(length)
        if self.position > self._window_start + len(self._window):
            self._window_start = start
            self._window = self._read(start, min(max(length, self._chunk), self._size - start))
            if len(self._window) < length:
                raise self.error(f"is cut off at {start + len(self._window):,} bytes")
        return self._window[start - self._window_start : self.position - self._window_start]

    def unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{codes}", self.take(struct.calcsize(f"<{codes}")))

    def count(self, what: str, most: int) -> int:
        count: int = _LENGTH.unpack(self.take(8))[0]
        if count > most:
            raise self.error(f"is damaged: it claims {count:,} {what}, and the limit is {most:,}")
        return count

    def name(self) -> str:
        name = self.take(self.count("bytes in a name", _LONGEST_TEXT)).decode(errors="replace")
        if self._quick and "." not in name:
            # Keys and tensors have dotted names, so this may be a token that a miscount left over.
            raise self.error("has a name with no dot")
        return name

    def value(self, key: str) -> Any:
        """The next metadata value. Long text, such as a chat template, gives None."""
        (kind,) = self.unpack("I")
        if kind == _STRING:
            length = self.count(f"bytes in {key}", _LARGEST_HEADER)
            if length <= _LONGEST_TEXT:
                return self.take(length).decode(errors="replace")
            self.skip(length)
            return None
        if kind != _ARRAY:
            return self.unpack(self._scalar(kind, key))[0]
        (kind,) = self.unpack("I")
        if kind == _STRING:
            length = self.count(f"strings in {key}", self._strings_left)
            self._strings_left -= length
            self._skip_strings(length)
            return LongArray(length)
        code, length = self._scalar(kind, key), self.count(f"items in {key}", _LARGEST_HEADER)
        if length <= MOST_LAYERS:
            return self.unpack(f"{length}{code}")
        self.skip(length * struct.calcsize(code))
        return LongArray(length)

    def tensor(self) -> tuple[Tensor, int]:
        """The next tensor, and the offset of its data."""
        name = self.name()
        (dimensions,) = self.unpack("I")
        if dimensions > _MOST_DIMENSIONS:
            raise self.error(f"is damaged: tensor {name} claims {dimensions:,} dimensions")
        *shape, number, offset = self.unpack(f"{dimensions}QIQ")
        shape = shape or [1]
        if number > _LARGEST_TYPE or max(*shape, math.prod(shape)) > LARGEST_SIZE:
            raise self.error(f"is damaged: tensor {name} has an impossible type or shape")
        if (stored := BY_NUMBER.get(number)) is None:
            raise CannotTellError(f"{self._file}: tensor {name} has ggml type {number}, whose size is not known")
        if shape[0] % stored.block_elements:
            raise self.error(f"is damaged: the rows of tensor {name} are not whole blocks of {stored.name}")
        return Tensor(name, tuple(shape), stored, stored.size(math.prod(shape))), offset

    def _scalar(self, kind: int, key: str) -> str:
        if kind not in _SCALARS:
            raise self.error(f"is damaged: {key} has the value type {kind}")
        return _SCALARS[kind]

    def _skip_strings(self, left: int) -> None:
        while left:
            # Taking one string moves the window on when it must.
            self.skip(_LENGTH.unpack(self.take(8))[0])
            start = self.position - self._window_start
            end, passed = (_count_strings if self._quick else _walk_strings)(self._window, start, left - 1)
            self.skip(end - start)
            left -= 1 + passed


def _count_strings(data: bytes, start: int, most: int) -> tuple[int, int]:
    """Does what `_walk_strings` does, several times quicker, since a vocabulary has hundreds of thousands.

    A short string's length is one byte and seven zeros, so a block's zeros count its strings. Long strings and NULs
    leave a remainder, which sends their block to the walk, unless they happen to come in sevens.
    """
    end = data.rfind(_HIGH_BYTES, start, start + _BLOCK) - 1
    if end > start and data[end]:
        count, remainder = divmod(data.count(0, start, end), len(_HIGH_BYTES))
        if count <= most and not remainder:
            return end, count
    return _walk_strings(data, start, most)


def _walk_strings(data: bytes, start: int, most: int) -> tuple[int, int]:
    """Passes up to `most` strings in the block at `start`. Gives where the next one starts, and how many it passed."""
    count, stop = 0, min(start + _BLOCK, len(data) - 8)
    while count < most and start <= stop:
        start += 8 + _LENGTH.unpack_from(data, start)[0]
        count += 1
    return start, count
