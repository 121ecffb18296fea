"""An NVIDIA card's PCIe link and NVLinks."""

from __future__ import annotations

import time

from gpuprobe.backends.base import known
from gpuprobe.backends.nvml_binding import ask, field_values, nv

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.backends.base import Reading

# Field numbers from nvml.h. The last two kinds of error are Blackwell's, which lacks the first three.
_ERROR_FIELDS = {"replay": 161, "recovery": 162, "crc": 163, "receive": 208, "link_recovery": 215}
_ALL_LINKS = 2**32 - 1
_KIB_FIELDS = {"transmit": (138, _ALL_LINKS), "receive": (139, _ALL_LINKS)}
_PCIE_COUNTERS = {"transmit": nv.NVML_PCIE_UTIL_TX_BYTES, "receive": nv.NVML_PCIE_UTIL_RX_BYTES}


def link_states(card: object) -> Reading:
    states = {link: ask(nv.nvmlDeviceGetNvLinkState, card, link) for link in range(nv.NVML_NVLINK_MAX_LINKS)}
    links = [link for link, state in states.items() if state is not None]
    up = list(states.values()).count(nv.NVML_FEATURE_ENABLED)
    errors = {}
    for kind, field in _ERROR_FIELDS.items() if links else ():
        if counts := [count for count in field_values(card, [(field, link) for link in links]) if count is not None]:
            errors[kind] = sum(counts)
    return {
        "interconnect": "nvlink" if links else None,
        "interconnect_links": {"up": up, "down": len(links) - up} if links else {},
        "interconnect_errors": errors,
        "pcie_link_width": ask(nv.nvmlDeviceGetCurrPcieLinkWidth, card),
        "pcie_max_link_width": ask(nv.nvmlDeviceGetMaxPcieLinkWidth, card),
        "pcie_generation": ask(nv.nvmlDeviceGetCurrPcieLinkGeneration, card),
        "pcie_replays": ask(nv.nvmlDeviceGetPcieReplayCounter, card),
    }


class Traffic:
    """Keeps one card's NVLink byte counters from one reading to the next, to give their rates."""

    def __init__(self) -> None:
        self._counts: dict[str, int] = {}
        self._read_at = 0.0

    def read(self, card: object) -> Reading:
        kibibytes = zip(_KIB_FIELDS, field_values(card, list(_KIB_FIELDS.values())), strict=True)
        before, self._counts = self._counts, {way: size * 1024 for way, size in kibibytes if size is not None}
        started, self._read_at = self._read_at, time.monotonic()
        moved = {way: count - before[way] for way, count in self._counts.items() if way in before}
        rates = {way: size / (self._read_at - started) for way, size in moved.items()}
        return {"interconnect_bytes": self._counts, "interconnect_bytes_per_second": rates}


def pcie_rates(card: object) -> dict[str, int]:
    """Bytes a second in each direction, for cards without GPM. Each of the two calls takes 20 ms."""
    rates = known(**{way: ask(nv.nvmlDeviceGetPcieThroughput, card, which) for way, which in _PCIE_COUNTERS.items()})
    return {way: kilobytes * 1024 for way, kilobytes in rates.items()}
