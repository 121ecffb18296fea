"""The names, types and shapes of a checkpoint's tensors, from its safetensors headers alone.

The format: https://github.com/huggingface/safetensors/blob/v0.6.2/README.md#format
"""

from __future__ import annotations

import math
import re
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from gpuprobe.errors import InputError
from gpuprobe.estimator.hub.files import LARGEST_SMALL_FILE, ModelFiles
from gpuprobe.text import read_text
from gpuprobe.units import KIB, LARGEST_SIZE, MIB, format_size

INDEX = "model.safetensors.index.json"
# The format allows 100 MB. A trillion-parameter checkpoint's headers come to under 40 MB in all.
_LARGEST_HEADER = 32 * MIB
_LARGEST_HEADERS = 128 * MIB
_MOST_FILES = 2048
# Decoded values take many times the bytes of their text, so they are counted first, by their commas.
_MOST_VALUES = 1_000_000
_MOST_TENSORS = 1_000_000
_LENGTH_BYTES = 8
# Most headers are within this, and so take one request.
_FIRST_READ = 32 * KIB
_Count = Annotated[int, Meta(ge=0, le=LARGEST_SIZE)]


class Tensor(Struct, frozen=True, gc=False):
    dtype: Annotated[str, Meta(max_length=16)]
    shape: Annotated[tuple[_Count, ...], Meta(max_length=16)]
    data_offsets: tuple[_Count, _Count]

    @property
    def size_bytes(self) -> int:
        return self.data_offsets[1] - self.data_offsets[0]

    @property
    def elements(self) -> int:
        return math.prod(self.shape)


class _Index(Struct):
    weight_map: dict[str, str]


_decode_entries = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_tensor = msgspec.json.Decoder(Tensor).decode


def checkpoint_tensors(files: ModelFiles) -> dict[str, Tensor] | None:
    """Name -> tensor over the whole checkpoint. None when the model has no safetensors files, or lacks some.

    A checkpoint that is wholly on this machine is read without asking the hub.
    """
    sizes = files.local_sizes()
    names = _checkpoint_files(files, sizes)
    if not names:
        sizes = files.sizes()
        names = _checkpoint_files(files, sizes)
    return read_headers(files, {name: sizes[name] for name in names}) if names else None


def _checkpoint_files(files: ModelFiles, sizes: dict[str, int]) -> list[str]:
    """The files among `sizes` that make up one whole checkpoint. A repository may hold two, in different layouts."""
    names = sorted(name for name in sizes if name.endswith(".safetensors") and "/" not in name)
    names = [name for name in names if not name.startswith("adapter_model")]
    shard = r"(?:model|consolidated)-\d+-of-(\d{1,9})\.safetensors"
    shards = [match for name in names if (match := re.fullmatch(shard, name))]
    if shards and len(shards) == len(names) and {int(match[1]) for match in shards} == {len(shards)}:
        return names
    if INDEX in sizes and (path := files.fetch(INDEX)):
        text = read_text(path, LARGEST_SMALL_FILE)
        if text.count(",") > _MOST_TENSORS:
            raise InputError(f"lists more than {_MOST_TENSORS:,} tensors", file=path)
        try:
            index = msgspec.json.decode(text, type=_Index)
        except (msgspec.DecodeError, RecursionError) as error:
            raise InputError(f"is not an index of safetensors files: {error}", file=path) from None
        listed = sorted(set(index.weight_map.values()))
        return listed if all(name in sizes for name in listed) else []
    if "model.safetensors" in names:
        return ["model.safetensors"]
    return [] if any("-of-" in name for name in names) else names


def read_headers(files: ModelFiles, sizes: dict[str, int]) -> dict[str, Tensor]:
    """Name -> tensor in the files that `sizes` names, each with its size (0 if unknown)."""
    if len(sizes) > _MOST_FILES:
        raise InputError(f"has more than {_MOST_FILES} safetensors files", file=files.label)
    starts = dict(zip(sizes, files.read_ranges([(name, 0, _FIRST_READ) for name in sizes]), strict=True))
    ends = {name: _header_end(start, sizes[name], f"{files.label}/{name}") for name, start in starts.items()}
    if sum(ends.values()) > _LARGEST_HEADERS:
        raise InputError(f"its safetensors headers come to more than {format_size(_LARGEST_HEADERS)}", file=files.label)
    longer = [(name, _FIRST_READ, end - _FIRST_READ) for name, end in ends.items() if end > _FIRST_READ]
    rests = dict(zip((name for name, _, _ in longer), files.read_ranges(longer), strict=True))
    tensors: dict[str, Tensor] = {}
    for name, end in ends.items():
        header = (starts[name] + rests.pop(name, b""))[_LENGTH_BYTES:end]
        tensors |= _parse_header(header, sizes[name] - end if sizes[name] else None, f"{files.label}/{name}")
        if len(tensors) > _MOST_TENSORS:
            raise InputError(f"has more than {_MOST_TENSORS:,} tensors", file=files.label)
    return tensors


def _header_end(start: bytes, size: int, file: str) -> int:
    if start.startswith(b"version https://git-lfs"):
        raise InputError("is a Git LFS pointer and holds no weights; run `git lfs pull`", file=file)
    if len(start) < _LENGTH_BYTES:
        raise InputError(f"is cut off: it has only {len(start)} bytes", file=file)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    if length > _LARGEST_HEADER:
        raise InputError(f"is not a safetensors file: its header claims {length:,} bytes", file=file)
    if size and _LENGTH_BYTES + length > size:
        raise InputError(f"is cut off inside its header of {length:,} bytes; download it again", file=file)
    return _LENGTH_BYTES + length


def _parse_header(header: bytes, data_bytes: int | None, file: str) -> dict[str, Tensor]:
    if header.count(b",") > _MOST_VALUES:
        raise InputError(f"has a damaged safetensors header: it holds more than {_MOST_VALUES:,} values", file=file)
    try:
        tensors = {name: _decode_tensor(raw) for name, raw in _decode_entries(header).items() if name != "__metadata__"}
    except (msgspec.DecodeError, RecursionError, UnicodeError) as error:
        raise InputError(f"has a damaged safetensors header: {error}", file=file) from None
    # Experts repeat a few shapes thousands of times.
    kinds = {(tensor.dtype, tensor.shape, tensor.size_bytes): name for name, tensor in tensors.items()}
    for name in kinds.values():
        tensor = tensors[name]
        if not _size_matches(tensor.elements, tensor.size_bytes, tensor.dtype):
            shape = "×".join(map(str, tensor.shape))
            problem = f"{name[:80]!r} has {tensor.size_bytes:,} bytes, which is not {shape} of {tensor.dtype!r}"
            raise InputError(f"has a damaged safetensors header: {problem}", file=file)
    end = max((tensor.data_offsets[1] for tensor in tensors.values()), default=0)
    if sum(tensor.size_bytes for tensor in tensors.values()) > end:
        raise InputError("has a damaged safetensors header: its tensors overlap", file=file)
    if data_bytes is not None and end > data_bytes:
        problem = f"is cut off: it holds {format_size(data_bytes)} of its {format_size(end)} of weights"
        raise InputError(f"{problem}; download it again", file=file)
    return tensors


def _size_matches(elements: int, size: int, dtype: str) -> bool:
    bits = re.match(r"[A-Z]+(\d{1,3})", "U8" if dtype == "BOOL" else dtype)
    return bits is not None and size == -(-elements * int(bits[1]) // 8)
