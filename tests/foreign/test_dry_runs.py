"""The real tools under a dry run, with only the model's config at hand. Each is looked for on PATH."""

import json
import os
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

from gpuprobe import estimate, preflight
from gpuprobe.units import GIB
from tests.foreign.conftest import MODEL

pytestmark = [pytest.mark.stacks, pytest.mark.timeout(900)]

LENGTH, BATCH = 512, 4
# TRL's loss takes a tile of 32,768 words however few the model has.
REAL_MODEL = {"architectures": ["LlamaForCausalLM"], "torch_dtype": "bfloat16", "vocab_size": 32768}
TRAINER = {"model_name_or_path": "llama", "output_dir": "out", "per_device_train_batch_size": BATCH, "bf16": True}
TRL = TRAINER | {"dataset_name": "nobody/nothing", "max_length": LENGTH}
FACTORY = TRAINER | {"do_train": True, "finetuning_type": "full", "dataset": "nothing", "cutoff_len": LENGTH}
GRPO = TRAINER | {"dataset_name": "nobody/nothing", "reward_funcs": ["accuracy_reward"], "num_generations": 2}
GRPO |= {"max_completion_length": 64}
AXOLOTL = {
    "base_model": "llama",
    "datasets": [{"path": "nobody/nothing", "type": "alpaca"}],
    "micro_batch_size": BATCH,
    "gradient_accumulation_steps": 1,
    "sequence_len": LENGTH,
    "learning_rate": 0.001,
    "optimizer": "adamw_torch",
}

SYNC = """
import select, socket, torch
from trl.generation.vllm_client import VLLMClient

server = socket.create_server(("127.0.0.1", 0))
socket.setdefaulttimeout(5)
client = VLLMClient(base_url=f"http://127.0.0.1:{server.getsockname()[1]}")
client.init_communicator(device="cuda")
client.update_named_param("weight", torch.empty(2**28, device="cuda"))
client.reset_prefix_cache()
assert not select.select([server], [], [], 0)[0]
"""


@pytest.fixture
def sized(write, tmp_path, monkeypatch):
    """The estimate of a command whose program is installed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    write("llama/config.json", MODEL | REAL_MODEL)

    def sized(line, config):
        write("a.yaml", config)
        installed(line.split()[0])
        found = estimate({"command": line}, gpu="A100-80GB")
        assert (found.method, found.unmodelled) == ("command", ())
        return found

    return sized


def installed(program):
    return shutil.which(program) or pytest.skip(f"needs {program} on PATH")


def beside_vllm(program):
    """vLLM pins its own torch, so it has an environment of its own."""
    return installed(os.path.join(os.path.dirname(installed("vllm")), program))


def is_synthetic(found):
    return any("is synthetic" in assumption for assumption in found.assumptions)


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("trl sft --config a.yaml", TRL | {"packing": False}),
        ("llamafactory-cli train a.yaml", FACTORY),
        ("axolotl train a.yaml", AXOLOTL),
    ],
    ids=["trl", "llama-factory", "axolotl"],
)
def test_the_command_agrees_with_the_fast_path(sized, line, config):
    dry, fast = sized(line, config), estimate("a.yaml", gpu="A100-80GB")
    assert (fast.method, is_synthetic(dry)) == ("config", True)
    assert dry.tensor_peak_bytes == pytest.approx(fast.tensor_peak_bytes, rel=0.15)


def test_grpo_generates(sized):
    found = sized("trl grpo --config a.yaml", GRPO)
    assert {"generation", "backward"} <= set(found.phases)


def test_grpo_that_drops_cut_completions_needs_no_less(sized):
    config = GRPO | {"max_completion_length": 512}
    plain, masked = (sized(f"trl grpo --config a.yaml {flag}", config) for flag in ("", "--mask_truncated_completions"))
    assert masked.tensor_peak_bytes == pytest.approx(plain.tensor_peak_bytes, rel=0.01)


def test_grpo_on_two_gpus(sized):
    assert "NCCL buffers" in sized("trl grpo --config a.yaml --num_processes 2", GRPO).breakdown


@pytest.mark.parametrize(("mode", "share"), [("colocate", 20 * GIB), ("server", 0)])
def test_grpo_through_vllm(sized, mode, share):
    config = GRPO | {"use_vllm": True, "vllm_mode": mode, "vllm_gpu_memory_utilization": 0.25}
    found = sized(f"{beside_vllm('trl')} grpo --config a.yaml", config)
    assert found.breakdown.get("vLLM", 0) == pytest.approx(share, rel=0.02)
    assert "backward" in found.phases


def test_a_vllm_server_that_can_be_reached_is_not_contacted(sized, tmp_path):
    (tmp_path / "sync.py").write_text(SYNC)
    # The weight, and the buffer that it is packed into.
    assert sized(f"{beside_vllm('python')} sync.py", {}).tensor_peak_bytes == pytest.approx(2 * GIB, rel=0.01)


def test_a_config_beyond_the_fast_path_runs_with_the_jobs_own_keys(sized, write):
    python = os.path.join(os.path.dirname(installed("trl")), "python")
    command = sized(
        "trl dpo --config a.yaml --per_device_train_batch_size 2", TRL | {"beta": 0.1, "dataset_config": "x"}
    )
    config = estimate({"from": "a.yaml", "python": python, "batch_size": 2}, gpu="A100-80GB")
    assert (config.method, config.unmodelled) == ("command", ())
    assert config.tensor_peak_bytes == command.tensor_peak_bytes
    # The reference model is a second copy of the weights.
    assert command.tensor_peak_bytes > 4 * command.parameters


def test_data_that_is_at_hand_is_used(sized, write):
    vocabulary = {word: index for index, word in enumerate(["<end>", *map(str, range(300))])}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    write("llama/tokenizer.json", tokenizer.to_str())
    write("llama/tokenizer_config.json", {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "<end>"})
    write("data/train.jsonl", (json.dumps({"text": "1 2 3"}) + "\n") * 32)
    config = TRL | {"per_device_train_batch_size": 16, "max_length": 4096}
    real, made = (sized(f"trl sft --config a.yaml --dataset_name {name}", config) for name in ("data", "no/data"))
    assert (is_synthetic(real), is_synthetic(made)) == (False, True)
    assert real.tensor_peak_bytes < made.tensor_peak_bytes / 2


def test_a_file_for_the_users_own_script_is_not_sized_as_trls(sized, write):
    python = os.path.join(os.path.dirname(installed("trl")), "python")
    write("a.yaml", TRL | {"use_peft": True, "use_dora": True, "teacher_model_path": "llama", "greeting": "hello"})
    verdict = preflight({"from": "a.yaml", "python": python}, gpu="A100-80GB")
    assert verdict.verdict == "unknown"
    assert "own script has no `teacher_model_path`, so" in verdict.reasons[-1].message


def test_axolotl_generates_for_grpo(sized, write):
    write("rewards.py", "def exact(completions, answer, **columns):\n    return [0.0] * len(answer)\n")
    options = {"reward_funcs": ["rewards.exact"], "num_generations": 2, "max_completion_length": 64}
    found = sized("axolotl train a.yaml", AXOLOTL | {"rl": "grpo", "trl": options})
    assert {"generation", "backward"} <= set(found.phases)


def test_axolotl_packs_synthetic_samples_on_several_ranks(sized):
    found = sized("axolotl train a.yaml --num-processes 2", AXOLOTL | {"sample_packing": True})
    assert "optimizer" in found.phases


@pytest.mark.parametrize(
    ("line", "config"),
    [
        ("llamafactory-cli train a.yaml", FACTORY | {"template": "qwen2_vl", "image_max_pixels": 224 * 224}),
        (
            "axolotl train a.yaml",
            AXOLOTL | {"processor_type": "AutoProcessor", "skip_prepare_dataset": True, "image_size": 224},
        ),
    ],
    ids=["llama-factory", "axolotl"],
)
def test_a_vision_model_with_only_its_config_gets_an_image(sized, write, line, config):
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
    text = {key: MODEL[key] for key in MODEL.keys() - {"model_type", "vocab_size"}} | {"num_key_value_heads": 8} | rope
    vision = {"depth": 1, "hidden_size": 64, "num_heads": 2, "out_hidden_size": MODEL["hidden_size"]}
    write("llama/config.json", {"model_type": "qwen2_5_vl", "text_config": text, "vision_config": vision})
    found = sized(line, config | {"remove_unused_columns": False})
    assert "each sample has one image, of 224x224" in found.assumptions
