"""Where CUDA's kernels keep other things than the CPU's, the trace follows CUDA."""

import pytest

from gpuprobe.estimator.core.convolution import Convolution, workspace_bytes
from gpuprobe.units import MIB
from tests.trace.support import calling, traced


def kept(name, **keys):
    """The activations that a function adds, before the backward pass can free any."""
    keys = {"loss": "none", "optimizer": "none"} | keys
    return calling(name, **keys).tensor_peak_bytes - calling("nothing", **keys).tensor_peak_bytes


@pytest.mark.parametrize("precision", ["fp32", "pure-bf16"])
def test_attention_with_dropout_keeps_no_score_matrix(precision):
    scores = 8192 * 8192 * 2
    keys = {"input_shape": [8192, 64], "batch_size": 1, "precision": precision}
    assert 0 < kept("attention", **keys) < scores / 8
    assert kept("attention", attention="eager", **keys) > 2 * scores


def test_a_card_before_ampere_keeps_the_scores_of_bf16():
    keys = {"input_shape": [8192, 64], "batch_size": 1, "precision": "pure-bf16"}
    fused, eager = calling("attention", **keys), calling("attention", attention="eager", **keys)
    added = sum(eager.breakdown.values()) - sum(fused.breakdown.values())
    assert fused.attention_fallback() == pytest.approx(added, rel=0.1)
    assert calling("attention", **keys | {"precision": "pure-fp16"}).attention_fallback is None


def test_ctc_holds_two_tables_of_alignments():
    assert kept("aligned", input_shape=[16, 64], batch_size=1000) == pytest.approx(2 * 16 * 1000 * 1001 * 4, rel=0.1)


def test_what_is_put_on_the_gpu_counts_though_no_step_reads_it(tmp_path):
    torch = pytest.importorskip("torch")
    torch.save(torch.nn.Linear(64, 64).state_dict(), tmp_path / "saved.pt")
    footprint = traced("with_spares", model_args={"checkpoint": str(tmp_path / "saved.pt")}, input_shape=[64])
    assert footprint.breakdown["other tensors"] == 8 * MIB


def test_a_dropout_mask_is_one_byte_an_element():
    keys = {"input_shape": [256], "batch_size": 4096, "optimizer": "none"}
    peaks = [traced("mlp", model_args={"dropout": p, "depth": 8}, **keys).tensor_peak_bytes for p in (0.0, 0.1)]
    assert peaks[1] - peaks[0] == pytest.approx(8 * 4096 * 256, abs=4 * MIB)


def test_autocast_follows_cudas_lists():
    # On CUDA exp runs in float32. On the CPU it would stay in 16 bits.
    layers = calling("exponential", precision="amp-bf16", layers=True).layers
    assert layers[0].output_bytes == 8 * 64 * 2
    keys = {"batch_size": 2**16, "task": "infer", "precision": "amp-bf16"}
    assert calling("exponential", **keys).breakdown["activations"] >= 2**16 * 64 * (2 + 4 + 4)


def test_code_that_names_cuda_runs():
    assert calling("on_cuda").parameters == 64 * 65


def test_a_recurrent_layer_keeps_its_gates():
    assert kept("recurrent", input_shape=[1024, 64], batch_size=64) > 64 * 1024 * 64 * 4 * 4


def test_a_workspace_is_used_but_not_needed():
    keys = {"input_shape": [16, 256, 256], "batch_size": 32, "optimizer": "sgd"}
    first, last = (traced("convolutional", model_args={"channels_last": each}, **keys) for each in (False, True))
    feature_map = 32 * 32 * 256 * 256 * 4
    assert first.tensor_peak_bytes > last.tensor_peak_bytes + feature_map
    assert sum(first.breakdown.values()) < first.tensor_peak_bytes <= first.pool_peak_bytes


def convolution(inputs=64, outputs=128, kernel=3, **fields):
    return Convolution(input=(8, inputs, 32, 32), output=(8, outputs, 32, 32), kernel=(kernel, kernel), **fields)


def test_a_workspace_holds_the_transposed_operands():
    assert workspace_bytes(convolution()) == 4 * (8 * (64 + 128) * 32 * 32 + 128 * 64 * 9)
    assert workspace_bytes(convolution(inputs=3, itemsize=2)) == workspace_bytes(convolution(inputs=8, itemsize=2))


@pytest.mark.parametrize("fields", [{"kernel": 1}, {"channels_last": True}, {"outputs": 64, "groups": 64}])
def test_some_convolutions_transpose_nothing(fields):
    assert workspace_bytes(convolution(**fields)) == 0
