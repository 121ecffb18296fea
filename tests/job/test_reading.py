"""A job file as people really save or type it reads like a clean one."""

import json
import os

import pytest
from msgspec.structs import replace

from gpuprobe.job.load import job_from_mapping, load_job
from gpuprobe.job.spec import Headroom, Lora
from gpuprobe.units import GIB

CLEAN = """\
name: café
model: config.json
batch_size: 32
seq_len: 1000
precision: bf16
gradient_checkpointing: true
input_shape: [3, 224, 224]
headroom: 12GB
lora:
  rank: 16
  targets: [q_proj, v_proj]
"""


@pytest.fixture
def load(tmp_path):
    def load(content, *overrides):
        path = tmp_path / "job.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return replace(load_job(path, overrides), places={})

    return load


def test_a_clean_file(load):
    job = load(CLEAN)
    assert (job.name, job.batch_size, job.seq_len, job.input_shape) == ("café", 32, 1000, (3, 224, 224))
    assert job.headroom == Headroom(size=12 * 10**9)
    assert job.lora == Lora(rank=16, targets=("q_proj", "v_proj"))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"])
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(load, encoding, line_end):
    assert load(CLEAN.replace("\n", line_end).encode(encoding)) == load(CLEAN)


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("batch_size", "batch-size"),
        ("batch_size", "BatchSize"),
        ("32", '"32"'),
        ("32", "32.0"),
        ("32", "032"),
        ("1000", "1e3"),
        ("1000", "1,000"),
        ("1000", "1_000"),
        ("bf16", "BF16"),
        ("bf16", "bfloat16"),
        ("bf16", "\u201cbf16\u201d"),
        ("true", "Yes"),
        ("[3, 224, 224]", "3x224x224"),
        ("[3, 224, 224]", "(3, 224, 224)"),
        ("12GB", "12 gb"),
        ("[q_proj, v_proj]", "q_proj, v_proj"),
        ("\n  ", "\n\t"),
        (": ", ":\u00a0"),
        ("\n", "  # note\n"),
        ("name", "---\nname"),
    ],
)
def test_spellings(load, clean, typed):
    assert load(CLEAN.replace(clean, typed)) == load(CLEAN)


@pytest.mark.parametrize(
    ("size", "expected"), [("12GiB", 12 * GIB), ("12Gi", 12 * GIB), ("12G", 12 * GIB), ("1.5GB", 15 * 10**8)]
)
def test_units(load, size, expected):
    assert load(f"memory: {size}").memory == expected


def test_json_with_tabs(load):
    assert load(json.dumps({"memory": "1GiB", "gpus": 2}, indent="\t")) == load("memory: 1GiB\ngpus: 2")


def test_a_version_keeps_its_trailing_zero(load):
    assert load("memory: 1G\nversions: {torch: 2.10}").versions == {"torch": "2.10"}


def test_overrides_replace_extend_and_remove(load):
    job = load(CLEAN, "batch-size=2", "lora.rank=8", "precision=")
    assert (job.batch_size, job.precision) == (2, None)
    assert job.lora == Lora(rank=8, targets=("q_proj", "v_proj"))


def test_a_command_is_split_without_a_shell(load):
    assert load("memory: 1G\ncommand: python train.py --name 'a b' $HOME").command == (
        ("python", "train.py", "--name", "a b", "$HOME")
    )


@pytest.mark.parametrize(
    "text",
    [
        "|\n  python a.py \\\n    --name 'x y' \\\n    --n 1\n",
        "|\n  # train\n  python a.py \\  \n    --name 'x y' --n 1  # it's short\n\n",
        '|\n  python a.py\n    --name "x \\\n  y"\n    --n 1',
        ">\n  python a.py \\\n  --name 'x y' \\\n  --n 1",
    ],
)
def test_a_command_over_several_lines(load, text):
    assert load(f"memory: 1G\ncommand: {text}").command == ("python", "a.py", "--name", "x y", "--n", "1")


def test_quotes_keep_operators_and_line_ends(load):
    job = load("memory: 1G\ncommand: |\n  python -c 'a\n  b # c' '|' \";\"")
    assert job.command == ("python", "-c", "a\nb # c", "|", ";")


def test_a_name_that_is_not_utf8(load):
    name = os.fsdecode(b"caf\xe9.json")
    assert load(CLEAN, f"model={name}").model == job_from_mapping({"model": name}).model == name


def test_a_whole_batch_can_become_accumulation(load):
    assert load(CLEAN, f"gradient_accumulation={2048 * 1024}").gradient_accumulation == 2**21


@pytest.mark.parametrize("written", ["b7000", "7000"])
def test_a_build_number_is_a_version(load, written):
    assert load(CLEAN, f"versions={{llama.cpp: {written}}}").versions == {"llama.cpp": written}
    assert load(CLEAN, f"versions.llama.cpp={written}").versions == {"llama.cpp": written}


def test_a_mapping_reads_like_a_file():
    job = job_from_mapping({"Memory": "2 GiB", "kernels": [{"name": "k", "local_size": (16, 16)}]})
    assert (job.memory, job.kernels[0].local_size) == (2 * GIB, (16, 16))


def test_json_with_comments_and_escaped_emoji(load):
    job = load(
        '// sizes\n{\n  // the need\n  "memory": "1GiB", // per GPU\n  "name": "a // \\ud83d\\ude00 \\\\ud83d"\n}'
    )
    assert (job.memory, job.name) == (GIB, "a // \U0001f600 \\ud83d")


def test_a_job_pasted_with_its_markdown_fence(load):
    assert load(f"```yaml\n{CLEAN}```\n") == load(CLEAN)
