import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuprobe import api
from gpuprobe.admit.catalogue import what_if
from gpuprobe.cli.device_table import snapshot_text
from gpuprobe.errors import InputError
from gpuprobe.probe.saved import parse_snapshot, read_snapshot
from gpuprobe.units import GIB

HOST = what_if("A100", 2)
TEXT = msgspec.json.format(msgspec.json.encode(HOST)).decode()


def with_first_device(**values):
    document = json.loads(TEXT)
    document["devices"][0] |= values
    return json.dumps(document).encode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_snapshot_reads_back_as_a_replay(encoding):
    snapshot = parse_snapshot(TEXT.replace("\n", "\r\n").encode(encoding), "host.json")
    assert snapshot == msgspec.structs.replace(HOST, origin="replay")


def test_a_snapshot_of_format_1_keeps_its_fields_and_its_meaning():
    """The file is what the first release printed over the rigs. Never regenerate it."""
    path = Path(__file__).with_name("formats") / "v1" / "devices.json"
    saved, read = json.loads(path.read_text()), json.loads(msgspec.json.encode(read_snapshot(path)))
    pairs = [pair for part in ("devices", "backends", "leases") for pair in zip(saved[part], read[part], strict=True)]
    for old, new in pairs:
        pairs += zip(old.pop("processes", None) or (), new.get("processes") or (), strict=True)
        assert old.items() <= new.items()
    margins = [
        api.preflight({"memory": "10GiB", "runtime": runtime}, snapshot=path, choose_any=True).margin_bytes
        for runtime in ("cuda", "hip")
    ]
    assert margins == [40 * GIB, 50 * GIB]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "host.json: is empty"),
        (b'{\n"schema": 1,\n"host" 3}', "host.json:3: JSON is malformed"),
        (b'{"schema": 2}', "has schema 2"),
        (b'{"schema": 1, "error": "no such option"}', "no such option"),
        (b"[]", "is not a snapshot"),
        (b'{"x":' + b"[" * 100_000, "host.json"),
        (with_first_device(free_bytes="lots"), "$.devices[0].free_bytes"),
        (with_first_device(uuid="what-if-1"), "same uuid"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file_is_named_with_its_fault(data, words):
    with pytest.raises(InputError) as raised:
        parse_snapshot(data, "host.json")
    assert words in str(raised.value)


def test_a_missing_file_is_an_input_error(tmp_path):
    with pytest.raises(InputError, match="cannot be read"):
        read_snapshot(tmp_path / "none.json")


@pytest.mark.parametrize("values", [{"free_bytes": 2**50}, {"free_bytes": -1}, {"total_bytes": 0}])
def test_impossible_memory_is_unknown(values):
    assert parse_snapshot(with_first_device(**values), "host.json").devices[0].free_bytes is None


@pytest.mark.parametrize("unclaimed", [None, -5])
def test_a_lease_counts_in_full_unless_the_file_says_what_it_has_claimed(unclaimed):
    device = parse_snapshot(with_first_device(leased_bytes=2**30, unclaimed_bytes=unclaimed), "host.json").devices[0]
    assert device.available_bytes == device.free_bytes - 2**30


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.just(10**400) | st.floats() | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["cuda", "pid", "source"]), inner),
    max_leaves=4,
)
EDITED = st.builds(
    lambda key, value: with_first_device(**{key: value}), st.sampled_from(HOST.devices[0].__struct_fields__), VALUES
)
SPLICED = st.builds(
    lambda at, cut, noise: TEXT.encode()[:at] + noise + TEXT.encode()[at + cut :],
    st.integers(0, len(TEXT)),
    st.integers(0, 20),
    st.binary(max_size=5),
)


@settings(max_examples=300)
@given(EDITED | SPLICED)
def test_any_file_gives_a_table_or_a_clear_error(data):
    try:
        snapshot = parse_snapshot(data, "host.json")
    except InputError:
        return
    assert "replay" in snapshot_text(snapshot)
