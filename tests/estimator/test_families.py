"""Each family's description, against the real model from transformers."""

import json
import sys

import pytest

from gpuprobe.estimator.config.families import FAMILIES
from gpuprobe.estimator.dispatch import estimate_footprint
from gpuprobe.estimator.trace.footprint import traced_footprint
from tests.estimator.models import CONFIGS, VARIANTS, job_for, size

MODELS = CONFIGS | VARIANTS
MODES = {
    "fp32": {},
    "bf16": {"precision": "pure-bf16"},
    "autocast": {"precision": "amp-bf16"},
    "eager": {"precision": "pure-bf16", "attention": "eager"},
    "checkpoints": {"precision": "amp-bf16", "gradient_checkpointing": True},
    "lora": {"precision": "bf16", "lora": {"rank": 8, "targets": ["q_proj", "v_proj"], "dropout": 0.1}},
    "accumulation": {"precision": "pure-bf16", "gradient_accumulation": 4, "batch_size": 2},
    "evaluation": {"precision": "pure-bf16", "batch_size": 1, "eval_batch_size": 32},
    "forward": {"task": "infer", "precision": "bf16"},
    "generation": {"task": "infer", "precision": "bf16", "new_tokens": 2},
}
# So few tokens that the optimizer's step is the peak.
MODES |= {
    name: {"optimizer": name, "batch_size": 1, "seq_len": 32}
    for name in ("sgd", "sgd-momentum", "adamw", "adafactor", "adagrad", "rmsprop")
}
_IN_TURN = ("bf16", "autocast", "eager", "fp32")
CASES = [
    *((name, _IN_TURN[index % len(_IN_TURN)]) for index, name in enumerate(MODELS)),
    *((name, "forward") for name in CONFIGS),
    *(("llama", mode) for mode in MODES),
    *(("llama classifier", "checkpoints"), ("gpt2", "lora"), ("t5", "checkpoints"), ("t5", "generation")),
]


def test_every_family_is_compared():
    assert {config["model_type"] for config in CONFIGS.values()} == set(FAMILIES)


@pytest.mark.parametrize(("name", "mode"), dict.fromkeys(CASES))
def test_the_estimate_matches_a_trace_of_the_real_model(tmp_path, name, mode):
    pytest.importorskip("transformers", minversion="5.27")
    job = job_for(tmp_path, MODELS[name], **{"batch_size": 16, "python": sys.executable} | MODES[mode])
    described, traced = estimate_footprint(job), traced_footprint(job, config=MODELS[name])
    assert (described.method, traced.method) == ("config", "trace")
    assert described.parameters == traced.parameters
    assert described.tensor_peak_bytes == pytest.approx(traced.tensor_peak_bytes, rel=0.03)


@pytest.mark.parametrize("family", FAMILIES)
def test_defaults_and_saved_configs_give_the_real_parameter_count(tmp_path, family):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family)
    head = {"bert": "MaskedLM", "roberta": "MaskedLM", "xlm-roberta": "MaskedLM", "t5": "Seq2SeqLM"}
    head |= {"vit": "ImageClassification", "gemma3": "ImageTextToText"}
    with torch.device("meta"):
        model = getattr(transformers, f"AutoModelFor{head.get(family, 'CausalLM')}").from_config(config)
    real = sum(weight.numel() for weight in model.parameters())
    assert size(tmp_path, {"model_type": family}).parameters == real
    assert size(tmp_path, json.loads(config.to_json_string())).parameters == real


def test_an_unknown_family_is_traced(tmp_path):
    pytest.importorskip("transformers")
    footprint = size(tmp_path, CONFIGS["llama"] | {"model_type": "olmo"}, python=sys.executable)
    assert (footprint.method, footprint.unmodelled) == ("trace", ())
    assert "'olmo' cannot be sized from a config alone, so it was traced" in footprint.assumptions[0]


def test_a_class_that_the_library_lacks_is_named(tmp_path):
    pytest.importorskip("transformers")
    config = CONFIGS["llama"] | {"model_type": "olmo", "architectures": ["SeeingOlmoForCausalLM"]}
    (line,) = size(tmp_path, config, python=sys.executable).unmodelled
    assert "SeeingOlmoForCausalLM" in line


@pytest.mark.parametrize(("name", "release"), [("t5", "4.57"), ("falcon", "5.20")])
def test_older_code_that_holds_more_scores_needs_more(tmp_path, name, release):
    keys = {"batch_size": 16, "task": "infer", "precision": "bf16"}
    current, older = (size(tmp_path, MODELS[name], **keys, versions=v) for v in ({}, {"transformers": release}))
    assert older.tensor_peak_bytes > 1.5 * current.tensor_peak_bytes
