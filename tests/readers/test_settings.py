"""How a job's keys bear on every kind of model file."""

import pytest

from gpuprobe.admit.sizing import footprint_of
from gpuprobe.errors import InputError
from gpuprobe.estimator.graph import formats
from gpuprobe.job.load import job_from_mapping
from tests.readers.helpers import MODELS, size

JOBS = {
    "photos.prototxt": {"batch_size": 8},
    "two-class.cfg": {"batch_size": 8},
    "spectrogram.json": {"batch_size": 8},
    "stem-symbol.json": {"batch_size": 8, "input_shape": [3, 64, 64]},
}
CHANGES = {"batch_size": 2, "eval_batch_size": 2, "optimizer": "adam", "precision": "pure-fp16", "memory_fraction": 0.5}
every_format = pytest.mark.parametrize(("file", "keys"), JOBS.items(), ids=JOBS)


@every_format
def test_each_adjustable_key_takes_effect(file, keys):
    keys = {"optimizer": "sgd", **keys}
    before = size(MODELS / file, **keys)
    for key in formats.adjustable(job_from_mapping({"model": str(MODELS / file), **keys}), before):
        after = size(MODELS / file, **keys | {key: CHANGES[key]})
        assert (after.breakdown, after.pool) != (before.breakdown, before.pool), key


@every_format
def test_pytorchs_allocator_variable_changes_nothing(file, keys, monkeypatch):
    job = {"model": str(MODELS / file), **keys}
    before = footprint_of(job_from_mapping(job))
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
    after = footprint_of(job_from_mapping(job))
    assert (after.breakdown, after.pool_peak_bytes) == (before.breakdown, before.pool_peak_bytes)


@every_format
@pytest.mark.parametrize(
    "key", [{"lora": {"rank": 8}}, {"gradient_checkpointing": True}, {"framework": "transformers"}]
)
def test_a_key_that_is_not_modelled_is_refused(file, keys, key):
    with pytest.raises(InputError) as caught:
        size(MODELS / file, **keys | key)
    assert caught.value.key in key


@every_format
def test_a_large_evaluation_batch_can_be_the_peak(file, keys):
    assert (
        size(MODELS / file, **keys, eval_batch_size=512).tensor_peak_bytes
        > size(MODELS / file, **keys).tensor_peak_bytes
    )


@pytest.mark.parametrize(
    ("precision", "task", "itemsize"), [("fp16", "infer", 2), ("fp16", "train", 4), ("pure-bf16", "train", 2)]
)
def test_a_bare_precision_keeps_fp32_weights_in_training(precision, task, itemsize):
    footprint = size(MODELS / "spectrogram.json", batch_size=1, precision=precision, task=task)
    assert footprint.breakdown["weights"] == itemsize * footprint.parameters
    assert footprint.layers[-1].output_bytes == 40 * 2
