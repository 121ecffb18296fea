"""From the conditions that a backend reports to a device's health, problems, warnings and fixes."""

from __future__ import annotations

from collections.abc import Mapping

from msgspec.structs import replace

from gpuprobe.backends.registry import CONDITIONS
from gpuprobe.backends.vendor import Condition
from gpuprobe.snapshot import Device


def active_conditions(conditions: Mapping[str, bool]) -> list[Condition]:
    """A name from a newer daemon is passed over, since its `healthy` has counted it."""
    return [CONDITIONS[name] for name, active in conditions.items() if active and name in CONDITIONS]


def with_conditions(device: Device, conditions: Mapping[str, bool]) -> Device:
    """The device with these conditions recorded, and with what the active ones mean for it."""
    active = active_conditions(conditions)
    faults = tuple(each.message for each in active if each.level == "fault")
    return replace(
        device,
        conditions={**device.conditions, **conditions},
        healthy=False if faults else device.healthy,
        problems=faults + device.problems,
        warnings=device.warnings + tuple(each.message for each in active if each.level == "warning"),
    )


def fixes(device: Device) -> list[str]:
    """What to do about each fault of the device."""
    return list(dict.fromkeys(each.fix for each in active_conditions(device.conditions) if each.level == "fault"))
