import os
import subprocess
import sys

import pytest

from gpuprobe.explain.diagnose import GpuState
from gpuprobe.units import GIB
from tests.explain import logs
from tests.explain.logs import CASES, explain


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_names_the_cause(case):
    answer = explain(case.log)
    assert (answer.cause, answer.certain) == (case.cause, case.certain)
    assert answer.advice
    assert answer.cause not in answer.alternatives
    assert len(answer.alternatives) <= 3
    assert list(answer.checks) == ([] if case.certain or not answer.evidence else [answer.cause, *answer.alternatives])
    assert answer.evidence or answer.cause == "unknown"
    assert all(quote in " ".join(case.log.split()) for quote in answer.evidence)


@pytest.mark.parametrize(
    ("log", "causes"),
    [
        (logs.CUBLAS, {"out_of_memory", "program_bug", "other_process"}),
        ("CL_OUT_OF_RESOURCES", {"program_bug", "out_of_memory", "work_group"}),
        ("Failed to find any forward convolution algorithm", {"out_of_memory", "driver"}),
    ],
)
def test_a_line_with_several_causes_lists_them(log, causes):
    assert causes <= set(explain(log).checks)


@pytest.mark.parametrize("word", ["已杀死", "Getötet"])
def test_a_kill_in_the_shells_language(word):
    answer = explain(f"loading\n{word}\n")
    assert (answer.cause, answer.evidence) == ("host_memory", (word,))


def test_reasons_from_the_figures():
    answer = explain(logs.tensorflow_start("15.98GiB", "15.73GiB", "15306 MB") + logs.MIOPEN)
    assert "858 MiB" in answer.reasoning
    assert "left 802 MiB" in answer.reasoning
    assert answer.evidence_lines == (2, 3, 4)


def test_advice_uses_the_figures():
    assert "0.24 or less" in explain(logs.vllm_start("20.1", "79.2", "77.62")).advice[0]


def test_ranks_that_disagree_leave_it_open():
    answer = explain(f"[rank0]: {logs.FULL}\n[rank1]: {logs.CROWDED}")
    assert (answer.cause, answer.certain, answer.alternatives) == ("out_of_memory", False, ("other_process",))
    assert answer.evidence_lines == (1, 2)


def test_an_error_that_the_job_survived_is_not_what_ended_it():
    training = "".join(f"{{'loss': 1.{step}}}\n" for step in range(50))
    assert not explain(f"{logs.FULL}\n{training}").certain
    ended = explain(f"{logs.FULL}\n{training}{logs.OOM_KILL}")
    assert (ended.cause, ended.certain) == ("host_memory", True)
    assert explain(f"{training}{logs.FULL}\n 9%| 50/500 [01:00<09:00, 1.2s/it]").certain


def test_a_later_unrelated_failure_leaves_it_open():
    answer = explain(f"{logs.FULL}\nretrying with a smaller batch\nKeyError: 'labels'")
    assert not answer.certain
    assert "program_bug" in answer.alternatives


def card(free, own, others):
    return GpuState(
        total_bytes=16 * GIB, free_bytes=int(free * GIB), own_bytes=int(own * GIB), others_bytes=others * GIB
    )


@pytest.mark.parametrize(
    ("log", "state", "cause", "certain"),
    [
        (logs.CUBLAS, card(0.1, 0.9, 15), "other_process", False),
        (logs.CUBLAS, card(14, 2, 0), "program_bug", False),
        (logs.CUBLAS, card(0.1, 15.9, 0), "out_of_memory", False),
        ("CL_OUT_OF_RESOURCES", card(0.1, 15.9, 0), "out_of_memory", False),
        (logs.CAFFE, card(0.1, 0.9, 15), "other_process", False),
        (logs.CAFFE, card(0.1, 15.9, 0), "out_of_memory", False),
        (logs.UNACCOUNTED, card(0.1, 15.9, 0), "framework_preallocation", False),
        (logs.KERNEL_ASSERT, card(0.1, 0.9, 15), "program_bug", True),
        (logs.CUBLAS, GpuState(), "out_of_memory", False),
        ("", GpuState(exit_status=-9), "host_memory", False),
        ("", GpuState(exit_status=137), "host_memory", False),
        ("", GpuState(exit_status=1), "unknown", False),
    ],
)
def test_what_the_card_held_sharpens_the_answer(log, state, cause, certain):
    answer = explain(log, state)
    assert (answer.cause, answer.certain) == (cause, certain)


def test_says_what_the_card_held():
    assert "other processes held 15.00 GiB" in explain(logs.CUBLAS, card(0.1, 0.9, 15)).reasoning


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ("cl.Buffer(context, cl.mem_flags.READ_WRITE, device.max_mem_alloc_size + 1)", "max_allocation"),
        (
            "size = (2 * device.max_work_group_size,)\n"
            "cl.Program(context, 'kernel void k() {}').build().k(cl.CommandQueue(context), size, size)",
            "work_group",
        ),
    ],
)
def test_a_real_opencl_failure(failure, cause, tmp_path):
    if not os.path.exists("/etc/OpenCL/vendors/pocl.icd"):
        pytest.skip("needs the package pocl-opencl-icd")
    setup = (
        "import pyopencl as cl\n"
        "device = next(p for p in cl.get_platforms() if 'Portable' in p.name).get_devices()[0]\n"
        "context = cl.Context([device])\n"
    )
    done = subprocess.run([sys.executable, "-c", setup + failure], capture_output=True, cwd=tmp_path)
    answer = explain(done.stderr)
    assert (answer.cause, answer.certain) == (cause, True), done.stderr
