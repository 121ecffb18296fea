import os
import shlex
import sys
import textwrap

import pytest

from gpuprobe import api


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """A working folder in which `python` is this interpreter, and whose hub cache is empty and offline."""
    work = tmp_path / "work"
    work.mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setenv("PATH", os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]]))
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return work


@pytest.fixture
def dry_run(folder, monkeypatch, capsys):
    """Runs a script, which must reach its end unless it `may_stop`. Gives the estimate and the printed lines."""
    monkeypatch.setenv("GPUPROBE_DRY_RUN_OUTPUT", "1")

    def run(script, line="python train.py", *, may_stop=False):
        (folder / "train.py").write_text(textwrap.dedent(script))
        estimate = api.estimate({"command": shlex.split(line)}, gpu="A100-80GB")
        output = capsys.readouterr().err
        assert may_stop or not [text for text in estimate.unmodelled if "stopped" in text], output
        return estimate, output.splitlines()

    return run
