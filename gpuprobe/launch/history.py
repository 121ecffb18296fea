"""Each user's record of measured runs: one JSON object a line, only ever appended to."""

from __future__ import annotations

import os
import stat
from collections.abc import Iterable, Iterator
from typing import Annotated, BinaryIO, Literal, NamedTuple

import msgspec
from msgspec import Meta, Struct

from gpuprobe.launch.history_file import history_path
from gpuprobe.leases.file_lock import file_lock
from gpuprobe.units import KIB, LARGEST_SIZE

Outcome = Literal["finished", "out_of_memory", "failed", "cut_short", "untraced"]
_Size = Annotated[int, Meta(ge=0, le=LARGEST_SIZE)]
_Seconds = Annotated[float, Meta(ge=0, le=2**36)]
_LONGEST_LINE = 64 * KIB


class Run(Struct, frozen=True, kw_only=True, tag="run", tag_field="kind"):
    """Sizes are per GPU. `job` and `command` are digests, since command lines and model arguments hold secrets."""

    version: Literal[1]
    time: _Seconds
    seconds: _Seconds
    name: str | None
    job: str
    command: str
    device: str
    total_bytes: _Size | None
    gpus: int
    parameters: int | None
    # The need as estimated or declared, before any correction.
    estimated_bytes: _Size
    peak_bytes: _Size | None
    # The most that the job could have had when it ran out of memory.
    room_bytes: _Size | None
    outcome: Outcome
    exit_status: int


class Forget(Struct, frozen=True, kw_only=True, tag="forget", tag_field="kind"):
    """Cancels the earlier runs of a job."""

    version: Literal[1]
    job: str


class History(NamedTuple):
    runs: list[Run]
    # Lines that are damaged, or from a newer release.
    skipped: int


def _open(flags: int) -> int:
    descriptor = os.open(history_path(), flags | os.O_NONBLOCK, 0o600)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise OSError(0, "not a plain file")
    return descriptor


def append(record: Run | Forget) -> None:
    """Raises OSError, with the earlier records intact."""
    os.makedirs(os.path.dirname(history_path()), 0o700, exist_ok=True)
    # NFS makes appends atomic only under a lock.
    with open(_open(os.O_RDWR | os.O_APPEND | os.O_CREAT), "ab") as file, file_lock(file.fileno()):
        size = os.fstat(file.fileno()).st_size
        torn = size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
        file.write(b"\n" * torn + msgspec.json.encode(record) + b"\n")
        file.flush()


def read_history(job: str | None = None) -> History:
    """Every run that is not forgotten, or one job's, oldest first. Raises OSError."""
    try:
        descriptor = _open(os.O_RDONLY)
    except FileNotFoundError:
        return History([], 0)
    wanted = (job or "").encode()
    with open(descriptor, "rb") as file:
        return _replay(line for line in _lines(file) if wanted in line)


def _lines(file: BinaryIO) -> Iterator[bytes]:
    while line := file.readline(_LONGEST_LINE):
        # A crash can leave a hole of zeros before the next record.
        if line := line.strip(b"\0\r\n "):
            yield line


def _replay(lines: Iterable[bytes]) -> History:
    decoder = msgspec.json.Decoder(Run | Forget)
    runs: list[Run] = []
    skipped = 0
    for line in lines:
        try:
            record = decoder.decode(line)
        except (ValueError, RecursionError, msgspec.DecodeError):
            skipped += 1
            continue
        if isinstance(record, Run):
            runs.append(record)
        else:
            runs = [run for run in runs if run.job != record.job]
    return History(runs, skipped)
