"""`run` starts a command on the GPUs that it leased, or says beforehand why it cannot."""

import re
import sys
from pathlib import Path

import pytest

from tests.launch.stage import one_line, state_files
from tests.support import gpuprobe, gpuprobe_json

SHOW = ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER $WORD"]


@pytest.fixture
def two_cards(nvml, tmp_path, monkeypatch):
    """The first is the fuller."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("GPUPROBE_TIMEOUT", "60s")
    nvml.set(0, free=40 * 2**30)
    Path("job.yaml").write_text("memory: 30GiB")


def program(name, text):
    Path(name).write_bytes(text)
    Path(name).chmod(0o755)
    return f"./{name}"


def test_a_job_gets_an_index_and_its_own_variables(two_cards):
    assert gpuprobe("run", "job.yaml", "--", "WORD=a b", *SHOW).stdout == "1 PCI_BUS_ID a b\n"


@pytest.mark.parametrize("prefix", [[], ["env"]])
def test_a_command_that_names_its_gpu_is_judged_and_leased_there(two_cards, prefix):
    done = gpuprobe("run", "job.yaml", "--", *prefix, "CUDA_VISIBLE_DEVICES=0", *SHOW)
    assert (done.stdout, "leased 30.00 GiB on GPU 0" in done.stderr) == ("0\n", True)
    larger = ("job.yaml", "--set", "memory=50GiB", "--", *prefix)
    assert gpuprobe("run", *larger, "CUDA_VISIBLE_DEVICES=0", *SHOW).returncode == 125
    assert gpuprobe("preflight", *larger, "CUDA_VISIBLE_DEVICES=1", *SHOW).returncode == 0


def test_deepspeed_with_a_gpu_count_is_leased_the_gpus_that_it_will_take(two_cards):
    deepspeed = program("deepspeed", b"#!/bin/sh\n")
    said = one_line(gpuprobe("run", "job.yaml", "--", deepspeed, "--num_gpus", "1", "train.py").stderr)
    assert "on GPU 0" in said
    assert "ignores CUDA_VISIBLE_DEVICES" in said
    assert "on GPU 1" in gpuprobe("run", "job.yaml", "--", deepspeed, "--include=localhost:1", "train.py").stderr


def test_more_ranks_than_the_job_has_gpus_is_said_before_the_launch(two_cards):
    torchrun = program("torchrun", b"#!/bin/sh\necho started >&2\n")
    said = one_line(gpuprobe("run", "job.yaml", "--", torchrun, "--nproc-per-node=8", "train.py").stderr)
    assert said.index("starts 8 processes") < said.index("started")


@pytest.mark.parametrize(
    ("text", "says"),
    [
        (b"#!/bin/sh\r\necho\r\n", "CRLF"),
        (b"#!/usr/bin/env python3\r\n", "CRLF"),
        (b"\xef\xbb\xbf#!/bin/sh\n", "byte-order mark"),
        (b"#!/gone/python\n", "No such file as its interpreter, /gone/python"),
    ],
)
def test_a_script_that_the_kernel_would_refuse_is_explained(two_cards, text, says):
    done = gpuprobe("run", "job.yaml", "--", program("train", text))
    assert (done.returncode, "train:1" in done.stderr, says in done.stderr) == (125, True, True)
    assert not state_files("*.lease")


def test_a_command_that_cannot_be_sized_is_launched_only_with_a_declared_need(two_cards):
    refused = gpuprobe("run", "--", "echo", "started")
    assert (refused.returncode, refused.stdout, "--set memory=SIZE" in refused.stderr) == (125, "", True)
    assert gpuprobe("run", "--set", "memory=1GiB", "--", "echo", "started").stdout == "started\n"


def test_a_command_alone_is_sized_leased_launched_and_kept_in_the_history(two_cards):
    Path("train.py").write_text(
        "import torch\n"
        "if torch.cuda.is_available():\n"
        "    torch.zeros(2**30, device='cuda').sum()\n"
        "open('runs', 'a').write('x')\n"
    )
    command = ("--", sys.executable, "train.py", "--token=secret")
    done = gpuprobe("run", *command)
    assert (done.returncode, Path("runs").read_text()) == (0, "x"), done.stderr
    assert re.search(r"leased 4\.\d\d GiB on GPU 1", done.stderr)
    (run,) = gpuprobe_json("history")[1]["runs"]
    assert (run["name"], "secret" in repr(run)) == ("train.py", False)
    assert gpuprobe("history", "--forget", *command).stdout == "Forgot 1 run.\n"
