import inspect
import sys

import psutil
import pytest

from gpuprobe.errors import CannotTellError, InputError
from tests.support import eventually, gpuprobe_json
from tests.trace import models
from tests.trace.support import MODELS, calling, traced


@pytest.mark.parametrize(
    ("name", "operation", "line"),
    [
        ("branch", "bool", 1),
        ("branch_on_item", "item", 1),
        ("counted_slice", "item", 1),
        ("counted_range", "item", 1),
        ("selection", "indexing by a mask", 1),
        ("positions", "nonzero", 1),
        ("swallowed", "_unique2", 2),
        ("mismatch", "mm", 1),
        ("sparse_gradient", "_sparse_coo_tensor_with_dims_and_tensors", 1),
    ],
)
def test_the_operation_and_line_at_fault_are_named(name, operation, line):
    first_line = inspect.getsourcelines(getattr(models.Calling, name))[1]
    with pytest.raises(CannotTellError) as caught:
        calling(name)
    assert f"operation: {operation}; at {MODELS}:{first_line + line}: " in str(caught.value)
    assert ("backward pass" if name == "sparse_gradient" else "forward pass") in str(caught.value)


@pytest.mark.parametrize(
    ("model", "keys", "message"),
    [
        ("mlp", {}, "input_shape: is needed"),
        ("mlp", {"model_args": {"breadth": 3}}, "model_args: .*breadth"),
        ("mlp", {"inputs": "labelled"}, "inputs: .*add `step`"),
        ("mlp", {"inputs": "labelled", "step": "no_loss"}, "step: it must return the loss"),
        ("mlp", {"inputs": "a b:c"}, "inputs: .*module:callable"),
        ("mlp", {"input_shape": [256], "task": "infer", "new_tokens": 4}, "new_tokens: needs a transformers model"),
        ("mlp", {"framework": "jax"}, "framework: only PyTorch"),
        ("not_a_module", {}, "model: .*not a torch.nn.Module"),
        ("mpl_", {}, "model: .*has no 'mpl_'"),
        ("missing.py:build", {}, "model: there is no file"),
        ("no_such_package.models:build", {}, "model: .*no module 'no_such_package'"),
        ("mlp", {"python": "no-such-python"}, "python: no-such-python"),
    ],
)
def test_a_wrong_key_is_named(model, keys, message):
    with pytest.raises(InputError, match=message):
        traced(model, **keys)


def test_an_interpreter_without_torch(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\necho a banner\nexec "{sys.executable}" -S "$@"\n')
    python.chmod(0o755)
    with pytest.raises(InputError, match=r"python: .* has no torch"):
        traced("mlp", python=str(python))


HOSTILE = """
import os, subprocess, sys, time
import torch

print('{"type": "Traced"}')

def crash():
    print("last words", file=sys.stderr)
    os.abort()

def leave():
    sys.exit(4)

def vanish():
    os._exit(0)

def hang(file):
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
    with open(file, "w") as note:
        note.write(str(child.pid))
    time.sleep(600)

def build():
    return torch.nn.Linear(4, 4)
"""


def test_a_crash_an_exit_and_a_hang(tmp_path, monkeypatch):
    code = tmp_path / "code.py"
    code.write_text(HOSTILE)
    keys = {"input_shape": [4], "task": "infer"}
    assert traced(f"{code}:build", **keys).parameters == 20
    with pytest.raises(CannotTellError, match="SystemExit: 4"):
        traced(f"{code}:leave", **keys)
    monkeypatch.setenv("GPUPROBE_TRACE_TIMEOUT", "3s")
    with pytest.raises(CannotTellError, match=r"more than 3 s; GPUPROBE_TRACE_TIMEOUT.*time.sleep\(600\)"):
        traced(f"{code}:hang", model_args={"file": f"{tmp_path}/pid"}, **keys)
    child = int((tmp_path / "pid").read_text())
    eventually(lambda: not psutil.pid_exists(child) or psutil.Process(child).status() == psutil.STATUS_ZOMBIE)
    monkeypatch.delenv("GPUPROBE_TRACE_TIMEOUT")
    with pytest.raises(CannotTellError, match=r"signal 6.*last words"):
        traced(f"{code}:crash", **keys)
    with pytest.raises(CannotTellError, match="exited with status 0"):
        traced(f"{code}:vanish", **keys)


def test_an_untraceable_job_is_cannot_tell(tmp_path):
    (tmp_path / "net.py").write_text("import torch\ndef build(:\n")
    job = tmp_path / "job.yaml"
    job.write_text(f"model: net:build\nbatch_size: 2\ninput_shape: [4]\npython: {sys.executable}\n")
    status, answer = gpuprobe_json("preflight", job, "--gpu", "T4")
    assert status == 3
    assert f"{tmp_path}/net.py:2" in str(answer)
