"""Config files as people save them, and as nobody would."""

import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprobe.errors import InputError
from gpuprobe.job.document import Document, parse_document
from gpuprobe.job.foreign.settings import with_settings_from
from gpuprobe.job.load import job_from_document, load_job
from gpuprobe.job.spec import Job
from tests.foreign import samples

CONFIGS = sorted({config for configs, _, _ in samples.EQUIVALENTS.values() for config in configs})

SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-8-mark": lambda text: text.encode("utf-8-sig"),
    "tabs": lambda text: text.replace("\n  ", "\n\t").encode(),
    "python-booleans": lambda text: (
        text.replace("true", "True").replace("false", "False").replace("null", "None").encode()
    ),
    "quoted-values": lambda text: re.sub(r"(?m): (\d+|true)(,?)$", r': "\1"\2', text).encode(),
    "hyphens": lambda text: re.sub(r"(?m)^\w+:", lambda key: key[0].replace("_", "-"), text).encode(),
    "upper-case": lambda text: re.sub(r"(?m)^\w+:|\bauto\b|bf16$", lambda word: word[0].upper(), text).encode(),
    "trailing-commas": lambda text: re.sub(r"(?<=\S)\n}", ",\n}", text).encode(),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_reads_like_the_clean_file(write, form):
    def settings_in(data):
        path.write_bytes(data)
        job = load_job(write("job.yaml", {"model": "llama", "from": path.name}))
        return {key: getattr(job, key) for key in job.__struct_fields__ if key != "assumptions"}

    path = write("config.yaml", "")
    for config in CONFIGS:
        assert settings_in(SAVED_AS[form](config)) == settings_in(config.encode())


DATA = [parse_document(config, "sample").data for config in CONFIGS]
NAMES = st.sampled_from(
    [
        *sorted({key for config in CONFIGS for key in re.findall(r'(\w+)"?:', config)}),
        *("fsdp", "batch_size", "model_config", "env", "ratio", "gpu_ids", "tp_size", "parallelism_config", ""),
        *("model_init_kwargs", "adapter_name_or_path", "infer_backend", "quantization_bit", "eval_sequence_len"),
    ]
)
WORDS = st.sampled_from(["auto", "", " ", "{", "{}", "/", ".", "\0", "a:b", "DEEPSPEED", "cpu", "x" * 5000, "\ud800"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers(-2, 5) | st.just(10**29) | st.floats() | WORDS | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=4,
)
DAMAGED = st.builds(dict.__or__, st.sampled_from(DATA), st.dictionaries(NAMES, VALUES, max_size=3))


@settings(max_examples=300)
@given(st.lists(DAMAGED, min_size=1, max_size=2))
def test_any_values_give_settings_or_a_clear_error(configs):
    documents = [Document("config.yaml", config, {}) for config in configs]
    with suppress(InputError):
        assert with_settings_from(documents, {}, Job()).recipe
    with suppress(InputError):
        job = job_from_document(documents[0], ["model=someone/model"])
        assert job.batch_size is None or job.batch_size >= 1
