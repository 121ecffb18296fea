"""OpenCL's error codes, by name or by number."""

from __future__ import annotations

from gpuprobe.explain.causes import BUFFER, BUG, DRIVER, HOST, LAUNCH, MEMORY, NEIGHBOUR
from gpuprobe.explain.findings import Finding, Hit, Log, Weight, context, present, says

_BAD_CALL = Finding(Weight.POINTED, (BUG, DRIVER), "OpenCL refused a call's arguments.", "Check that call's arguments.")

# Code -> its name after CL_, and what it means.
_ERRORS: dict[int, tuple[str, Finding]] = {
    1: ("DEVICE_NOT_FOUND", Finding(Weight.VAGUE, (DRIVER, BUG), "OpenCL has no device of the type asked for.")),
    2: ("DEVICE_NOT_AVAILABLE", Finding(Weight.VAGUE, (NEIGHBOUR, DRIVER), "The OpenCL device takes no work.")),
    4: (
        "MEM_OBJECT_ALLOCATION_FAILURE",
        Finding(
            Weight.POINTED,
            (MEMORY, BUFFER, NEIGHBOUR),
            "OpenCL could not place a buffer on the device. Drivers often do that at first use, not at creation.",
        ),
    ),
    5: (
        "OUT_OF_RESOURCES",
        Finding(
            Weight.VAGUE,
            (BUG, MEMORY, LAUNCH, DRIVER),
            "OpenCL gives this code for a kernel that reads or writes past a buffer, for a full card, for a "
            "work-group that needs too many registers, and for a watchdog's timeout.",
            "Run the program under oclgrind, which reports accesses out of range.",
        ),
    ),
    6: (
        "OUT_OF_HOST_MEMORY",
        Finding(
            Weight.POINTED,
            (HOST, DRIVER, MEMORY),
            "OpenCL could not allocate on the host. Some drivers give this code for any failure to start.",
        ),
    ),
    11: (
        "BUILD_PROGRAM_FAILURE",
        Finding(Weight.POINTED, (BUG, DRIVER), "A kernel did not compile.", "Read the program's build log."),
    ),
    30: ("INVALID_VALUE", _BAD_CALL),
    36: (
        "INVALID_COMMAND_QUEUE",
        Finding(Weight.VAGUE, (BUG, DRIVER), "The queue is gone, as happens after a kernel has crashed."),
    ),
    38: ("INVALID_MEM_OBJECT", _BAD_CALL._replace(weight=Weight.VAGUE, causes=(BUG, MEMORY, BUFFER))),
    40: ("INVALID_IMAGE_SIZE", Finding(Weight.POINTED, (BUFFER, BUG), "An image is larger than the device allows.")),
    48: ("INVALID_KERNEL", _BAD_CALL),
    52: ("INVALID_KERNEL_ARGS", _BAD_CALL),
    54: (
        "INVALID_WORK_GROUP_SIZE",
        Finding(
            Weight.DECISIVE,
            (LAUNCH,),
            "The work-group is over the device's or the kernel's limit, or does not divide the global size.",
            "Use a smaller local size that divides the global size, or pass none and let the driver choose.",
        ),
    ),
    55: (
        "INVALID_WORK_ITEM_SIZE",
        Finding(Weight.DECISIVE, (LAUNCH,), "One dimension of the work-group is over the device's limit."),
    ),
    61: (
        "INVALID_BUFFER_SIZE",
        Finding(
            Weight.STATED,
            (BUFFER, BUG, MEMORY),
            "OpenCL gives this code for a buffer above the device's largest allocation (and for one of size 0).",
        ),
    ),
    63: ("INVALID_GLOBAL_WORK_SIZE", Finding(Weight.POINTED, (LAUNCH, BUG), "The global size is 0, or too large.")),
    1001: (
        "PLATFORM_NOT_FOUND_KHR",
        Finding(Weight.DECISIVE, (DRIVER,), "No OpenCL driver is installed, or none is listed in /etc/OpenCL/vendors."),
    ),
}
# Every program fails with these, and a shell gives the last two for SIGABRT and SIGSEGV.
_COMMON_CODES = (1, 2, 6, 11)
_CALLS = ("Enqueue", "Create", "Build", "Finish", "Flush", "WaitFor", "GetPlatform", "GetDevice", "SetKernel")
# Not part of a date or a version. Some programs print it twice.
_CODE = r"-(?!0){#code}(?![./:]?\d|-(?!\1)\d)"
_OPENCL = context("OpenCL", "cl::Error", "clEnqueue", "clCreate")


def _by_number(hit: Hit, log: Log) -> Finding | None:
    name, finding = _ERRORS.get(hit.figures["code"], ("", None))
    return finding and finding._replace(meaning=f"Code -{hit.figures['code']} is CL_{name}. {finding.meaning}")


def _by_stray_number(hit: Hit, log: Log) -> Finding | None:
    """A code on a line that does not say whose it is, in a log that is about OpenCL."""
    opencl, finding = log.last(_OPENCL), _by_number(hit, log)
    if not opencl or not finding or hit.figures["code"] in _COMMON_CODES:
        return None
    return finding._replace(weight=min(finding.weight, Weight.VAGUE), support=present(opencl))


def _sized_buffer(hit: Hit, log: Log) -> Finding:
    if hit.figures["size"] == 0:
        return Finding(Weight.MEASURED, (BUG,), "The program asked OpenCL for a buffer of size 0.")
    return Finding(Weight.DECISIVE, (BUFFER,), "The buffer is larger than the device's largest allocation.")


SIGNATURES = (
    _OPENCL,
    says(_by_stray_number, r"err(?:or)? [a-z]{0,10} [:=(]{0,2}" + _CODE),
    # PyOpenCL leaves out the CL_.
    *(says(finding, f"CL_{name}(?!_)", f"failed: {name}(?!_)") for name, finding in _ERRORS.values()),
    # Boost.Compute spells the names out.
    says(_ERRORS[4][1], "Memory Object Allocation Failure"),
    says(_ERRORS[54][1], r"what\(\): Invalid Work Group Size"),
    says(
        _by_number,
        *(f"cl{call}[a-z_(),.:=]{{0,60}}{_CODE}" for call in _CALLS),
        r"OpenCL [a-z]{0,12} error [a-z,:=(]{0,12}" + _CODE,
        r"CL error [a-z,:=(]{0,12}" + _CODE,
    ),
    says(_sized_buffer, r"CL_INVALID_BUFFER_SIZE [a-z,:(]{0,50} size [:=]? {#size}"),
)
