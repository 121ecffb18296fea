"""The parent's end of a worker process. No call here blocks, whatever the worker does."""

from __future__ import annotations

import marshal
import os
import sys
import time
from contextlib import suppress
from typing import Any

import gpuprobe
from gpuprobe.backends.registry import VARIABLES

GRACE_SECONDS = 1.0

_SIGKILL, _SIGTERM = 9, 15
_STDERR_TAIL = 2000
# Without `site`, a worker starts sooner and is smaller. It is told where our packages are.
_START = (
    "import sys; sys.path = [*filter(None, sys.path), *sys.argv[3:]]\n"
    "from gpuprobe.backends.main import main; main(sys.argv[1], int(sys.argv[2]))"
)
_SETTINGS = {
    # ROCm SMI otherwise waits on a lock in /dev/shm that any other reader may hold.
    "RSMI_MUTEX_THREAD_ONLY": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "PYOPENCL_NO_CACHE": "1",
}


def import_paths() -> list[str]:
    """Where an interpreter that is started without `site` finds gpuprobe and its dependencies."""
    return [*filter(None, sys.path), os.path.dirname(os.path.dirname(gpuprobe.__file__))]


class Worker:
    """A process that runs one backend's reader. The kernel kills it when the thread that started it ends."""

    def __init__(self, backend: str) -> None:
        # Workers see every device. The variables are applied afterwards, by `visible`.
        environ = {name: value for name, value in os.environ.items() if name not in VARIABLES} | _SETTINGS
        descriptors: list[int] = []
        try:
            for _ in range(3):
                descriptors += os.pipe()
            stdin, self._requests, self._replies, stdout, self._stderr, stderr = descriptors
            self.pid = os.posix_spawn(
                sys.executable,
                [sys.executable, "-S", "-c", _START, backend, str(os.getpid()), *import_paths()],
                environ,
                file_actions=[(os.POSIX_SPAWN_DUP2, end, number) for number, end in enumerate((stdin, stdout, stderr))],
                setpgroup=0,
                setsigmask=(),
            )
        except OSError:
            for descriptor in descriptors:
                os.close(descriptor)
            raise
        for descriptor in (stdin, stdout, stderr):
            os.close(descriptor)
        for descriptor in (self._requests, self._replies, self._stderr):
            os.set_blocking(descriptor, False)
        # What the caller should wait on. It empties when the worker ends.
        self.descriptors = [self._replies, self._stderr]
        self._received = bytearray()
        self._unsent = self._stderr_tail = b""
        self._kill_at: float | None = None
        self._status: int | None = None

    @property
    def hung_up(self) -> bool:
        return self._replies not in self.descriptors

    @property
    def stopping(self) -> bool:
        return self._kill_at is not None

    def send(self, request: dict[str, Any]) -> None:
        data = marshal.dumps(request)
        self._unsent = len(data).to_bytes(4, "little") + data
        self._flush()

    @property
    def sending(self) -> bool:
        """The request is larger than the pipe, and `receive` has more of it to write."""
        return bool(self._unsent) and not self.stopping

    def _flush(self) -> None:
        try:
            self._unsent = self._unsent[os.write(self._requests, self._unsent) :]
        except BlockingIOError:
            pass
        except OSError:  # It has died, which its other pipes tell.
            self._unsent = b""

    def receive(self) -> dict[str, Any] | None:
        """The reply, once all of it has come."""
        if self.sending:
            self._flush()
        self._received += self._drain(self._replies)
        self._stderr_tail = (self._stderr_tail + self._drain(self._stderr))[-_STDERR_TAIL:]
        size = int.from_bytes(self._received[:4], "little")
        if len(self._received) < 4 + size:
            return None
        reply: dict[str, Any] = marshal.loads(self._received[4 : 4 + size])
        self._received = bytearray()
        return reply

    def _drain(self, descriptor: int) -> bytes:
        if descriptor not in self.descriptors:
            return b""
        try:
            data = os.read(descriptor, 65536)
        except BlockingIOError:
            return b""
        if not data:
            self.descriptors.remove(descriptor)
            os.close(descriptor)
        return data

    def stop(self) -> None:
        """Ask it to end. `ended` kills it once its grace has run out."""
        if self._kill_at is None:
            self._kill_at = time.monotonic() + GRACE_SECONDS
            os.close(self._requests)
            self._signal(_SIGTERM)

    def ended(self) -> bool:
        """Whether it is gone. One that is stuck in the kernel outlasts even SIGKILL."""
        if self._status is None:
            try:
                pid, status = os.waitpid(self.pid, os.WNOHANG)
                self._status = os.waitstatus_to_exitcode(status) if pid else None
            except ChildProcessError:  # The program around us reaps its own children.
                self._status = 0
        if self._kill_at is not None and time.monotonic() >= self._kill_at:
            self._signal(_SIGKILL)
        return self._status is not None

    def _signal(self, number: int) -> None:
        if self._status is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, number)

    def close(self) -> None:
        self.stop()
        while self.descriptors:
            os.close(self.descriptors.pop())

    def exit_reason(self) -> str:
        import signal

        status = self._status or 0
        how = f"crashed ({signal.strsignal(-status) or -status})" if status < 0 else f"exited with status {status}"
        words = self._stderr_tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"its worker {how}{words and ': ' + words[:200]}"
