"""A snapshot as text."""

from __future__ import annotations

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby

import click

from gpuprobe.cli.output import bar, table, width, wrap
from gpuprobe.snapshot import Backend, Device, Lease, Limits, Process, Snapshot
from gpuprobe.text import printable
from gpuprobe.units import GIB, format_size

Numbered = dict[str, Device]

_UNKNOWN = "-"
_MOST_PROCESSES = 8
_STATE_COLOURS = {"up": "green", "down": "red"}


def snapshot_text(snapshot: Snapshot) -> str:
    devices = _numbered(snapshot.devices)
    # A divided card's own row holds its sensors.
    rows = devices | {f"{card.index}*": card for card in snapshot.cards}
    sections = [_title(snapshot)]
    if devices:
        # The states come last, which may be off the screen.
        down = ", ".join(backend.name for backend in snapshot.backends if backend.state == "down")
        sections.append(down and click.style(wrap(f"Devices may be missing. Down: {down}"), fg="red"))
        sections += (_memory_table(rows), "\n".join(_notes(rows, snapshot.leases)), _process_table(devices))
        sections += (_identity_table(devices), "\n".join(_limit_lines(devices)))
    sections.append("\n".join(_backend_line(backend) for backend in snapshot.backends if backend.state != "skipped"))
    if snapshot.origin == "live" and (not devices or any(backend.state == "down" for backend in snapshot.backends)):
        sections.append("`gpuprobe doctor` says why, and how to fix it.")
    return "\n\n".join(filter(None, sections))


def _numbered(devices: Sequence[Device]) -> Numbered:
    """MIG slices share their card's index, so they are 0.0, 0.1 and so on."""
    sharing, seen = Counter(device.index for device in devices), Counter[int]()
    numbered = {}
    for device in devices:
        numbered[f"{device.index}.{seen[device.index]}" if sharing[device.index] > 1 else str(device.index)] = device
        seen[device.index] += 1
    return numbered


def _title(snapshot: Snapshot) -> str:
    count = len(snapshot.devices)
    when = time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(snapshot.time))
    replay = "" if snapshot.origin == "live" else f" ({snapshot.origin}, not live)"
    return click.style(
        wrap(f"{snapshot.host}: {count or 'no'} device{'s' * (count != 1)} at {when}{replay}"), bold=True
    )


def _fitted(header: Sequence[str], rows: Iterable[Sequence[str]], align: str, loose: int) -> str:
    """A table whose column `loose` gives way, so that the lines fit the terminal."""
    lines = [[click.style(title, bold=True) for title in header], *map(list, rows)]
    columns = (max(len(click.unstyle(cell)) for cell in column) + 2 for column in zip(*lines, strict=True))
    room = max(8, width() - sum(size for position, size in enumerate(columns) if position != loose))
    for line in lines[1:]:
        # The end of a card's name says most: its size, or a slice's profile.
        if len(cell := line[loose]) > room:
            line[loose] = cell[: room - 3] + "..." if loose == len(line) - 1 else "..." + cell[3 - room :]
    return table(lines, align)


def _memory_table(devices: Numbered) -> str:
    rows = (
        (
            number,
            printable(device.name),
            _memory_bar(device, divided=number.endswith("*")),
            _figure(device.free_bytes, 1 / GIB, ".1f"),
            _figure(device.total_bytes, 1 / GIB, ".1f"),
            _figure(device.utilization_ratio, 1, ".0%"),
            _figure(device.temperature_celsius, 1, ".0f", " C"),
            _figure(device.power_watts, 1, ".0f", " W"),
        )
        for number, device in devices.items()
    )
    return _fitted(("#", "Name", "Memory", "Free GiB", "Total", "Util", "Temp", "Power"), rows, "><<>>>>>", loose=1)


def _figure(value: float | None, factor: float, form: str, unit: str = "") -> str:
    return _UNKNOWN if value is None else f"{value * factor:{form}}{unit}"


def _memory_bar(device: Device, *, divided: bool) -> str:
    if not device.up:
        return click.style("down", fg="red", bold=True)
    if divided:
        return "whole card"
    if device.free_bytes is None or not device.total_bytes:
        return "unknown"
    share = 1 - device.free_bytes / device.total_bytes
    return click.style(bar(share, 10), fg="red" if share > 0.9 else "yellow" if share > 0.6 else "green")


def _notes(devices: Numbered, leases: Sequence[Lease]) -> Iterator[str]:
    for number, device in devices.items():
        notes = [*["cannot take work"] * (device.healthy is False), *device.problems, *device.warnings]
        if device.type == "cpu":
            notes.append("a CPU, which takes only jobs with `runtime: opencl`")
        elif device.unified_memory:
            notes.append("unified memory: what is free is what the host has available")
        if device.compute_mode not in (None, "default"):
            notes.append(f"compute mode {device.compute_mode}")
        if reasons := [reason for reason, active in device.throttle.items() if active]:
            notes.append(f"throttled by {', '.join(reasons)}")
        if errors := device.ecc_errors.get("uncorrected"):
            notes.append(f"uncorrected ECC errors: {errors}")
        if device.last_xid is not None:
            notes.append(f"last XID {device.last_xid}")
        if device.lease_problem:
            notes.append(device.lease_problem)
        notes += (
            f"{format_size(lease.leased_bytes)} leased to {lease.name or 'a job'} of {lease.user or 'someone'}, "
            f"{format_size(lease.unclaimed_bytes)} of it not yet taken"
            for lease in leases
            if lease.uuid == device.uuid
        )
        if notes:
            yield wrap("; ".join(notes), f"{number}: ")


def _process_table(devices: Numbered) -> str:
    rows = []
    for number, device in devices.items():
        largest = sorted(device.processes or (), key=lambda process: -(process.used_bytes or 0))
        for process in largest[:_MOST_PROCESSES]:
            size, user = format_size(process.used_bytes), printable(process.user or _UNKNOWN)
            rows.append((number, str(process.pid), user, size, printable(_description(process))))
        if rest := largest[_MOST_PROCESSES:]:
            rows.append((number, "", "", "", f"and {len(rest)} more, which --json lists"))
    return _fitted(("#", "PID", "User", "Memory", "Process"), rows, ">><><", loose=4) if rows else ""


def _description(process: Process) -> str:
    places = {"job": process.slurm_job, "pod": process.pod, "container": None if process.pod else process.container}
    return ", ".join([process.name or _UNKNOWN, *(f"{kind} {name}" for kind, name in places.items() if name)])


def _identity_table(devices: Numbered) -> str:
    rows = (
        [
            printable(cell or _UNKNOWN)
            for cell in (number, device.uuid, device.pci_bus_id, device.architecture, device.driver_version)
        ]
        for number, device in devices.items()
    )
    return _fitted(("#", "UUID", "PCI", "Arch", "Driver"), rows, "><<<<", loose=4)


def _limit_lines(devices: Numbered) -> Iterator[str]:
    alike: dict[tuple[str, Limits], list[str]] = {}
    for number, device in devices.items():
        for entry in device.limits.items():
            alike.setdefault(entry, []).append(number)
    for (runtime, limits), numbers in alike.items():
        sizes = "x".join(map(str, limits.max_work_item_sizes or ())) or "unknown"
        yield wrap(f"{runtime} limits on {_ranges(numbers, list(devices))} ({limits.source})")
        yield wrap(
            f"allocation {format_size(limits.max_allocation_bytes)}, "
            f"work-group {limits.max_work_group_size or 'unknown'} ({sizes}), "
            f"local memory {format_size(limits.local_memory_bytes)}",
            "  ",
        )


def _ranges(chosen: Sequence[str], every: Sequence[str]) -> str:
    runs = (list(run) for is_chosen, run in groupby(every, set(chosen).__contains__) if is_chosen)
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else run[0] for run in runs)


def _backend_line(backend: Backend) -> str:
    start = f"{printable(backend.name):<8}{backend.state:<8}"
    line = wrap(backend.detail, start) if backend.detail else start.rstrip()
    return click.style(line, fg=_STATE_COLOURS.get(backend.state), dim=backend.state == "absent" or None)
