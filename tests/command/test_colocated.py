"""A training script with vLLM in its own process. A dry run never runs vLLM, so an empty package will do."""

import json

import pytest

from gpuprobe import api
from gpuprobe.admit.catalogue import what_if
from gpuprobe.errors import CannotTellError
from gpuprobe.units import GIB

# 1.2 billion parameters, and 1 GiB of cache for every 32,768 tokens.
MODEL = {
    "architectures": ["LlamaForCausalLM"], "model_type": "llama", "torch_dtype": "bfloat16", "vocab_size": 128256,
    "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "num_attention_heads": 32,
    "num_key_value_heads": 8, "max_position_embeddings": 131072, "tie_word_embeddings": True,
}  # fmt: skip
# Training holds 2 GiB throughout, and 6 GiB more during a step.
SCRIPT = """
import torch
from vllm.entrypoints.llm import LLM

held = torch.empty(2 * 2**30, dtype=torch.uint8, device="cuda")
llm = LLM(**{options!r})
for _ in range(2):
    llm.sleep(level=2)
    torch.empty(6 * 2**30, dtype=torch.uint8, device="cuda")
    llm.wake_up()
"""
IN_PROCESS = {"model": "llama", "distributed_executor_backend": "external_launcher", "max_num_seqs": 8}
JOB = {"command": "python train.py"}


@pytest.fixture
def script(folder):
    (folder / "llama").mkdir()
    (folder / "llama/config.json").write_text(json.dumps(MODEL))
    (folder / "vllm/entrypoints").mkdir(parents=True)
    (folder / "vllm/__init__.py").write_text('__version__ = "0.25.1"')
    (folder / "vllm/entrypoints/llm.py").touch()

    def write(**options):
        options = IN_PROCESS | {"gpu_memory_utilization": 0.3, "trust_remote_code": False} | options
        (folder / "train.py").write_text(SCRIPT.format(options=options))

    return write


def share_of(card, share=0.3):
    return share * what_if(card).devices[0].runtime_total_bytes


def test_the_engine_takes_its_share_of_each_card(script):
    script()
    found = api.estimate(JOB, gpu="H100")
    assert found.unmodelled == ()
    assert found.tensor_peak_bytes == 8 * GIB
    assert found.breakdown["vLLM"] == pytest.approx(share_of("H100"), rel=0.001)
    # Each card is judged by its own share. With the H100's, the job would not fit the first; the L4's holds no request.
    assert found.required_bytes > share_of("RTX 5090", 1)
    assert "RTX 5090" in found.cards
    assert "L4" not in found.cards


def test_a_sleeping_engine_shares_memory_with_the_step(script):
    script(enable_sleep_mode=True)
    assert api.estimate(JOB, gpu="H100").breakdown["vLLM"] == pytest.approx(share_of("H100") - 6 * GIB, rel=0.001)


def test_a_share_too_small_for_one_request_is_rejected(script):
    script(gpu_memory_utilization=0.08)
    verdict = api.preflight(JOB, gpu="H100")
    assert (verdict.verdict, [reason.code for reason in verdict.reasons]) == ("rejected", ["kv_cache"])
    script(gpu_memory_utilization=0.08, max_model_len=4096)
    assert api.preflight(JOB, gpu="H100").verdict == "fits"


def test_a_share_that_leaves_too_little_for_the_step_is_rejected(script):
    script(gpu_memory_utilization=0.92)
    verdict = api.preflight(JOB, gpu="H100")
    assert (verdict.verdict, [reason.code for reason in verdict.reasons]) == ("rejected", ["memory"])


@pytest.mark.parametrize(
    ("options", "named"), [({"model": "nobody/nothing"}, "nobody"), ({"new_trick": 1}, "new-trick")]
)
def test_an_engine_that_cannot_be_sized_never_fits(script, options, named):
    script(**options)
    verdict = api.preflight(JOB, gpu="H100")
    assert verdict.verdict == "unknown"
    assert named in verdict.reasons[0].message


def test_an_engine_with_processes_of_its_own_is_named(script, folder):
    (folder / "train.py").write_text("from vllm.entrypoints.llm import LLM; LLM('llama')")
    with pytest.raises(CannotTellError, match="vllm serve MODEL"):
        api.estimate(JOB, gpu="H100")
