"""vLLM's memory, against what it logged on real cards and against the rules of its releases."""

import pytest

import gpuprobe
from gpuprobe.errors import InputError
from gpuprobe.units import GIB, MIB
from tests.serving.support import (
    DEEPSEEK,
    GEMMA,
    GPT_OSS,
    LLAMA,
    LLAMA_TOKEN,
    MIXTRAL,
    NEMOTRON,
    QWEN,
    TINY,
    codes,
    model_folder,
)

SERVE = "vllm serve MODEL --max-model-len 8192"
SWEEP = f"{SERVE} --gpu-memory-utilization 0.95"


# Start-up logs on H100s. Nemotron's is from the vLLM cookbook in https://github.com/NVIDIA-NeMo/Nemotron, the rest from
# https://github.com/llm-d-incubation/llm-d-planner/tree/d3121e059da88662db39a926a3ead964be97359b/accuracy/results
@pytest.mark.parametrize(
    ("fields", "line", "release", "weights", "cache", "tokens"),
    [
        (LLAMA, f"{SWEEP} --kv-cache-dtype fp8", "0.19.0", 14.99, 58.11, 952032),
        (LLAMA, f"{SWEEP} -q fp8", "0.19.0", 8.49, 64.61, 529248),
        (LLAMA, f"{SWEEP} --dtype float32", "0.19.0", 29.98, 42.8, 175296),
        (LLAMA, f"{SWEEP} -tp 4", "0.19.0", 3.77, 67.44, 2209792),
        (MIXTRAL, f"{SWEEP} -tp 2", "0.19.0", 43.51, 28.44, 465936),
        (GEMMA, SWEEP, "0.19.0", 51.45, 19.53, 36560),
        (GPT_OSS, f"{SERVE} -tp 2", "0.19.0", 7.01, 59.32, 2591776),
        (NEMOTRON, "vllm serve MODEL --max-num-batched-tokens 16384", "0.12.0", 58.91, 7.37, 257280),
    ],
)
def test_what_vllm_logged(ask, fields, line, release, weights, cache, tokens):
    verdict = ask(line, fields, vllm=release)
    serving = verdict.estimate.serving
    assert verdict.fits
    found = (serving.weights_bytes / GIB, serving.kv_cache_bytes / GIB, serving.kv_cache_tokens)
    assert found == pytest.approx((weights, cache, tokens), rel=0.012)


def test_the_sampler_runs_out_of_memory_after_the_cache_is_made(ask):
    verdict = ask(SWEEP, GPT_OSS, vllm="0.19.0")
    assert codes(verdict) == {"memory"}
    assert "warms up its sampler on 1,024 requests" in verdict.reasons[0].message
    assert ask(SERVE, GPT_OSS, vllm="0.19.0").fits


def test_sorting_the_logits_took_far_more_before_0_17(ask):
    before, after = (ask(SERVE, vllm=release).estimate.breakdown["activations"] for release in ("0.16.0", "0.17.0"))
    assert (before / GIB, after / GIB) == pytest.approx((4.76, 1.89), abs=0.07)


@pytest.mark.parametrize(("release", "share", "inside"), [("0.19.0", 0.9, ()), ("0.22.0", 0.92, ("CUDA graphs",))])
def test_the_default_share_and_what_comes_out_of_it(ask, release, share, inside):
    verdict = ask(SERVE, gpu="80GiB", vllm=release)
    parts = ("weights", "KV cache", "activations", "libraries", *inside)
    assert sum(verdict.estimate.breakdown[part] for part in parts) == pytest.approx(share * 80 * GIB, abs=2)


def test_the_share_must_be_free_at_start_until_it_becomes_a_cap(ask):
    assert codes(ask(SERVE, free="60GiB", vllm="0.33.0")) == {"preallocation"}
    current = ask(SERVE, free="60GiB")
    assert current.fits
    assert 57 * GIB < current.estimate.required_bytes <= 59 * GIB
    assert codes(ask(f"{SERVE} --no-enable-extensible-kv-cache", free="60GiB")) == {"preallocation"}


def test_before_the_check_others_memory_came_out_of_the_cache(ask):
    idle, busy = (ask.serving(SERVE, gpu="80GiB", free=free, vllm="0.8.5") for free in ("80GiB", "60GiB"))
    assert idle.kv_cache_bytes - busy.kv_cache_bytes == 20 * GIB


@pytest.mark.parametrize(
    ("gpu", "step"), [("A100-80GB", "256 requests and 2,048"), ("H100", "1,024 requests and 8,192"), ("B200", "16,384")]
)
def test_batch_defaults_depend_on_the_card(ask, gpu, step):
    assert any(f"{step} tokens in a step" in line for line in ask(SERVE, gpu=gpu).estimate.assumptions)


def test_the_longest_context_is_the_last_that_starts(ask):
    refused = ask("vllm serve MODEL", gpu="RTX 4090")
    longest = refused.estimate.serving.max_context
    assert codes(refused) == {"kv_cache"}
    assert ask(f"vllm serve MODEL --max-model-len {longest}", gpu="RTX 4090").fits
    assert not ask(f"vllm serve MODEL --max-model-len {longest + 1}", gpu="RTX 4090").fits
    assert ask.serving("vllm serve MODEL --max-model-len auto", gpu="RTX 4090").max_concurrency == 1


def test_a_context_beyond_the_models_needs_the_variable(ask):
    assert "the model's is 2,048" in ask(SERVE, TINY).reasons[0].message
    assert ask(f"VLLM_ALLOW_LONG_MAX_MODEL_LEN=1 {SERVE}", TINY).fits


def test_a_cache_of_a_given_size(ask):
    serving = ask.serving(f"{SERVE} --kv-cache-memory-bytes 4G")
    assert (serving.kv_cache_bytes, serving.kv_cache_tokens, serving.max_concurrency) == (4 * GIB, 32768, 4)
    assert ask.serving(f"{SERVE} --num-gpu-blocks-override 1000").kv_cache_bytes == 16000 * LLAMA_TOKEN


def test_windowed_layers_keep_only_their_window(ask):
    line = "vllm serve MODEL --kv-cache-memory-bytes 6G --max-num-batched-tokens 128"
    assert ask.serving(line, GPT_OSS).max_concurrency == pytest.approx(2, abs=0.02)
    assert ask.serving(f"{line} --disable-hybrid-kv-cache-manager", GPT_OSS).max_concurrency == 1


def test_a_latent_cache_is_repeated_on_every_gpu(ask):
    line = "vllm serve MODEL -tp 8 --max-model-len 1024 --kv-cache-memory-bytes 8G"
    assert ask.serving(line, DEEPSEEK, gpu="H200").kv_cache_tokens == 8 * GIB // (61 * 576 * 2)
    assert ask.serving(f"{line} -dcp 8", DEEPSEEK, gpu="H200").kv_cache_tokens == 64 * GIB // (61 * 576 * 2)


def test_too_few_key_heads_are_repeated(ask):
    line = f"{SERVE} --kv-cache-memory-bytes 1G -tp"
    tokens = [ask.serving(f"{line} {gpus}").kv_cache_tokens for gpus in (4, 8, 16)]
    assert tokens == [32768, 65536, 65536]


def test_replicas_share_their_experts(ask):
    one, two = (ask(f"{SERVE} -ep -dp {count}", MIXTRAL, gpu="H200") for count in (1, 2))
    assert len(two.devices) == 2
    assert one.estimate.serving.weights_bytes - two.estimate.serving.weights_bytes == 32 * 4 * 3 * 4096 * 14336 * 2


def test_the_fullest_pipeline_stage_is_reported(ask):
    even = ask.serving(f"{SERVE} -pp 2")
    uneven = ask.serving(f"VLLM_PP_LAYER_PARTITION=24,8 {SERVE} -pp 2")
    assert even.weights_bytes / GIB == pytest.approx(7.51, abs=0.01)
    assert uneven.weights_bytes - even.weights_bytes == pytest.approx(8 * 218112000 * 2, rel=1e-4)


@pytest.mark.parametrize(("fields", "flags"), [(LLAMA, "-tp 3"), (TINY, "-pp 3"), (DEEPSEEK, "-tp 32")])
def test_a_split_that_vllm_refuses(ask, fields, flags):
    assert codes(ask(f"vllm serve MODEL {flags}", fields, vllm="0.19.0")) == {"gpu_count"}


@pytest.mark.parametrize("flags", ["--enforce-eager", "-O0", "-cc.cudagraph_mode=NONE", "-cc '{\"cudagraph_mode\":0}'"])
def test_no_graphs(ask, flags):
    assert "CUDA graphs" not in ask(f"{SERVE} {flags}").estimate.breakdown


@pytest.mark.parametrize(
    "flags", ["--language-model-only", "--limit-mm-per-prompt.image 0", "--limit-mm-per-prompt image=0"]
)
def test_a_tower_that_is_not_used_is_not_loaded(ask, flags):
    saved = ask.serving(SERVE, GEMMA).weights_bytes - ask.serving(f"{SERVE} {flags}", GEMMA).weights_bytes
    assert saved == pytest.approx(423e6 * 2, rel=0.01)


def test_offloaded_weights_move_to_the_host(ask):
    estimate = ask(f"{SERVE} --cpu-offload-gb 10").estimate
    assert estimate.host_bytes == ask.serving(SERVE).weights_bytes - estimate.serving.weights_bytes == 10 * GIB


def test_adapter_slots(ask):
    added = ask.serving(f"{SERVE} --enable-lora --max-loras 4").weights_bytes - ask.serving(SERVE).weights_bytes
    assert added == 4 * 80 * MIB


def test_a_draft_model_adds_its_weights_and_its_cache(ask):
    draft = model_folder(ask.folder, TINY, "draft")
    line = f"{SERVE} --kv-cache-memory-bytes 4G"
    plain, guessing = (ask.serving(line + flags) for flags in ("", f" -sc.model {draft} -sc.num_speculative_tokens 3"))
    assert guessing.weights_bytes - plain.weights_bytes == 2 * 1_705_216
    assert guessing.kv_cache_tokens == 4 * GIB // (LLAMA_TOKEN + 1024)


def test_an_embedding_model_takes_no_cache(ask):
    verdict = ask("vllm serve MODEL", TINY | {"model_type": "bert"})
    assert verdict.fits
    assert verdict.estimate.required_bytes < 2 * GIB


def test_types_that_vllm_refuses(ask):
    with pytest.raises(InputError, match="refuses gemma3 in float16"):
        ask(f"{SERVE} --dtype half", GEMMA)
    assert ask("vllm serve MODEL --dtype bfloat16", TINY, gpu="T4").verdict == "unknown"


def test_a_job_file_holds_its_whole_batch(tmp_path):
    job = {"model": str(model_folder(tmp_path, QWEN)), "framework": "vllm", "seq_len": 4000, "new_tokens": 96}
    job["memory_fraction"] = 0.9
    fitting = gpuprobe.preflight(job | {"batch_size": 8}, gpu="H100")
    assert fitting.fits
    assert 8 < fitting.estimate.serving.max_concurrency < 10
    refused = gpuprobe.preflight(job | {"batch_size": 16}, gpu="H100")
    assert codes(refused) == {"kv_cache"}
    assert gpuprobe.preflight(job | {"batch_size": 16, "quantization": "awq-int4"}, gpu="H100").fits
    assert len(refused.suggestions) > 2
    for suggestion in refused.suggestions:
        assert gpuprobe.preflight(job | {"batch_size": 16} | suggestion.set, gpu="H100").fits


def test_with_no_card_in_view_the_cache_is_the_least_that_starts(ask):
    estimate = gpuprobe.estimate(ask.job(SERVE))
    assert (estimate.breakdown["KV cache"], estimate.serving.kv_cache_bytes) == (GIB, None)
    assert "RTX 4090" in estimate.cards
    assert "T4" not in estimate.cards


def test_each_request_of_a_batch_needs_a_block_of_recurrent_state(ask):
    line = f"{SERVE} --gpu-memory-utilization 0.9"
    verdict = ask(line, NEMOTRON, vllm="0.19")
    assert "a block of recurrent state for each of 1,024 requests" in verdict.reasons[0].message
    blocks = int(verdict.reasons[0].message.rpartition(" ")[2])
    assert any(
        each.set == {"batch_size": blocks} or each.set.get("batch_size", 0) > blocks for each in verdict.suggestions
    )
    assert ask(f"{line} --max-num-seqs {blocks}", NEMOTRON, vllm="0.19").fits
    assert ask(f"{line} --enforce-eager", NEMOTRON, vllm="0.19").fits
    assert ask(line, NEMOTRON, vllm="0.13").fits


def test_recurrent_states_are_cached_by_default_in_later_releases(ask):
    line = f"{SERVE} --max-num-seqs 64"
    usual, cached, plain = (
        ask.serving(line + flag, NEMOTRON) for flag in ("", " --enable-prefix-caching", " --no-enable-prefix-caching")
    )
    assert usual.max_concurrency == cached.max_concurrency < plain.max_concurrency


def test_a_step_too_small_for_the_context_or_the_batch_is_refused(ask):
    line = f"{SERVE} --max-num-batched-tokens 512"
    assert ask(line).fits
    assert "without chunked prefill" in ask(f"{line} --no-enable-chunked-prefill").reasons[0].message
    with pytest.raises(InputError, match="fewer than the 600 of --max-num-seqs"):
        ask(f"{line} --max-num-seqs 600")


def test_the_allowance_for_gaps_is_stated_and_counts_as_error(ask):
    estimate = ask(SERVE, GPT_OSS, vllm="0.19").estimate
    assert estimate.likely_error_bytes > estimate.breakdown["gaps between weights"] > 0
    assert any("are an allowance" in note for note in estimate.assumptions)


def test_the_margin_of_an_extensible_cache_leaves_out_the_experts_buffers(ask):
    verdict = ask(f"{SERVE} -dp 8 --enable-expert-parallel", DEEPSEEK, gpu="H200")
    assert GIB <= verdict.margin_bytes < verdict.estimate.breakdown["activations"] / 2
