"""One NVIDIA card: what is read once, what is read at each poll, and its MIG slices."""

from __future__ import annotations

import re

from gpuprobe.backends import nvml_fields as fields
from gpuprobe.backends import nvml_gpm, nvml_health, pci
from gpuprobe.backends.base import SlowReading
from gpuprobe.backends.nvml_binding import ask, nv
from gpuprobe.backends.nvml_links import Traffic, link_states, pcie_rates

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request
    from gpuprobe.backends.process_owners import ProcessOwners


class Card:
    def __init__(self, handle: object, index: int, driver_version: str | None) -> None:
        place = ask(nv.nvmlDeviceGetPciInfo, handle)
        capability = ask(nv.nvmlDeviceGetCudaComputeCapability, handle)
        address = pci.address(place.domain, place.bus, place.device) if place else None
        self.identity: Reading = unidentified(index) | {
            "uuid": ask(nv.nvmlDeviceGetUUID, handle) or f"NVIDIA-{address or index}",
            "name": ask(nv.nvmlDeviceGetName, handle) or "unknown",
            "pci_bus_id": address,
            "architecture": "sm_{}{}".format(*capability) if capability and 0 < capability[0] < 100 else None,
            "driver_version": driver_version,
        }
        # The identities of its MIG slices at the last reading.
        self.slices: list[Reading] = []
        self.handle = handle
        self.folder = f"{pci.DEVICES}/{address}"
        self.may_sleep = bool(address) and pci.may_sleep(self.folder)
        self._numa_node = fields.own_numa_node(handle)
        self._has_gpm = nvml_gpm.is_supported(handle)
        self.forget_readings()

    def forget_readings(self) -> None:
        """Drop what is kept between polls, so that nothing from before a fault or a sleep is served after it."""
        self._slow = SlowReading(self.identity["index"])
        self._traffic = Traffic()
        self._profilers: dict[int | None, nvml_gpm.Profiler] = {}

    def read(self, request: Request, owners: ProcessOwners) -> list[Reading]:
        """The whole card, and then its slices if it has any."""
        handle = self.handle
        mode = ask(nv.nvmlDeviceGetMigMode, handle)
        sliced = mode is not None and mode[0] == nv.NVML_DEVICE_MIG_ENABLE
        slices = self._find_slices() if sliced else []
        self.slices = [identity for _, identity in slices]

        ecc = nvml_health.ecc_errors(handle)
        whole: Reading = self.identity | self._slow.get(request, self._read_slow) | {"ecc_errors": ecc}
        conditions = whole.pop("conditions") | nvml_health.urgent_conditions(handle, ecc)
        profiles = self._profile() if request.get("watch") and self._has_gpm else {}
        if request.get("sensors"):
            whole |= fields.sensors(handle) | self._traffic.read(handle) | profiles.get(None, {})
        if not sliced:
            return [whole | {"conditions": conditions} | self._read_use(handle, request, owners, self._numa_node)]
        conditions["no_mig_slice"] = not slices
        # A slice has its own activity, and the PCIe link is the card's.
        found: list[Reading] = [whole | {"conditions": conditions, "activity_ratio": {}}]
        for part, identity in slices:
            activity = (
                {}
                if (instance := identity["gpu_instance"]) is None
                else profiles.get(instance, {}).get("activity_ratio", {})
            )
            own = {"conditions": conditions, "activity_ratio": activity, "utilization_ratio": activity.get("graphics")}
            found.append(identity | own | self._read_use(part, {}, owners, None))
        return found

    def _read_slow(self, request: Request) -> Reading:
        reading = nvml_health.slow_health(self.handle)
        if request.get("sensors"):
            reading |= link_states(self.handle) | {"vgpu_licensed": fields.vgpu_licensed(self.handle)}
        if request.get("watch") and not self._has_gpm:
            reading["pcie_bytes_per_second"] = pcie_rates(self.handle)
        return reading

    def _read_use(self, handle: object, request: Request, owners: ProcessOwners, numa_node: int | None) -> Reading:
        processes = fields.processes(handle, owners, self.identity["driver_version"])
        if processes and request.get("sensors"):
            fields.add_utilization(handle, processes)
        # Memory comes last, so that whatever a listed process holds has left `free`.
        memory = fields.memory(handle, self.identity, processes, numa_node)
        return {"healthy": True, "compute_mode": fields.compute_mode(handle), "processes": processes, **memory}

    def _profile(self) -> dict[int | None, Reading]:
        """GPM's figures by GPU instance, and under None for the whole card."""
        wanted = {None, *(identity["gpu_instance"] for identity in self.slices)}
        self._profilers = {each: self._profilers.get(each) or nvml_gpm.Profiler(each) for each in wanted}
        return {each: profiler.read(self.handle) for each, profiler in self._profilers.items()}

    def _find_slices(self) -> list[tuple[object, Reading]]:
        """Asked afresh each time, since a slice's handle goes stale when the card is cut up again."""
        found: list[tuple[object, Reading]] = []
        card, shares = self.identity, ask(nv.nvmlDeviceGetMaxMigDeviceCount, self.handle) or 0
        for position in range(shares):
            handle = ask(nv.nvmlDeviceGetMigDeviceHandleByIndex, self.handle, position)
            if not handle or not (uuid := ask(nv.nvmlDeviceGetUUID, handle)):
                continue
            name = ask(nv.nvmlDeviceGetName, handle) or f"{card['name']} MIG"
            instance = ask(nv.nvmlDeviceGetGpuInstanceId, handle)
            # A profile such as 3g.40gb has three of the card's shares of compute, and 1c.3g.40gb one of those.
            own_shares = re.search(r"MIG (\d)[cg]\.", name)
            own = {
                "uuid": uuid,
                "name": name,
                "parent_uuid": card["uuid"],
                "gpu_instance": instance,
                "memory_group": None if instance is None else f"{card['uuid']}/{instance}",
                "card_share": int(own_shares[1]) / shares if own_shares else None,
            }
            found.append((handle, card | own))
        return found


def unidentified(index: int) -> Reading:
    return {"uuid": f"NVIDIA-{index}", "index": index, "name": "unknown", "vendor": "nvidia"}
