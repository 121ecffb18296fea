"""No state of the standard streams, and no name, ends in a traceback or in the status of a rejection."""

import json
import os
import shlex
import subprocess

import msgspec
import pytest

from gpuprobe.snapshot import Process
from tests.admit.hosts import card, host
from tests.support import GPUPROBE

FITS = "preflight job.yaml --gpu H100"


@pytest.fixture
def shell(tmp_path):
    (tmp_path / "job.yaml").write_text("memory: 30GiB")

    def run(line, **env):
        done = subprocess.run(
            ["bash", "-c", f"{shlex.join(GPUPROBE)} {line}"], cwd=tmp_path, env=os.environ | env, capture_output=True
        )
        assert b"Traceback" not in done.stderr
        assert b"internal error" not in done.stderr
        assert b"Exception ignored" not in done.stderr
        return done

    return run


@pytest.mark.parametrize("redirection", [">&-", "2>&-", ">&- 2>&- <&-", "2>/dev/full"])
@pytest.mark.parametrize("options", ["", "--json"])
def test_a_closed_stream_leaves_the_verdict(shell, redirection, options):
    assert shell(f"{FITS} {options} {redirection}").returncode == 0
    assert shell(f"{FITS} {options} --free 1GiB {redirection}").returncode == 1
    assert shell(f"preflight missing.yaml {options} {redirection}").returncode == 2


@pytest.mark.parametrize("line", [FITS, f"{FITS} --json", "history", "--help", "--version"])
def test_a_full_disk_is_an_error_that_says_so(shell, line):
    done = shell(f"{line} >/dev/full")
    assert (done.returncode, b"standard output cannot be written: No space" in done.stderr) == (3, True)


@pytest.mark.parametrize("options", ["", "--json"])
def test_a_file_name_that_is_not_utf8(shell, tmp_path, options):
    done = shell(f"preflight $'caf\\xe9.yaml' --gpu H100 {options}")
    assert done.returncode == 2
    assert not options or json.loads(done.stdout)["file"] == "caf\\xe9.yaml"
    (tmp_path / os.fsdecode(b"caf\xe9.yaml")).write_text("memory: 1GiB")
    assert shell(f"preflight $'caf\\xe9.yaml' --gpu H100 {options}").returncode == 0


def test_a_name_that_the_terminal_cannot_show(shell, tmp_path):
    crowded = host(card(0, 10, processes=(Process(pid=7, used_bytes=2**35, name="训练"),)))
    (tmp_path / "host.json").write_bytes(msgspec.json.encode(crowded))
    line = "preflight job.yaml --snapshot host.json"
    text, as_json = (shell(each, PYTHONIOENCODING="latin-1") for each in (line, f"{line} --json"))
    assert (text.returncode, rb"\u8bad\u7ec3" in text.stdout) == (1, True)
    assert json.loads(as_json.stdout)["devices"][0]["processes"][0]["name"] == "训练"
