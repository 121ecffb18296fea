"""Intel cards: a made-up /sys and /dev, and a preloaded library that answers for the xe and i915 drivers."""

import struct

from tests.rigs.compiler import shared_library
from tests.rigs.rocm import RocmRig

B580, A770, MAX_1550 = 0xE20B, 0x56A0, 0x0BD5


class IntelRig(RocmRig):
    def __init__(self, folder):
        super().__init__(folder, 0)
        self.nodes = []

    def wrap(self, command):
        return super().wrap(["env", f"LD_PRELOAD={shared_library('drm.c')}", *command])

    def add(self, address, model, driver, tiles, files=()):
        """`tiles` holds the total and the used bytes of each. With none, the driver fails."""
        folder, node = self.root / "devices/pci0000:00" / address, f"renderD{128 + len(self.nodes)}"
        self._write(folder, {"vendor": "0x8086", "device": hex(model), "class": "0x030000", **dict(files)})
        self._link(folder / "driver", self.root / "bus/pci/drivers" / driver)
        self._link(self.root / "bus/pci/devices" / address, folder)
        self._link(self.root / "class/drm" / node / "device", folder)
        regions = [(0, 2**36, 0), *((1, *tile) for tile in tiles)]
        answer = struct.pack("I4x" if driver == "xe" else "I12x", len(regions))
        for number, (kind, total, used) in enumerate(regions):
            answer += struct.pack("HHI2Q8Q", kind, number, 0, total, used if driver == "xe" else total - used, *[0] * 8)
        self._write(self.dev / "dri", {node: answer if tiles else b""})
        self.nodes.append(self.dev / "dri" / node)
