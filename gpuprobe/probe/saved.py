"""Snapshots that `gpuprobe devices --json` printed, read back."""

from __future__ import annotations

import os
import re

import msgspec
from msgspec.structs import replace

from gpuprobe.errors import InputError
from gpuprobe.probe.validation import validated
from gpuprobe.snapshot import Device, Snapshot
from gpuprobe.text import decode, read_bytes
from gpuprobe.units import LARGEST_SIZE, MIB

LARGEST_SNAPSHOT = 16 * MIB
_LAST_TIME = 2**35
_HINT = "save one with `gpuprobe devices --json > FILE`"


class _Header(msgspec.Struct):
    schema: int | None = None
    error: str | None = None


def read_snapshot(path: str | os.PathLike[str]) -> Snapshot:
    return parse_snapshot(read_bytes(path, LARGEST_SNAPSHOT), os.fspath(path))


def parse_snapshot(data: bytes, source: str) -> Snapshot:
    """The snapshot in `data`, marked as a replay. Raises InputError."""
    # Editors, chat programs and DOS add these.
    text = decode(data).replace("\N{NO-BREAK SPACE}", " ").rstrip("\x1a\0 \n")
    if not text:
        raise InputError(f"is empty; {_HINT}", file=source)
    try:
        header = msgspec.json.decode(text, type=_Header, strict=False)
        if header.error:
            raise InputError(f"holds an error instead of devices: {header.error[:200]}", file=source)
        if header.schema != 1:
            found = "no schema" if header.schema is None else f"schema {header.schema}"
            raise InputError(f"has {found}, and this gpuprobe reads schema 1; {_HINT}", file=source)
        snapshot = msgspec.json.decode(text, type=Snapshot, strict=False)
    except (msgspec.ValidationError, RecursionError) as error:
        raise InputError(f"is not a snapshot: {error}; {_HINT}", file=source) from None
    except (msgspec.DecodeError, UnicodeError) as error:
        place = re.search(r" \(byte (\d+)\)", str(error))
        line = text.encode(errors="replace")[: int(place[1]) if place else None].count(b"\n") + 1
        raise InputError(str(error).replace(place[0] if place else "", ""), file=source, line=line) from None
    if not 0 <= snapshot.time <= _LAST_TIME:
        raise InputError("must be in Unix seconds", file=source, key="time")
    if len({device.uuid for device in snapshot.devices}) < len(snapshot.devices):
        raise InputError("two devices have the same uuid", file=source, key="devices")
    if snapshot.host_memory and not 0 <= snapshot.host_memory.available_bytes <= LARGEST_SIZE:
        raise InputError("available_bytes is impossible", file=source, key="host_memory")
    devices, cards = tuple(map(_restored, snapshot.devices)), tuple(map(validated, snapshot.cards))
    return replace(snapshot, origin="replay", devices=devices, cards=cards)


def _restored(device: Device) -> Device:
    device = validated(device)
    if device.leased_bytes and device.unclaimed_bytes is None:
        # With no word of what the leases have claimed, all of it may be still to come.
        return replace(device, unclaimed_bytes=device.leased_bytes)
    return device
