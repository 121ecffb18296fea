"""SGLang's memory, against what it logged on real cards and against its rules."""

import pytest

import gpuprobe
from gpuprobe.units import GIB
from tests.serving.support import DEEPSEEK, GEMMA, GPT_OSS, LLAMA, LLAMA_TOKEN, NEMOTRON, codes, model_folder

SERVE = "python -m sglang.launch_server --model-path MODEL"


# Start-up logs in https://github.com/michael-amd/sglang-ci, under test/sanity_check_log.
@pytest.mark.parametrize(
    ("fields", "flags", "gpu", "release", "cache", "tokens"),
    [
        (DEEPSEEK, "--dp-size 8 --enable-dp-attention --mem-fraction-static 0.85", "MI300X", "0.5.3", 44.73, 683463),
        (GPT_OSS, "--mem-fraction-static 0.9 --attention-backend triton", "MI355X", "0.5.6", 254.0, 44390297),
    ],
)
def test_what_sglang_logged(ask, fields, flags, gpu, release, cache, tokens):
    verdict = ask(f"{SERVE} --tp 8 {flags}", fields, gpu=gpu, sglang=release)
    serving = verdict.estimate.serving
    assert (verdict.fits, len(verdict.devices)) == (True, 8)
    assert (serving.kv_cache_bytes / GIB, serving.kv_cache_tokens) == pytest.approx((cache, tokens), rel=0.012)


def test_the_share_is_of_what_is_free(ask):
    line = f"{SERVE} --mem-fraction-static 0.5"
    more, less = (ask.serving(line, free=free).kv_cache_bytes for free in ("70GiB", "50GiB"))
    assert more - less == pytest.approx(10 * GIB, abs=LLAMA_TOKEN)


@pytest.mark.parametrize(
    ("fields", "flags", "release", "share"),
    [
        (LLAMA, "", "0.4.10", "87.5%"),
        (LLAMA, "", "0.5.3", "83.6%"),
        (LLAMA, "", "0.5.10", "83.0%"),
        (LLAMA, "--chunked-prefill-size 2048", "0.5.3", "87.5%"),
        (GEMMA, "", "0.5.3", "83.6%"),
        (GEMMA, "--enable-multimodal", "0.5.3", "76.1%"),
    ],
)
def test_the_default_share(ask, fields, flags, release, share):
    assumptions = ask(f"{SERVE} {flags}", fields, gpu="80GiB", sglang=release).estimate.assumptions
    assert any(f"take {share} of what is free" in line for line in assumptions), assumptions


def test_a_short_pool_starts_with_a_warning_but_does_not_meet_a_job_file(ask):
    verdict = ask(SERVE, gpu="RTX 4090")
    assert verdict.fits
    assert verdict.estimate.serving.max_context == verdict.estimate.serving.kv_cache_tokens < 131072
    assert any("will refuse longer requests" in warning for warning in verdict.warnings)
    job = {"model": str(model_folder(ask.folder, LLAMA)), "framework": "sglang", "seq_len": 131072}
    assert codes(gpuprobe.preflight(job, gpu="RTX 4090")) == {"kv_cache"}


@pytest.mark.parametrize(
    ("flags", "gpu", "code"),
    [("", "T4", "memory"), ("--mem-frac 0.6", "RTX 4090", "kv_cache"), ("--mem-frac 0.99", "RTX 4090", "memory")],
)
def test_starts_that_fail(ask, flags, gpu, code):
    assert codes(ask(f"{SERVE} {flags}", gpu=gpu)) == {code}


def test_the_pool_can_be_capped(ask):
    assert ask.serving(f"{SERVE} --max-total-tokens 20000").kv_cache_bytes == 20000 * LLAMA_TOKEN


def test_recurrent_states_take_their_ratio_of_the_room(ask):
    parts = ask(SERVE, NEMOTRON, gpu="H200").estimate.breakdown
    assert parts["recurrent states"] / parts["KV cache"] == pytest.approx(0.9, abs=0.01)


def test_replicas_take_gpus_of_their_own(ask):
    assert len(ask("sglang serve --model MODEL --tp 2 --dp 3").devices) == 6


@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("--disable-cuda-graph", "--disable-decode-cuda-graph --cuda-graph-backend-prefill disabled"),
        ("--tp 4 --dp 2 --enable-dp-attention", "--tp 4 --attn-dp-size 2"),
    ],
)
def test_the_newer_spellings_of_its_flags(ask, older, newer):
    verdict = ask(f"{SERVE} {newer}")
    assert verdict.fits
    assert verdict.estimate.serving == ask.serving(f"{SERVE} {older}") != ask.serving(SERVE)


def test_experts_are_not_cut_inside_an_fp8_block(ask):
    fields = DEEPSEEK | {"moe_intermediate_size": 1536}
    verdict = ask(f"{SERVE} --tp 8", fields, gpu="H200")
    assert codes(verdict) == {"gpu_count"}
    assert "add --ep-size 8" in verdict.reasons[0].message
    assert ask(f"{SERVE} --tp 8 --ep 2", fields, gpu="H200").fits


def test_a_fused_all_reduce_takes_room_beside_the_share(ask):
    fused, plain = ask(f"{SERVE} --tp 2 --enable-flashinfer-allreduce-fusion"), ask(f"{SERVE} --tp 2")
    assert fused.fits
    assert fused.estimate.serving.kv_cache_bytes == plain.estimate.serving.kv_cache_bytes
    assert fused.margin_bytes < plain.margin_bytes - GIB


def test_the_routers_launcher_starts_replicas(ask):
    verdict = ask("python -m sglang_router.launch_server --model-path MODEL --dp-size 2 --router-policy random")
    assert (verdict.fits, len(verdict.devices), verdict.estimate.serving) == (True, 2, ask.serving(SERVE))
