"""Keras 2's spellings, the reader's errors, and the pools of TensorFlow and JAX."""

import json
import zipfile
from pathlib import Path

import pytest

from gpuprobe.errors import InputError
from tests.readers.helpers import MODELS, shapes, size, size_text

KERAS_2 = Path(__file__).parent / "keras2.json"
SPECTROGRAM = MODELS / "spectrogram.json"


def edited(folder, old, new):
    assert old in KERAS_2.read_text()
    return size_text(folder, "model.json", KERAS_2.read_text().replace(old, new), batch_size=2, seq_len=9)


def test_keras_2():
    footprint = size(KERAS_2, batch_size=2, seq_len=9)
    assert footprint.parameters == 400 + 218 + 336 + 200
    found = shapes(footprint)
    assert (found["tail"], found["both"], found["join"]) == ((2, 8, 8), (2, 8, 8), (2, 16))
    assert (found["head/conv"], found["head (call 2)/conv"]) == ((2, 4, 8), (2, 5, 8))


def test_an_early_sequential_is_a_bare_list(tmp_path):
    dense = {"class_name": "Dense", "config": {"name": "a", "units": 3, "batch_input_shape": [5, 7]}}
    footprint = size_text(tmp_path, "model.json", json.dumps({"class_name": "Sequential", "config": [dense]}))
    assert (shapes(footprint), footprint.parameters) == ({"a": (5, 3)}, 24)


@pytest.mark.parametrize(("keys", "needed"), [({"seq_len": 9}, "batch_size"), ({"batch_size": 2}, "seq_len")])
def test_asks_for_an_open_size(keys, needed):
    with pytest.raises(InputError, match=f"{needed}: is needed"):
        size(KERAS_2, **keys)


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ('"Conv1D"', '"Mystery"', 15, "layer 'conv': 'Mystery' is an unknown layer type"),
        ('"Concatenate"', '"Lambda"', 18, "keep_shape: .Lambda."),
        ('[[["words", 0, 0, {}]]]', '[[["join", 0, 0, {}]]]', 3, "cycle"),
        ('[[["tail", 0, 0, {}]]]', '[[["gone", 0, 0, {}]]]', 11, "reads 'gone'"),
        ('[3], "strides": [2], "padding": "same"', "[30]", 15, "too small"),
        ('["join", 0, 0]]}}', '["jo', 19, "cut short"),
    ],
)
def test_an_error_names_its_line(tmp_path, old, new, line, problem):
    with pytest.raises(InputError, match=problem) as caught:
        edited(tmp_path, old, new)
    assert caught.value.line == line


def test_a_subclassed_model_has_no_layers_to_read(tmp_path):
    with pytest.raises(InputError, match="subclassed"):
        size_text(tmp_path, "model.json", '{"class_name": "Mine", "config": {"depth": 3}}')


def test_a_damaged_archive(tmp_path):
    with zipfile.ZipFile(path := tmp_path / "model.keras", "w") as archive:
        archive.writestr("metadata.json", "{}")
    with pytest.raises(InputError, match=r"no config\.json"):
        size(path)
    path.write_bytes(path.read_bytes()[:40])
    with pytest.raises(InputError, match="cut short"):
        size(path)


def test_a_quantized_layer_rules_out_a_fit(tmp_path):
    assert edited(tmp_path, '"input_dim"', '"dtype": "int8_from_float32", "input_dim"').unmodelled


@pytest.mark.parametrize(
    ("keys", "fraction", "of"),
    [
        ({}, 1.0, "free"),
        ({"versions": {"tensorflow": "1.15"}}, 0.95, "free"),
        ({"versions": {"miopen": "1.4"}}, 0.95, "free"),
        ({"versions": {"miopen": "3.1"}}, 1.0, "free"),
        ({"memory_fraction": 0.4}, 0.4, "total"),
        ({"framework": "jax"}, 0.75, "total"),
    ],
)
def test_the_pool(keys, fraction, of):
    pool = size(SPECTROGRAM, batch_size=1, **keys).pool
    assert (pool.fraction, pool.of) == (fraction, of)


def test_an_overrun_of_pytorchs_allocator_widens_the_error(tmp_path):
    """A narrow layer's output pins the wide one's freed segment, so a wider one needs a second segment."""
    layers = [{"class_name": "InputLayer", "config": {"name": "in", "batch_shape": [None, 4]}}]
    for index, units in enumerate((2000, 4, 100, 2100)):
        layers.append({"class_name": "Dense", "config": {"name": f"dense{index}", "units": units}})
    text = json.dumps({"class_name": "Sequential", "config": {"name": "net", "layers": layers}})
    keys = {"task": "infer", "batch_size": 100_000}
    on_torch, on_jax = (size_text(tmp_path, "net.json", text, framework=name, **keys) for name in ("pytorch", "jax"))
    assert on_torch.likely_error > on_jax.likely_error + 0.5


def test_pytorch_takes_no_pool():
    assert size(SPECTROGRAM, batch_size=1, framework="pytorch").pool is None


@pytest.mark.parametrize(("version", "outside"), [("1.8.1", 16 * 1200 * 256 * 32 * 4), ("2.0", 0)])
def test_only_miopen_1_copies_an_output_outside_the_pool(version, outside):
    assert sum(size(SPECTROGRAM, batch_size=16, versions={"miopen": version}).outside_pool.values()) == outside
