"""What a dry run costs, beside importing the script's libraries and nothing else.

STACKS_PYTHON names the scripts' interpreter, since the training libraries have an environment of their own.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import NamedTuple

from gpuprobe.units import GIB
from tests.support import ROOT

_SCRIPTS = Path(__file__).parent / "scripts"
_GPUPROBE = str(Path(sys.executable).with_name("gpuprobe"))
_PYTHON = os.environ.get("STACKS_PYTHON", sys.executable)
_ROUNDS = 3


class Cost(NamedTuple):
    """Medians. Each time is that of a whole command."""

    seconds: float
    import_seconds: float
    cached_seconds: float
    # Of the largest process.
    resident_gib: float


def resnet() -> Cost:
    return _measure(_PYTHON, "resnet.py")


def qlora() -> Cost:
    config = ROOT / "examples" / "llama-8b.json"
    return _measure(_PYTHON, "qlora.py", str(config))


def _measure(python: str, script: str, *arguments: str) -> Cost:
    # Python then keeps its bytecode, as it does for users. The first run writes it.
    environ = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    imports = [python, "-c", f"import runpy; runpy.run_path({str(_SCRIPTS / script)!r})"]
    estimate = [_GPUPROBE, "estimate", "--json", "--gpu", "H100", "--", python, str(_SCRIPTS / script), *arguments]
    _run(imports, environ)
    return Cost(*map(median, zip(*_rounds(imports, estimate, environ), strict=True)))


def _rounds(imports: list[str], estimate: list[str], environ: dict[str, str]) -> Iterator[Cost]:
    for _ in range(_ROUNDS):
        with tempfile.TemporaryDirectory() as cache:
            own = environ | {"XDG_CACHE_HOME": cache}
            seconds, resident, output = _run(estimate, own)
            if "optimizer" not in json.loads(output)["phases"]:
                raise RuntimeError(f"the dry run did not train: {output}")
            yield Cost(seconds, _run(imports, own)[0], _run(estimate, own)[0], resident / GIB)


def _run(command: list[str], environ: dict[str, str]) -> tuple[float, int, str]:
    """Its seconds, the resident bytes of its largest process, and its output."""
    started = time.perf_counter()
    with subprocess.Popen(command, env=environ, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise RuntimeError(f"{command} failed: {output}")
    return time.perf_counter() - started, usage.ru_maxrss * 1024, output
