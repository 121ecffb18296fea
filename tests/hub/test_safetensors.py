"""Reading safetensors headers, sound and damaged."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprobe.errors import InputError
from gpuprobe.estimator.hub.files import open_model
from gpuprobe.estimator.hub.safetensors import INDEX, checkpoint_tensors
from gpuprobe.units import MIB
from tests.hub.server import safetensors_bytes, write_safetensors

SMALL = safetensors_bytes({"a": ("BF16", (4, 8)), "b": ("F32", (3,))})
MANY = {f"layers.{index}.weight": ("U8", (300,)) for index in range(1000)}


def read(folder):
    return checkpoint_tensors(open_model(str(folder)))


def with_header(entries):
    header = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + bytes(64)


def test_a_file_that_the_real_library_wrote(tmp_path):
    numpy = pytest.importorskip("numpy")
    save_file = pytest.importorskip("safetensors.numpy").save_file
    arrays = {"w": numpy.zeros((3, 5), "float16"), "mask": numpy.zeros(7, bool), "scale": numpy.zeros((), "float32")}
    save_file(arrays, tmp_path / "model.safetensors", metadata={"format": "np"})
    found = {name: (tensor.shape, tensor.size_bytes) for name, tensor in read(tmp_path).items()}
    assert found == {name: (array.shape, array.nbytes) for name, array in arrays.items()}


def test_only_headers_are_fetched_from_the_hub(hub):
    first, second = safetensors_bytes(MANY), safetensors_bytes({"head": ("BF16", (1000, 1000))})
    hub.models["a/b"] = {"model-00001-of-00002.safetensors": first, "model-00002-of-00002.safetensors": second}
    assert set(checkpoint_tensors(open_model("a/b"))) == {*MANY, "head"}
    ends = [int(wanted.rpartition("-")[2]) for _, path, wanted in hub.asked if path.endswith(".safetensors")]
    assert max(ends) < len(first) - 300_000


def test_the_index_chooses_between_two_copies(tmp_path):
    write_safetensors(tmp_path / "consolidated.safetensors", {"other": ("F32", (2,))})
    (tmp_path / "model-00001-of-00001.safetensors").write_bytes(SMALL)
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "model-00001-of-00001.safetensors"}}))
    assert set(read(tmp_path)) == {"a", "b"}


def test_part_of_a_checkpoint_is_not_taken_for_the_whole(tmp_path):
    (tmp_path / "model-00001-of-00002.safetensors").write_bytes(SMALL)
    assert read(tmp_path) is None


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is cut off: it has only 0 bytes"),
        (SMALL[:40], "cut off inside its header"),
        (SMALL[:-1], "is cut off: it holds 75 B of its 76 B"),
        (b"\xff" * 100, "its header claims"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (with_header([]), "damaged"),
        (with_header(b'{"a":' + b"[" * 100_000), "damaged"),
        (with_header({"a": {"dtype": "F32", "shape": [2**40, 2**40], "data_offsets": [0, 4]}}), "which is not"),
        (with_header({"a": {"dtype": "F32", "shape": [-1], "data_offsets": [4, 0]}}), "damaged"),
        (with_header(dict.fromkeys("ab", {"dtype": "U8", "shape": [4], "data_offsets": [0, 4]})), "overlap"),  # noqa: RUF024
        (with_header(b'{"a":{"dtype":"U8","shape":[' + b"1," * MIB + b'1],"data_offsets":[0,1]}}'), "damaged"),
        (with_header(b"{" + b'"":0,' * MIB + b'"":0}'), "more than 1,000,000 values"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named_within_a_memory_cap(tmp_path, data, message):
    (tmp_path / "model.safetensors").write_bytes(data)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=f"model.safetensors: .*{message}"):
            read(tmp_path)
        assert tracemalloc.get_traced_memory()[1] < 32 * MIB
    finally:
        tracemalloc.stop()


@settings(max_examples=500)
@given(st.integers(0, len(SMALL)), st.integers(0, 9), st.binary(max_size=8) | st.from_regex(rb"\A[-0-9e.,\[\]]{1,9}\Z"))
def test_any_bytes_give_tensors_that_fit_the_file_or_a_clear_error(tmp_path_factory, start, cut, junk):
    folder = tmp_path_factory.getbasetemp() / "fuzzed"
    folder.mkdir(exist_ok=True)
    data = SMALL[:start] + junk + SMALL[start + cut :]
    (folder / "model.safetensors").write_bytes(data)
    try:
        tensors = read(folder)
    except InputError:
        return
    assert sum(tensor.size_bytes for tensor in tensors.values()) <= len(data)
