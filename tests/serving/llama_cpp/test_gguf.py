import random
import resource
import struct

import gguf
import pytest

from gpuprobe.errors import CannotTellError, GpuprobeError, InputError
from gpuprobe.estimator.serving.llama_cpp.files import local_header
from gpuprobe.estimator.serving.llama_cpp.footprint import footprint_on
from gpuprobe.estimator.serving.llama_cpp.gguf import LongArray, read_header
from gpuprobe.estimator.serving.llama_cpp.model import load_model
from gpuprobe.estimator.serving.llama_cpp.server import Server
from gpuprobe.estimator.serving.llama_cpp.settings import Settings
from gpuprobe.estimator.serving.llama_cpp.tensor_types import BY_NUMBER
from gpuprobe.snapshot import Device
from gpuprobe.units import GIB, MIB
from tests.serving.llama_cpp.models import F32, describe, write, write_model
from tests.support import gpuprobe


def read(data, size=None, **options):
    """`size` stands for a file whose weights follow `data`."""
    return read_header(lambda start, length: data[start : start + length], size or len(data), "m.gguf", **options)


def text(value):
    return struct.pack("<Q", len(value)) + value


def start(tensors=0, keys=0, version=3):
    return b"GGUF" + struct.pack("<IQQ", version, tensors, keys)


def tensor(*shape, kind=0):
    return start(tensors=1) + text(b"t") + struct.pack(f"<I{len(shape)}QIQ", len(shape), *shape, kind, 0)


def header_bytes(path):
    with open(path, "rb") as file:
        return file.read(MIB).rstrip(b"\0") + bytes(8)


def test_it_reads_what_llama_cpps_own_reader_does(model):
    header, theirs = local_header(model("deepseek2")), gguf.GGUFReader(model("deepseek2"))
    assert [(t.name, t.shape, t.size) for t in header.tensors] == [
        (t.name, tuple(t.shape), t.n_bytes) for t in theirs.tensors
    ]
    fields = {key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")}
    assert header.metadata == fields


def test_type_sizes_are_llama_cpps():
    # The package counts Q8_1's two scales as 32-bit, and ggml as 16-bit. No file stores that type.
    theirs = {kind: (kind.name.lower(), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items() if kind.name != "Q8_1"}
    assert {kind: BY_NUMBER[kind] for kind in theirs if kind <= max(BY_NUMBER)}.items() <= theirs.items()


@pytest.mark.parametrize("seed", range(20))
def test_a_vocabulary_is_passed_over_whatever_its_tokens(seed):
    generator = random.Random(seed)
    odd = [b"", b"\0", b"\0\0\0", b"a\0", b"\0b", b"x" * 255, b"x" * 256, b"x" * 300, b"y" * 70_000, bytes(16)]
    rarity = generator.choice([0, 0.001, 0.2])
    count = generator.choice([1, 2, 700, 5000])
    tokens = [
        generator.choice(odd) if generator.random() < rarity else b"w" * generator.randint(1, 20) for _ in range(count)
    ]
    array = struct.pack("<IIQ", 9, 8, count) + b"".join(map(text, tokens))
    data = (
        start(keys=3)
        + text(b"t.tokens")
        + array
        + text(b"t.merges")
        + array
        + text(b"t.last")
        + struct.pack("<II", 4, 7)
    )
    header = read(data, chunk=generator.choice([64, 5000, MIB]))
    assert header.metadata == {"t.tokens": LongArray(count), "t.merges": LongArray(count), "t.last": 7}


@pytest.mark.parametrize("odd", [[b"x" * 300] * 7, [b"a\0b"] * 7, [b"a" + bytes(7) + b"b"]])
def test_tokens_that_mislead_the_count_are_walked(odd):
    tokens = [b"word"] * 50 + odd + [b"word"] * 3000
    array = struct.pack("<IIQ", 9, 8, len(tokens)) + b"".join(map(text, tokens))
    data = start(keys=2) + text(b"t.tokens") + array + text(b"t.last") + struct.pack("<II", 4, 7)
    assert read(data).metadata == {"t.tokens": LongArray(len(tokens)), "t.last": 7}


ABSURD = {
    "not a GGUF file": b"version https://git-lfs.github.com/spec/v1\n",
    "does not start with GGUF": b"",
    "GGUF version 1": start(version=1),
    "big-endian": start(version=3 << 24),
    "tensors, and the limit": start(tensors=2**60),
    "metadata keys": start(keys=2**40),
    "bytes in a name": start(keys=1) + struct.pack("<Q", 2**62),
    "bytes in k": start(keys=1) + text(b"k") + struct.pack("<IQ", 8, 2**50),
    "strings in k": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 8, 2**33),
    "items in k": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 4, 2**60),
    "value type 9": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 9, 1),
    "larger than the limit": start(keys=1) + text(b"k") + struct.pack("<IIQ", 9, 12, 2**26),
    "power of two": start(keys=1) + text(b"general.alignment") + struct.pack("<II", 4, 0),
    "5 dimensions": tensor(1, 1, 1, 1, 1),
    "impossible type or shape": tensor(2**40, 2**40),
    "whole blocks of q4_k": tensor(100, kind=12),
    "is cut off": tensor(2**20, 2**20),
}


@pytest.mark.parametrize("problem", ABSURD)
def test_an_absurd_header_is_named(problem):
    with pytest.raises(InputError, match=f"^m.gguf: .*{problem}"):
        read(ABSURD[problem].ljust(100, b"\0"), GIB)


def test_an_absurd_header_in_a_huge_file_is_refused_under_a_memory_cap(tmp_path):
    with open(tmp_path / "m.gguf", "wb") as file:
        file.write(ABSURD["strings in k"])
        file.truncate(64 * GIB)

    def cap():
        resource.setrlimit(resource.RLIMIT_AS, (512 * MIB, 512 * MIB))

    done = gpuprobe("estimate", tmp_path / "m.gguf", preexec_fn=cap)
    assert (done.returncode, "Traceback" in done.stderr) == (2, False)
    assert "is damaged" in done.stderr


def test_a_type_from_a_fork_is_unknown():
    with pytest.raises(CannotTellError, match="ggml type 139"):
        read(tensor(256, kind=139), GIB)


def test_every_cut_is_an_error(tmp_path):
    data = header_bytes(write_model(tmp_path / "m.gguf", block_count=1))
    for length in range(4, len(data)):
        with pytest.raises(InputError, match="cut off"):
            read(data[:length])


@pytest.mark.parametrize("architecture", ["gemma4", "deepseek2", "granitehybrid", "qwen35"])
def test_damaged_headers_give_an_answer_or_one_of_our_errors(model, architecture):
    generator, data = random.Random(architecture), header_bytes(model(architecture))
    card = Device(uuid="u", index=0, name="T4", vendor="nvidia", total_bytes=2 * GIB, free_bytes=2 * GIB)
    outcomes = set()
    for _ in range(250):
        damaged = bytearray(data)
        for _ in range(generator.randint(1, 3)):
            # The metadata, which has the most ways to go wrong, is in the first kilobyte.
            at = generator.randrange(generator.choice([1200, len(data)]))
            damaged[at] = generator.choice([0, 1, 5, 6, 255, generator.randrange(256)])
        try:
            model = load_model(read(bytes(damaged), 4 * GIB))
            footprint = footprint_on(Server(model=model, settings=Settings(margins=(GIB,))), card, layers=True)
        except GpuprobeError:
            outcomes.add("error")
        else:
            assert min(footprint.breakdown.values(), default=0) >= 0
            outcomes.add("answer")
    assert outcomes == {"error", "answer"}


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"block_count": 0}, "llama.block_count: is 0"),
        ({"context_length": "long"}, "llama.context_length: is not a whole number"),
        ({"attention.head_count_kv": [4, 4]}, "has 2 entries for 12 layers"),
    ],
)
def test_bad_figures_are_named(tmp_path, changes, problem):
    with pytest.raises(InputError, match=problem):
        load_model(local_header(str(write_model(tmp_path / "m.gguf", **changes))))


def test_the_parts_of_a_split_model_must_all_be_there(tmp_path):
    metadata, tensors = describe()
    first = write(tmp_path / "m-00001-of-00002.gguf", metadata | {"split.count": 2}, tensors)
    with pytest.raises(InputError, match=r"m-00002-of-00002\.gguf: cannot be read"):
        local_header(str(first))
    second = write(tmp_path / "m-00002-of-00002.gguf", {"split.count": 2}, {"t.last": ((8,), F32)})
    assert len(local_header(str(first)).tensors) == len(tensors) + 1
    with pytest.raises(InputError, match=r"not the first part of its model; give m-00001-of-00002\.gguf"):
        local_header(str(second))
