"""Finds a Keras model's config: in plain JSON, a .keras archive or an HDF5 file. No weight is read, and no code run."""

from __future__ import annotations

import json
import mmap
import re
from pathlib import Path
from typing import Any

from gpuprobe.errors import InputError
from gpuprobe.estimator.graph.json_file import JsonFile
from gpuprobe.estimator.graph.model import LARGEST_TEXT
from gpuprobe.text import decode, read_text
from gpuprobe.units import format_size

_HDF5_MARK = b"\x89HDF\r\n\x1a\n"
# HDF5 stores a string attribute as it is, in one piece. Keras writes these two with json.dumps, so in ASCII.
_HDF5_MODEL = re.compile(rb'(\{"class_name": "\w+", "(?:config|keras_version)": [ -~]+)')
_HDF5_OPTIMIZER = re.compile(rb'"optimizer_config": (\{[ -~]+)')


def open_config(path: Path) -> JsonFile:
    if path.is_dir():
        path /= "config.json"
    if path.suffix.lower() == ".json":
        return JsonFile(read_text(path, LARGEST_TEXT), path)
    try:
        with path.open("rb") as file:
            if file.read(len(_HDF5_MARK)) != _HDF5_MARK:
                return JsonFile(_in_archive(path), f"{path}/config.json")
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                return _in_hdf5(path, data)
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", file=path) from None


def _in_archive(path: Path) -> str:
    import zipfile
    import zlib

    try:
        with zipfile.ZipFile(path) as archive, archive.open("config.json") as member:
            data = member.read(LARGEST_TEXT + 1)
    except KeyError:
        raise InputError("has no config.json, so it is not a Keras archive", file=path) from None
    except (zipfile.BadZipFile, zlib.error, OSError, EOFError, ValueError, RuntimeError):
        raise InputError("is neither a whole .keras archive nor HDF5; it may be cut short", file=path) from None
    if len(data) > LARGEST_TEXT:
        raise InputError(f"its config.json is larger than the limit of {format_size(LARGEST_TEXT)}", file=path)
    return decode(data)


def _in_hdf5(path: Path, data: mmap.mmap) -> JsonFile:
    model, optimizer = (_json_at(pattern, data) for pattern in (_HDF5_MODEL, _HDF5_OPTIMIZER))
    if model is None:
        raise InputError("holds weights alone, or is cut short; give what `model.save` or `to_json` writes", file=path)
    return JsonFile(json.dumps(model | {"compile_config": {"optimizer": optimizer}}), path)


def _json_at(pattern: re.Pattern[bytes], data: mmap.mmap) -> Any:
    # The optimizer's config starts as a model's does, and may come first.
    for found in pattern.finditer(data):
        try:
            value = json.JSONDecoder().raw_decode(data[found.start(1) : found.end(1)][:LARGEST_TEXT].decode())[0]
        except (ValueError, RecursionError):
            continue
        if pattern is _HDF5_OPTIMIZER or b'"layers"' in found[0] or isinstance(value.get("config"), list):
            return value
    return None
