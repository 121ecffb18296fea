"""Read GPUs, and size a job against what is free."""

__version__ = "0.2.0"
__all__ = [
    "Access",
    "CannotTellError",
    "CapacityPlan",
    "Estimate",
    "GpuprobeError",
    "InputError",
    "Snapshot",
    "Verdict",
    "devices",
    "estimate",
    "plan",
    "preflight",
]

# Workers and the daemon import this package too, so it loads nothing (not even `typing`) until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuprobe.api import devices, estimate, plan, preflight
    from gpuprobe.capacity import CapacityPlan
    from gpuprobe.errors import CannotTellError, GpuprobeError, InputError
    from gpuprobe.footprint import Estimate
    from gpuprobe.probe.access import Access
    from gpuprobe.snapshot import Snapshot
    from gpuprobe.verdict import Verdict
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(f"module 'gpuprobe' has no attribute {name!r}")
        from gpuprobe import api, capacity, errors

        return getattr(api, name, None) or getattr(capacity, name, None) or getattr(errors, name)
