"""Bad input gets an error that names the cause, the file and the line."""

import contextlib
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprobe.errors import InputError
from gpuprobe.job.load import declared_job, job_from_mapping, load_job
from gpuprobe.job.schema import KEYS

ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}, *a{n - 1}]\n" for n in range(1, 30))


@pytest.mark.parametrize(
    ("content", "line", "key", "says"),
    [
        ("memory: 1G\nbatch_sise: 2", 2, "batch_sise", "did you mean 'batch_size'"),
        ("model: m\n\noptimizer: adamww", 3, "optimizer", "did you mean 'adamw'"),
        ("model: m\nlora:\n  rank: 4\n  target: [q]", 4, "lora.target", "did you mean 'targets'"),
        ("memory: 12", 1, "memory", "no unit"),
        ("memory: -1GiB", 1, "memory", "negative"),
        ("memory: 1e30GiB", 1, "memory", "more than any device"),
        ("memory: 1,500 GB", 1, "memory", "comma"),
        ("model: m\nbatch_size: -4", 2, "batch_size", "must be from 1"),
        ("model: m\nbatch_size: 2.5", 2, "batch_size", "whole number"),
        ("model: m\nbatch_size: .nan", 2, "batch_size", "whole number"),
        ("model: m\nbatch_size: true", 2, "batch_size", "whole number"),
        ("memory: 1G\nmemory: 2G", 2, "memory", "given twice"),
        ("model: m\nbatch_size: 1\nBatch-Size: 2", 3, "Batch-Size", "given twice"),
        ("model: m\ntask: infer\noptimizer: adam", 3, "optimizer", "is for training"),
        ("model: m\ngpus: 3\ntensor_parallel: 2", 3, "tensor_parallel", "not a multiple"),
        ("memory: 1G\nlargest_allocation: 2G", 2, "largest_allocation", "more than"),
        ("memory: 1G\ncommand: a | b", 2, "command", "no shell"),
        ("memory: 1G\nfrom: gone.json", 2, "from", "no file"),
        ("memory: 1G\nkernels:\n- name: k\n  local_size: 0", 4, "kernels.0.local_size.0", "must be from 1"),
        ("name: x", None, "memory", "needs `memory`"),
        ("", 1, None, "is empty"),
        ("memory:12GiB", 1, None, "`key: value`"),
        ("memory: 1G\n  gpus: [", 2, None, "not valid YAML"),
        ("lora:\n\trank: 1\n  dropout: 0", 3, None, "tabs and spaces"),
        ("memory: 1G\n---\nmemory: 2G", 3, None, "second document"),
        pytest.param("a: " + "[" * 5000, 1, None, "nest", id="deep"),
        pytest.param(ALIAS_BOMB, 10, None, "aliases", id="alias bomb"),
        pytest.param(f"name: &n {'x' * 32_000}\nkernels: [{'*n,' * 11_000}]", 2, None, "larger than", id="long alias"),
        pytest.param(f"a: &n {{? {'x' * 32_000} : 1}}\nb: [{'*n,' * 40}]", 2, None, "larger than", id="long key"),
        ("memory: 1G\ncommand: |\n  cd src\n  python train.py", 2, "command", "second command"),
        pytest.param("memory: 1G\n#" + "x" * 2**20, None, None, "larger than", id="large"),
    ],
)
def test_the_error_names_the_place(tmp_path, content, line, key, says):
    path = tmp_path / "job.yaml"
    path.write_text(content)
    with pytest.raises(InputError) as caught:
        load_job(path)
    assert says in caught.value.problem
    assert (caught.value.file, caught.value.line, caught.value.key or None) == (str(path), line, key)


@pytest.mark.parametrize("key", ["model", "from", "python", "inputs", "step"])
def test_a_job_from_the_network_names_no_file(key):
    with pytest.raises(InputError, match="declared figures only"):
        declared_job(json.dumps({"memory": "1GiB", key: "x"}).encode())


_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12) | st.sampled_from(["1GiB", "50%"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["rank", "targets", "name", "local_size", "torch", "x"]), inner, max_size=3)
    ),
    max_leaves=6,
)


@settings(max_examples=400)
@given(st.sampled_from(list(KEYS)), _VALUES)
def test_any_value_gives_a_job_or_an_error_that_names_the_file(key, value):
    try:
        job = job_from_mapping({"memory": "1GiB", key: value})
    except InputError as error:
        message = str(error)
    else:
        message = job.file
    assert message.startswith("job") or key == "from"


@settings(max_examples=400)
@given(st.binary(max_size=60) | st.text("memory: 1G\n\t-[]{}&*!|>'\"#,?<%@\\", max_size=40).map(str.encode))
def test_any_bytes_give_a_job_or_an_input_error(data):
    with contextlib.suppress(InputError):
        assert declared_job(data).memory > 0


def test_repeated_text_counts_towards_the_limit_wherever_the_job_comes_from():
    with pytest.raises(InputError, match="larger than"):
        declared_job(f"memory: 1G\nkernels: [&k {{name: {'x' * 32_000}}}, {'*k,' * 11_000}]".encode())
    with pytest.raises(InputError, match="larger than"):
        job_from_mapping({"memory": "1G", "kernels": [{"name": "x" * 32_000}] * 11_000})


def test_a_mapping_that_holds_itself_is_an_input_error():
    arguments = {}
    arguments["again"] = arguments
    with pytest.raises(InputError, match="plain values"):
        job_from_mapping({"model": "m", "model_args": arguments})
