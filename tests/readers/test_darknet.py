from pathlib import Path

import pytest

from gpuprobe.errors import InputError
from tests.readers.helpers import shapes, size, size_text

HERE = Path(__file__).parent
NET = "[net]\nbatch=64\nsubdivisions=16\nwidth=416\nheight=416\nchannels=3\n"
CONV = "[convolutional]\nfilters=6\nsize=3\npad=1\n"


def net(folder, text, **keys):
    return size_text(folder, "net.cfg", text, **keys)


# What Darknet's own parser asks of cudaMalloc, and the floats that it saves as weights.
@pytest.mark.parametrize(
    ("file", "keys", "allocated", "parameters"),
    [
        ("darknet.cfg", {}, 17_884_232, 5046),
        ("darknet.cfg", {"task": "infer", "batch_size": 1}, 3_621_040, 5046),
        ("recurrent.cfg", {}, 3_969_024, 169_728),
    ],
)
def test_agrees_with_darknet(file, keys, allocated, parameters):
    footprint = size(HERE / file, **keys)
    assert footprint.parameters == parameters
    assert footprint.tensor_peak_bytes == pytest.approx(allocated, rel=0.01)


def test_shapes():
    found = shapes(size(HERE / "darknet.cfg"))
    assert [found[index] for index in ("1", "2", "6", "8", "10", "12")] == [
        (4, 8, 32, 48), (4, 16, 32, 48), (4, 16, 1, 1), (4, 16, 32, 48), (4, 32, 8, 12), (4, 48, 32, 48),
    ]  # fmt: skip


def test_the_batch_is_one_subdivision_unless_the_job_gives_it(tmp_path):
    assert shapes(net(tmp_path, NET + CONV))["0"][0] == 4
    assert shapes(net(tmp_path, NET + CONV, batch_size=64))["0"][0] == 64


def test_random_trains_at_the_largest_size(tmp_path):
    fixed = NET + CONV + "[yolo]\nclasses=1\n"
    random = net(tmp_path, fixed + "random=1")
    assert random.breakdown == net(tmp_path, fixed, input_shape=[3, 608, 608]).breakdown
    assert shapes(random)["0"] == (4, 6, 416, 416)
    assert net(tmp_path, fixed + "random=1", task="infer").breakdown == net(tmp_path, fixed, task="infer").breakdown


def test_layers_before_stopbackward_have_no_deltas(tmp_path):
    free, stopped = (net(tmp_path, NET + CONV * 2 + more) for more in ("", "stopbackward=1"))
    assert 2 * stopped.breakdown["activation gradients"] == free.breakdown["activation gradients"]


def test_only_adam_has_state(tmp_path):
    assert "optimizer state" not in net(tmp_path, NET + CONV).breakdown
    parts = net(tmp_path, NET + "adam=1\n" + CONV).breakdown
    assert parts["optimizer state"] == 2 * parts["weights"]


def test_half_precision_adds_copies(tmp_path):
    assert net(tmp_path, NET + CONV, precision="fp16").tensor_peak_bytes > net(tmp_path, NET + CONV).tensor_peak_bytes


@pytest.mark.parametrize(
    ("text", "line", "problem"),
    [
        (NET + CONV + "[mystery]", 11, "'mystery' is an unknown layer type"),
        (NET + CONV + "[route]\nlayers=1", 11, "a cycle"),
        (NET + CONV + "[route]\nlayers=-2", 11, "before the first"),
        (NET + CONV + "[convol", 11, "cut short"),
        (NET + CONV + "[convolutional]\nfilters=", 11, "filters is missing"),
        (NET + "[convolutional]\nfilters=8\nsize=500", 7, "too small"),
        (NET + CONV + "[yolo]\nmask=0,1,2\nclasses=80", 11, "need filters=255"),
        (NET.replace("416", "wide") + CONV, 1, "not a whole number"),
        (CONV, 1, r"\[net\]"),
    ],
)
def test_an_error_names_its_line(tmp_path, text, line, problem):
    with pytest.raises(InputError, match=problem) as caught:
        net(tmp_path, text)
    assert caught.value.line == line


def test_the_original_allocates_for_training_even_to_predict(tmp_path):
    text = NET + (CONV + "batch_normalize=1\n") * 20
    fork, original = (net(tmp_path, text, task="infer", framework=name) for name in ("darknet", "darknet-original"))
    assert original.tensor_peak_bytes > 2 * fork.tensor_peak_bytes
    assert original.tensor_peak_bytes == net(tmp_path, text, task="infer", runtime="opencl").tensor_peak_bytes
