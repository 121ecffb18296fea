"""The exporters under test, each on loopback, and one client for them all."""

from __future__ import annotations

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from tests.rigs.nvml import NvmlRig
from tests.serve.daemon import Daemon
from tests.support import ROOT, eventually, free_port

NVITOP_VERSION = "1.7.2"
PLAIN = b"GET /metrics HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\n\r\n"
AS_PROMETHEUS = PLAIN[:-2] + (
    b"Accept: application/openmetrics-text;version=1.0.0,application/openmetrics-text;version=0.0.1;q=0.75,"
    b"text/plain;version=0.0.4;q=0.5,*/*;q=0.1\r\nAccept-Encoding: gzip\r\n\r\n"
)
# Left alone, it opens a socket towards an outside address to guess the host's name, even when it is given one.
_START_NVITOP = """
import sys
from nvitop_exporter import cli, exporter, utils
cli.get_ip_address = exporter.get_ip_address = utils.get_ip_address = lambda: "127.0.0.1"
sys.exit(cli.main())
"""


class Exporter(NamedTuple):
    pid: int
    port: int

    def fetch(self, request: bytes) -> bytes:
        """On a new connection, since nvitop-exporter keeps none open."""
        with socket.socket() as client:
            client.connect(("127.0.0.1", self.port))
            client.sendall(request)
            return b"".join(iter(lambda: client.recv(2**18), b""))

    def scrape_seconds(self, request: bytes = AS_PROMETHEUS) -> float:
        started = time.perf_counter()
        response = self.fetch(request)
        seconds = time.perf_counter() - started
        if response[8:13] != b" 200 ":
            raise RuntimeError(f"a scrape failed: {response[:200]!r}")
        return seconds

    def series(self, prefix: bytes = b"") -> int:
        lines = self.fetch(PLAIN).partition(b"\r\n\r\n")[2].splitlines()
        return sum(line.startswith(prefix) and not line.startswith(b"#") for line in lines)

    def wait_for(self, count: int, metric: bytes) -> Exporter:
        def has_them() -> bool:
            with suppress(ConnectionError):
                return self.series(metric) == count
            return False

        eventually(has_them)
        return self


@contextmanager
def gpuprobe_exporter(rig: NvmlRig) -> Iterator[Exporter]:
    options = ("--interval", "1s", "--compat", "dcgm", "--process-series", "100")
    with Daemon(*options, env=rig.env | {"GPUPROBE_STATE_DIR": str(rig.folder / "leases")}) as daemon:
        yield Exporter(daemon.process.pid, daemon.port).wait_for(len(rig.cards), b"gpuprobe_memory_free_bytes")


@contextmanager
def nvitop_exporter(rig: NvmlRig) -> Iterator[Exporter]:
    port = free_port()
    options = ["--bind-address", "127.0.0.1", "--port", str(port), "--hostname", "bench", "--interval", "1"]
    command = [_nvitop_python(), "-c", _START_NVITOP, *options]
    log = rig.folder / "nvitop.log"
    with log.open("w") as output, subprocess.Popen(command, env=os.environ | rig.env, stderr=output) as process:
        try:
            eventually(lambda: process.poll() is not None or "Start the exporter" in log.read_text())
            if process.poll() is not None:
                raise RuntimeError(f"nvitop-exporter did not start: {log.read_text()}")
            yield Exporter(process.pid, port).wait_for(len(rig.cards), b"gpu_memory_free")
        finally:
            process.terminate()


def _nvitop_python() -> str:
    """An environment of its own, on the same interpreter."""
    folder = ROOT / ".tools" / f"nvitop-exporter-{NVITOP_VERSION}"
    python = str(folder / "bin" / "python")
    if not (folder / "bin" / "nvitop-exporter").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        packages = [f"{name}=={NVITOP_VERSION}" for name in ("nvitop", "nvitop-exporter")]
        subprocess.run([python, "-m", "pip", "install", "--quiet", *packages], check=True, stdout=sys.stderr)
    return python
