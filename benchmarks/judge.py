"""Whether a page of metrics is well formed and plausible, and what it says of its own age."""

from __future__ import annotations

import math
from typing import NamedTuple

from prometheus_client.openmetrics import parser as openmetrics_parser
from prometheus_client.parser import text_string_to_metric_families

_HIGHEST = {
    "gpuprobe_temperature_celsius": 200,
    "gpuprobe_power_watts": 4000,
    "gpuprobe_utilization_ratio": 1,
    "gpuprobe_clock_hertz": 1e11,
    "gpuprobe_ecc_errors_total": 2**31,
}


class BadPageError(Exception):
    pass


class Page(NamedTuple):
    nvml_up: bool
    # The oldest tick at which any NVIDIA card on the page was read.
    tick: int | None
    pids: frozenset[int]
    nvidia_up: int
    nvidia_with_memory: int
    amd_with_memory: int
    odd_names: int


def judge(body: bytes, *, openmetrics: bool) -> Page:
    parse = openmetrics_parser.text_string_to_metric_families if openmetrics else text_string_to_metric_families
    try:
        samples = [sample for family in parse(body.decode()) for sample in family.samples]
    except ValueError as error:
        raise BadPageError(f"it cannot be parsed: {error}") from None
    if not body.endswith(b"\n") or len({(each.name, *each.labels.items()) for each in samples}) < len(samples):
        raise BadPageError("it is cut short, or has a series twice")
    for sample in samples:
        if not (math.isfinite(sample.value) and 0 <= sample.value <= _HIGHEST.get(sample.name, math.inf)):
            raise BadPageError(f"{sample.name} is {sample.value}")

    def by(label: str, name: str) -> dict[str, float]:
        return {each.labels[label]: each.value for each in samples if each.name == f"gpuprobe_{name}"}

    total, free = by("uuid", "memory_total_bytes"), by("uuid", "memory_free_bytes")
    if any(size > total.get(uuid, 0) for uuid, size in free.items()):
        raise BadPageError("more memory is free than there is")
    described = [each.labels for each in samples if each.name == "gpuprobe_device_info"]
    nvidia = {labels["uuid"] for labels in described if labels["vendor"] == "nvidia"}
    ticks = {uuid: int(value) for uuid, value in by("uuid", "energy_joules_total").items() if uuid in nvidia}
    nvml_up = by("backend", "backend_up").get("nvml") == 1
    if nvidia and not nvml_up:
        raise BadPageError("a backend that is down has devices")
    if not nvidia & set(free) <= set(ticks):
        raise BadPageError("a card has memory figures, but nothing that dates them")
    return Page(
        nvml_up=nvml_up,
        tick=min(ticks.values(), default=None),
        pids=frozenset(map(int, by("pid", "process_memory_bytes"))),
        nvidia_up=sum(up == 1 for uuid, up in by("uuid", "device_up").items() if uuid in nvidia),
        nvidia_with_memory=len(nvidia & set(free)),
        amd_with_memory=len(set(free) - nvidia),
        odd_names=sum(labels["uuid"] in nvidia and labels["name"] != "NVIDIA A100-SXM4-80GB" for labels in described),
    )
