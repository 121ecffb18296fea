"""Cheap checks for a new driver or library, so that no worker is started while there is none."""

from __future__ import annotations

import os

from gpuprobe.backends.registry import VENDOR_OF_BACKEND


def driver_file_times(backend: str) -> tuple[int | None, ...]:
    """A value that changes when the backend's driver or library comes or goes."""
    vendor = VENDOR_OF_BACKEND.get(backend)
    paths = vendor.watched_paths() if vendor else [opencl_vendors_folder()]
    return tuple(map(_changed_at, ["/etc/ld.so.cache", *paths]))


def opencl_vendors_folder() -> str:
    return os.environ.get("OCL_ICD_VENDORS") or "/etc/OpenCL/vendors"


def _changed_at(path: str) -> int | None:
    try:
        return os.stat(path).st_mtime_ns
    except OSError:
        return None
