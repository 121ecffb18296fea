"""Starting a program in the sandbox, and finding out how it ended."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import Any

import gpuprobe
from gpuprobe.backends.base import meminfo
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.trace.cache import NO_GPU
from gpuprobe.estimator.trace.command.sandbox.supervisor import Order
from gpuprobe.units import GIB, format_size

METHOD_VARIABLE = "GPUPROBE_SANDBOX"
_METHODS = ("overlay", "landlock", "none")
# The program may write this much, or this share of the free RAM or disk if that is less.
_MOST_WRITTEN, _SHARE_WRITTEN = 16 * GIB, 0.25
_CLEAN_UP_SECONDS = 10
_START = f"import sys; sys.path.append(sys.argv[1]); from {Order.__module__} import main; main()"


class Sandbox:
    """A running program. Its standard output and error are `output`. Close it to end it and all that it started."""

    def __init__(
        self,
        words: Sequence[str],
        *,
        folder: str,
        environ: Mapping[str, str],
        network: bool = False,
        required: bool = True,
        used: Sequence[str] = (),
        shared: Sequence[str] = (),
        pass_fds: Sequence[int] = (),
        limit: int = _MOST_WRITTEN,
    ) -> None:
        """Unless isolation is `required`, the program runs without it where the kernel has none. See Order."""
        methods = _methods(required)
        try:
            scratch = os.path.realpath(tempfile.mkdtemp(prefix="gpuprobe-"))
        except OSError as error:
            raise CannotTellError(f"a dry run needs a temporary folder: {error.strerror}; set TMPDIR") from None
        self._scratch = scratch
        self._limit = max(1, min(limit, _spare_bytes(scratch)))
        self._facts: dict[str, Any] | None = None
        self._reports, report_fd = os.pipe()
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _START, os.path.dirname(os.path.dirname(gpuprobe.__file__))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd="/",
            pass_fds=(report_fd, *pass_fds),
            start_new_session=True,
        )
        os.close(report_fd)
        assert self._process.stdin
        assert self._process.stdout
        self.output = self._process.stdout.fileno()
        home = environ.get("HOME", "/")
        likely = (folder, *used, home, f"{home}/.cache", environ.get("TMPDIR", "/tmp"), environ.get("HF_HOME", "/"))
        order = Order(
            words=list(words),
            environ=dict(environ),
            unisolated_environ=NO_GPU,
            folder=folder,
            methods=methods,
            network=network,
            scratch=scratch,
            limit=self._limit,
            # Resolving each also makes an automounter mount it.
            used=[path for path in dict.fromkeys(map(os.path.realpath, likely)) if path != "/" and os.path.isdir(path)],
            shared=[os.path.realpath(path) for path in shared],
            report_fd=report_fd,
            terminal=list(reversed(os.get_terminal_size(0))) if os.isatty(0) else None,
        )
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.write(json.dumps(order).encode() + b"\n")
            self._process.stdin.flush()

    def wait(self, seconds: float) -> None:
        """Give the program this long to end by itself."""
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def close(self) -> None:
        if self._facts is not None:
            return
        self._process.terminate()
        try:
            self._process.wait(_CLEAN_UP_SECONDS)
        except subprocess.TimeoutExpired:  # A file server that does not answer can hold it up.
            self._process.kill()
        if self._process.returncode != 0:  # It was ended before it could clean up.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            shutil.rmtree(self._scratch, ignore_errors=True)
        os.set_blocking(self._reports, False)
        with contextlib.suppress(BrokenPipeError), self._process, open(self._reports, "rb") as file:
            reports = [json.loads(line) for line in (file.read() or b"").splitlines()]
            self._facts = {name: value for report in reversed(reports) for name, value in report.items()}
            self._facts["problems"] = [report["problem"] for report in reports if "problem" in report]

    @property
    def method(self) -> str | None:
        """How the program was isolated. Known once it is closed."""
        return (self._facts or {}).get("method")

    def status(self) -> int | None:
        """Close it, and give the program's exit status. Raises CannotTellError if it was refused or wrote too much."""
        self.close()
        assert self._facts is not None
        if self._facts["problems"] and not self.method:
            raise CannotTellError(
                f"the command was not run, because this kernel cannot isolate it ({'; '.join(self._facts['problems'])})"
                "; with --no-sandbox it runs anyway, and can then change your files and reach the network"
            )
        if self._facts.get("full"):
            raise CannotTellError(f"the command wrote more than the {format_size(self._limit)} that a dry run may")
        return self._facts.get("status")


def _methods(required: bool) -> list[str]:
    chosen = os.environ.get(METHOD_VARIABLE)
    if chosen and chosen not in _METHODS:
        raise InputError(f"expected one of {', '.join(_METHODS)}, found '{chosen}'", key=METHOD_VARIABLE)
    if chosen == "none" and required:
        raise InputError("'none' also needs --no-sandbox", key=METHOD_VARIABLE)
    isolating = [method for method in _METHODS[:-1] if chosen in (None, "", method)]
    return isolating if required else [*isolating, "none"]


def _spare_bytes(scratch: str) -> int:
    ram, disk = meminfo()[1], shutil.disk_usage(scratch).free
    return int(_SHARE_WRITTEN * (disk if ram is None else min(ram, disk)))
