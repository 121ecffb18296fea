"""Commands as people write them, and as advice rewrites them."""

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import gpuprobe
from gpuprobe.errors import GpuprobeError, InputError
from gpuprobe.estimator.serving.claims import claims
from gpuprobe.estimator.serving.footprint import read_command, with_settings
from gpuprobe.estimator.serving.server.flags import with_flags
from gpuprobe.estimator.serving.sglang.syntax import SYNTAX as SGLANG
from gpuprobe.estimator.serving.vllm.syntax import SYNTAX as VLLM
from gpuprobe.job.spec import Job
from tests.serving.support import DEEPSEEK, GPT_OSS, LLAMA, QWEN, TINY, codes, footprint_on_h100, model_folder

PLAIN = "vllm serve MODEL --max-model-len 8192 --tensor-parallel-size 2 --gpu-memory-utilization 0.8"
FLAGS = "--max-model-len 8192 -tp 2 --gpu-memory-utilization 0.8"


@pytest.mark.parametrize(
    "line",
    [
        "vllm serve MODEL --max_model_len=8K -tp=2 --gpu_memory_utilization .8",
        "vllm serve MODEL --max-model-len 1 --max-model 8192 --tensor-parallel 2 --gpu-memory-util 0.8",
        f"vllm serve --trust-remote-code MODEL {FLAGS}",
        f"vllm serve --port 8000 MODEL {FLAGS}",
        f"vllm serve --model MODEL --served-model-name a b {FLAGS} --no-enable-prefix-caching --api-key x",
        f"env A=1 python3 -u -m vllm.entrypoints.openai.api_server --model=MODEL {FLAGS}",
        f"uv run vllm serve MODEL {FLAGS}",
        f"bash -c 'vllm serve MODEL {FLAGS} 2>&1 | tee log'",
        f"docker run --rm -itp 80:80 --gpus all --ipc=host -v MODEL:/m:ro vllm/vllm-openai:latest /m {FLAGS}",
        f"podman run --mount type=bind,src=MODEL,dst=/w/m -w /w docker.io/vllm/vllm-openai --model m {FLAGS}",
        f"docker run -v MODEL:/m --entrypoint vllm vllm/vllm-openai:v0.35.0 serve /m {FLAGS}",
        f"sudo -E docker --context a container run -v MODEL:/m mirror.example/vllm/vllm-openai /m {FLAGS}",
        f"docker run -v MODEL:/m nvcr.io/nvidia/vllm:25.09-py3 vllm serve /m {FLAGS}",
        f"docker run -v MODEL:/m -e M=/m --entrypoint bash vllm/vllm-openai -c 'pip list && vllm serve $M {FLAGS}'",
    ],
)
def test_every_spelling_gives_the_same_answer(ask, line):
    verdict = ask(line)
    assert verdict.fits
    assert verdict.estimate.serving == ask.serving(PLAIN)


@pytest.mark.parametrize(("encoding", "end"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_config_file_lies_under_the_command_line(ask, encoding, end):
    lines = [f"model: {ask.folder / 'model'}", "max_model_len: 100", "tensor-parallel-size: 2", "enforce-eager: false"]
    lines += ["gpu-memory-utilization: 0.8", "port: 8000", "compilation-config: {max_cudagraph_capture_size: 512}"]
    (ask.folder / "serve.yaml").write_bytes(end.join(lines).encode(encoding))
    assert ask.serving(f"vllm serve --max-model-len 8192 --config {ask.folder}/serve.yaml") == ask.serving(PLAIN)


def test_a_bad_value_in_a_config_file_is_named_with_its_line(ask):
    (ask.folder / "serve.yaml").write_text("port: 1\nmax-num-seqs: many\n")
    with pytest.raises(InputError, match=r"serve.yaml:2: --max-num-seqs: expected a whole number"):
        ask(f"vllm serve MODEL --config {ask.folder}/serve.yaml")


@pytest.mark.parametrize("flags", ["-tp 0", "--gpu-memory-utilization 90", "--max-model-len", "--dtype fp3", "-cc {"])
def test_a_bad_value_names_its_flag(ask, flags):
    with pytest.raises(InputError, match=r"^--\w[\w-]+: (expected|needs)"):
        ask(f"vllm serve MODEL {flags}")


def test_an_unknown_flag_is_listed_and_rules_out_a_fit(ask):
    verdict = ask("vllm serve MODEL --frobnicate 3 --port 1")
    assert (verdict.verdict, verdict.estimate.unmodelled) == ("unknown", ("--frobnicate",))
    assert ask("vllm serve MODEL --enable-eplb").verdict == "unknown"
    assert ask("vllm serve MODEL --enable-eplb", gpu="T4").verdict == "rejected"


def test_the_installed_release_is_used_and_never_run(ask):
    (ask.folder / "env/lib/python3.12/site-packages/vllm-0.11.2.dist-info").mkdir(parents=True)
    (ask.folder / "env/bin").mkdir()
    for name, first_line in (("python", "#!/bin/sh"), ("vllm", f"#!{ask.folder}/env/bin/python")):
        (ask.folder / "env/bin" / name).write_text(f"{first_line}\ntouch {ask.folder}/ran\n")
        (ask.folder / "env/bin" / name).chmod(0o755)
    assert "vLLM 0.11.2, as installed" in ask(f"{ask.folder}/env/bin/vllm serve MODEL").estimate.assumptions
    assert ask.serving(f"{ask.folder}/env/bin/vllm serve MODEL", vllm="0.35") == ask.serving("vllm serve MODEL")
    assert not (ask.folder / "ran").exists()


def test_a_container_has_its_own_variables_and_release(ask, monkeypatch):
    monkeypatch.setenv("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "1")
    line = "docker run {} -v MODEL:/m vllm/vllm-openai:v0.11.0-x86_64 --model /m --max-model-len 4096"
    assert codes(ask(line.format(""), TINY)) == {"kv_cache"}
    verdict = ask(line.format("-e VLLM_ALLOW_LONG_MAX_MODEL_LEN"), TINY)
    assert verdict.fits
    assert "vLLM 0.11.0, the image's tag" in verdict.estimate.assumptions
    assert ask("docker run -v MODEL:/m lmsysorg/sglang python3 -m sglang.launch_server --model-path /m").fits


@pytest.mark.parametrize("start", ["CUDA_VISIBLE_DEVICES=0 vllm serve", "docker run --gpus device=1 vllm/vllm-openai"])
def test_a_command_that_hides_the_gpus_it_needs(ask, start):
    assert "gpu_count" in codes(ask(f"{start} MODEL -tp 2"))


@pytest.mark.parametrize("line", ["vllm bench serve", "python serve.py vllm serve", "docker run ubuntu bash run.sh"])
def test_other_commands_are_not_claimed(line):
    assert not claims(Job(command=tuple(line.split())))


def test_a_key_that_the_command_overrides_is_pointed_out(ask):
    verdict = gpuprobe.preflight(ask.job(PLAIN) | {"seq_len": 100}, gpu="H100")
    assert any("`seq_len` is not used" in warning for warning in verdict.warnings)
    assert not any("is not used" in warning for warning in ask(PLAIN).warnings)


@pytest.mark.parametrize(
    ("before", "changes", "after"),
    [
        ("--max_model_len=8K --port 1", {"seq_len": 100}, "--max_model_len=100 --port 1"),
        ("--max-num-seqs 1 --max-num-seqs 2", {"batch_size": 8}, "--max-num-seqs 8"),
        ("-tp 1", {"gpus": 4}, "-tp 4"),
        ("-tp 4", {"gpus": 1}, "-tp 1"),
        ("", {"gpus": 6}, "--tensor-parallel-size 2 --pipeline-parallel-size 3"),
        ("-dp 2", {"gpus": 8}, "-dp 2 --tensor-parallel-size 4"),
        ("", {"gpus": 8, "nodes": 2}, "--tensor-parallel-size 8 --pipeline-parallel-size 2 --nnodes 2"),
    ],
)
def test_settings_change_the_command_in_place(tmp_path, before, changes, after):
    start = ("vllm", "serve", str(model_folder(tmp_path, LLAMA)))
    changed = with_settings(read_command(Job(command=(*start, *before.split()))), changes)
    assert changed.command == (*start, *after.split())
    assert changed == read_command(changed)
    assert {key: getattr(changed, key) for key in changes} == changes


@pytest.mark.parametrize(
    ("line", "fields", "keywords", "expected"),
    [
        ("vllm serve MODEL", LLAMA, {"gpu": "RTX 4090"}, ["--max-model-len", "--tensor-parallel-size"]),
        ("vllm serve MODEL --max-model-len 32000", QWEN, {"vllm": "0.11.0"}, ["--kv-cache-dtype", "--quantization"]),
        ("vllm serve MODEL --max-model-len 99", LLAMA, {"free": "40GiB", "vllm": "0.19"}, ["--gpu-memory-utilization"]),
        ("vllm serve MODEL --gpu-memory-utilization 0.95", GPT_OSS, {"vllm": "0.19"}, ["--max-num-seqs"]),
        ("python -m sglang.launch_server --model MODEL --tp 2", DEEPSEEK, {"gpu": "B200"}, ["--tp"]),
    ],
)
def test_every_suggested_command_fits(ask, line, fields, keywords, expected):
    verdict = ask(line, fields, **keywords)
    assert verdict.verdict == "rejected"
    assert {word for suggestion in verdict.suggestions for word in suggestion.command} >= set(expected)
    for suggestion in verdict.suggestions:
        assert ask(" ".join(suggestion.command), fields, **keywords).fits


def test_a_context_with_room_for_error_is_offered_beside_the_longest(ask):
    contexts = [each for each in ask("vllm serve MODEL", gpu="RTX 4090").suggestions if "seq_len" in each.set]
    longest, safe = contexts
    assert (longest.tight, safe.tight) == (True, False)
    assert 0.8 * longest.set["seq_len"] < safe.set["seq_len"] < longest.set["seq_len"]


def _words():
    names = st.sampled_from(sorted(f"--{name}" for syntax in (VLLM, SGLANG) for name in syntax.spellings))
    odd = [
        "0",
        "1",
        "2",
        "-1",
        "0.5",
        "4096",
        "2000000000",
        "1e99",
        "nan",
        "",
        "{}",
        "[]",
        '{"image":"x"}',
        "auto",
        "²",
    ]
    return st.lists(st.tuples(names, st.sampled_from(odd)), max_size=3)


@settings(max_examples=300, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(["vllm serve MODEL", "sglang serve --model-path MODEL"]), _words())
def test_any_flags_give_a_result_or_a_clear_error(ask, start, flags):
    try:
        footprint = footprint_on_h100(ask.job(start, TINY)["command"] + [f"{name}={value}" for name, value in flags])
    except GpuprobeError:
        return
    assert min(footprint.breakdown.values()) > 0


@pytest.mark.parametrize(
    ("start", "versions", "fits"),
    [
        ("vllm serve MODEL --max-model-len 4096", {"vllm": "0.11.0"}, False),
        ("vllm serve MODEL --max-model-len 4096", {"vllm": "0.16.0"}, True),
        ("python -m sglang.launch_server --model MODEL", {}, False),
    ],
)
def test_some_servers_hold_the_plain_weights_before_they_quantize(ask, start, versions, fits):
    verdict = ask(f"{start} --quantization fp8", QWEN, gpu="L40S", **versions)
    assert verdict.fits == fits
    assert fits or "before it quantizes them" in verdict.reasons[0].message


def test_fp8_is_not_offered_to_a_card_without_its_kernels(ask):
    suggestions = ask("vllm serve MODEL --dtype half", gpu="V100").suggestions
    assert suggestions
    assert not any("fp8" in each.command for each in suggestions)


@pytest.mark.parametrize("line", ["enforce-eager: no", "enforce_eager: Off", "lora-modules: []", "frobnicate: no"])
def test_a_config_file_turns_things_off_in_yamls_older_words(ask, line):
    (ask.folder / "serve.yaml").write_text(line)
    verdict = ask(f"{PLAIN} --config {ask.folder}/serve.yaml")
    assert verdict.fits
    assert verdict.estimate.serving == ask.serving(PLAIN)


def test_a_switch_may_have_its_value_and_a_harmless_flag_may_be_short(ask):
    verdict = ask(f"{PLAIN} --enforce-eager False --served-model a")
    assert verdict.fits
    assert verdict.estimate.serving == ask.serving(PLAIN)


def test_a_changed_flag_replaces_its_dotted_forms():
    words = ["--limit-mm-per-prompt.image", "4", "--limit-mm-per-prompt.video=1"]
    assert with_flags(words, VLLM, {"limit-mm-per-prompt": "{}"}) == ("--limit-mm-per-prompt={}",)
