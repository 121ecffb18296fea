"""Safetensors files are read as hollow tensors from their headers, and written with only their small, known tensors.

The format: https://github.com/huggingface/safetensors/blob/v0.6.2/README.md#format
"""

from __future__ import annotations

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from ..imports import after_import
from ..session import Session
from .patching import replaces
from .torch_files import LARGEST_READ

_NAMES = {
    "F64": "float64", "F32": "float32", "F16": "float16", "BF16": "bfloat16", "I64": "int64", "I32": "int32",
    "I16": "int16", "I8": "int8", "U64": "uint64", "U32": "uint32", "U16": "uint16", "U8": "uint8", "BOOL": "bool",
    "F8_E4M3": "float8_e4m3fn", "F8_E5M2": "float8_e5m2", "F8_E4M3FNUZ": "float8_e4m3fnuz", "C64": "complex64",
    "F8_E5M2FNUZ": "float8_e5m2fnuz", "F8_E8M0": "float8_e8m0fnu", "F4": "float4_e2m1fn_x2",
}  # fmt: skip
_TYPES = {code: getattr(torch, name) for code, name in _NAMES.items() if hasattr(torch, name)}
_CODES = {dtype: code for code, dtype in _TYPES.items()}
_LENGTH_BYTES, _LARGEST_HEADER = 8, 100_000_000
# Narrower whole numbers are packed weights. These may be tokens or masks, which decide shapes.
_DATA_TYPES, _LARGEST_DATA = ("I64", "BOOL"), 256 << 20


def header_length(path: Any) -> int | None:
    """None for a file that is not safetensors, such as a Git LFS pointer."""
    with open(path, "rb") as file:
        start = file.read(_LENGTH_BYTES + 1)
    length = int.from_bytes(start[:_LENGTH_BYTES], "little")
    return length if start.endswith(b"{") and length <= min(_LARGEST_HEADER, os.path.getsize(path)) else None


def _is_read(code: str, nbytes: int) -> bool:
    return nbytes <= (_LARGEST_DATA if code in _DATA_TYPES else LARGEST_READ)


class _Slice:
    def __init__(self, file: _File, name: str) -> None:
        self._file, self._name = file, name

    def get_shape(self) -> list[int]:
        return list(self._file.entries[self._name]["shape"])

    def get_dtype(self) -> str:
        return str(self._file.entries[self._name]["dtype"])

    def __getitem__(self, index: Any) -> Any:
        return self._file.on_host(self._name)[index].to(self._file.target)


class _File:
    """What `safe_open` gives."""

    def __init__(self, device: Any, path: Any, length: int, target: Any) -> None:
        self._device, self._path, self.target = device, path, "cpu" if target is None else target
        self._start, self._size = _LENGTH_BYTES + length, os.path.getsize(path)
        with open(path, "rb") as file:
            self.entries = json.loads(file.read(self._start)[_LENGTH_BYTES:])
        self._metadata = self.entries.pop("__metadata__", None)

    def __enter__(self) -> _File:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    def metadata(self) -> Any:
        return self._metadata

    def keys(self) -> list[str]:
        return sorted(self.entries)

    def offset_keys(self) -> list[str]:
        return sorted(self.entries, key=lambda name: self.entries[name]["data_offsets"])

    def get_slice(self, name: str) -> _Slice:
        return _Slice(self, name)

    def get_tensor(self, name: str) -> Any:
        return self.on_host(name).to(self.target)

    def get_tensors(self) -> dict[str, Any]:
        return {name: self.get_tensor(name) for name in self.offset_keys()}

    def on_host(self, name: str) -> Any:
        code, shape, (first, end) = (self.entries[name][key] for key in ("dtype", "shape", "data_offsets"))
        if code == "F4":  # torch keeps two in each element.
            shape = [*shape[:-1], shape[-1] // 2]
        if not (end > first and _is_read(code, end - first) and self._start + end <= self._size):
            return self._device.empty(shape, _TYPES[code], mapped=True)
        with open(self._path, "rb") as file, self._device.real():
            file.seek(self._start + first)
            return torch.frombuffer(bytearray(file.read(end - first)), dtype=_TYPES[code]).reshape(shape)


def write(path: Any, tensors: Mapping[str, Any], metadata: Any, data: Mapping[str, bytes]) -> None:
    """Writes a header for all the tensors. The file ends after the `data` that is given for some of them."""
    entries: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
    end = 0
    for name in (*data, *(name for name in tensors if name not in data)):
        shape, dtype = list(tensors[name].shape), tensors[name].dtype
        first, end = end, end + math.prod(shape) * dtype.itemsize
        entries[name] = {"dtype": _CODES[dtype], "shape": shape, "data_offsets": [first, end]}
    header = json.dumps(entries).encode()
    with open(path, "wb") as file:
        file.writelines([len(header).to_bytes(_LENGTH_BYTES, "little"), header, *data.values()])


def install(session: Session) -> None:
    device = session.device

    def on_package(package: Any) -> None:
        original = package.safe_open

        def safe_open(filename: Any, framework: str = "pt", device: Any = "cpu", **options: Any) -> Any:
            length = header_length(filename) if framework in ("pt", "torch", "pytorch") else None
            if length is None:  # The library says what is wrong with it.
                return original(filename, framework, device, **options)
            return _File(session.device, filename, length, device)

        package.safe_open = safe_open

    def on_torch_module(module: Any) -> None:
        @replaces(module, "save_file")
        def _(_save: Any, tensors: Mapping[str, Any], filename: Any, metadata: Any = None) -> None:
            small = [
                name
                for name, each in tensors.items()
                if _is_read(_CODES[each.dtype], each.numel() * each.element_size())
            ]
            known = [name for name in small if device.known(tensors[name])]
            with device.real():
                flat = (tensors[name].detach().contiguous().reshape(-1).view(torch.uint8) for name in known)
                data = {name: bytes(each.tolist()) for name, each in zip(known, flat)}  # noqa: B905
            write(filename, tensors, metadata, data)

    after_import("safetensors", on_package)
    after_import("safetensors.torch", on_torch_module)
