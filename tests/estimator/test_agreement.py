"""A config and a trace of the same job give one answer."""

import random
import sys

import pytest

from gpuprobe.admit.need import estimate_on
from gpuprobe.estimator.dispatch import estimate_footprint
from gpuprobe.estimator.trace.footprint import traced_footprint
from gpuprobe.footprint import GENERIC_CARD
from tests.estimator.models import CONFIGS, VARIANTS, job_for

MODELS = CONFIGS | VARIANTS
LORA = {"rank": 16, "targets": "all-linear"}
GENERATION = {"task": "infer", "precision": "bf16", "batch_size": 32}
# Each of these once differed by more than 3%, or in what it trains.
KNOWN = [
    ("llama", GENERATION | {"seq_len": 16, "new_tokens": 900}),
    ("mistral", GENERATION | {"seq_len": 300, "new_tokens": 2}),
    ("t5", GENERATION | {"seq_len": 200, "new_tokens": 300}),
    ("mistral", {"precision": "pure-bf16", "attention": "flash"}),
    ("llama", {"precision": "bf16", "lora": LORA, "gpus": 4, "sharding": "fsdp"}),
    ("llama", {"precision": "bf16", "lora": LORA, "gpus": 4, "sharding": "zero2"}),
    ("llama", {"precision": "pure-bf16", "eval_batch_size": 32, "gradient_accumulation": 2}),
    ("llama", {"sharding": "ddp", "batch_size": 1}),
    ("mixtral", {"precision": "bf16", "lora": LORA}),
    ("gemma3", {"precision": "bf16", "lora": LORA}),
    ("bert", {"precision": "bf16", "lora": LORA | {"targets": "mlp"}}),
    ("roberta classifier", {"precision": "bf16", "lora": LORA}),
]


def required(footprint):
    return estimate_on(footprint, GENERIC_CARD, "cuda").required_bytes


def drawn(seed):
    choose = random.Random(seed).choice
    keys = {"precision": choose(["fp32", "bf16", "pure-bf16", "amp-bf16", "mixed-bf16"])}
    keys |= choose([{}, {"attention": "eager"}, {"attention": "flash"}])
    keys |= choose([{}, {"lora": {"rank": 8, "dropout": 0.1}}, {"lora": LORA}])
    keys |= choose([{}, {"gradient_checkpointing": True}])
    keys |= choose([{}, {}, {"eval_batch_size": 32}, {"gradient_accumulation": 2}, {"optimizer": "adamw-8bit"}])
    keys |= choose([{}, {"gpus": 2}, *({"gpus": 4, "sharding": kind} for kind in ("fsdp", "zero1", "zero2", "zero3"))])
    return choose(["llama", "mistral", "qwen3", "qwen3_moe", "gemma2", "phi3"]), keys


@pytest.mark.parametrize(("name", "keys"), sorted([*KNOWN, *map(drawn, range(16))], key=lambda case: case[0]))
def test_a_config_and_a_trace_agree(tmp_path, name, keys):
    pytest.importorskip("transformers", minversion="5.27")
    job = job_for(tmp_path, MODELS[name], **{"batch_size": 8, "python": sys.executable} | keys)
    described = estimate_footprint(job, need_only=True)
    traced = traced_footprint(job, config=MODELS[name], need_only=True)
    assert (described.method, traced.method) == ("config", "trace")
    assert described.trainable_parameters == traced.trainable_parameters
    assert described.outside_pool == traced.outside_pool
    assert required(described) == pytest.approx(required(traced), rel=0.03)
