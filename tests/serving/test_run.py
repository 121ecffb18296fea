"""The real command in front of a server, on the NVML rig."""

import json
import shlex

import pytest

from gpuprobe.units import GIB
from tests.serving.support import LLAMA, model_folder
from tests.support import GPUPROBE, gpuprobe


@pytest.fixture
def serve(tmp_path):
    """A `vllm serve` that prints the devices as they stand while it runs."""
    program = tmp_path / "vllm"
    program.write_text(
        f'#!/usr/bin/awk -f\nBEGIN {{ exit system({json.dumps(shlex.join(GPUPROBE))} " devices --json") }}\n'
    )
    program.chmod(0o755)
    return [program, "serve", model_folder(tmp_path, LLAMA), "--max-model-len", "8192"]


def test_run_leases_the_share_on_each_gpu(nvml, serve):
    done = gpuprobe("run", "--", *serve, "--gpu-memory-utilization", "0.5", "-tp", "2")
    assert done.returncode == 0, done.stderr
    leased = [device["leased_bytes"] / GIB for device in json.loads(done.stdout)["devices"]]
    assert leased == pytest.approx([41, 41], abs=0.5)


def test_the_share_is_of_cudas_total(nvml, serve):
    def cache():
        verdict = json.loads(gpuprobe("preflight", "--json", "--", *serve, "--gpu-memory-utilization", "0.5").stdout)
        return verdict["estimate"]["serving"]["kv_cache_bytes"]

    for index in range(2):
        nvml.set(index, reserved=0)
    whole = cache()
    for index in range(2):
        nvml.set(index, reserved=GIB, free=79 * GIB)
    assert whole - cache() == GIB // 2


@pytest.mark.parametrize(("gpus", "leased"), [('"device=1"', [0, 41]), ("all", [41, 0])])
def test_a_container_is_leased_the_gpu_that_it_takes(nvml, serve, gpus, leased):
    program, _, *arguments = serve
    docker = program.rename(program.with_name("docker"))
    # Left to choose, `run` would take the other card, which is emptier.
    nvml.set(leased.index(41), free=60 * GIB)
    words = [docker, "run", "--gpus", gpus, "vllm/vllm-openai", *arguments, "--gpu-memory-utilization", "0.5"]
    done = gpuprobe("run", "--", *words)
    assert done.returncode == 0, done.stderr
    found = [device["leased_bytes"] / GIB for device in json.loads(done.stdout)["devices"]]
    assert found == pytest.approx(leased, abs=1)
