"""The limits that vendors document, for cards whose runtime has not been asked."""

from __future__ import annotations

from gpuprobe.backends.registry import VENDORS
from gpuprobe.snapshot import Limits, Runtime


def documented_limits(vendor: str, architecture: str | None, total_bytes: int | None) -> dict[Runtime, Limits]:
    """Each runtime's limits on such a card. Empty for a vendor that is not registered."""
    source = f"documented for {architecture}" if architecture else "documented"
    by_runtime = VENDORS[vendor].limits(architecture or "", total_bytes) if vendor in VENDORS else {}
    return {runtime: Limits(**limits, source=source) for runtime, limits in by_runtime.items()}
