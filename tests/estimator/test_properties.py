"""What holds for every family under every mix of settings."""

from collections import deque

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from gpuprobe import api
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.estimator.config import footprint as transformer
from gpuprobe.estimator.core import allocator, peaks
from gpuprobe.estimator.dispatch import estimate_footprint
from tests.estimator.models import CONFIGS, LLAMA_1B, LLAMA_8B, LLAMA_405B, VARIANTS, job_for, need

MODELS = st.sampled_from([*CONFIGS.values(), *VARIANTS.values(), LLAMA_1B])


def some(**choices):
    return st.fixed_dictionaries({}, optional={key: st.sampled_from(values) for key, values in choices.items()})


def merged(*parts):
    return st.tuples(*parts).map(lambda drawn: {key: value for part in drawn for key, value in part.items()})


ADAPTERS = [{"rank": 8}, {"rank": 64, "targets": "all-linear", "dropout": 0.1}, {"rank": 4, "targets": "down_proj"}]
QUANTIZATIONS = ["int8", "nf4", "nf4-dq", "gptq-int4", "awq-int4", "fp8"]
RANKS = st.sampled_from(
    [
        *[{}] * 4,
        *({"gpus": 4, "sharding": kind} for kind in ("ddp", "zero1", "zero2", "zero3", "fsdp")),
        {"offload": "parameters"},
        {"gpus": 2, "tensor_parallel": 2},
        {"gpus": 4, "pipeline_parallel": 2, "sharding": "zero3"},
        {"gpus": 2, "pipeline_parallel": 2},
    ]
)
TRAINING = merged(
    some(
        optimizer=["none", "sgd", "adamw-8bit", "paged-adamw", "adafactor"],
        loss=["chunked", "fused", "none"],
        gradient_checkpointing=[True],
        gradient_accumulation=[3],
        eval_batch_size=[4],
        framework=["transformers", "litgpt"],
    ),
    st.one_of(st.just({}), merged(some(quantization=QUANTIZATIONS), st.sampled_from([{"lora": a} for a in ADAPTERS]))),
)
INFERENCE = merged(
    st.just({"task": "infer"}),
    some(new_tokens=[1, 300], quantization=QUANTIZATIONS, lora=ADAPTERS, framework=["transformers", "litgpt"]),
)
KEYS = merged(
    st.one_of(TRAINING, INFERENCE),
    RANKS,
    some(
        precision=["bf16", "pure-fp16", "amp-fp16", "mixed-bf16"],
        attention=["eager", "flash"],
        allocator=["expandable"],
        versions=[{"transformers": "4.35", "torch": "2.1", "bitsandbytes": "0.41"}, {"transformers": "4.50"}],
    ),
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("configs")


def sized(folder, config, need_only=True, **keys):
    try:
        return estimate_footprint(job_for(folder, config, **keys), need_only=need_only)
    except (InputError, CannotTellError):
        return assume(False)


@pytest.fixture(scope="module")
def timelines():
    """The last timelines that were measured."""
    seen = deque(maxlen=2)

    def measure(timeline, **options):
        seen.append(timeline)
        return peaks.measure(timeline, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformer, "measure", measure)
        yield seen


@settings(max_examples=150)
@given(MODELS, KEYS, st.integers(1, 64), st.one_of(st.integers(1, 2000), st.sampled_from([1, 255])), st.integers(1, 9))
def test_need_never_falls_as_batch_or_sequence_grows(folder, config, keys, batch, length, more):
    base = need(sized(folder, config, batch_size=batch, seq_len=length, **keys))
    assert need(sized(folder, config, batch_size=batch + more, seq_len=length, **keys)) >= base
    assert need(sized(folder, config, batch_size=batch, seq_len=length + more, **keys)) >= base


def test_need_does_not_fall_where_a_sliding_window_changes_the_kernel(folder):
    needs = [need(sized(folder, CONFIGS["mistral"], batch_size=32, seq_len=length)) for length in (255, 256, 600)]
    assert needs[0] == needs[1] < needs[2]


@settings(max_examples=80)
@given(MODELS, KEYS)
def test_the_figures_agree_with_each_other(folder, config, keys):
    whole, quick = sized(folder, config, need_only=False, **keys), sized(folder, config, **keys)
    assert whole.breakdown == quick.breakdown
    assert min(whole.breakdown.values()) >= 0
    assert 0 < whole.largest_allocation_bytes <= whole.tensor_peak_bytes <= need(whole) <= whole.pool_peak_bytes
    assert whole.parameters == sized(folder, config).parameters


@settings(max_examples=120)
@given(MODELS, KEYS)
def test_a_pass_frees_what_it_allocates_and_nothing_twice(folder, timelines, config, keys):
    sized(folder, config, **keys)
    timeline, live = timelines[-1], {}
    for events in timeline.rounds():
        for event in events:
            block = timeline.blocks[event if event >= 0 else ~event]
            live[block] = live.get(block, 0) + (1 if event >= 0 else -1)
            assert live[block] >= 0
    left = {part for (size, part, _), count in live.items() if count and size}
    assert not left & {"activations", "temporaries", "checkpoints", "gathered layers", "weight copies"}


@settings(max_examples=10)
@given(st.integers(6, 40), st.sampled_from([256, 700, 2048]), st.booleans())
def test_the_suggested_batch_fits_and_the_next_does_not(folder, gibibytes, length, checkpointing):
    keys = {"seq_len": length, "precision": "bf16", "lora": {"rank": 8}, "gradient_checkpointing": checkpointing}
    keys["model"] = job_for(folder, LLAMA_1B).model

    def verdict(batch):
        return api.preflight(keys | {"batch_size": batch}, gpu=f"{gibibytes}GiB")

    assume(verdict(1).fits)
    batch = verdict(1024).suggestions[0].set["batch_size"]
    assert (verdict(batch).verdict, verdict(batch + 1).verdict) == ("fits", "rejected")


def test_a_fit_that_is_not_tight_replays_though_more_room_fragments_more(folder, timelines):
    keys = {"batch_size": 21, "seq_len": 384, "precision": "bf16", "lora": {"rank": 16}}
    footprint = estimate_footprint(job_for(folder, {"model_type": "gpt2"}, **keys))
    limit = int(need(footprint) * (1 + footprint.likely_error))
    assert allocator.replay(timelines[-1], limit=limit) <= limit


def test_depth_adds_no_events(folder, timelines):
    for config in (LLAMA_1B, LLAMA_405B):
        estimate_footprint(job_for(folder, config | {"tie_word_embeddings": False}))
    small, large = ([len(span.events) for span in timeline.spans] for timeline in timelines)
    assert small == large


@pytest.mark.parametrize(
    "keys",
    [
        {"precision": "bf16", "batch_size": 4},
        {"precision": "bf16", "batch_size": 8, "lora": {"rank": 8}, "gradient_checkpointing": True},
        {"precision": "bf16", "batch_size": 16, "task": "infer"},
    ],
)
def test_the_need_and_the_pool_are_close_to_a_replay_of_every_layer(folder, timelines, keys):
    footprint = estimate_footprint(job_for(folder, LLAMA_8B, seq_len=2048, **keys))
    assert allocator.replay(timelines[-1], limit=need(footprint)) <= need(footprint) * (1 + footprint.likely_error)
    assert footprint.pool_peak_bytes == pytest.approx(allocator.replay(timelines[-1]), rel=0.05)
