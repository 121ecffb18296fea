"""The tracer against the same steps run for real, as torch's own CPU allocator reports them."""

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from benchmarks.cpu_memory import tensor_peak
from gpuprobe.estimator.core.allocator import block_size
from gpuprobe.estimator.trace.process import close_worker
from tests.trace import models
from tests.trace.support import tensors, traced

OPTIMIZERS = {
    "sgd": (torch.optim.SGD, {}),
    "sgd-momentum": (torch.optim.SGD, {"momentum": 0.9}),
    "adamw": (torch.optim.AdamW, {}),
    "adagrad": (torch.optim.Adagrad, {}),
    "rmsprop": (torch.optim.RMSprop, {}),
}


def real_peak(run):
    return tensor_peak(run, block_size)


def train(model, make_batch, optimizer="adamw", passes=1, forward=None):
    kind, options = OPTIMIZERS[optimizer]
    optimizer = kind(model.parameters(), lr=1e-3, foreach=True, **options)
    for _ in range(2):
        for index in range(passes):
            batch = make_batch()
            output = (forward or model)(batch)
            loss = functional.cross_entropy(output.flatten(0, -2), torch.zeros(output.shape[:-1].numel()).long())
            if not index:
                optimizer.zero_grad()
            loss.backward()
        optimizer.step()


@pytest.mark.parametrize(
    ("optimizer", "batch_size", "passes"), [*((name, 8, 1) for name in OPTIMIZERS), ("adamw", 1024, 1), ("sgd", 512, 3)]
)
def test_a_residual_network(optimizer, batch_size, passes):
    real = real_peak(lambda: train(models.mlp(), lambda: torch.randn(batch_size, 256), optimizer, passes))
    keys = {"optimizer": optimizer, "batch_size": batch_size, "gradient_accumulation": passes}
    assert tensors(traced("mlp", input_shape=[256], **keys)) == pytest.approx(real, rel=0.005)


@pytest.mark.parametrize("layer", ["SiLU", "Mish", "Hardswish", "ReLU6", "Tanh"])
def test_an_activation_is_one_kernel_each_way(layer):
    real = real_peak(lambda: train(models.around(layer), lambda: torch.randn(64, 64, 64), "sgd"))
    footprint = traced("around", model_args={"layer": layer}, input_shape=[64, 64], batch_size=64, optimizer="sgd")
    assert tensors(footprint) == pytest.approx(real, rel=0.005)


def test_checkpointing():
    def run():
        model = models.mlp()

        def forward(hidden):
            for block in model[:-1]:
                hidden = checkpoint(block, hidden, use_reentrant=False)
            return model[-1](hidden)

        train(model, lambda: torch.randn(2048, 256), "sgd", forward=forward)

    footprint = traced("mlp", input_shape=[256], batch_size=2048, optimizer="sgd", gradient_checkpointing=True)
    assert tensors(footprint) == pytest.approx(real_peak(run), rel=0.005)


@pytest.mark.parametrize("batch_size", [1, 8])
def test_token_ids_and_a_tied_embedding(batch_size):
    real = real_peak(lambda: train(models.TiedLanguageModel(), lambda: torch.ones(batch_size, 64).long(), "sgd"))
    footprint = traced("TiedLanguageModel", seq_len=64, batch_size=batch_size, optimizer="sgd")
    assert tensors(footprint) == pytest.approx(real, rel=0.005)


def test_inference_in_a_worker_that_has_not_trained():
    close_worker()

    @torch.no_grad()
    def run():
        batch = torch.randn(2048, 256)
        models.mlp().eval()(batch)

    footprint = traced("mlp", input_shape=[256], batch_size=2048, task="infer")
    assert tensors(footprint, cublas_handles=1) == pytest.approx(real_peak(run), rel=0.005)


def test_a_transformers_model_from_its_config():
    fields = {"vocab_size": 1000, "hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3}
    fields |= {"num_attention_heads": 4, "num_key_value_heads": 2}

    def run():
        config = transformers.Olmo2Config(**fields, use_cache=False, attn_implementation="eager")
        model = transformers.Olmo2ForCausalLM(config)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(2):
            tokens = torch.full((4, 128), 2)
            output = model(input_ids=tokens, labels=tokens.clone())
            output.loss.backward()
            optimizer.step()
            optimizer.zero_grad()

    footprint = traced("olmo", config=fields | {"model_type": "olmo2"}, batch_size=4, seq_len=128, attention="eager")
    assert tensors(footprint) == pytest.approx(real_peak(run), rel=0.005)
    assert footprint.parameters == transformers.Olmo2ForCausalLM(transformers.Olmo2Config(**fields)).num_parameters()
