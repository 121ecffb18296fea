"""Each key of a job takes effect on a traced model, or is named."""

import pytest

from gpuprobe.errors import InputError
from tests.trace.support import calling, traced

WIDTH = 2048
PARAMETERS = 4 * (8 * WIDTH * WIDTH + 7 * WIDTH) + 10 * WIDTH + 10


def wide(**keys):
    """Nearly all of its memory is weights, gradients and optimizer state."""
    return traced("mlp", **{"model_args": {"width": WIDTH}, "input_shape": [WIDTH], "batch_size": 2} | keys)


@pytest.mark.parametrize(
    ("keys", "bytes_each"),
    [
        ({}, 4 + 4 + 8 + 4),
        ({"optimizer": "sgd"}, 4 + 4),
        ({"optimizer": "adamw-8bit"}, 4 + 4 + 2),
        ({"precision": "pure-bf16"}, 2 + 2 + 4 + 2),
        ({"precision": "mixed-bf16"}, 2 + 2 + 4 + 8 + 4),
        ({"gpus": 2}, 4 + 4 + 4 + 8 + 4),
        ({"task": "infer", "precision": "fp16"}, 2),
        ({"precision": "bf16", "lora": {"rank": 4, "targets": ["mlp"]}}, 2),
    ],
)
def test_bytes_for_each_parameter(keys, bytes_each):
    footprint = wide(**keys)
    assert footprint.parameters == PARAMETERS
    assert footprint.tensor_peak_bytes / PARAMETERS == pytest.approx(bytes_each, abs=0.3)
    assert not footprint.unmodelled


def test_each_stage_of_zero_shards_more():
    keys = {"model_args": {"width": 8192, "depth": 14}, "input_shape": [8192], "gpus": 64, "precision": "bf16"}
    sizes = [wide(sharding=stage, **keys) for stage in ("zero1", "zero2", "zero3", "fsdp")]
    each = [footprint.tensor_peak_bytes / footprint.parameters for footprint in sizes]
    assert each[0] == pytest.approx(4 + 12 / 64, abs=0.3)
    assert each[1] == pytest.approx(2 + 14 / 64, abs=0.3)
    assert 16 / 64 < min(each[2:]) <= max(each[2:]) < 1.2
    assert "optimizer state" not in wide(sharding="zero2", offload=["optimizer"], **keys).breakdown


def test_adapters_are_trainable_and_not_counted_as_the_model():
    assert wide(lora={"rank": 4, "targets": ["fc1"]}).trainable_parameters == 4 * 4 * 5 * WIDTH
    with pytest.raises(InputError, match=r"no linear layer is called 'q_proj'.*fc1, fc2"):
        wide(lora={"rank": 4})


def test_a_larger_evaluation_batch_sets_the_peak():
    keys = {"input_shape": [256], "optimizer": "sgd"}
    assert traced("mlp", eval_batch_size=2**14, **keys).tensor_peak_bytes > 2**14 * 1024 * 4 * 2
    assert traced("mlp", eval_batch_size=8, **keys).tensor_peak_bytes == traced("mlp", **keys).tensor_peak_bytes


@pytest.mark.parametrize(
    "keys",
    [
        {"task": "infer", "quantization": "int8"},
        {"gpus": 2, "tensor_parallel": 2},
        {"gpus": 2, "pipeline_parallel": 2},
        {"loss": "fused"},
        {"gradient_checkpointing": True},
    ],
)
def test_what_a_trace_cannot_follow_is_named(keys):
    (named,) = calling("nothing", **keys).unmodelled
    assert named.startswith(list(keys)[-1])


def test_inputs_may_be_a_tuple_a_dict_or_go_to_a_step():
    usual = traced("mlp", input_shape=[256], batch_size=512).tensor_peak_bytes
    for keys in ({"inputs": "as_tuple"}, {"inputs": "as_dict"}, {"inputs": "labelled", "step": "labelled_loss"}):
        assert traced("mlp", batch_size=512, **keys).tensor_peak_bytes == pytest.approx(usual, rel=0.001)


def test_a_step_may_clear_the_gradients_before_its_forward_pass():
    keys = {"inputs": "labelled", "batch_size": 2048, "optimizer": "sgd"}
    late, early = (traced("mlp", step=step, **keys) for step in ("labelled_loss", "clearing_loss"))
    assert early.tensor_peak_bytes < late.tensor_peak_bytes


def test_layers_and_breakdown():
    footprint = traced("mlp", input_shape=[256], layers=True)
    assert sum(layer.parameters for layer in footprint.layers) == footprint.parameters
    assert ("0.fc1", "Linear", (8, 1024)) in [(layer.name, layer.type, layer.shape) for layer in footprint.layers]
    assert footprint.tensor_peak_bytes <= sum(footprint.breakdown.values()) <= footprint.pool_peak_bytes
    assert {"optimizer adamw", "task train", "the loss is cross-entropy"} <= set(footprint.assumptions)
    assert footprint.versions["torch"].startswith("2.")


def test_lazy_modules_get_their_sizes():
    assert traced("lazy", input_shape=[100]).parameters == 101 * 32 + 33 * 4


def test_a_terabyte_takes_no_memory():
    assert traced("mlp", input_shape=[2**20, 256], batch_size=64).tensor_peak_bytes > 2**40


@pytest.mark.parametrize("name", ["guarded", "fixed_mask", "routed"])
def test_code_that_reads_harmless_values_is_traced(name):
    assert calling(name).tensor_peak_bytes


def test_inference_mode():
    keys = {"task": "infer", "batch_size": 2**14}
    assert calling("inference", **keys).breakdown["activations"] == 3 * 2**14 * 64 * 4


GPTJ = {"model_type": "gptj", "n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 512, "rotary_dim": 16}


def test_generation_holds_the_whole_cache():
    keys = {"config": GPTJ | {"dtype": "float16"}, "task": "infer", "seq_len": 8, "batch_size": 64}
    short, long = (traced("gptj", new_tokens=count, **keys) for count in (1, 801))
    assert long.tensor_peak_bytes - short.tensor_peak_bytes > 2 * 2 * 64 * 800 * 256 * 2
    assert "precision fp16, as in the config" in long.assumptions


def test_a_config_needs_a_sequence_length():
    with pytest.raises(InputError, match="seq_len"):
        traced("gptj", config=GPTJ)


def test_every_loss_of_a_step_is_trained():
    footprint = traced("two_heads", inputs="labelled", step="two_losses")
    assert footprint.breakdown["optimizer state"] >= 2 * 4 * 256 * 2**16


def test_a_key_that_does_nothing_is_named():
    footprint = traced("TiedLanguageModel", seq_len=16, attention="flash")
    assert "attention flash is not used: the model never calls sdpa" in footprint.assumptions
    with pytest.raises(InputError, match="memory_fraction"):
        traced("mlp", input_shape=[256], memory_fraction=0.5)


def test_logits_beside_a_loss_are_not_given_a_second_loss():
    keys = {"input_shape": [16], "batch_size": 4096}
    alone, both = (traced("WithLoss", model_args={"with_logits": given}, **keys) for given in (False, True))
    assert "the loss is the model's own" in both.assumptions
    assert both.tensor_peak_bytes - alone.tensor_peak_bytes == pytest.approx(4096 * 4096 * 4, rel=0.01)


def test_a_batch_may_be_any_mapping():
    assert traced("mlp", inputs="as_user_dict").breakdown == traced("mlp", inputs="as_dict").breakdown


def test_the_phase_of_the_peak_and_the_hosts_ram():
    assert (wide().peak_at.phase, wide().host_bytes) == ("optimizer", None)
    assert wide(eval_batch_size=2**16).peak_at.phase == "evaluation"
    assert wide(gpus=4).host_bytes == 4 * 4 * PARAMETERS
