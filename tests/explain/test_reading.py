"""Logs as terminals, launchers and editors leave them."""

import io
import json
import re
import textwrap
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprobe.explain.causes import DESCRIPTIONS
from gpuprobe.explain.diagnose import GpuState, explain_stream
from gpuprobe.explain.scan import BLOCK, LONGEST_MESSAGE, LONGEST_QUOTE
from gpuprobe.explain.signatures import SIGNATURES
from gpuprobe.explain.wording import pattern, required_words
from gpuprobe.units import MIB
from tests.explain import logs
from tests.explain.logs import CASES, explain


def wrapped(log, prefix="", suffix=""):
    lines = (part for line in log.split("\n") for part in textwrap.wrap(line, 50, break_long_words=False))
    return "".join(f"{prefix}{line}{suffix}\n" for line in lines)


DISGUISES = {
    "crlf": lambda log: log.replace("\n", "\r\n"),
    "cr": lambda log: wrapped(log, "[rank1]: ").replace("\n", "\r"),
    "utf-16": lambda log: log.encode("utf-16"),
    "utf-8-mark": lambda log: log.encode("utf-8-sig"),
    "latin-1": lambda log: f"Größe\n{log}".encode("latin-1"),
    "colour": lambda log: re.sub(r"\d+", "\x1b[1;36m\\g<0>\x1b[0m", log),
    "hard-wrap": lambda log: re.sub(r"(.{47})(?=.)", "\\1\n", log),
    "rank": lambda log: wrapped(log, "[rank12]: "),
    "slurm": lambda log: wrapped(log, " 3: [default0]:"),
    "mpi": lambda log: wrapped(log, "[1,2]<stderr>:"),
    "vllm": lambda log: wrapped(log, "\x1b[36m(EngineCore_DP0 pid=81)\x1b[0m ERROR 01-02 03:04:05 [core.py:7] "),
    "kubernetes": lambda log: wrapped(log, "2025-01-02T03:04:05.678901234Z stderr F "),
    "compose": lambda log: wrapped(log, "trainer-1  | "),
    "rich-box": lambda log: wrapped(log, "│ ", " │"),
    "no-break-spaces": lambda log: log.replace(" ", "\u00a0"),
}


@pytest.mark.parametrize("disguise", DISGUISES)
def test_reads_like_the_clean_log(disguise):
    for case in CASES:
        answer = explain(DISGUISES[disguise](case.log))
        assert (answer.cause, answer.certain) == (case.cause, case.certain), case.name


def test_a_wrap_at_any_column_changes_no_figure():
    expected = explain(logs.CROWDED).reasoning
    for column in range(1, len(logs.CROWDED)):
        assert explain(f"{logs.CROWDED[:column]}\n{logs.CROWDED[column:]}").reasoning == expected, column


def test_a_number_does_not_run_into_the_next_line():
    assert "858 MiB" in explain(f"{logs.MIOPEN}\n12 frames follow").reasoning


def test_carriage_returns_alone_end_lines():
    log = logs.tensorflow_start("15.98GiB", "15.73GiB", "15306 MB") + wrapped(logs.MIOPEN)
    assert explain(log.replace("\n", "\r")) == explain(log)


def test_a_log_inside_json():
    assert explain(json.dumps({"log": wrapped(logs.SPLINTERED, "\x1b[31m")})).cause == "fragmentation"


def test_quotes_the_error_and_not_the_progress_bar_before_it():
    answer = explain("start\n" + " 5%|#   | 5/100\r" * 500 + logs.CAFFE + "\n")
    assert answer.evidence_lines == (2,)
    assert "#" not in answer.evidence[0]
    assert answer.evidence[0].endswith("out of memory")


@pytest.mark.parametrize("shift", [-400, -200, -100, 0, 100])
@pytest.mark.parametrize("edge", [BLOCK - LONGEST_MESSAGE, BLOCK])
def test_a_message_across_two_blocks(edge, shift):
    lines = (edge + shift) // 10
    answer = explain("some text\n" * lines + wrapped(logs.SPLINTERED) + "more text\n" * 2000)
    assert (answer.cause, answer.certain, answer.evidence_lines) == ("fragmentation", True, (lines + 1,))


class Endless:
    def __init__(self, unit, size, ending):
        self.block, self.left, self.ending = unit * (BLOCK // len(unit)), size, ending

    def read(self, size):
        if self.left > 0:
            self.left -= len(self.block)
            return self.block
        ending, self.ending = self.ending, b""
        return ending


@pytest.mark.parametrize("unit", [b"x", logs.SPLINTERED.encode() + b"\n"], ids=["one-line", "all-errors"])
def test_memory_does_not_grow_with_the_log(unit):
    def peak(size):
        tracemalloc.start()
        answer = explain_stream(Endless(unit, size, logs.SPLINTERED.encode()))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert answer.cause == "fragmentation"
        return most

    assert peak(4 * MIB) < 1.5 * peak(MIB)


def test_a_stream_that_gives_a_byte_at_a_time():
    class Trickle(io.BytesIO):
        def read(self, size):
            return super().read(1)

    assert explain_stream(Trickle(logs.FULL.encode("utf-16"))) == explain(logs.FULL)


def test_every_wording_compiles_and_has_no_bare_alternative():
    for wording in (wording for signature in SIGNATURES for wording in signature.wordings):
        assert not pattern(wording).match(b"")
        assert required_words(wording), wording
        depth = 0
        for char in re.sub(r"\\.|\[[^]]*\]", "", wording):
            depth += (char == "(") - (char == ")")
            assert char != "|" or depth, wording


FIGURES = st.sampled_from(["0", "1", "0.0", "9" * 20, "9" * 400, "1.2.3", ".", "\n", "-1", "1e99", "\x00"])


@st.composite
def damaged_logs(draw):
    log = "\n".join(case.log for case in draw(st.lists(st.sampled_from(CASES), min_size=1, max_size=3)))
    data = re.sub(r"\d[\d.]*", lambda number: draw(st.just(number[0]) | FIGURES), log).encode()
    cut = draw(st.integers(0, len(data)))
    return data[:cut] + draw(st.binary(max_size=8)) + data[cut + draw(st.integers(0, 8)) :]


SIZES = st.none() | st.integers(0, 2**40)


@settings(max_examples=300)
@given(damaged_logs() | st.binary(), st.none() | st.builds(GpuState, SIZES, SIZES, SIZES, SIZES, st.integers(-15, 255)))
def test_any_bytes_get_an_answer(data, state):
    answer = explain(data, state)
    assert answer.cause in DESCRIPTIONS
    assert not (answer.certain and (answer.alternatives or not answer.evidence or answer.cause == "unknown"))
    assert all(len(quote) <= LONGEST_QUOTE + 3 for quote in answer.evidence)
