"""Our figures against the real llama.cpp's, on Mesa's software GPU."""

import glob
import os
import shlex
import subprocess

import pytest

from gpuprobe.estimator.serving.llama_cpp.builds import TESTED_BUILD, Build, find_build
from gpuprobe.estimator.serving.llama_cpp.files import local_header
from gpuprobe.estimator.serving.llama_cpp.fitting import fit
from gpuprobe.estimator.serving.llama_cpp.flags import BY_SPELLING
from gpuprobe.estimator.serving.llama_cpp.options import Options
from gpuprobe.estimator.serving.llama_cpp.server import load_server
from gpuprobe.estimator.serving.llama_cpp.settings import read_settings
from gpuprobe.estimator.serving.llama_cpp.usage import usage
from gpuprobe.job.spec import Job
from gpuprobe.units import MIB
from tests.serving.llama_cpp.models import (
    ARCHITECTURES,
    LAYERS,
    MLP,
    WIDTH,
    describe,
    matrices,
    norms,
    write,
    write_model,
)
from tests.support import need_program

# What the software GPU always reports as free.
FREE = 2048 * MIB


def fit_params(words, gpus=1, environ=None):
    drivers = glob.glob("/usr/share/vulkan/icd.d/lvp_icd*.json")
    if not drivers:
        pytest.skip("needs the package mesa-vulkan-drivers")
    variables = {"VK_ICD_FILENAMES": drivers[0], "GGML_VK_VISIBLE_DEVICES": ",".join("0" * gpus)}
    command = [need_program("llama-fit-params", "llama.cpp"), "--offline", *words]
    variables |= {"GGML_NO_BACKTRACE": "1"} | (environ or {})
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def real_usage(words, gpus=1, environ=None):
    """(weights, cache, compute) in MiB for each device, with the host last."""
    lines = fit_params([*words, "-fitp", "on"], gpus, environ).splitlines()
    return [tuple(map(int, line.split()[1:])) for line in lines]


def our_server(words, gpus=1, environ=None):
    options = Options(words, environ or {})
    return load_server(options, read_settings(options, Build(), server=False, gpus=gpus), {}, str)


def check(words, gpus=1, environ=None):
    server = our_server(words, gpus, environ)
    ours, real = usage(server.model, server.settings), real_usage(words, gpus, environ)
    assert len(real) == gpus + 1
    for mine, (weights, cache, _) in zip(ours, real, strict=True):
        assert (mine.weights / MIB, mine.cache / MIB) == pytest.approx((weights, cache), abs=2)
    return ours, real


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_whole_models(model, architecture):
    ours, real = check(["-m", model(architecture), "-c", "16384", "-ngl", "99"])
    assert ours[0].compute / MIB == pytest.approx(real[0][2], rel=0.3)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("flags", ["-c 9000 -ngl 5 -np 3 -fa on -ctk q8_0 -ctv q4_0", "-c 2048 -ngl 9 -fa off -np 2"])
def test_partly_offloaded_models(model, architecture, flags):
    if architecture == "deepseek2":  # A latent cache has one type.
        flags = flags.replace("q4_0", "q8_0")
    check(["-m", model(architecture), *flags.split()])


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", "-c 0"),
        ("llama", "-c 4096 -ngl 0"),
        ("llama", "--ctx_size 4096 --n-gpu-layers 1"),
        ("llama", "-c 4096 -ngl all -nkvo"),
        ("llama", "-c 4096 -ngl 3 -ot ffn_up=Vulkan0,attn_q=CPU"),
        ("llama", "-c 4096 --override-kv llama.context_length=int:1024 -c 0"),
        ("gemma3", "-c 16384 -ub 2048"),
        ("gemma3", "-c 16384 -ub 2048 -b 256"),
        ("gemma3", "-c 4096 -ngl 0"),
        ("gemma3", "-c 4096 -ot token_embd=CPU"),
        ("qwen3moe", "-c 4096 --cpu-moe"),
        ("deepseek2", "-c 4096 --n-cpu-moe 11"),
        ("qwen3moe", r"-c 4096 -ot blk\.[0-3]\.ffn=Vulkan0 -cmoe"),
        ("mamba2", "-c 4096 -np 8 -nkvo"),
    ],
)
def test_flags(model, architecture, flags):
    check(["-m", model(architecture), *flags.split()])


def test_variables_apply_and_flags_win(model):
    environ = {"LLAMA_ARG_CTX_SIZE": "8192", "LLAMA_ARG_N_GPU_LAYERS": "2", "LLAMA_ARG_N_CPU_MOE": "10"}
    check(["-m", model("qwen3moe"), "-ngl", "7"], environ=environ)


@pytest.mark.parametrize("flags", ["-ngl 99", "-ngl 99 -ts 3,1", "-ngl 7 -ts 1/2", "-ts 0,1", "-ot ffn_up=Vulkan1"])
def test_two_gpus(model, flags):
    check(["-m", model("gemma3"), "-c", "8192", *flags.split()], gpus=2)


@pytest.mark.parametrize("architecture", ["qwen35", "glm4"])
def test_layers_that_predict_several_tokens(tmp_path, architecture):
    base = {"qwen35": "qwen35", "glm4": "llama"}[architecture]
    metadata, tensors = describe(base, nextn_predict_layers=1)
    extra = matrices(**{"nextn.eh_proj": (2 * WIDTH, WIDTH)}) | norms("nextn.enorm", "nextn.hnorm")
    tensors |= {f"blk.11.{name}": each for name, each in extra.items()}
    if architecture == "glm4":  # It has more norms than llama, and one matrix for the gate and the up projection.
        metadata = {key.replace("llama.", "glm4."): value for key, value in metadata.items()}
        for layer in range(LAYERS):
            del tensors[f"blk.{layer}.ffn_gate.weight"]
            own = matrices(ffn_up=(WIDTH, 2 * MLP)) | norms("post_attention_norm", "post_ffw_norm")
            tensors |= {f"blk.{layer}.{name}": each for name, each in own.items()}
    check(["-m", str(write(tmp_path / "m.gguf", metadata, tensors, architecture)), "-c", "4096"])


def test_split_files(tmp_path):
    path = write_model(tmp_path / "whole.gguf", block_count=2)
    split = [need_program("llama-gguf-split", "llama.cpp"), "--split-max-tensors", "8", path, tmp_path / "m"]
    subprocess.run(split, check=True, capture_output=True)
    first = str(tmp_path / "m-00001-of-00003.gguf")
    assert local_header(first).tensors == local_header(str(path)).tensors
    check(["-m", first, "-c", "4096"])


@pytest.mark.parametrize(
    ("architecture", "gpus", "flags"),
    [
        ("llama", 1, "-fitt 100"),
        ("llama", 1, "-fitt 1200"),
        ("llama", 1, "-fitt 1700"),
        ("llama", 1, "-fitt 1500 -c 16384"),
        ("qwen3moe", 1, "-fitt 1500"),
        ("qwen3moe", 1, "-fitt 1850"),
        ("llama", 2, "-fitt 1800"),
        ("qwen3moe", 2, "-fitt 1700"),
    ],
)
def test_the_engines_own_fitting(model, architecture, gpus, flags):
    words = ["-m", model(architecture), *flags.split()]
    chosen = shlex.split(fit_params(words, gpus))
    server, theirs = our_server(words, gpus), our_server(["-m", model(architecture), *chosen], gpus)
    ours = fit(server.model, server.settings, FREE, lambda _: [0] * gpus)
    # Its compute buffers differ a little from ours, which may move its choice by a layer or a few hundred tokens.
    assert ours.context == pytest.approx(theirs.settings.context or server.model.trained_context, rel=0.08)
    assert (ours.gpu_layers or 13) == pytest.approx(theirs.settings.gpu_layers or 13, abs=1)
    for mine, real in zip(usage(server.model, ours), usage(server.model, theirs.settings), strict=True):
        assert mine.weights == pytest.approx(real.weights, abs=60 * MIB * gpus)


def test_every_flag_of_the_server_is_known():
    program = need_program("llama-server", "llama.cpp")
    lines = subprocess.run([program, "--help"], capture_output=True, text=True, check=True).stdout.splitlines()
    flags = []
    for line in lines:
        for word in line.replace(",", " ").split() if line.startswith("-") and "-----" not in line else ():
            if not word.startswith("-"):
                break
            flags.append(word)
    assert len(flags) > 300
    assert [flag for flag in flags if flag not in BY_SPELLING] == []
    assert find_build(Job(), program, None) == Build(TESTED_BUILD)
