"""The worker's process: the job's own interpreter, kept for the next trace while its code is unchanged."""

from __future__ import annotations

import atexit
import contextlib
import os
import select
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable

import msgspec

from gpuprobe.errors import CannotTellError, GpuprobeError, InputError
from gpuprobe.estimator.trace.cache import NO_GPU, WORKER, WORKER_ENVIRONMENT, Inputs, Site
from gpuprobe.estimator.trace.messages import (
    OUT_OF_TIME,
    TIMEOUT_VARIABLE,
    Crash,
    Dependencies,
    Failure,
    Recipe,
    Reply,
    Stage,
    Traced,
)
from gpuprobe.job.spec import Job
from gpuprobe.text import decode, printable
from gpuprobe.units import parse_duration

_DEFAULT_TIMEOUT = "5m"
_LONGEST_SECONDS = 86400
# The worker keeps the limit itself, and so can say where it was. This is for one that cannot answer.
GRACE_SECONDS = 3
_QUIET_SECONDS = 1
# How often to check that a silent worker is alive. A process that it started can hold its pipe open.
_CHECK_SECONDS = 0.25


class _Worker:
    def __init__(self, site: Site, identity: object) -> None:
        self.identity = identity
        # What it has imported, and the state of that when it did.
        self.loaded: tuple[Dependencies, str] | None = None
        self.started = time.time()
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        self._pending = b""
        self._process = subprocess.Popen(
            [site.python, os.path.join(WORKER, "__main__.py")],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            bufsize=0,
            cwd=site.folder,
            env=os.environ | site.environment | WORKER_ENVIRONMENT | NO_GPU,
            start_new_session=True,
        )

    def send(self, request: object) -> None:
        assert self._process.stdin
        # If it has gone, the missing reply says so.
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(msgspec.json.encode(request) + b"\n")

    def receive(self, deadline: float) -> Reply | None:
        """None when the worker has ended. Raises TimeoutError."""
        assert self._process.stdout
        while True:
            while b"\n" not in self._pending:
                while not select.select([self._process.stdout], [], [], _CHECK_SECONDS)[0]:
                    if os.waitid(os.P_PID, self._process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                        return None
                    if time.monotonic() > deadline:
                        raise TimeoutError
                if not (chunk := self._process.stdout.read(1 << 20)):
                    return None
                self._pending += chunk
            line, _, self._pending = self._pending.partition(b"\n")
            # An interpreter's wrapper may print before the worker takes standard output over.
            if line.startswith(b'{"type"'):
                return msgspec.json.decode(line, type=Reply)

    def last_line(self) -> str:
        size = os.fstat(self._output.fileno()).st_size
        return last_line(os.pread(self._output.fileno(), 2000, max(0, size - 2000)))

    def close(self) -> int:
        """Ends it and whatever the job's code started. Returns its exit status."""
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        with self._process, self._output:
            return self._process.wait()


_worker: _Worker | None = None
_lock = threading.Lock()


@atexit.register
def close_worker() -> int:
    global _worker
    worker, _worker = _worker, None
    return worker.close() if worker else 0


def time_limit() -> float:
    """The seconds that one trace or dry run may take."""
    try:
        seconds = parse_duration(os.environ.get(TIMEOUT_VARIABLE) or _DEFAULT_TIMEOUT)
    except ValueError as error:
        raise InputError(str(error), key=TIMEOUT_VARIABLE) from None
    if not seconds:
        raise InputError("must be more than zero", key=TIMEOUT_VARIABLE)
    return min(seconds, _LONGEST_SECONDS)


def run_trace(
    job: Job, site: Site, recipe: Recipe, batch_size: int, progress: Callable[[str], None] | None
) -> tuple[Traced, float]:
    """The trace, and the time from which the worker may have read its code."""
    limit = time_limit()
    identity = site, recipe.sources
    with _lock:
        loaded = _worker.loaded if _worker and _worker.identity == identity else None
        if not loaded or Inputs(site.folder, loaded[0]).fingerprint() != loaded[1]:
            close_worker()
        traced = _trace(job, site, identity, recipe, batch_size, limit, progress)
        assert _worker
        return traced, _worker.started


def _trace(
    job: Job,
    site: Site,
    identity: object,
    recipe: Recipe,
    batch_size: int,
    limit: float,
    progress: Callable[[str], None] | None,
) -> Traced:
    global _worker
    reused, stage = _worker is not None, ""
    try:
        worker = _worker = _worker or _Worker(site, identity)
    except OSError as error:
        raise job.error("python", f"{site.python} cannot be run: {error.strerror}") from None
    worker.send({"recipe": recipe, "batch_size": batch_size, "seconds": limit})
    title, reported = f"tracing {job.model} at batch {batch_size}", time.monotonic()
    deadline = reported + limit + GRACE_SECONDS
    try:
        if progress:
            progress(title)
        while isinstance(reply := worker.receive(deadline), Stage):
            stage = reply.stage
            if progress and time.monotonic() > reported + _QUIET_SECONDS:
                progress(f"{title}: {stage}")
                reported = time.monotonic()
    except TimeoutError:
        close_worker()
        raise _error(job, Failure(OUT_OF_TIME, stage or "start-up"), limit) from None
    except BaseException:
        close_worker()
        raise
    if isinstance(reply, Traced):
        worker.loaded = reply.dependencies, Inputs(site.folder, reply.dependencies).fingerprint()
        return reply
    if isinstance(reply, Failure):
        if not worker.loaded or reply.problem == OUT_OF_TIME:
            close_worker()
        raise _error(job, reply, limit)
    said, status = worker.last_line(), close_worker()
    if reply is None and reused and not stage:  # It had been idle, and left.
        return _trace(job, site, identity, recipe, batch_size, limit, progress)
    status = reply.status if isinstance(reply, Crash) else status
    raise _error(job, Failure(f"{site.python} {ending(status, said)}", stage or "start-up"), limit)


def last_line(output: bytes) -> str:
    lines = decode(output).strip().splitlines()
    return printable(lines[-1][:300]) if lines else ""


def ending(status: int, said: str) -> str:
    """How a process ended, in words, with the last line that it printed."""
    how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
    return f"{how}, saying: {said}" if said else how


def _error(job: Job, failure: Failure, limit: float) -> GpuprobeError:
    if failure.key:
        return job.error(failure.key, printable(failure.problem))
    return CannotTellError(f"{printable(job.model or '')} cannot be traced: {failure.account(limit)}")
