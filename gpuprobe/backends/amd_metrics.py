"""amdgpu's `gpu_metrics` file: a binary table that the card's firmware fills in, whose layout has many versions.

The layouts are those of drivers/gpu/drm/amd/include/kgd_pp_interface.h in Linux.
"""

from __future__ import annotations

import functools
import struct

from gpuprobe.backends.base import known, read_bytes

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading

    # Name -> values. Those that the firmware leaves at all ones are left out.
    Table = dict[str, list[int]]

# Each field is NAME:FORMAT, aligned as in C. Those with no name are skipped.
_RADEON = "_:H hotspot:H memory:H _:7H energy:Q _:Q _:14H _:I _:H width:H speed:H _:H _:2I _:4H _:2Q throttlers:Q"
_START, _LINK = "hotspot:H memory:H _:4H", "_:I width:H speed:H _:2H _:2I _:5Q"
_RESIDENCIES, _XGMI = "cycles:I prochot:I power:I thermal:I vr_thermal:I hbm_thermal:I", "read:8Q written:8Q"
_LATEST = f"{_START} _:Q energy:Q _:Q {_RESIDENCIES} {_LINK} _:2I {_XGMI} links:8H _:H"


def _partitions(rest: str) -> str:
    return "_:Q _:22H " + " ".join(f"_:0Q busy{number}:8I {rest}" for number in range(8))


_LAYOUTS = {
    **dict.fromkeys((1, 2, 3), _RADEON),
    4: f"{_START} _:4H energy:Q _:Q _:I {_LINK} {_XGMI}",
    5: f"{_START} _:36H energy:Q _:Q _:I {_LINK} _:2I {_XGMI}",
    6: f"{_START} energy:Q _:Q {_RESIDENCIES} {_LINK} _:2I {_XGMI} {_partitions('_:36H _:8Q')}",
    7: f"{_LATEST} {_partitions('_:36H _:16Q')}",
    8: f"{_LATEST} {_partitions('_:44H _:40Q')}",
}
# Version 1.9 describes itself. These are its numbers for the same fields, and its formats by number.
_SELF_DESCRIBING, _FORMATS = 9, "BbHhIiQq"
_ATTRIBUTES = {
    0: "hotspot", 1: "memory", 7: "energy", 9: "cycles", 10: "prochot", 11: "power", 12: "thermal", 13: "vr_thermal",
    14: "hbm_thermal", 16: "width", 17: "speed", 29: "read", 30: "written", 31: "links", 40: "busy",
}  # fmt: skip
_REASONS = ("prochot", "power", "thermal", "vr_thermal", "hbm_thermal")
_THROTTLER_BITS = {"power": 0xFFFF, "current": 0xFFFF << 16, "thermal": 0xFFFFFF << 32}
# RDNA 3 and 4 firmware sets this bit even when idle, so it is believed only of a card that is hot.
_HOTSPOT_BIT, _HOT_CELSIUS = 1 << 36, 100


class Metrics:
    """One card's table. MI300 only counts the time that it was throttled, so the last table is kept to compare."""

    def __init__(self, folder: str) -> None:
        self._path = f"{folder}/gpu_metrics"
        self._table: Table = {}
        self._throttle: dict[str, bool] = {}

    def read(self) -> Reading:
        """The card's fields that the table has."""
        before, table = self._table, _decode(read_bytes(self._path) or b"")
        self._table = table
        one = {name: values[0] for name, values in table.items()}
        if "throttlers" in one:
            status = one["throttlers"] & ~(_HOTSPOT_BIT * (one.get("hotspot", 0) < _HOT_CELSIUS))
            self._throttle = {reason: bool(status & bits) for reason, bits in _THROTTLER_BITS.items()}
        elif "cycles" not in table or table["cycles"] != before.get("cycles"):
            self._throttle = {
                name: table[name] != before[name] for name in _REASONS if name in table and name in before
            }
        moved = {"receive": table.get("read"), "transmit": table.get("written")}
        states = table.get("links", [])
        reading = {
            "throttle": self._throttle,
            "memory_temperature_celsius": one.get("memory"),
            "energy_joules": one.get("energy", 0) / 2**16,
            "pcie_link_width": one.get("width"),
            "pcie_generation": pcie_generation(one.get("speed", 0) / 10),
            "interconnect_bytes": known(**{way: sum(sizes) * 1024 if sizes else None for way, sizes in moved.items()}),
            "interconnect_links": {"up": states.count(1), "down": states.count(0)} if states else {},
        }
        return {field: value for field, value in reading.items() if value}

    def utilization(self, partition: int, partitions: int) -> float | None:
        """One partition's, as of the last `read`: the mean over its dies."""
        dies = self._table.get("busy", [])
        each = len(dies) // partitions
        busy = self._table.get(f"busy{partition}") or dies[partition * each : (partition + 1) * each]
        return sum(busy) / len(busy) / 100 if busy else None


def pcie_generation(gigatransfers: float) -> int | None:
    return {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}.get(gigatransfers)


def _decode(data: bytes) -> Table:
    # The header is the size, the format (1 for discrete cards and MI300A) and its revision.
    if len(data) < 8 or data[2] != 1:
        return {}
    table = {}
    for name, form, offset in _described_fields(data) if data[3] == _SELF_DESCRIBING else _fixed_fields(data[3]):
        if offset + struct.calcsize(form) <= len(data):
            missing = 256 ** struct.calcsize(form[-1]) - 1
            if values := [value for value in struct.unpack_from(form, data, offset) if value != missing]:
                table[name] = values
    return table


@functools.cache
def _fixed_fields(revision: int) -> list[tuple[str, str, int]]:
    """The name, format and offset of each field that is read."""
    fields, so_far = [], "HBB"
    for name, form in (field.split(":") for field in _LAYOUTS.get(revision, "").split()):
        so_far += form
        if name != "_":
            fields.append((name, form, struct.calcsize(so_far) - struct.calcsize(form)))
    return fields


def _described_fields(data: bytes) -> list[tuple[str, str, int]]:
    """After the header and a count, each field is eight bytes that describe it and then its values, unaligned."""
    fields, offset = [], 8
    for _ in range(int.from_bytes(data[4:8], "little")):
        code = int.from_bytes(data[offset : offset + 8], "little")
        if offset + 8 > len(data) or (kind := code >> 20 & 0xF) >= len(_FORMATS):
            break
        form = f"={code & 0x3FF}{_FORMATS[kind]}"
        if name := _ATTRIBUTES.get(code >> 10 & 0x3FF):
            fields.append((name, form, offset + 8))
        offset += 8 + struct.calcsize(form)
    return fields
