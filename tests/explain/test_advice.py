"""Advice is in the settings of the program that failed, and names those that its message names."""

import pytest

from tests.explain.logs import explain, torch_oom

FULL = torch_oom("2.00 GiB", "23.52 GiB", "1.00 GiB", "22.00 GiB", "100.00 MiB")
BUFFER = "ggml_gallocr_reserve_n: failed to allocate CUDA0 buffer of size 912345600"
XPU = (
    "torch.OutOfMemoryError: XPU out of memory. Tried to allocate {} GiB. GPU 0 has a total capacity of 15.11 GiB{}. "
    "Of the allocated memory {} GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated. "
    "Please use `empty_cache` to release all unoccupied cached memory."
)


@pytest.mark.parametrize(
    ("log", "cause", "named"),
    [
        (
            "RuntimeError: Not enough memory. Please try to increase --mem-fraction-static.",
            "out_of_memory",
            "--mem-fraction-static",
        ),
        (
            "ValueError: Loaded weights leave no GPU memory for the KV cache under --mem-fraction-static=0.7.",
            "out_of_memory",
            "--tp-size",
        ),
        (
            "The memory capacity is unbalanced. Some GPUs may be occupied by other processes.",
            "other_process",
            "gpuprobe devices",
        ),
        ("Exception: Capture cuda graph failed: CUDA out of memory.", "out_of_memory", "--cuda-graph-max-bs"),
        ("Decode out of memory. Try to lower your batch size.", "out_of_memory", "--max-running-requests"),
        ("Current platform can NOT allocate memory block with size larger than 4GB!", "max_allocation", "under 4 GiB"),
        (XPU.format("5.50", "", "1.00"), "max_allocation", "under 4 GiB"),
        (XPU.format("4.00", " of which 14.00 GiB is free", "1.00"), "max_allocation", "under 4 GiB"),
        (XPU.format("5.50", "", "12.00"), "out_of_memory", "batch size"),
        (XPU.format("1.00", "", "3.00"), "out_of_memory", "batch size"),
        (BUFFER, "out_of_memory", "-ngl"),
    ],
)
def test_the_cause_and_the_setting(log, cause, named):
    answer = explain(log)
    assert answer.cause == cause
    assert named in " ".join(answer.advice)
    assert "empty_cache" not in " ".join(answer.advice)


@pytest.mark.parametrize(
    "log",
    [
        f"Error: llama runner process has terminated: exit status 2\n{BUFFER}",
        f'time=10:00 level=INFO source=server.go:403 msg="starting"\n{BUFFER}',
        "Error: model requires more system memory (40.1 GiB) than is available (12.0 GiB)",
    ],
)
def test_ollama_users_get_ollamas_settings(log):
    advice = " ".join(explain(log).advice)
    assert "num_ctx" in advice
    assert "-ngl" not in advice


def test_an_engines_own_words_lead_when_pytorchs_error_comes_first():
    warm_up = (
        "RuntimeError: CUDA out of memory occurred when warming up sampler with 256 dummy requests. "
        "Please try lowering `max_num_seqs` or `gpu_memory_utilization` when initializing the engine."
    )
    answer = explain(f"{FULL}\n\nThe above exception was the direct cause of the following exception:\n\n{warm_up}")
    assert (answer.cause, answer.certain) == ("out_of_memory", True)
    assert "--max-num-seqs" in answer.advice[0]


def test_a_setting_that_no_rule_knows_is_named_all_the_same():
    answer = explain("RuntimeError: CUDA out of memory. Please reduce --max-batch-prefill-tokens.")
    assert "--max-batch-prefill-tokens" in answer.advice[-1]


@pytest.mark.parametrize("variable", ["PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF"])
def test_the_allocator_variable_is_the_one_that_the_message_names(variable):
    hint = f" If reserved but unallocated memory is large try setting {variable}=expandable_segments:True."
    scattered = explain(torch_oom("4.00 GiB", "23.52 GiB", "1.00 GiB", "10.00 GiB", "12.00 GiB") + hint)
    assert (scattered.cause, variable in scattered.advice[0]) == ("fragmentation", True)
    assert variable not in " ".join(explain(FULL + hint).advice)
