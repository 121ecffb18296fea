"""Every suggestion fits when it is applied, and the largest batch is the largest."""

import pytest
import yaml
from hypothesis import assume, given
from hypothesis import strategies as st

import gpuprobe
from tests.admit.hosts import card, codes, judge
from tests.support import ROOT

EXAMPLES = ROOT / "examples"
LLAMA = str(EXAMPLES / yaml.safe_load((EXAMPLES / "llama-lora.yaml").read_text())["model"])
SMALL = {"model": LLAMA, "model_args": {"num_hidden_layers": 2}, "seq_len": 1024, "precision": "bf16"}
FULL = {"model": LLAMA, "batch_size": 4, "seq_len": 2048, "precision": "bf16"}

JOBS = st.fixed_dictionaries(
    {"batch_size": st.integers(2, 3000), "seq_len": st.sampled_from([128, 777, 4096])},
    optional={
        "gradient_accumulation": st.integers(1, 4),
        "gradient_checkpointing": st.booleans(),
        "attention": st.sampled_from(["eager", "sdpa"]),
        "optimizer": st.sampled_from(["sgd", "adamw"]),
        "lora": st.just({"rank": 8}),
        "gpus": st.sampled_from([1, 4]),
        "headroom": st.just("5%"),
    },
)


@given(JOBS, st.sampled_from(["T4", "A100-40GB", "MI250"]), st.booleans())
def test_suggestions_fit_and_the_next_batch_does_not(settings, gpu, strict):
    job = SMALL | settings
    verdict = gpuprobe.preflight(job, gpu=gpu, strict=strict)
    assume(not verdict.fits)
    assert verdict.suggestions
    for suggestion in verdict.suggestions:
        changed = job | suggestion.set
        applied = gpuprobe.preflight(changed, gpu=gpu, strict=strict)
        assert applied.fits
        assert (applied.estimate.required_bytes, applied.tight) == (suggestion.required_bytes, suggestion.tight)
        if "the largest that fits" in suggestion.summary:
            assert not gpuprobe.preflight(changed | {"batch_size": changed["batch_size"] + 1}, gpu=gpu, strict=strict)


def test_a_smaller_batch_comes_first_and_keeps_the_samples_of_a_step():
    first = (
        gpuprobe.preflight(SMALL | {"batch_size": 64, "gradient_accumulation": 2}, gpu="A100-40GB").suggestions[0].set
    )
    assert first.keys() == {"batch_size", "gradient_accumulation"}
    assert 128 <= first["batch_size"] * first["gradient_accumulation"] < 128 + first["batch_size"]


def test_when_the_weights_are_the_trouble_no_batch_is_offered_alone():
    verdict = gpuprobe.preflight(FULL, gpu="RTX 4090")
    assert "no batch size will help" in verdict.reasons[0].message
    assert verdict.suggestions
    levers = [{"lora", "offload", "gpus"} & each.set.keys() for each in verdict.suggestions]
    assert levers == [{"offload"}, {"lora"}, {"gpus"}]


def test_idle_cards_on_the_host_are_offered():
    verdict = judge(FULL | {"batch_size": 1}, *(card(index, 79) for index in range(8)))
    more = verdict.suggestions[-1]
    assert more.set.keys() == {"gpus", "sharding"}
    assert "cannot offer" not in more.summary
    job = FULL | {"batch_size": 1, "sharding": "fsdp"}
    assert judge(job | more.set, *(card(index, 79) for index in range(8))).fits
    assert not judge(job | {"gpus": more.set["gpus"] - 1}, *(card(index, 79) for index in range(8))).fits


def test_a_model_too_large_for_the_host_is_told_how_many_cards_it_takes():
    large = FULL | {"model_args": {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}}
    (more,) = [each for each in judge(large, card(0, 79), card(1, 79)).suggestions if "gpus" in each.set]
    assert (more.set["gpus"], more.set["sharding"]) == (8, "fsdp")
    assert more.set["nodes"] > 1
    assert "this host cannot offer that now" in more.summary
    assert gpuprobe.preflight(large | more.set, gpu="A100-80GB").fits
    assert not gpuprobe.preflight(large | more.set | {"nodes": more.set["nodes"] - 1}, gpu="A100-80GB").fits


def test_the_longest_sequence_that_fits_is_offered():
    job = SMALL | {"batch_size": 1, "seq_len": 60000}
    (length,) = [
        each.set["seq_len"] for each in gpuprobe.preflight(job, gpu="A100-40GB").suggestions if "seq_len" in each.set
    ]
    assert gpuprobe.preflight(job | {"seq_len": length}, gpu="A100-40GB").fits
    assert not gpuprobe.preflight(job | {"seq_len": length + 1}, gpu="A100-40GB").fits


@pytest.mark.parametrize("gpu", ["T4", "V100"])
def test_bf16_is_not_offered_on_a_card_without_it(gpu):
    verdict = gpuprobe.preflight(FULL | {"precision": "fp32", "seq_len": 256}, gpu=gpu)
    assert verdict.suggestions
    assert "bf16" not in repr([suggestion.set for suggestion in verdict.suggestions])


def test_a_pool_that_is_not_free_gets_a_smaller_share():
    job = {"memory": "10GiB", "framework": "vllm", "memory_fraction": 0.9}
    verdict = judge(job, card(0, 40))
    assert codes(verdict) == ["preallocation"]
    assert verdict.suggestions[0].set == {"memory_fraction": 0.5}


def test_a_declared_figure_gets_no_advice():
    assert judge({"memory": "50GiB"}, card(0, 40)).suggestions == ()


def test_more_cards_are_not_offered_with_a_change_that_fits_without_them():
    verdict = gpuprobe.preflight(
        FULL | {"lora": {"rank": 8}, "batch_size": 64, "gradient_checkpointing": True}, gpu="H100"
    )
    assert verdict.suggestions
    assert not [each for each in verdict.suggestions if "gpus" in each.set]


def test_the_hosts_idle_cards_are_offered_though_the_first_ones_are_busy():
    more = judge(
        FULL | {"batch_size": 1}, card(0, 79), *(card(index, 5 if index < 4 else 79) for index in range(1, 8))
    ).suggestions[-1]
    assert (more.set["gpus"] <= 5, "--any chooses" in more.summary) == (True, True)
