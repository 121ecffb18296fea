import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path
from types import SimpleNamespace

import msgspec
import pytest

from gpuprobe.admit.catalogue import what_if
from gpuprobe.estimator.trace.command.messages import Card, Finished, Reply, Request
from gpuprobe.estimator.trace.command.report import footprint_of
from gpuprobe.job.spec import Job

_PRELUDE = "import torch; from torch import nn; from torch.utils.data import DataLoader\n"
_ENVIRONMENT = {"CUDA_VISIBLE_DEVICES": "", "TORCHDYNAMO_DISABLE": "1", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="session")
def forks():
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "tests.dry_run.forks"]
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], env=os.environ | _ENVIRONMENT, **options) as process:
        yield process


@pytest.fixture
def run_script(forks, tmp_path):
    def run(how, script, arguments, device, gpus=1):
        request = Request(
            kind="path",
            target=str(script),
            arguments=tuple(map(str, arguments)),
            card=Card.of(device),
            gpus=gpus,
            seconds=240,
            reply_fd=100,
        )
        (tmp_path / "request.json").write_bytes(msgspec.json.encode(request))
        print(json.dumps([how, str(tmp_path)]), file=forks.stdin)
        forks.stdout.readline()
        print((tmp_path / "errors").read_text())
        return (tmp_path / "replies").read_text().splitlines()[-1]

    return run


@pytest.fixture
def dry(run_script, tmp_path):
    """Dry-runs a file, or a script's text after a line of imports."""

    def run(script, *arguments, card="RTX 4090", gpus=1, fails=False):
        if isinstance(script, str):
            (tmp_path / "train.py").write_text(_PRELUDE + textwrap.dedent(script).lstrip("\n"))
            script = tmp_path / "train.py"
        device = what_if(card).devices[0]
        reply = msgspec.json.decode(run_script("dry", script, arguments, device, gpus), type=Reply)
        recorded = reply.run if isinstance(reply, Finished) else None
        failure = recorded.failure if recorded else reply
        assert bool(failure) == fails, failure
        footprint = footprint_of(Job(), recorded, device) if recorded and recorded.sizes else None
        lines = script.read_text().splitlines()
        return SimpleNamespace(
            run=recorded,
            failure=failure,
            footprint=footprint,
            printed=(tmp_path / "output").read_text().splitlines(),
            code_at=lambda place: lines[place.line - 1].strip(),
        )

    return run


@pytest.fixture
def real_peak(run_script):
    return lambda script, *arguments: int(run_script("real", script, arguments, what_if("RTX 4090").devices[0]))
