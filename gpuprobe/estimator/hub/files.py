"""One way to read a model's files, whether they are in a folder or on the hub."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from gpuprobe.errors import InputError
from gpuprobe.estimator.hub.cache import Repository, parse_repository, snapshot_folder
from gpuprobe.estimator.hub.client import Client
from gpuprobe.units import MIB

LARGEST_SMALL_FILE = 64 * MIB


class ModelFiles:
    """The files of a model's folder. Names are relative to it, with `/` between folders."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    @property
    def folder(self) -> str:
        return self._folder

    @property
    def label(self) -> str:
        """What to call the model in a message."""
        return self._folder

    def local(self, name: str) -> str | None:
        """The file's path if it is on this machine. Never asks the hub."""
        path = os.path.join(self.folder, name)
        return path if os.path.isfile(path) else None

    def local_sizes(self) -> dict[str, int]:
        """Name -> size of the files on this machine, in the folder and one level below. Never asks the hub."""
        names = _entries(self.folder)
        names += [f"{name}/{inner}" for name in names if name[0] != "." for inner in _entries(f"{self.folder}/{name}")]
        return {name: os.path.getsize(path) for name in names if (path := self.local(name))}

    def fetch(self, name: str, limit: int = LARGEST_SMALL_FILE) -> str | None:
        """The path of a small file, which is downloaded if need be. None when the model has no such file."""
        return self.local(name)

    def sizes(self) -> dict[str, int]:
        """Name -> size of all the model's files."""
        return self.local_sizes()

    def read(self, name: str, start: int, length: int) -> bytes:
        """Part of a file: fewer bytes than `length` only at its end."""
        return self.read_ranges([(name, start, length)])[0]

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        """`read` for several (name, start, length) at once."""
        return [_read_local(os.path.join(self.folder, name), start, length) for name, start, length in ranges]


class HubFiles(ModelFiles):
    """A repository's files, from the cache where it has them. What asks the hub raises HubError or NotOnHubError."""

    def __init__(
        self,
        repository: Repository,
        environ: Mapping[str, str] = os.environ,
        progress: Callable[[str], None] | None = None,
    ) -> None:
        super().__init__(snapshot_folder(repository, environ))
        self.repository = repository
        self.client = Client(repository, environ)
        self._environ = environ
        self._progress = progress
        self._sizes: dict[str, int] | None = None

    @property
    def label(self) -> str:
        return self.repository.name

    def fetch(self, name: str, limit: int = LARGEST_SMALL_FILE) -> str | None:
        if path := self.local(name):
            return path
        if self._progress:
            self._progress(f"fetching {name} of {self.label}")
        path = self.client.download(name, limit)
        self._folder = snapshot_folder(self.repository, self._environ)
        return path

    def sizes(self) -> dict[str, int]:
        if self._sizes is None:
            self._sizes = self.client.list_files()
        return self._sizes

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
        remote = [wanted for wanted in ranges if not self.local(wanted[0])]
        fetched = dict(zip(remote, self.client.read_ranges(remote), strict=True)) if remote else {}
        read_local = super().read_ranges
        return [fetched[wanted] if wanted in fetched else read_local([wanted])[0] for wanted in ranges]


def open_model(
    model: str,
    *,
    folder: str = ".",
    revision: str | None = None,
    environ: Mapping[str, str] = os.environ,
    progress: Callable[[str], None] | None = None,
) -> ModelFiles | None:
    """The files of a folder (relative to `folder`) or else of a hub id. None when `model` is neither. Asks nothing."""
    path = os.path.abspath(os.path.join(folder, os.path.expanduser(model)))
    if os.path.isdir(path):
        return ModelFiles(path)
    repository = None if os.path.exists(path) else parse_repository(model, revision)
    return HubFiles(repository, environ, progress) if repository else None


def _entries(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []


def _read_local(path: str, start: int, length: int) -> bytes:
    try:
        with open(path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            file.seek(min(start, size))
            return file.read(max(0, min(length, size - start)))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", file=path) from None
