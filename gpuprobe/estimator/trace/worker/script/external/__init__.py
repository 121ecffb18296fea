"""Stands in for what a script uses beside its GPU: checkpoints, the hub, logging services and the other ranks."""

from __future__ import annotations

from ..session import Session
from . import (
    arguments,
    distributed,
    hub,
    metrics,
    pretrained,
    processes,
    safetensors_files,
    services,
    sharding,
    torch_files,
    writes,
)


def install(session: Session) -> None:
    writes.install()
    arguments.install(session)
    services.install()
    metrics.install(session)
    torch_files.install(session)
    safetensors_files.install(session)
    pretrained.install(session, hub.install(session))
    distributed.install(session)
    sharding.install(session)
    processes.install(session)
