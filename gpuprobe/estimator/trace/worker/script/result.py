"""What a dry run reports."""

from __future__ import annotations

import os
import resource
import sys
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .activity import Activity
from .ledger import HOST, ScriptLedger
from .loops import Loops
from .session import Session

_LIBRARIES = ("transformers", "peft", "trl", "deepspeed", "bitsandbytes")
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
# An allowance for what a process takes on each further GPU that it touches.
_CONTEXT_BYTES = 512 << 20


def _replay(ledger: ScriptLedger, events: list[int]) -> Iterator[tuple[int, int | None, dict[int | None, int]]]:
    """Each event, its GPU or HOST, and the bytes that every such place holds after it."""
    used: dict[int | None, int] = defaultdict(int)
    for event in events:
        entry = ledger.entries[event if event >= 0 else ~event]
        used[entry.gpu] += entry.charge if event >= 0 else -entry.charge
        yield event, entry.gpu, used


def _peaks(ledger: ScriptLedger, events: list[int]) -> dict[int | None, tuple[int, int]]:
    """GPU or HOST -> its peak, and the block that reached it."""
    peaks: dict[int | None, tuple[int, int]] = {}
    for event, gpu, used in _replay(ledger, events):
        if used[gpu] > peaks.get(gpu, (0, 0))[0]:
            peaks[gpu] = used[gpu], event
    return peaks


def _engine(session: Session, events: list[int], gpu: int | None) -> dict[str, Any] | None:
    if not session.engine:
        return None
    held = [0, *(used[gpu] for _, _, used in _replay(session.device.ledger, events))]
    while_awake = max(max(held[stretch], default=held[-1]) for stretch in session.engine_awake)
    return session.engine | {"slack_bytes": max(held) - while_awake}


def _note_spread(session: Session, events: list[int], peak: int) -> None:
    """Rank 0 may use the other ranks' GPUs, as under `device_map="auto"`. Whether they do the same cannot be seen."""
    ledger, others = session.device.ledger, range(1, session.gpus)
    if not (peak and session.communicators and any(entry.gpu in others for entry in ledger.entries)):
        return
    crowded = max(used[0] + len(others) * max(used[gpu] for gpu in others) for _, _, used in _replay(ledger, events))
    added = max(0, crowded - peak) + len(others) * _CONTEXT_BYTES
    session.warn(
        f'rank 0 puts tensors on the other ranks\' GPUs, as `device_map="auto"` does; if every rank does that, a GPU '
        f"needs up to {added / 2**30:.1f} GiB more",
        error=added / peak,
    )


def _growth(loops: Loops) -> dict[str, Any] | None:
    if not loops.growths:
        return None
    growth = max(loops.growths, key=lambda each: each.bytes_per_iteration * (each.iterations or sys.maxsize))
    file, line = growth.line or (None, None)
    return {
        "bytes_per_step": growth.bytes_per_iteration,
        "steps_seen": growth.iterations_seen,
        "steps": growth.iterations,
        "file": file,
        "line": line,
    }


def _note_what_was_missed(session: Session, activity: Activity, loops: Loops) -> None:
    if not loops.shortened:
        return
    session.assume(
        "long loops were shortened, and the iterations that were skipped are taken to be like those that ran"
    )
    for place in (place for place, was_taken in loops.evaluations.items() if not was_taken):
        session.warn(f"the evaluation or generation under the condition at {place} was not reached, and is not sized")
    if activity.has_optimizer and not activity.steps and activity.backwards:
        session.leave_out("the optimizer's step, which the shortened loops did not reach", only_adds=True)


def dry_run(session: Session, loops: Loops, build: dict[str, Any], failure: dict[str, Any] | None) -> dict[str, Any]:
    """The fields of `gpuprobe.estimator.trace.command.messages.DryRun`."""
    ledger, activity = session.device.ledger, loops.activity
    ledger.recording = False
    events = list(ledger.events)
    peaks = _peaks(ledger, events)
    on_host = peaks.pop(HOST, (0, 0))[0]
    fullest = max(peaks, key=lambda gpu: peaks[gpu][0], default=-1)
    blocks = [event for event in events if event >= 0 and ledger.entries[event].gpu == fullest]
    numbers = {block: number for number, block in enumerate(blocks)}
    peak_at = None
    if peaks:
        entry = ledger.entries[peaks[fullest][1]]
        file, line = entry.line or (None, None)
        peak_at = {"phase": entry.phase, "file": file, "line": line}
        _note_spread(session, events, peaks[fullest][0])
    if not failure:
        _note_what_was_missed(session, activity, loops)
    versions = build | {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    settings = ",".join([*(os.environ.get(name, "") for name in _ALLOCATOR_VARIABLES), session.allocator_settings])
    parameters = activity.parameters.values()
    return {
        "sizes": [ledger.sizes[block] for block in blocks],
        "parts": [ledger.parts[block] for block in blocks],
        "events": [numbers[each] if each >= 0 else ~numbers[~each] for each in events if max(each, ~each) in numbers],
        "convolutions": [(numbers[block], each) for block, each in ledger.convolutions if block in numbers],
        "streams": {numbers[block]: stream for block in blocks if (stream := ledger.entries[block].stream)},
        "phases": activity.phases,
        "peak_at": peak_at,
        "growth": _growth(loops),
        "host_bytes": on_host + resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
        "gpus": max(session.gpus, len(peaks) > 1 and 1 + max(gpu or 0 for gpu in peaks)),
        "communicators": session.communicators,
        "engine": _engine(session, events, fullest),
        "batch_size": activity.batch_size or activity.last_batch_size,
        "parameters": sum(count for count, _ in parameters),
        "trainable_parameters": sum(count for count, trained in parameters if trained and activity.backwards),
        "versions": {name: str(version) for name, version in versions.items() if version},
        "expandable_segments": "expandable_segments:True" in settings.replace(" ", ""),
        "memory_fraction": session.memory_fraction,
        "assumptions": list(session.assumptions | session.device.assumptions),
        "warnings": list(session.warnings),
        "unmodelled": session.unmodelled,
        "doubts": session.doubts,
        "failure": failure,
        "last_evaluation": loops.last_evaluation,
    }
