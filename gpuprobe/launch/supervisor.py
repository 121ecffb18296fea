"""A process above the keeper, in a session of its own, that hands the lease on if the keeper is killed.

`kill -9` of the job's process group ends `gpuprobe run`, the keeper and the command at once. A worker that has called
`setsid`, as torchrun's do, lives on, and the lease must stand for as long as it does.
"""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import NoReturn

from gpuprobe.launch.keeper import adopt_orphans, close_private_descriptors, retitle
from gpuprobe.leases.folder import HeldFile
from gpuprobe.leases.proctree import descendants, identity_of
from gpuprobe.leases.records import add_roots

# A scan can miss a process whose parent dies during it. The next one finds it as our own child.
_SCANS = 3


def supervise(keep: Callable[[], NoReturn], lease: HeldFile | None) -> NoReturn:
    """Call in a fresh fork, with signals deferred. `keep` runs in a further fork."""
    try:
        adopt_orphans()
        if (keeper := os.fork()) == 0:
            keep()
        os.setsid()
        for descriptor in close_private_descriptors({lease.descriptor} if lease else set()):
            os.close(descriptor)
        retitle()
        killed = os.WIFSIGNALED(os.waitpid(keeper, 0)[1])
        if killed and lease and (own := identity_of(os.getpid())):
            add_roots(lease, dict.fromkeys(process for _ in range(_SCANS) for process in descendants(own)))
    finally:
        os._exit(0)
