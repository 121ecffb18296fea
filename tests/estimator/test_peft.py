"""LoRA against the real PEFT, run for real on the CPU: what is trained, and what is saved for the backward pass."""

import sys

import pytest

from gpuprobe.estimator.dispatch import estimate_footprint
from tests.estimator.models import job_for, size

TINY = {
    "hidden_size": 128,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "intermediate_size": 352,
    "vocab_size": 2000,
    "pad_token_id": 0,
    "eos_token_id": 2,
    "use_cache": False,
}


def adapted(family, targets, dtype, fields=TINY):
    torch, transformers, peft = map(pytest.importorskip, ("torch", "transformers", "peft"))
    config = transformers.AutoConfig.for_model(family, **fields)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=getattr(torch, dtype))
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=targets)).train()


def saved_bytes(model, batch_size, seq_len):
    import torch

    weights = {weight.untyped_storage().data_ptr() for weight in model.parameters()}
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor.detach()

    tokens = torch.ones(batch_size, seq_len, dtype=torch.long)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(input_ids=tokens, labels=tokens)
    return sum(tensor.untyped_storage().nbytes() for address, tensor in saved.items() if address not in weights)


@pytest.mark.parametrize(
    ("family", "targets", "dtype"),
    [
        ("llama", ["q_proj", "v_proj"], "bfloat16"),
        ("llama", "all-linear", "bfloat16"),
        ("llama", ["gate_proj", "up_proj", "down_proj"], "float32"),
        ("phi3", ["qkv_proj", "gate_up_proj"], "bfloat16"),
        ("gpt_neox", ["query_key_value", "dense"], "bfloat16"),
    ],
)
def test_adapters_train_and_save_what_peft_does(tmp_path, family, targets, dtype):
    model = adapted(family, targets, dtype)
    keys = {"batch_size": 4, "seq_len": 128, "precision": dtype, "lora": {"rank": 8, "targets": targets}}
    footprint = estimate_footprint(job_for(tmp_path, TINY | {"model_type": family}, **keys))
    assert footprint.trainable_parameters == model.get_nb_trainable_parameters()[0]
    # The peak is at the start of the backward pass, when all that was saved is still there.
    log_probabilities = 4 * 128 * TINY["vocab_size"] * 4
    assert footprint.breakdown["activations"] == pytest.approx(saved_bytes(model, 4, 128) - log_probabilities, rel=0.02)


def test_experts_get_as_many_adapter_weights_as_peft_gives_them(tmp_path):
    model = adapted("mixtral", "all-linear", "float32")
    footprint = size(tmp_path, TINY | {"model_type": "mixtral"}, lora={"rank": 8, "targets": "all-linear"})
    assert footprint.trainable_parameters == model.get_nb_trainable_parameters()[0]


EXPERTS = TINY | {"moe_intermediate_size": 64, "shared_expert_intermediate_size": 96, "num_experts_per_tok": 2}


@pytest.mark.parametrize(
    ("family", "fields", "targets"),
    [
        ("qwen2_moe", {"num_experts": 6}, "all-linear"),
        ("olmoe", {"num_experts": 6}, ["q_proj", "down_proj"]),
        ("gpt_oss", {"num_local_experts": 4, "head_dim": 32}, "all-linear"),
    ],
)
def test_a_trace_adapts_the_stacked_experts_that_peft_does(tmp_path, family, fields, targets):
    model = adapted(family, targets, "bfloat16", EXPERTS | fields)
    keys = {"precision": "bf16", "lora": {"rank": 8, "targets": targets}, "python": sys.executable}
    footprint = size(tmp_path, EXPERTS | fields | {"model_type": family}, **keys)
    assert (footprint.method, footprint.trainable_parameters) == ("trace", model.get_nb_trainable_parameters()[0])


def test_a_classifier_is_trained_whole(tmp_path):
    transformers, peft = map(pytest.importorskip, ("transformers", "peft"))
    model = transformers.BertForSequenceClassification(transformers.BertConfig(**TINY))
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear", task_type="SEQ_CLS"))
    config = TINY | {"model_type": "bert", "architectures": ["BertForSequenceClassification"]}
    footprint = size(tmp_path, config, lora={"rank": 8, "targets": "all-linear"})
    assert footprint.trainable_parameters == model.get_nb_trainable_parameters()[0]
