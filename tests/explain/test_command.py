import gzip
import lzma

import pytest
from msgspec.structs import replace

from gpuprobe.cli.explain import explanation_text
from tests.explain import logs
from tests.support import gpuprobe, gpuprobe_json


def test_json(tmp_path):
    path = tmp_path / "job.log.gz"
    path.write_bytes(gzip.compress(f"starting\n{logs.CROWDED}\n".encode()))
    status, answer = gpuprobe_json("explain", path)
    assert status == 0
    assert (answer["schema"], answer["cause"], answer["certain"]) == (1, "other_process", True)
    assert (answer["evidence"], answer["evidence_lines"], answer["alternatives"]) == ([logs.CROWDED], [2], [])
    assert "gpuprobe devices" in answer["advice"][0]


def test_text_from_a_pipe_fits_the_terminal_and_obeys_no_escape():
    done = gpuprobe("explain", "-", input=f"\x1bc\x07 {logs.CUBLAS}\n")
    assert done.stdout.startswith("Likely cause: ")
    assert all(heading in done.stdout for heading in ("line 1:", "How to tell them apart", "program_bug:", "Next step"))
    assert all(len(line) <= 80 and line.isprintable() for line in done.stdout.split("\n"))


def test_quotes_without_line_numbers():
    text = explanation_text(replace(logs.explain("Killed"), evidence_lines=()))
    assert "\n  Killed\n" in text


def test_a_log_with_no_cause_cannot_tell():
    status, answer = gpuprobe_json("explain", "-", input="")
    assert (status, answer["cause"], answer["certain"]) == (3, "unknown", False)


@pytest.mark.parametrize(
    ("content", "problem"),
    [(None, "No such file"), (gzip.compress(b"log" * 99)[:11], "cannot be read"), (lzma.compress(b"log"), "unpack it")],
    ids=["missing", "cut-short", "xz"],
)
def test_a_file_that_cannot_be_read(tmp_path, content, problem):
    path = tmp_path / "job.log"
    if content:
        path.write_bytes(content)
    status, answer = gpuprobe_json("explain", path)
    assert (status, answer["file"]) == (2, str(path))
    assert problem in answer["error"]


@pytest.mark.parametrize("lost", [1, 9, 200])
def test_a_gzipped_log_that_was_cut_off_is_read_as_far_as_it_goes(tmp_path, lost):
    later = "".join(f"rank {number * 7919} is shutting down\n" for number in range(300))
    path = tmp_path / "job.log.gz"
    path.write_bytes(gzip.compress(f"{logs.CROWDED}\n{later}".encode())[:-lost])
    status, answer = gpuprobe_json("explain", path)
    assert (status, answer["cause"]) == (0, "other_process")
