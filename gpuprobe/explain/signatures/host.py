"""The host's side: its OOM killer, its RAM and shared memory, signals, and plain Python exceptions."""

from __future__ import annotations

from gpuprobe.explain.causes import BUG, DRIVER, HOST, MEMORY, UNKNOWN
from gpuprobe.explain.findings import Finding, Weight, says

_MORE_SHM = "Enlarge /dev/shm (`docker run --shm-size 8g`), or use fewer data-loader workers."

SIGNATURES = (
    says(
        Finding(
            Weight.DECISIVE, (HOST,), "The kernel killed a process because the host, or its cgroup, had no RAM left."
        ),
        r"Out of memory: Kill(?:ed)? process",
        "invoked oom-killer",
        "oom-kill:constraint",
        r"Detected \d+ oom[-_]kill event",
        r"OOMKilled(?!\"?:false)",
        "killed by the OOM killer",
        "Failed with result 'oom-kill'",
    ),
    says(
        Finding(Weight.DECISIVE, (HOST,), "The scheduler ended the job for using more RAM than it may."),
        "Exceeded (?:job|step) memory limit",
        r"task \d+: Out Of Memory",
        "TERM_MEMLIMIT",
        "killed due to the node running low on memory",
        "The node was low on resource: memory",
    ),
    says(
        Finding(Weight.DECISIVE, (HOST,), "The host refused an allocation of RAM."),
        "DefaultCPUAllocator: (?:can't allocate|not enough) memory",
        r"Unable to allocate [\d.]+ [KMGT]iB for an array",
        r"\[Errno 12\] Cannot allocate memory",
        r"Cannot allocate memory \(12\)",
        "The paging file is too small",
    ),
    says(
        Finding(Weight.VAGUE, (HOST, MEMORY, BUG), "An allocation failed, most likely of the host's RAM."),
        "std::bad_alloc",
        "^MemoryError",
        ": Cannot allocate memory",
    ),
    says(
        Finding(Weight.DECISIVE, (HOST,), "Data-loader workers ran out of shared memory on the host.", _MORE_SHM),
        r"insufficient shared memory \(shm\)",
        "workers are out of shared memory",
        r"unable to write to file </torch_",
        r"unable to allocate shared memory\(shm\)",
    ),
    says(
        Finding(Weight.VAGUE, (HOST, BUG), "A process got SIGBUS, as happens when /dev/shm is full.", _MORE_SHM),
        "killed by signal: Bus error",
        r"Bus error \(core dumped\)",
        r"Signal 7 \(SIGBUS\)",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (HOST, UNKNOWN),
            "A process got SIGKILL. Most often the host's OOM killer sends it; a scheduler or a person can too.",
            "Confirm it with `dmesg | gpuprobe explain -`. If so, give the job more RAM or fewer data-loader workers.",
        ),
        "^Killed$",
        r"[\]\d] Killed$",
        r"line \d+: \d+ Killed",
        "killed by signal: Killed",
        r"Signal 9 \((?:SIGKILL|Killed)\)",
        r"died with <Signals\.SIGKILL",
        "terminated with signal SIGKILL",
        r"(?:exit|return) code [:=]? (?:-9|137)(?!\d)",
        r"exited with code (?:-9|137)(?!\d)",
    ),
    says(
        Finding(Weight.ECHO, (BUG, DRIVER, HOST), "A process ended with a segmentation fault."),
        "Segmentation fault",
        r"Signal 11 \(SIGSEGV\)",
    ),
    says(
        Finding(Weight.ECHO, (UNKNOWN, HOST, BUG), "A data-loader worker died, and this log does not say why."),
        r"DataLoader worker \(pid\(s\) [\d,]+\) exited unexpectedly",
    ),
    says(
        Finding(
            Weight.VAGUE,
            (BUG,),
            "The program raised an exception that is not about the GPU or its memory.",
            "Start from the last line of the traceback.",
        ),
        r"^(?:Attribute|FileNotFound|Index|Key|ModuleNotFound|Name|Syntax|Type|UnboundLocal|ZeroDivision)Error:",
    ),
    says(
        Finding(
            Weight.ECHO,
            (UNKNOWN, BUG),
            "The program raised an exception that gpuprobe does not know as a GPU or memory failure.",
            "Start from the last line of the traceback.",
        ),
        r"^(?:Assertion|Import|OS|Runtime|Value)Error",
    ),
)
