"""The fleet dashboard: what is free where, what is broken, and what is wasted."""

from __future__ import annotations

from grafana_foundation_sdk.models import units
from grafana_foundation_sdk.models.dashboard import Dashboard

from grafana.parts import HEALTH, TENANT, Column, board, figure, graph, listing, variable

_HOSTS = 'instance=~"$host"'
_CHOSEN = f'{_HOSTS}, name=~"$model", type!="cpu"'
_GPUS = f"gpuprobe_device_info{{{_CHOSEN}}}"
_SAME_GPU = "on (instance, uuid)"


def _of(metric: str, by: str = "instance, gpu, uuid") -> str:
    """A metric of the chosen GPUs. A host that two jobs scrape counts once; MIG slices share an index."""
    return f"max by ({by}) (gpuprobe_{metric} and {_SAME_GPU} {_GPUS})"


_WELL = f'min by (instance, gpu, uuid) ({{__name__=~"gpuprobe_device_(up|healthy)"}} and {_SAME_GPU} {_GPUS})'
# What preflight would turn any job away from.
_CLOSED = (
    'gpuprobe_device_up == 0 or gpuprobe_device_healthy == 0 or gpuprobe_compute_mode{mode="prohibited"} == 1'
    f' or (gpuprobe_compute_mode{{mode="exclusive_process"}} == 1 unless {_SAME_GPU} gpuprobe_exclusive_taken == 0)'
)
_OPEN = f"({_of('memory_available_bytes', 'instance, uuid')} unless {_SAME_GPU} ({_CLOSED}))"
# A lease is counted on its own device alone, even where others share the memory.
_LEASED = f"sum({_of('memory_leased_bytes')})"
_IDLE = "max_over_time(gpuprobe_utilization_ratio[15m]) < 0.02"
_IDLE_TENANTS = f"gpuprobe_tenant_memory_bytes and {_SAME_GPU} ({_IDLE}) and {_SAME_GPU} {_GPUS}"


def _memory_sum(sizes: str) -> str:
    """The sum over devices, in which those of one memory group count once."""
    own = f'label_replace(group by (instance, uuid, memory_group) ({_GPUS}), "memory", "$1", "uuid", "(.*)")'
    shared = f'label_replace({own}, "memory", "$1", "memory_group", "(.+)")'
    return f"sum(max by (instance, memory) ({sizes} * {_SAME_GPU} group_left (memory) {shared}))"


def _power(metric: str) -> str:
    """A divided card has its power under its own UUID."""
    cards = f'gpuprobe_card_info{{{_HOSTS}, name=~"$model"}}'
    return f"sum(max by (instance, uuid) (gpuprobe_{metric} and {_SAME_GPU} ({_GPUS} or {cards})))"


def _gpu_hours(kind: str, by: str = "") -> str:
    """Over the last week, from the recording rules, which take one sample a minute."""
    return f"sum by ({by}) (sum_over_time(tenant:gpuprobe_gpus_{kind}:sum{{{_HOSTS}}}[7d])) / 60"


def _largest_job(gpus: int) -> str:
    """The memory on the last of the roomiest `gpus` cards of one vendor, on the host where that is most."""
    if gpus == 1:
        return f"max({_OPEN})"
    slices = 'gpuprobe_device_info{vendor="nvidia", parent_uuid!=""}'
    vendors = f"group by (instance, uuid, vendor) ({_GPUS} unless {slices})"
    cards = f"({_OPEN} * {_SAME_GPU} group_left (vendor) {vendors})"
    by = "by (instance, vendor)"
    return f"max(min {by} (topk {by} ({gpus}, {cards})) and count {by} ({cards}) >= {gpus})"


def build() -> Dashboard:
    now = [
        figure(
            "Largest job that fits now",
            "Memory per GPU, for a job on one host. Leases count; faulty and closed GPUs do not.",
            {f"{gpus} GPU{'s' * (gpus > 1)}": _largest_job(gpus) for gpus in (1, 2, 4, 8)},
            units.BytesIEC,
            width=12,
        ),
        figure(
            "Available",
            "Free and not leased, on GPUs that take work.",
            {"": _memory_sum(_OPEN)},
            units.BytesIEC,
            width=4,
        ),
        figure(
            "Leased",
            "Promised to running jobs.",
            {"": _LEASED},
            units.BytesIEC,
            width=4,
        ),
        figure(
            "Held by idle processes",
            "Memory that processes hold on GPUs that have done nothing for 15 minutes.",
            {"": f"sum({_IDLE_TENANTS}) or 0 * count({_of('utilization_ratio')})"},
            units.BytesIEC,
            width=4,
        ),
        listing(
            "What is free where",
            "Every GPU, roomiest first. Click a host to open it.",
            {"instance": "Host", "gpu": "GPU", "name": "Model"},
            [
                Column("", f"group by (instance, gpu, uuid, name) ({_GPUS})"),
                Column("Health", _WELL, words=HEALTH),
                Column("Available", _of("memory_available_bytes"), units.BytesIEC),
                Column("Leased", _of("memory_leased_bytes"), units.BytesIEC),
                Column("Used", _of("memory_used_bytes"), units.BytesIEC),
                Column("Total", _of("memory_total_bytes"), units.BytesIEC),
                Column("Utilisation", _of("utilization_ratio"), units.PercentUnit),
                Column("Processes", _of("processes")),
            ],
            largest_first="Available",
            height=11,
        ),
    ]
    known_hosts = f"last_over_time(gpuprobe_host_info{{{_HOSTS}}}[1d])"
    health = [
        figure("GPUs", "On the hosts that answer.", {"": f"count({_of('device_info')})"}, units.NoUnit, width=6),
        figure(
            "Faulty GPUs", "Lost, or unable to take work.", {"": f"sum(1 - {_WELL})"}, units.NoUnit, width=6, alarm=True
        ),
        figure(
            "Hosts down",
            "Hosts that answered within the last day, and do not now.",
            {"": f"sum(1 - max by (instance) (up and on (job, instance) {known_hosts}))"},
            units.NoUnit,
            width=6,
            alarm=True,
        ),
        figure(
            "Backends down",
            "Drivers that fail or hang. `gpuprobe doctor` on the host says why.",
            {"": f"sum(1 - max by (instance, backend) (gpuprobe_backend_up{{{_HOSTS}}}))"},
            units.NoUnit,
            width=6,
            alarm=True,
        ),
        listing(
            "Firing alerts",
            "From gpuprobe's alert rules, if this Prometheus evaluates them.",
            {"alertname": "Alert", "severity": "Severity", "instance": "Host", "gpu": "GPU"},
            [
                Column(
                    "",
                    "group by (alertname, severity, instance, gpu)"
                    f' (ALERTS{{alertname=~"Gpu.*", alertstate="firing", {_HOSTS}}})',
                )
            ],
            height=6,
        ),
    ]
    use = [
        graph(
            "Memory",
            "Summed over the chosen GPUs.",
            {part: _memory_sum(_of(f"memory_{part}_bytes")) for part in ("total", "used", "available")}
            | {"leased": _LEASED},
            units.BytesIEC,
            width=8,
        ),
        graph(
            "Utilisation by model",
            "The mean over the GPUs of each model.",
            {
                "{{name}}": f"avg by (name) ({_of('utilization_ratio')} * {_SAME_GPU} group_right"
                f" group by (instance, gpu, uuid, name) ({_GPUS}))"
            },
            units.PercentUnit,
            width=8,
        ),
        graph(
            "Power",
            "Summed over the chosen GPUs.",
            {"draw": _power("power_watts"), "limit": _power("power_limit_watts")},
            units.Watt,
            width=8,
        ),
        listing(
            "Who holds idle GPUs",
            "Tenants on GPUs that have done nothing for 15 minutes.",
            {"instance": "Host", "gpu": "GPU", **TENANT},
            [Column("Held", f"max by (instance, gpu, uuid, {', '.join(TENANT)}) ({_IDLE_TENANTS})", units.BytesIEC)],
            largest_first="Held",
            width=14,
        ),
        listing(
            "Leases",
            "Memory that `gpuprobe run` has promised to jobs.",
            {"instance": "Host", "gpu": "GPU"},
            [
                Column("Jobs", f"{_of('leases')} > 0"),
                Column("Leased", f"{_of('memory_leased_bytes')} > 0", units.BytesIEC),
            ],
            largest_first="Leased",
            width=10,
        ),
    ]
    holder = {label: heading for label, heading in TENANT.items() if label != "container"}
    week = [
        figure(
            "GPU-hours this week",
            "Held by processes, and held while they did nothing. These need gpuprobe's recording rules.",
            {kind: _gpu_hours(kind) for kind in ("held", "idle")},
            units.Short,
            width=24,
        ),
        *(
            listing(
                f"Who held GPUs idle this week, by {title}",
                "GPU-hours. A tenant is idle when its kernels have not run for 15 minutes.",
                labels,
                [Column(kind.title(), _gpu_hours(kind, ", ".join(labels)), units.Short) for kind in ("idle", "held")],
                largest_first="Idle",
                width=width,
            )
            for title, labels, width in (("user", {"user": "User"}, 9), ("pod and job", holder, 15))
        ),
    ]
    return board(
        "gpuprobe-fleet",
        "gpuprobe / Fleet",
        "What is free where, what is broken, and what is wasted.",
        [
            variable("host", "Host", "gpuprobe_host_info", "instance", many=True),
            variable("model", "GPU", f'gpuprobe_device_info{{{_HOSTS}, type!="cpu"}}', "name", many=True),
        ],
        {"Room": now, "Health": health, "Use": use, "This week": week},
    )
