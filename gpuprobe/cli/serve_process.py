"""Runs the daemon in a fresh interpreter under the same PID.

A daemon stays for months on every host, and this leaves behind the 2 MiB that parsing the command line took.
"""

from __future__ import annotations

import os
import sys
from ast import literal_eval
from contextlib import suppress
from typing import Any, NoReturn

from gpuprobe.errors import GpuprobeError
from gpuprobe.probe.worker import import_paths
from gpuprobe.serve.listener import Address
from gpuprobe.text import printable

_HANDOVER, _NAME = "_GPUPROBE_SERVE", "/proc/self/comm"
_START = (
    "import os, sys; sys.path = os.environ['_GPUPROBE_PATH'].split(os.pathsep); "
    "from gpuprobe.cli.serve_process import main; main()"
)
# glibc would keep a heap for each thread, and hold on to the room of every page of metrics that it has freed.
_MALLOC = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_THRESHOLD_": "65536"}
# The standard library loads these where it can, and does without them. Each brings a C library that we never call.
_UNUSED_MODULES = ("bz2", "lzma", "_uuid")


def restart_as_daemon(options: dict[str, Any]) -> NoReturn:
    """`options` are the fields of `Settings`. The arguments stay on the command line, for `ps` and `pgrep`."""
    handover = ascii(options | {"listen": tuple(options["listen"])})
    environ = {**_MALLOC, **os.environ, _HANDOVER: handover, "_GPUPROBE_PATH": os.pathsep.join(import_paths())}
    os.execve(
        sys.executable, [sys.executable, "-S", "-Xno_debug_ranges", "-c", _START, "gpuprobe", *sys.argv[1:]], environ
    )


def main() -> None:
    sys.modules.update(dict.fromkeys(_UNUSED_MODULES))  # type: ignore[arg-type]
    from gpuprobe.serve.daemon import Settings, serve

    with suppress(OSError), open(_NAME, "w") as name:
        name.write("gpuprobe")
    options = literal_eval(os.environ.pop(_HANDOVER))
    try:
        serve(Settings(**options | {"listen": Address(*options["listen"])}), _log)
    except KeyboardInterrupt:
        sys.exit(130)
    except Exception as error:
        if not isinstance(error, GpuprobeError) and os.environ.get("GPUPROBE_DEBUG"):
            raise
        from gpuprobe.cli.output import warn

        failure = error if isinstance(error, GpuprobeError) else GpuprobeError(f"internal error: {error!r}")
        warn(str(failure), label="error")
        sys.exit(failure.exit_status)


def _log(line: str) -> None:
    """A log that cannot be written does not stop the daemon."""
    with suppress(OSError):
        os.write(2, f"{printable(line)}\n".encode(sys.stderr.encoding, "backslashreplace"))
