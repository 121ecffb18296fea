"""Changes this process, once torch is imported, into one in which a script can be dry-run."""

from __future__ import annotations

import gc
import importlib

from .. import sources
from ..cuda_shim import use_cuda_kernels
from . import (
    cuda_api,
    data_parallel,
    detection,
    eager,
    exports,
    generation,
    guesses,
    large_datasets,
    modes,
    rewrite,
    trainers,
)
from .activity import Activity
from .device import ScriptDevice
from .loaders import Loaders
from .loops import Loops
from .session import Session, Stopped

# Steps in a loop that cannot be shortened, after which the script is stopped.
_MOST_UNWATCHED_STEPS = 100


def install(session: Session) -> Loops:
    session.device = ScriptDevice()
    use_cuda_kernels()
    cuda_api.install(session)
    data_parallel.install()
    eager.install(session)
    exports.install()
    detection.install(session)
    guesses.install()
    activity = Activity(session)
    activity.install()
    loops = Loops(session, activity)
    activity.after_step = lambda: _stop_if_endless(session, loops)
    loaders = Loaders(loops)
    loaders.install()
    trainers.install(loaders)
    large_datasets.install(session)
    generation.install(session)
    modes.install(session.device)
    # These take torch's functions as they are now, so they are imported last.
    for name in (".external", "..libraries", "..recipes"):
        importlib.import_module(name, __package__).install(session)
    sources.watch()
    rewrite.install(loops, session.request["target"] if session.request["kind"] == "module" else None)
    gc.freeze()
    gc.enable()
    return loops


def _stop_if_endless(session: Session, loops: Loops) -> None:
    loops.unwatched_steps = 0 if loops.active else loops.unwatched_steps + 1
    if loops.unwatched_steps > _MOST_UNWATCHED_STEPS:
        session.leave_out("all that follows the training loop, which could not be shortened", only_adds=True)
        raise Stopped
