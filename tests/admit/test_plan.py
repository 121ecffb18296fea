"""Every figure of a plan fits, and the next step does not."""

import pytest

import gpuprobe
from tests.admit.test_advice import FULL, LLAMA
from tests.support import gpuprobe as command
from tests.support import gpuprobe_json

LARGE = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "num_attention_heads": 64}
JOBS = {
    "lora": FULL | {"lora": {"rank": 16}, "gradient_checkpointing": True},
    "full": FULL | {"batch_size": 1, "gradient_checkpointing": True},
    "zero2": FULL | {"batch_size": 1, "seq_len": 512, "gpus": 8, "sharding": "zero2"},
    "70b": FULL | {"batch_size": 1, "gradient_checkpointing": True, "model_args": LARGE},
    "70b-inference": FULL | {"task": "infer", "model_args": LARGE},
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", JOBS)
def test_each_figure_is_exact(name, strict):
    job = JOBS[name]
    cards = gpuprobe.plan(job, gpu=["L40S", "H200"], strict=strict).cards
    assert [card.name for card in cards] == ["L40S", "H200"]
    assert cards[1].min_gpus
    for card in cards:

        def fits(changes, gpu=card.name):
            try:
                return gpuprobe.preflight(job | changes, gpu=gpu, strict=strict).fits
            except gpuprobe.InputError:  # The model cannot be split that many ways.
                return False

        for limits, layout in ((card, {}), (card.on_min_gpus, card.set))[: 1 + bool(card.on_min_gpus)]:
            for key, value in (("batch_size", limits.max_batch_size), ("seq_len", limits.max_seq_len)):
                assert value is None or fits(layout | {key: value})
                assert not fits(layout | {key: (value or 0) + 1})
        if card.min_gpus:
            assert fits(card.set)
            assert card.set["gpus"] * card.nodes == card.min_gpus
            key = "nodes" if card.nodes > 1 else "gpus"
            split = "pipeline_parallel" if card.nodes > 1 else "tensor_parallel"
            fewer = {key: card.set[key] - 1} | ({split: card.set[key] - 1} if split in card.set else {})
            assert not fits(card.set | fewer)


@pytest.mark.parametrize("gib", [9, 12.6, 13.5])
def test_no_sharding_fits_on_fewer_cards(gib):
    job, gpu = FULL | {"batch_size": 1, "seq_len": 512, "model_args": {"num_hidden_layers": 1}}, f"{gib}GiB"
    (card,) = gpuprobe.plan(job, gpu=gpu).cards
    assert gpuprobe.preflight(job | card.set, gpu=gpu).fits
    for sharding in ("zero1", "zero2", "zero3", "fsdp"):
        need = gpuprobe.estimate(job | card.set | {"gpus": card.min_gpus - 1, "sharding": sharding}, gpu=gpu)
        assert need.required_bytes > gib * 2**30


def test_a_70b_model_is_spread_over_hosts():
    (card,) = gpuprobe.plan(JOBS["70b"], gpu="H100").cards
    assert (card.nodes > 1, card.sharding, card.max_batch_size) == (True, "FSDP", None)
    assert card.on_min_gpus.max_batch_size >= 1


def test_host_memory_limits_a_plan_that_offloads():
    job = JOBS["full"] | {"sharding": "zero2", "offload": ["optimizer"]}
    assert gpuprobe.plan(job, gpu="H100", host_memory="1TiB").cards[0].min_gpus == 1
    assert gpuprobe.plan(job, gpu="H100", host_memory="16GiB").cards[0].max_batch_size is None


def test_this_hosts_cards_are_judged_by_what_is_free(nvml):
    for index in range(len(nvml.cards)):
        nvml.set(index, free=(30 + index) * 2**30)
    status, plan = gpuprobe_json("plan", LLAMA, "--set", "task=infer", "--set", "precision=bf16", "--timeout", "60s")
    (card,) = plan["cards"]
    assert (status, card["free_bytes"], card["min_gpus"]) == (0, (29 + len(nvml.cards)) * 2**30, 1)
    assert "batch_size 1, since none is given" in plan["assumptions"]
    assert card["max_concurrency"] is None


def test_with_no_gpu_the_table_has_common_cards():
    done = command("plan", LLAMA, "--set", "lora.rank=8", "--set", "precision=bf16", "--backends", "opencl")
    assert done.returncode == 0
    assert {"H100", "MI300X"} < set(done.stdout.split())


def test_a_declared_job_fits_or_does_not(tmp_path):
    (tmp_path / "job.yaml").write_text("memory: 30GiB")
    status, plan = gpuprobe_json("plan", tmp_path / "job.yaml", "--gpu", "T4", "--gpu", "H100")
    assert (status, [card["min_gpus"] for card in plan["cards"]]) == (0, [None, 1])
    assert command("plan", tmp_path / "job.yaml", "--gpu", "T4").returncode == 1
