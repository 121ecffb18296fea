"""The real command, as scripts and people meet it."""

import os
import subprocess

import msgspec
import pytest

from gpuprobe.cli.main import COMMANDS
from gpuprobe.snapshot import Process
from gpuprobe.units import GIB
from tests.admit.hosts import card, host
from tests.support import GPUPROBE, ROOT, gpuprobe, gpuprobe_json

DECLARED, LORA, FULL = (ROOT / "examples" / f"{name}.yaml" for name in ("declared", "llama-lora", "llama-full"))


def saved(tmp_path, *devices):
    path = tmp_path / "host.json"
    path.write_bytes(msgspec.json.encode(host(*devices)))
    return path


@pytest.mark.parametrize(("job", "status", "outcome"), [(LORA, 0, "fits"), (FULL, 1, "rejected")])
def test_the_examples_do_as_they_say(job, status, outcome):
    code, answer = gpuprobe_json("preflight", job, "--gpu", "RTX 4090")
    assert (code, answer["schema"], answer["verdict"]) == (status, 1, outcome)
    estimate = answer["estimate"]
    assert sum(estimate["breakdown"].values()) == estimate["required_bytes"]
    assert estimate["tensor_peak_bytes"] <= estimate["pool_peak_bytes"] < estimate["expected_bytes"]
    assert answer["margin_bytes"] == answer["devices"][0]["free_bytes"] - estimate["required_bytes"]


@pytest.mark.parametrize("arguments", [("preflight", FULL, "--gpu", "RTX 4090"), ("estimate", LORA)])
def test_a_pipe_gets_plain_text_in_80_columns(arguments):
    text = gpuprobe(*arguments).stdout
    assert "Where the memory goes" in text
    assert "\x1b" not in text
    assert max(map(len, text.splitlines())) <= 80


def test_a_rejection_names_the_holder_and_the_card_that_would_do(tmp_path):
    holder = Process(pid=4242, used_bytes=70 * GIB, name="evil\x1b[2J\n", user="trainer")
    free = card(1, 79)
    done = gpuprobe("preflight", DECLARED, "--snapshot", saved(tmp_path, card(0, 9, processes=(holder,)), free))
    assert done.returncode == 1
    assert "evil\\x1b[2J\\n (pid 4242, user trainer)" in done.stdout
    assert "CUDA_VISIBLE_DEVICES=1 CUDA_DEVICE_ORDER=PCI_BUS_ID" in done.stdout
    assert "a saved snapshot" in done.stdout


def test_unknown_is_null_and_exits_3(tmp_path):
    code, answer = gpuprobe_json("preflight", DECLARED, "--snapshot", saved(tmp_path, card(0, 9, free_bytes=None)))
    assert (code, answer["verdict"], answer["margin_bytes"]) == (3, "unknown", None)


def test_a_bad_job_is_one_json_object_and_no_traceback(tmp_path):
    (job := tmp_path / "job.yaml").write_text("memory: 1GiB\ngpus: many\n")
    code, answer = gpuprobe_json("preflight", job, "--gpu", "T4")
    assert (code, answer["file"], answer["line"], answer["key"]) == (2, str(job), 2, "gpus")
    assert gpuprobe("estimate", job).stderr == f"error: {job}:2: gpus: expected a whole number, found 'many'\n"


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (("prefligt",), "did you mean 'preflight'"),
        (("preflight", "gone.yaml"), "cannot be read"),
        (("preflight", DECLARED, DECLARED), "one job file"),
        (("preflight", DECLARED, "--set", "gpus"), "KEY=VALUE"),
        (("preflight", DECLARED, "--backends", "nvm"), "did you mean 'nvml'"),
    ],
)
def test_bad_usage_exits_2(arguments, says):
    code, answer = gpuprobe_json(*arguments)
    assert code == 2
    assert says in answer["error"]


def test_a_closed_pipe_keeps_the_exit_status():
    reader, writer = os.pipe()
    os.close(reader)
    done = subprocess.run([*GPUPROBE, "preflight", DECLARED, "--gpu", "T4"], stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (0, b"")


@pytest.mark.parametrize("name", COMMANDS)
def test_every_help_has_an_example(name):
    assert f"gpuprobe {name}" in gpuprobe(name, "--help").stdout.partition("Example")[2]


@pytest.mark.parametrize(
    ("words", "offered"),
    [
        ("pre", "preflight"),
        ("preflight j --sn", "--snapshot"),
        ("estimate j --gpu h2", "H200"),
        ("estimate j --set seq", "seq_len="),
    ],
)
def test_the_shell_completes(words, offered):
    asking = {
        "_GPUPROBE_COMPLETE": "bash_complete",
        "COMP_WORDS": f"gpuprobe {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert f"plain,{offered}" in gpuprobe(env=asking).stdout.splitlines()


def test_a_command_without_its_separator_is_told_so():
    done = gpuprobe("preflight", "python", "train.py", "--batch-size", "8")
    assert (done.returncode, "a command goes after --" in done.stderr) == (2, True)
