"""The headers of a model's GGUF files. They are remembered, since advice sizes one model many times."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Callable
from functools import lru_cache

from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.estimator.serving.llama_cpp.gguf import Header, read_header

PART = re.compile(r"(.+)-(\d{5})-of-(\d{5})\.gguf", re.ASCII | re.DOTALL)
_REPOSITORY = re.compile(r"(?:hf\.co/)?(\w[\w.-]{0,95}/\w[\w.-]{0,95})(?::([\w.-]{1,60}))?", re.ASCII)


def local_header(path: str) -> Header:
    """The header of a file, with the tensors of all its parts."""
    status = _status(path)
    return _local_header(path, status.st_mtime_ns, status.st_size)


def is_repository(name: str) -> bool:
    return bool(_REPOSITORY.fullmatch(name)) and ".." not in name


@lru_cache(maxsize=16)
def _local_header(path: str, modified: int, size: int) -> Header:
    return whole_header(path, _one_file)


def _one_file(path: str) -> Header:
    size = _status(path).st_size
    try:
        with open(path, "rb", buffering=0) as file:
            return read_header(lambda start, length: os.pread(file.fileno(), length, start), size, path)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", file=path) from None


def _status(path: str) -> os.stat_result:
    try:
        status = os.stat(path)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=path) from None
    if not stat.S_ISREG(status.st_mode):
        raise InputError("is not a GGUF file: it is a folder, pipe or device", file=path)
    return status


def whole_header(name: str, read: Callable[[str], Header]) -> Header:
    """The header of the file `name`, with the tensors of its other parts. `read` gives one file's header."""
    first = read(name)
    count = first.metadata.get("split.count", 1)
    if count in (0, 1):
        return first
    names = part_names(name)
    if len(names) != count:
        raise InputError("is part of a split model, but is not named NAME-00001-of-0000N.gguf", file=first.file)
    if name != names[0]:
        raise InputError(f"is not the first part of its model; give {os.path.basename(names[0])}", file=first.file)
    tensors = (*first.tensors, *(tensor for part in names[1:] for tensor in read(part).tensors))
    if first.metadata.get("split.tensors.count", len(tensors)) != len(tensors):
        raise InputError("does not belong with its other parts: their tensors do not add up", file=first.file)
    return replace(first, tensors=tensors)


def part_names(first: str) -> list[str]:
    found = PART.fullmatch(first)
    return [f"{found[1]}-{index:05}-of-{found[3]}.gguf" for index in range(1, int(found[3]) + 1)] if found else [first]
