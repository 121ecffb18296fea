"""Commands that pick their own GPUs, and containers as advice rewrites them."""

import shlex

import pytest

from gpuprobe.estimator.serving.footprint import read_command, with_settings
from gpuprobe.estimator.serving.gpu_choice import chosen_gpus
from gpuprobe.job.command import parse_command
from gpuprobe.job.spec import Job


@pytest.mark.parametrize(
    ("line", "gpus"),
    [
        ("""docker run --gpus '"device=1,3"' vllm/vllm-openai m""", "1,3"),
        ("docker run --gpus device=GPU-ab,capabilities=compute pytorch/pytorch python train.py", "GPU-ab"),
        ("docker run --gpus=2 vllm/vllm-openai m", "0,1"),
        ("podman run --device nvidia.com/gpu=2 vllm/vllm-openai m", "2"),
        ("docker run --runtime nvidia -e NVIDIA_VISIBLE_DEVICES=4,5 -e CUDA_VISIBLE_DEVICES=1 vllm/vllm-openai m", "5"),
        ("docker run --gpus all rocm/vllm sh -c 'CUDA_VISIBLE_DEVICES=3 vllm serve m'", "3"),
        ("docker run --gpus all vllm/vllm-openai m", None),
        ("vllm serve m --device-ids 1,0", "7,6"),
        ("python -m sglang.launch_server --model m --base-gpu-id 1", "7"),
        ("llama-server -m m.gguf -dev CUDA1", "7"),
        ("llama serve -m m.gguf -sm none -mg 1", "7"),
    ],
)
def test_the_gpus_that_a_command_picks(monkeypatch, line, gpus):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "6,7")
    assert chosen_gpus(parse_command(shlex.split(line))).get("CUDA_VISIBLE_DEVICES") == gpus


@pytest.mark.parametrize(
    "line", ["vllm serve m", "llama-server -ts 1,1", "docker run --gpus all -e CUDA_VISIBLE_DEVICES vllm/vllm-openai"]
)
def test_other_commands_take_the_gpus_that_they_are_shown(line):
    assert chosen_gpus(parse_command(shlex.split(line))) is None


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("--gpus device=1 vllm/vllm-openai /m -tp 1", """--gpus '"device=1,0"' vllm/vllm-openai /m -tp 2"""),
        (
            "--gpus=1 -e CUDA_VISIBLE_DEVICES=0 rocm/vllm sh -c 'pip install vllm && exec vllm serve /m -tp 1'",
            "--gpus=2 -e CUDA_VISIBLE_DEVICES=0,1 rocm/vllm sh -c 'pip install vllm && exec vllm serve /m -tp 2'",
        ),
    ],
)
def test_a_container_is_given_the_gpus_that_advice_adds(ask, before, after):
    def words(rest):
        return tuple(ask.job(f"docker run -v MODEL:/m {rest}")["command"])

    assert with_settings(read_command(Job(command=words(before))), {"gpus": 2}).command == words(after)


def test_a_container_without_gpus_is_pointed_out(ask):
    assert "add --gpus all" in "".join(ask("docker run -v MODEL:/m vllm/vllm-openai /m").warnings)
    assert not ask("docker run --gpus all -v MODEL:/m vllm/vllm-openai /m").warnings
