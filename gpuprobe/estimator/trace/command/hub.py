"""Answers the worker's requests for hub files, since the worker has no network. Weights are never downloaded.

Files go into gpuprobe's own cache. In the user's, a config without its weights would look like a downloaded model.
"""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from typing import Any

import msgspec
from msgspec import Struct

from gpuprobe.errors import GpuprobeError
from gpuprobe.estimator.hub.cache import WEIGHT_SUFFIXES, Repository, parse_repository
from gpuprobe.estimator.hub.client import HubError
from gpuprobe.estimator.hub.files import LARGEST_SMALL_FILE, HubFiles
from gpuprobe.estimator.trace.cache import cache_folder, write_file
from gpuprobe.units import GIB, KIB, MIB

# What one dry run may fetch.
_MOST_REPOSITORIES, _MOST_BYTES = 32, GIB
# Weights this small, such as an image normalizer's, are fetched like any small file.
_SMALL_WEIGHTS = MIB
_WEIGHT_SUFFIXES = (*WEIGHT_SUFFIXES, ".onnx", ".onnx_data", ".msgpack", ".ot", ".tflite", ".mlmodel", ".npz")
_LARGEST_HEADER, _FIRST_READ, _LENGTH_BYTES = 32 * MIB, 64 * KIB, 8


class _Wanted(Struct, frozen=True):
    repository: str
    revision: str | None = None
    names: tuple[str, ...] = ()


def hub_folder() -> str | None:
    """Where the fetched files are kept. None when that folder cannot be made."""
    with contextlib.suppress(OSError):
        os.makedirs(folder := cache_folder("hub"), mode=0o700, exist_ok=True)
        return folder
    return None


class HubFetcher:
    def __init__(self, environ: Mapping[str, str], progress: Callable[[str], None]) -> None:
        self._environ = {**environ, "HF_HUB_CACHE": cache_folder("hub")}
        self._progress = progress
        self._repositories: dict[Repository, HubFiles] = {}
        self._fetched = 0

    def answer(self, topic: str, fields: dict[str, Any]) -> dict[str, Any]:
        """To "hub_list", each file's size. To "hub_files", the path of each name. Else `problem` says why not.

        A safetensors file's path holds only its header. Other weights and large files have no path.
        """
        wanted = msgspec.convert(fields, _Wanted)
        repository = parse_repository(wanted.repository, wanted.revision)
        if repository is None:
            return {"problem": f"{wanted.repository} is not a folder, nor the name of a model on the hub"}
        if repository not in self._repositories and len(self._repositories) == _MOST_REPOSITORIES:
            return {"problem": f"a dry run reads at most {_MOST_REPOSITORIES} repositories"}
        files = self._repositories.setdefault(repository, HubFiles(repository, self._environ, self._progress))
        try:
            sizes = self._listing(files)
            if topic == "hub_list":
                return {"sizes": sizes}
            return {"paths": self._paths(files, {name: sizes[name] for name in wanted.names if name in sizes})}
        except (GpuprobeError, OSError) as error:
            return {"problem": str(error)}

    def _kept(self, files: HubFiles, name: str) -> str:
        repository = f"{files.repository.name}@{files.repository.revision}".replace("/", "--")
        return os.path.join(cache_folder("hub"), "headers", repository, name)

    def _listing(self, files: HubFiles) -> dict[str, int]:
        path = self._kept(files, ".listing")
        with contextlib.suppress(OSError, msgspec.MsgspecError), open(path, "rb") as file:
            return msgspec.json.decode(file.read(), type=dict[str, int])
        if not files.client.offline:
            self._progress(f"listing the files of {files.label}")
        sizes = {name: size for name, size in files.sizes().items() if not re.search(r"^/|(^|/)\.\.(/|$)|\0", name)}
        write_file(path, msgspec.json.encode(sizes))
        return sizes

    def _paths(self, files: HubFiles, sizes: dict[str, int]) -> dict[str, str]:
        large = [name for name, size in sizes.items() if not _is_small(name, size)]
        paths = self._headers(files, [name for name in large if name.endswith(".safetensors")])
        for name in sizes.keys() - large:
            is_new = not files.local(name)
            if path := files.fetch(name):
                paths[name] = path
                self._count(os.path.getsize(path) if is_new else 0)
        return {name: os.path.realpath(path) for name, path in paths.items()}

    def _headers(self, files: HubFiles, names: list[str]) -> dict[str, str]:
        paths = {name: self._kept(files, name) for name in names}
        missing = [name for name in names if not os.path.isfile(paths[name])]
        if missing:
            self._progress(f"reading the headers of {files.label}")
        for name, start in zip(missing, files.read_ranges([(name, 0, _FIRST_READ) for name in missing]), strict=True):
            end = _LENGTH_BYTES + int.from_bytes(start[:_LENGTH_BYTES], "little")
            if end > _LARGEST_HEADER:
                raise HubError(f"{files.label}/{name} is not a safetensors file")
            self._count(end)
            write_file(
                paths[name], start[:end] + (files.read(name, len(start), end - len(start)) if end > len(start) else b"")
            )
        return paths

    def _count(self, size: int) -> None:
        self._fetched += size
        if self._fetched > _MOST_BYTES:
            raise HubError("the script asks the hub for more than the 1 GiB of small files that a dry run fetches")


def _is_small(name: str, size: int) -> bool:
    """A mirror of the hub may give every size as 0."""
    return 0 < size <= _SMALL_WEIGHTS if name.endswith(_WEIGHT_SUFFIXES) else size <= LARGEST_SMALL_FILE
