"""Intel's discrete cards: their rules under Level Zero, and a reader over the xe and i915 kernel drivers.

The rules follow https://github.com/intel/compute-runtime/tree/e37c60bf2ad415d6f60af8b89b849a30a67d8ac1, and the
structures are those of xe_drm.h and i915_drm.h in Linux. Integrated graphics are left to the OpenCL backend.
"""

from __future__ import annotations

import errno
import fcntl
import os
import struct
import time
from array import array
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpuprobe.backends import pci
from gpuprobe.backends.base import AbsentError, DownError, first_number, known, listing, read_number, scaled
from gpuprobe.backends.vendor import Allowance, Diagnosis, Vendor, Visible, entries, variable_note

if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading, Request
    from gpuprobe.snapshot import Device, Runtime

MASK, HIERARCHY, SELECTOR = "ZE_AFFINITY_MASK", "ZE_FLAT_DEVICE_HIERARCHY", "ONEAPI_DEVICE_SELECTOR"
_INTEGRATED = "0000:00:02."
# The high byte of a PCI device id -> its architecture.
_ARCHITECTURES = {0x49: "xe_lp", 0x4F: "xe_hpg", 0x56: "xe_hpg", 0x0B: "xe_hpc", 0xE2: "xe2_hpg"}
_NAMES = {
    0x56A0: "Arc A770", 0x56A1: "Arc A750", 0x56A2: "Arc A580", 0x56A5: "Arc A380", 0xE20B: "Arc B580",
    0xE20C: "Arc B570", 0xE211: "Arc Pro B60", 0xE212: "Arc Pro B50", 0xE223: "Arc Pro B70",
    0x56C0: "Data Center GPU Flex 170", 0x56C1: "Data Center GPU Flex 140", 0x0BD5: "Data Center GPU Max 1550",
    0x0BDA: "Data Center GPU Max 1100",
}  # fmt: skip
# Before Xe-HPC, kernels address a buffer with 32 bits, and the driver pads it by up to 8 KiB.
_ADDRESS_32_BITS, _LARGEST_32_BIT_BUFFER = ("xe_lp", "xe_hpg"), 2**32 - 8192
# The runtime offers 95% of a card's memory.
_RESERVED_PERCENT = 5
# An allowance that no measurement backs: queues, scratch space and compiled kernels.
_CONTEXT = Allowance(256 * 2**20, 256 * 2**20)

_XE_QUERY, _XE_MEMORY_REGIONS, _I915_QUERY, _I915_MEMORY_REGIONS = 0xC0286440, 1, 0xC0106479, 4
# Each driver's region is its class, its size, and what is used (xe) or unallocated (i915).
_REGION, _DEVICE_MEMORY = struct.Struct("H6xQQ64x"), 1
_NO_SUCH_QUERY = (errno.EINVAL, errno.ENOTTY, errno.EOPNOTSUPP)


class Intel(Vendor):
    name, title, pci_id, runtime, backends = "intel", "Intel", pci.INTEL, "xpu", ("intel",)
    architecture_prefix, variables, kernel_drivers = "xe", (MASK,), ("xe", "i915")
    container_fix = "Start the container with `--device /dev/dri`, and with the `render` group."

    def watched_paths(self) -> Sequence[str]:
        return "/sys/module/xe", "/sys/module/i915", "/dev/dri"

    def ruled_out(self) -> str | None:
        return None if _find_cards() else "neither xe nor i915 drives a discrete card"

    def diagnose(self, detail: str) -> Diagnosis:
        if all(address.startswith(_INTEGRATED) for address in pci.cards(pci.INTEL)):
            return "note", "no discrete Intel card is on the PCI bus", None
        return super().diagnose(detail)

    def runtime_of(self, device: Device) -> Runtime:
        return "opencl" if set(device.limits) == {"opencl"} else self.runtime

    def limits(self, architecture: str, total_bytes: int | None) -> dict[Runtime, Reading]:
        old = architecture in _ADDRESS_32_BITS
        group = 512 if architecture == "xe_lp" else 1024
        both = {"max_work_group_size": group, "max_work_item_sizes": (group,) * 3}
        both["local_memory_bytes"] = (64 if old else 128) * 1024
        xpu = opencl = total_bytes
        if total_bytes and old:
            xpu, opencl = min(total_bytes, _LARGEST_32_BIT_BUFFER), min(total_bytes // 2, _LARGEST_32_BIT_BUFFER)
        return {
            "xpu": both | {"max_allocation_bytes": xpu},
            "opencl": both | {"max_allocation_bytes": opencl, "uniform_work_groups": False},
        }

    def context(self, device: Device, runtime: Runtime) -> Allowance:
        return _CONTEXT

    def visible(self, gpus: Sequence[Device], runtime: Runtime, environ: Mapping[str, str]) -> Visible:
        """The mask filters and does not reorder. An entry that names nothing is passed over, as is an empty mask."""
        shown, note = list(gpus), None
        if (mask := environ.get(MASK, "")) not in ("", "default"):
            shown = [gpu for position, gpu in enumerate(gpus) if str(position) in entries(mask)]
            note = variable_note(MASK, mask, len(shown), len(gpus), None)
        by_card = environ.get(HIERARCHY) == "COMPOSITE" and any(gpu.parent_uuid for gpu in gpus)
        certain = not by_card and (len(gpus) == 1 or SELECTOR not in environ)
        return Visible(tuple(gpu for gpu in shown if runtime in ("opencl", self.runtime_of(gpu))), certain, note)

    def export(self, chosen: Sequence[Device], gpus: Sequence[Device], runtime: Runtime) -> dict[str, str]:
        uuids = [gpu.uuid for gpu in gpus]
        # An empty mask shows all, so an index past the last hides them.
        mask = ",".join(map(str, sorted(uuids.index(device.uuid) for device in chosen) or [len(gpus)]))
        return {MASK: mask} | ({HIERARCHY: "FLAT"} if any(gpu.parent_uuid for gpu in gpus) else {})


class Reader:
    def __init__(self, request: Request) -> None:
        self._watching = request.get("watch", False)
        # By PCI address: how many tiles it had, and the time and value of its energy counter at the last poll.
        self._tiles: dict[str, int] = {}
        self._energy: dict[str, tuple[float, float]] = {}

    def answer(self, request: Request) -> Reading:
        if not (found := _find_cards()):
            raise AbsentError("neither xe nor i915 drives a discrete card", may_arrive=True)
        devices: list[Reading] = []
        cards, denied = [], 0
        for address, (driver, node) in found.items():
            folder = f"{pci.DEVICES}/{address}"
            asleep = self._watching and address in self._tiles and pci.is_asleep(folder)
            try:
                tiles = [{"problems": [pci.ASLEEP]}] * self._tiles[address] if asleep else _memory(driver, node)
            except (PermissionError, FileNotFoundError):
                # The runtime does not number a card that it cannot open.
                denied += 1
                continue
            except OSError as error:
                failed: Reading = {"up": False, "healthy": False, "problems": [f"its driver fails: {error.strerror}"]}
                tiles = [failed] * self._tiles.get(address, 1)
            self._tiles[address] = len(tiles)
            identity = _identity(address) | {"index": len(devices)}
            whole = identity | (self._sensors(folder, driver) if request.get("sensors") and not asleep else {})
            if len(tiles) == 1:
                devices.append(whole | tiles[0])
                continue
            cards.append(whole)
            for number, tile in enumerate(tiles):
                part = {"uuid": f"{whole['uuid']}-t{number}", "index": len(devices), "parent_uuid": whole["uuid"]}
                devices.append(identity | part | {"card_share": 1 / len(tiles)} | tile)
        detail = f"no permission to use {denied} of {len(found)} cards" if denied else None
        if not devices:
            raise DownError(detail)
        return {"devices": devices, "cards": cards, "detail": detail}

    def _sensors(self, folder: str, driver: str) -> Reading:
        hwmon = pci.hwmon_folder(folder)
        power, energy = None, scaled(first_number(hwmon, "energy1_input", "energy2_input"), 10**6)
        if energy is not None:
            # Neither driver gives the power itself.
            before, self._energy[folder] = self._energy.get(folder), (time.monotonic(), energy)
            power = before and (energy - before[1]) / (self._energy[folder][0] - before[0])
        clocks = (f"drm/{name}/gt_act_freq_mhz" for name in listing(f"{folder}/drm"))
        megahertz = first_number(folder, "tile0/gt0/freq0/act_freq", *clocks)
        return known(
            temperature_celsius=scaled(first_number(hwmon, "temp2_input" if driver == "xe" else "temp1_input"), 1000),
            memory_temperature_celsius=scaled(first_number(hwmon, "temp3_input"), 1000),
            power_watts=power,
            power_limit_watts=scaled(first_number(hwmon, "power1_max", "power2_max"), 10**6),
            energy_joules=energy,
            clocks_hertz=known(graphics=megahertz and megahertz * 10**6),
        )


def _find_cards() -> dict[str, tuple[str, str]]:
    """PCI address -> driver and render node, in the order of the bus, which is the runtime's."""
    found = {}
    for node in (name for name in listing("/sys/class/drm") if name.startswith("renderD")):
        folder = os.path.realpath(f"/sys/class/drm/{node}/device")
        address, driver = os.path.basename(folder), os.path.basename(os.path.realpath(f"{folder}/driver"))
        if driver in Intel.kernel_drivers and not address.startswith(_INTEGRATED):
            found[address] = driver, f"/dev/dri/{node}"
    return dict(sorted(found.items()))


def _identity(address: str) -> Reading:
    model = read_number(f"{pci.DEVICES}/{address}/device", 16) or 0
    return {
        "uuid": f"INTEL-{address}",
        "name": f"Intel {_NAMES.get(model, f'GPU {model:04x}')}",
        "vendor": "intel",
        "pci_bus_id": address,
        "architecture": _ARCHITECTURES.get(model >> 8),
        "driver_version": os.uname().release,
    }


def _memory(driver: str, node: str) -> list[Reading]:
    """Each tile's memory. Raises OSError."""
    descriptor = os.open(node, os.O_RDWR)
    try:
        # Asked with no room, a driver gives the size of its answer.
        answer = array("B", bytes(_query(descriptor, driver, array("B"))))
        _query(descriptor, driver, answer)
    except OSError as error:
        if error.errno not in _NO_SUCH_QUERY:
            raise
        return [{"problems": ["its driver is too old to report its memory"]}]
    finally:
        os.close(descriptor)
    tiles: list[Reading] = []
    for kind, total, figure in _REGION.iter_unpack(answer[8 if driver == "xe" else 16 :]):
        if kind == _DEVICE_MEMORY:
            used, reserved = figure if driver == "xe" else total - figure, total * _RESERVED_PERCENT // 100
            tile: Reading = {"total_bytes": total, "reserved_bytes": reserved, "healthy": True}
            # The driver itself always holds some, so 0 is what i915 and older xe give those who may not know.
            hidden = {"problems": ["its driver shows what is used only to a process with CAP_PERFMON"]}
            tiles.append(
                tile | ({"used_bytes": used, "free_bytes": max(0, total - reserved - used)} if used else hidden)
            )
    return tiles or [{"problems": ["its driver lists no device memory"]}]


def _query(descriptor: int, driver: str, answer: array[int]) -> int:
    """Ask for the memory regions into `answer`, and give their size."""
    place, room = answer.buffer_info()
    if driver == "xe":
        filled = fcntl.ioctl(descriptor, _XE_QUERY, struct.pack("8xIIQ16x", _XE_MEMORY_REGIONS, room, place))
        return int(struct.unpack_from("12xI", filled)[0])
    item = array("B", struct.pack("Qi4xQ", _I915_MEMORY_REGIONS, room, place))
    fcntl.ioctl(descriptor, _I915_QUERY, struct.pack("I4xQ", 1, item.buffer_info()[0]))
    if (size := struct.unpack_from("8xi", item)[0]) < 0:
        raise OSError(-size, os.strerror(-size))
    return int(size)
