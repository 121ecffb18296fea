"""The host dashboard: everything about one machine's devices."""

from __future__ import annotations

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.parts import HEALTH, HOST_UID, TENANT, Column, board, graph, listing, variable

_HOST = 'instance="$host"'
_CHOSEN = f'{{{_HOST}, gpu=~"$gpu"}}'
_GPU = "GPU {{gpu}}"
_LINK_BYTES = f"gpuprobe_interconnect_bytes_total{_CHOSEN}"


def _of(metric: str, *further_labels: str) -> str:
    return f"max by ({', '.join(('gpu', 'uuid', *further_labels))}) (gpuprobe_{metric}{_CHOSEN})"


def _of_slices(metric: str, *further_labels: str) -> str:
    """MIG slices share an index, so a graph tells them apart by the start of their UUID."""
    joined = f'label_join({_of(metric, *further_labels)}, "gpu", " ", "gpu", "uuid")'
    return f'label_replace({joined}, "gpu", "$1$2", "gpu", "([0-9]+)( MIG-.{{8}})? ?.*")'


def build() -> Dashboard:
    described_by = {"name": "Model", "architecture": "Architecture", "driver_version": "Driver"}
    devices = listing(
        "Devices",
        "A dash is a figure that the device does not report.",
        {"gpu": "GPU", **described_by, "uuid": "UUID"},
        [
            Column("", _of("device_info", *described_by)),
            Column(
                "Health",
                f'min by (gpu, uuid) ({{__name__=~"gpuprobe_device_(up|healthy)", {_CHOSEN[1:]})',
                words=HEALTH,
            ),
            Column("Available", _of("memory_available_bytes"), units.BytesIEC),
            Column("Total", _of("memory_total_bytes"), units.BytesIEC),
            Column("Leases", _of("leases")),
            Column("Processes", _of("processes")),
        ],
        height=10,
    )
    memory = [
        graph(title, description, {_GPU: _of_slices(f"memory_{part}_bytes")}, units.BytesIEC, width=8)
        for part, title, description in (
            ("used", "Used", "Memory that is allocated."),
            ("available", "Available", "Free memory, less what leases have yet to claim. Preflight decides on this."),
            ("leased", "Leased", "Memory that `gpuprobe run` has promised to jobs."),
        )
    ]
    processes = [
        graph(
            "Memory by user",
            "Summed over the chosen GPUs.",
            {"{{user}}": f"sum by (user) ({_of('tenant_memory_bytes', *TENANT)})"},
            units.BytesIEC,
            width=8,
            stacked=True,
        ),
        listing(
            "Tenants",
            "Who holds the memory now.",
            {"gpu": "GPU", **TENANT},
            [
                Column("Memory", _of("tenant_memory_bytes", *TENANT), units.BytesIEC),
                Column("Utilisation", _of("tenant_utilization_ratio", *TENANT), units.PercentUnit),
            ],
            largest_first="Memory",
            width=9,
        ),
        listing(
            "Processes",
            "Empty unless the daemon runs with --process-series.",
            {"gpu": "GPU", "pid": "PID", "name": "Program", "user": "User"},
            [Column("Memory", _of("process_memory_bytes", "pid", "name", "user"), units.BytesIEC)],
            largest_first="Memory",
            width=7,
        ),
    ]
    load = [
        graph(title, description, queries, unit, width=8)
        for title, description, queries, unit in (
            (
                "Utilisation",
                "The share of time in which a kernel ran.",
                {_GPU: _of_slices("utilization_ratio")},
                units.PercentUnit,
            ),
            (
                "Memory activity",
                "The share of time in which memory was read or written.",
                {_GPU: _of("memory_utilization_ratio")},
                units.PercentUnit,
            ),
            (
                "Clocks",
                "They fall when a GPU is idle or throttled.",
                {_GPU + " {{clock}}": _of("clock_hertz", "clock")},
                units.Hertz,
            ),
            (
                "Temperature",
                "Of the chip, and of its memory.",
                {_GPU: _of("temperature_celsius"), f"{_GPU} memory": _of("memory_temperature_celsius")},
                units.Celsius,
            ),
            (
                "Power",
                "The draw, and the highest cap among the chosen GPUs.",
                {_GPU: _of("power_watts"), "limit": f"max({_of('power_limit_watts')})"},
                units.Watt,
            ),
            (
                "Throttling",
                "How many of the chosen GPUs each reason slows.",
                {"{{reason}}": f"sum by (reason) ({_of('throttle_active', 'reason')})"},
                units.NoUnit,
            ),
            (
                "Profile",
                "The activity of each unit. NVIDIA's Hopper and later only.",
                {_GPU + " {{unit}}": _of_slices("activity_ratio", "unit")},
                units.PercentUnit,
            ),
            (
                "PCIe throughput",
                "NVIDIA only.",
                {_GPU + " {{direction}}": _of("pcie_bytes_per_second", "direction")},
                units.BytesPerSecondIEC,
            ),
            (
                "NVLink and XGMI throughput",
                "Over all of a card's links.",
                {_GPU + " {{direction}}": f"max by (gpu, uuid, direction) (rate({_LINK_BYTES}[2m]))"},
                units.BytesPerSecondIEC,
            ),
        )
    ]
    health = [
        graph(
            "ECC errors",
            "The count that the driver keeps.",
            {_GPU + " {{type}}": _of("ecc_errors_total", "type")},
            units.Short,
            width=8,
        ),
        listing(
            "XID errors",
            "Since the daemon started. NVIDIA only.",
            {"gpu": "GPU", "xid": "XID"},
            [Column("Count", _of("xid_errors_total", "xid"))],
            largest_first="Count",
            width=8,
        ),
        listing(
            "Backends",
            "One whose hardware is absent is not listed.",
            {"backend": "Backend"},
            [
                Column("State", f"min by (backend) (gpuprobe_backend_up{{{_HOST}}})", words=HEALTH),
                Column("Poll", f"max by (backend) (gpuprobe_backend_poll_duration_seconds{{{_HOST}}})", units.Seconds),
            ],
            width=8,
        ),
        listing(
            "Conditions",
            "Those that hold now. `gpuprobe doctor` on the host names each fix.",
            {"gpu": "GPU", "condition": "Condition", "level": "Level"},
            [Column("", f"{_of('device_condition', 'condition', 'level')} == 1")],
            width=10,
        ),
        listing(
            "Links",
            "A divided card has one row.",
            {"gpu": "GPU"},
            [
                Column("PCIe lanes", _of("pcie_link_width")),
                Column("PCIe replays", _of("pcie_replays_total")),
                Column("Links up", f'max by (gpu, uuid) (gpuprobe_interconnect_links{{state="up", {_CHOSEN[1:]})'),
                Column("Link errors", f"sum by (gpu, uuid) ({_of('interconnect_errors_total', 'type')})"),
            ],
            width=14,
        ),
    ]
    limits = listing(
        "Limits",
        "They belong to a runtime: one card has different ones under CUDA or HIP and under OpenCL.",
        {"gpu": "GPU", "runtime": "Runtime", "uuid": "UUID"},
        [
            Column("Work-group size", _of("max_work_group_size", "runtime")),
            Column("Largest allocation", _of("max_allocation_bytes", "runtime"), units.BytesIEC),
            Column("Local memory", _of("local_memory_bytes", "runtime"), units.BytesIEC),
        ],
    )
    return board(
        HOST_UID,
        "gpuprobe / Host",
        "One host's devices: memory, tenants, load, health and limits.",
        [
            variable("host", "Host", "gpuprobe_host_info", "instance", many=False),
            variable("gpu", "GPU", f"gpuprobe_device_info{{{_HOST}}}", "gpu", many=True),
        ],
        {
            "Devices": [devices],
            "Memory": memory,
            "Who holds it": processes,
            "Load": load,
            "Health": health,
            "Limits": [limits],
        },
    )
