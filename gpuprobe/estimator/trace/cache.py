"""Traces on disk, valid for as long as all that they read is unchanged. A damaged or unwritable cache is a miss."""

from __future__ import annotations

import contextlib
import hashlib
import os
import shutil
import stat
from collections.abc import Mapping
from glob import glob
from typing import Generic, NamedTuple, TypeVar

import msgspec
from msgspec import Struct

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.trace.messages import Dependencies, Recipe, Trace
from gpuprobe.job.spec import Job
from gpuprobe.units import KIB, MIB

WORKER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "worker")
VERSION = 2
_MOST_BYTES = 256 * MIB
_TRACES_KEPT = 8
# Larger files, and the many files of a dataset, are known by their sizes and times.
_LARGEST_HASHED, _MOST_HASHED = 256 * KIB, 2000
# They decide which modules an interpreter finds.
_IMPORT_VARIABLES = ("PYTHONPATH", "PYTHONHOME", "PYTHONNOUSERSITE", "PYTHONUSERBASE", "PYENV_VERSION", "VIRTUAL_ENV")
WORKER_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "PYTHONHASHSEED": "0", "TORCHDYNAMO_DISABLE": "1"}
# For a worker that the kernel does not keep from the GPU.
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1"}

T = TypeVar("T")


class Site(NamedTuple):
    """Where a job's code runs."""

    python: str
    folder: str
    environment: dict[str, str]

    @classmethod
    def of(cls, job: Job) -> Site:
        found = shutil.which(job.python) if job.python else shutil.which("python") or shutil.which("python3")
        if not found and job.python:
            raise job.error("python", f"{job.python} is not a program that can be run")
        if not found:
            raise CannotTellError("tracing needs the job's interpreter, and none is on PATH; set `python`")
        # A link is not followed: a virtual environment is known by where its link is.
        python = os.path.abspath(found)
        environment = {name: os.environ[name] for name in _IMPORT_VARIABLES if os.environ.get(name)}
        if "PYTHONPATH" in environment:
            # The worker starts in the job's folder, which may not be this one.
            environment["PYTHONPATH"] = os.pathsep.join(
                map(os.path.abspath, environment["PYTHONPATH"].split(os.pathsep))
            )
        return cls(python, os.path.abspath(job.folder), environment)


class Inputs(NamedTuple):
    """What a trace read, the folder that its relative paths start from, and the variables that it had."""

    folder: str
    dependencies: Dependencies
    environ: Mapping[str, str] = os.environ

    @property
    def own(self) -> list[str]:
        return [os.path.join(self.folder, path) for path in self.dependencies.own]

    def fingerprint(self) -> str:
        by_content = len(self.dependencies.own) <= _MOST_HASHED
        stamps = [(by_content and _digest(path)) or _stamp(path) for path in self.own]
        stamps += [_stamp(path, whole=False) for path in self.dependencies.installed]
        stamps += [ascii(self.environ.get(name)) for name in self.dependencies.variables]
        return hashlib.sha256("\n".join(stamps).encode()).hexdigest()


class Entry(Struct, Generic[T]):
    dependencies: Dependencies
    fingerprint: str
    value: T


def _digest(path: str) -> str | None:
    """Of a small file, so that checking it out again is no change."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path) and os.path.getsize(path) <= _LARGEST_HASHED:
            with open(path, "rb") as file:
                return hashlib.sha256(file.read()).hexdigest()
    return None


def _stamp(path: str, *, whole: bool = True) -> str:
    """Changes when the file does. For a job's folder, only whether it exists counts, and its names if it ends in /."""
    try:
        status = os.stat(path)
        if whole and stat.S_ISDIR(status.st_mode):
            return ascii(sorted(set(os.listdir(path)) - {"__pycache__"})) if path.endswith("/") else "folder"
    except (OSError, ValueError):
        return "missing"
    # The time of the last change of any kind also shows a file that was put back with an older date.
    return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns if whole else 0}"


def cache_folder(name: str) -> str:
    home = os.environ.get("XDG_CACHE_HOME", "")
    return os.path.join(home if os.path.isabs(home) else os.path.expanduser("~/.cache"), "gpuprobe", name)


def write_file(path: str, data: bytes) -> None:
    """Writes a file whole or not at all."""
    os.makedirs(os.path.dirname(path), mode=0o700, exist_ok=True)
    with open(f"{path}.{os.getpid()}", "wb") as file:
        file.write(data)
    os.replace(file.name, path)


def _path(key: object) -> str:
    worker = [_stamp(os.path.join(WORKER, name)) for name in sorted(glob("**/*.py", root_dir=WORKER, recursive=True))]
    return os.path.join(
        cache_folder("traces"), hashlib.sha256(msgspec.json.encode((VERSION, worker, key))).hexdigest()[:32]
    )


def read_entry(key: object, kind: type[T]) -> Entry[T] | None:
    """The entry, which the caller must check against its inputs' fingerprint."""
    try:
        with open(_path(key), "rb") as file:
            digest, body = file.read(32), file.read()
        is_whole = hashlib.sha256(body).digest() == digest
        return msgspec.msgpack.decode(body, type=Entry[kind]) if is_whole else None  # type: ignore[valid-type]
    except (OSError, msgspec.MsgspecError):
        return None


def write_entry(key: object, value: object, inputs: Inputs, read_since: float) -> None:
    with contextlib.suppress(OSError, UnicodeError):
        # A file that was saved while the worker ran may not be the one that it traced.
        if any(os.path.isfile(path) and os.stat(path).st_ctime > read_since for path in inputs.own):
            return
        body = msgspec.msgpack.encode(Entry(inputs.dependencies, inputs.fingerprint(), value))
        write_file(_path(key), hashlib.sha256(body).digest() + body)
        _drop_oldest()


def _drop_oldest() -> None:
    with os.scandir(cache_folder("traces")) as entries:
        files = sorted(((entry.stat().st_mtime, entry.stat().st_size, entry.path) for entry in entries), reverse=True)
    total = 0
    for _, size, path in files:
        total += size
        if total > _MOST_BYTES:
            os.unlink(path)


def _recipe_key(site: Site, recipe: Recipe) -> object:
    # A job's folder comes first on the path, so it matters when it holds code. Otherwise jobs anywhere share a trace.
    tops = [os.path.join(site.folder, source.partition(".")[0]) for source in recipe.sources]
    local = any(source.endswith(".py") for source in recipe.sources)
    local = local or any(os.path.exists(top + ending) for top in tops for ending in ("", ".py"))
    return ascii(site if local else site._replace(folder="")), recipe


def load(site: Site, recipe: Recipe) -> list[Trace]:
    """This recipe's traces, at whichever batch sizes were traced."""
    entry = read_entry(_recipe_key(site, recipe), list[Trace])
    return entry.value if entry and entry.fingerprint == Inputs(site.folder, entry.dependencies).fingerprint() else []


def store(site: Site, recipe: Recipe, traces: list[Trace], dependencies: Dependencies, read_since: float) -> None:
    write_entry(_recipe_key(site, recipe), traces[-_TRACES_KEPT:], Inputs(site.folder, dependencies), read_since)
