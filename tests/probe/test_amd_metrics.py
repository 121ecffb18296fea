"""MI300's gpu_metrics table, laid out by ctypes from the kernel's declarations."""

import struct
from ctypes import Structure, c_uint8, c_uint16, c_uint32, c_uint64

import pytest

from gpuprobe.backends.amd_metrics import Metrics

U16, U32, U64 = c_uint16, c_uint32, c_uint64


def table(revision, **values):
    """Fields that are not given hold all ones, as the kernel leaves them."""

    def since(first, *fields):
        return list(fields) if revision >= first else []

    class Partition(Structure):
        _fields_ = [
            *[("busy", U32 * 8), ("jpeg", U16 * (40 if revision == 8 else 32)), ("vcn", U16 * 4), ("acc", U64 * 8)],
            *since(7, ("limited", U64 * (32 if revision == 8 else 8))),
        ]

    early = revision < 6
    residencies = [(name, U32) for name in ("cycles", "prochot", "ppt", "socket", "vr", "hbm")]

    class Table(Structure):
        _fields_ = [
            *[("size", U16), ("format", c_uint8), ("revision", c_uint8), ("hotspot", U16), ("memory", U16)],
            *[("vrsoc", U16), ("watts", U16), ("gfx", U16), ("umc", U16)],
            *([("vcn", U16 * 4), *since(5, ("jpeg", U16 * 32))] if early else since(7, ("bandwidth", U64))),
            *[("energy", U64), ("clock", U64), *([("throttle", U32)] if early else residencies), ("lock", U32)],
            *[("width", U16), ("speed", U16), ("xgmi", U16 * 2), ("activity", U32 * 2), ("pcie", U64 * 5)],
            *[*since(5, ("naks", U32 * 2)), ("read", U64 * 8), ("written", U64 * 8)],
            *since(7, ("links", U16 * 8), ("padding", U16)),
            *[("stamp", U64), ("gfxclk", U16 * 8), ("clocks", U16 * 12), ("uclk", U16), ("count", U16)],
            *since(6, ("partitions", Partition * 8)),
        ]

    built = Table.from_buffer_copy(b"\xff" * 8192)
    built.format, built.revision = 1, revision
    for name, value in values.items():
        setattr(built, name, value)
    return built


@pytest.mark.parametrize("revision", [4, 5, 6, 7, 8])
def test_each_layout_gives_the_links_and_the_energy(tmp_path, revision):
    built = table(revision, memory=55, energy=3 * 2**16, width=8, speed=320)
    built.read[1], built.read[7], built.written[1] = 1, 2, 5
    links = {}
    if revision >= 7:
        built.links[1:4] = 1, 1, 0
        links = {"interconnect_links": {"up": 2, "down": 1}}
    (tmp_path / "gpu_metrics").write_bytes(built)
    assert Metrics(tmp_path).read() == {
        "memory_temperature_celsius": 55,
        "energy_joules": 3,
        "pcie_link_width": 8,
        "pcie_generation": 5,
        "interconnect_bytes": {"receive": 3072, "transmit": 5120},
        **links,
    }


@pytest.mark.parametrize("revision", [6, 7, 8])
def test_a_reason_is_active_when_its_residency_grows_and_each_partition_has_its_own_load(tmp_path, revision):
    metrics, built = Metrics(tmp_path), table(revision, cycles=10, ppt=4, hbm=7)
    built.partitions[1].busy[:2] = 40, 60
    (tmp_path / "gpu_metrics").write_bytes(built)
    assert "throttle" not in metrics.read()
    built.cycles, built.hbm = 20, 8
    (tmp_path / "gpu_metrics").write_bytes(built)
    assert metrics.read()["throttle"] == metrics.read()["throttle"] == {"power": False, "hbm_thermal": True}
    assert (metrics.utilization(0, 4), metrics.utilization(1, 4)) == (None, 0.5)


def test_the_self_describing_layout_is_read_even_when_cut_short(tmp_path):
    fields = [(3, 2, "H", [500]), (1, 2, "H", [55]), (40, 4, "I", [10, 30, 50, 70]), (7, 6, "Q", [2**16])]
    data = struct.pack("=HBBi", 0, 1, 9, len(fields))
    for name, kind, form, values in fields:
        data += struct.pack(f"=Q{len(values)}{form}", kind << 20 | name << 10 | len(values), *values)
    (tmp_path / "gpu_metrics").write_bytes(data[:-1])
    metrics = Metrics(tmp_path)
    assert (metrics.read(), metrics.utilization(1, 2)) == ({"memory_temperature_celsius": 55}, 0.6)
