"""Verdicts and estimates as text for people."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

import click
import msgspec

from gpuprobe.cli.output import bar, bullets, clipped, sections, table, wrap
from gpuprobe.footprint import Estimate, Layer
from gpuprobe.job.spec import Job
from gpuprobe.snapshot import Process
from gpuprobe.text import printable
from gpuprobe.units import format_size
from gpuprobe.verdict import JudgedDevice, Suggestion, Verdict

_COLOURS = {"fits": "green", "rejected": "red", "unknown": "yellow"}
_ORIGINS = {"what-if": "a what-if card, not a real one", "replay": "a saved snapshot, not a fresh reading"}
_MOST_LISTED = 8
_LONGEST_NAME = 30
_LONGEST_COMMAND = 48


def verdict_text(verdict: Verdict, job: Job) -> str:
    estimate = verdict.estimate
    return sections(
        ("", _headline(verdict, job)),
        ("", _need_against_free(verdict)),
        ("Why", bullets(reason.message for reason in verdict.reasons)),
        ("Warnings", bullets(verdict.warnings)),
        *(_details(estimate) if estimate else ()),
        ("Who holds the rest", () if verdict.fits else _holders(verdict.devices)),
        ("What would fit", (line for suggestion in verdict.suggestions for line in _suggestion(suggestion, job))),
        *_where_to_run(verdict),
        ("Assumed", bullets(estimate.assumptions if estimate else ())),
        ("Layers", _layers(estimate.layers or () if estimate else ())),
    )


def estimate_text(estimate: Estimate, job: Job, gpu: str | None) -> str:
    needs = f"{title_of(job)} {_needs(estimate, ' a GPU')} on {gpu or 'a generic CUDA card'}"
    error = f", give or take {format_size(estimate.likely_error_bytes)}" if estimate.likely_error_bytes else ""
    holds = "none in the catalogue" if not estimate.cards else ", ".join(n.replace(" ", "·") for n in estimate.cards)
    return sections(
        ("", [wrap(needs if estimate.unmodelled else needs + error)]),
        ("Not modelled", bullets(estimate.unmodelled)),
        ("", () if estimate.unmodelled else _figures(estimate)),
        *_details(estimate),
        # A stand-in for the space keeps each name on one line.
        ("Cards that would hold it", () if estimate.unmodelled else [wrap(holds, "  ").replace("·", " ")]),
        ("Assumed", bullets(estimate.assumptions)),
        ("Layers", _layers(estimate.layers or ())),
    )


def title_of(job: Job) -> str:
    if job.name or job.file or not job.command:
        return job.name or os.path.basename(job.file or job.model or "the job")
    words = (os.path.basename(word) or word if os.path.isabs(word) else word for word in job.command)
    return clipped(shlex.join(words), _LONGEST_COMMAND)


def _needs(estimate: Estimate, each: str) -> str:
    if estimate.unmodelled and not estimate.lower_bound:
        return "cannot be sized"
    return f"needs {'at least ' * estimate.lower_bound}{format_size(estimate.required_bytes)}{each}"


def _headline(verdict: Verdict, job: Job) -> Iterator[str]:
    word = verdict.verdict.upper() + (" (tight)" if verdict.fits and verdict.tight else "")
    text = title_of(job)
    if verdict.estimate:
        text += f" {_needs(verdict.estimate, ' a GPU' * (len(verdict.devices) > 1 or job.world_size > 1))}"
    if (margin := verdict.margin_bytes) is not None and (verdict.fits or margin < 0):
        text += f", with {format_size(margin)} to spare" if margin >= 0 else f", {format_size(-margin)} too much"
    yield wrap(text, f"{word}  ").replace(word, click.style(word, fg=_COLOURS[verdict.verdict], bold=True), 1)
    if verdict.origin in _ORIGINS:
        yield click.style(f"{' ' * len(word)}  on {_ORIGINS[verdict.origin]}", dim=True)


def _need_against_free(verdict: Verdict) -> Iterator[str]:
    devices = sorted(verdict.devices, key=lambda device: device.margin_bytes or 0)
    if not devices or (verdict.estimate and verdict.estimate.unmodelled and not verdict.estimate.lower_bound):
        return
    need = devices[0].required_bytes
    scale = max(1, need, *(device.available_bytes or 0 for device in devices))
    rows = [("need", click.style(bar(need / scale), fg=_COLOURS[verdict.verdict]), format_size(need), "")]
    for device in devices[:_MOST_LISTED]:
        free = device.available_bytes
        host = f"{clipped(device.host, 24)} " if verdict.origin in ("server", "prometheus", "replay") else ""
        place = f"{host}GPU {device.index}" + ("" if host else f" ({clipped(device.name, 30)})")
        rows.append(("free", "" if free is None else bar(free / scale), format_size(free), place))
    yield table(rows, "<<><", "  ")
    yield from _more(devices, "devices with as much or more")


def _figures(estimate: Estimate) -> Iterator[str]:
    counts = {"parameters": estimate.parameters, "trainable": estimate.trainable_parameters}
    sizes = [
        ("tensor peak", estimate.tensor_peak_bytes, "as max_memory_allocated"),
        ("pool peak", estimate.pool_peak_bytes, "as max_memory_reserved"),
        ("expected", estimate.expected_bytes, "the process, as nvidia-smi shows it"),
        ("required", estimate.required_bytes, "the least free memory on which it runs"),
        ("largest buffer", estimate.largest_allocation_bytes, ""),
    ]
    rows = [(name, f"{count:,}", "") for name, count in counts.items() if count is not None]
    rows += [(name, format_size(size), note) for name, size, note in sizes if size is not None]
    yield table(rows, "<><", "  ")


def _details(estimate: Estimate) -> Iterator[tuple[str, Iterable[str]]]:
    if estimate.unmodelled and not estimate.lower_bound:
        return
    yield "Where the memory goes", [*_breakdown(estimate), *_peak(estimate)]
    if serving := estimate.serving:
        at_once = serving.max_concurrency
        figures = {
            "cache": None if serving.kv_cache_tokens is None else f"{serving.kv_cache_tokens:,} tokens",
            "full-length requests at once": None if at_once is None else f"{at_once:,.2f}".removesuffix(".00"),
            "longest context": None if serving.max_context is None else f"{serving.max_context:,} tokens",
        }
        if rows := [(name, figure) for name, figure in figures.items() if figure]:
            yield "What it can serve", [table(rows, "<>", "  ")]


def _peak(estimate: Estimate) -> Iterator[str]:
    if at := estimate.peak_at:
        line = f", at {_short_path(at.file)}:{at.line}" if at.file else ""
        seen = f" Phases seen: {', '.join(estimate.phases)}." if estimate.phases else ""
        yield wrap(f"The peak is in the {at.phase} phase{line}.{seen}", "  ")
    if estimate.host_bytes:
        yield wrap(f"Each host also needs {format_size(estimate.host_bytes)} of RAM.", "  ")


def _short_path(path: str) -> str:
    with suppress(OSError):
        return path.removeprefix(os.getcwd() + os.sep)
    return path


def _breakdown(estimate: Estimate) -> Iterator[str]:
    if estimate.breakdown.keys() != {"declared"} and estimate.required_bytes:
        parts = sorted(estimate.breakdown.items(), key=lambda part: -part[1])
        rows = [(printable(name), bar(size / estimate.required_bytes), format_size(size)) for name, size in parts]
        yield table(rows, "<<>", "  ")


def _holders(devices: Sequence[JudgedDevice]) -> Iterator[str]:
    holders: list[tuple[int | None, int, str]] = []
    for device in devices:
        holders += [(process.used_bytes, device.index, _process(process)) for process in device.processes or ()]
        for lease in device.leases:
            if lease.unclaimed_bytes:
                holders.append(
                    (lease.unclaimed_bytes, device.index, f"leased to {lease.name or 'a job'} ({lease.user})")
                )
    holders.sort(key=lambda holder: -(holder[0] or 0))
    if holders:
        rows = [(f"GPU {index}", format_size(size), clipped(who, 57)) for size, index, who in holders[:_MOST_LISTED]]
        yield table(rows, "<><", "  ")
        yield from _more(holders, "smaller ones")


def _process(process: Process) -> str:
    owners = {"pid": process.pid, "user": process.user, "Slurm job": process.slurm_job, "pod": process.pod}
    return f"{process.name or 'a process'} ({', '.join(f'{kind} {who}' for kind, who in owners.items() if who)})"


def _suggestion(suggestion: Suggestion, job: Job) -> Iterator[str]:
    tight = ", a tight fit (--strict leaves a margin)" if suggestion.tight else ""
    yield wrap(f"{suggestion.summary}: needs {format_size(suggestion.required_bytes)}{tight}", "  - ")
    yield from (click.style(printable(f"      {line}"), fg="cyan") for line in _what_to_change(suggestion, job))


def _what_to_change(suggestion: Suggestion, job: Job) -> Iterator[str]:
    if suggestion.command:
        yield shlex.join(suggestion.command)
    elif suggestion.files:
        for file, keys in suggestion.files.items():
            yield f"# in {_short_path(file)}"
            yield from (f"# remove {key}" if value is None else _setting(key, value) for key, value in keys.items())
    elif job.recipe:
        yield "# the job's training files have no key for this"
    else:
        yield from (_setting(key, value) for key, value in suggestion.set.items())


def _setting(key: str, value: object) -> str:
    written = value if isinstance(value, str) else msgspec.json.format(msgspec.json.encode(value), indent=0).decode()
    return f"{key}: {written}"


def _where_to_run(verdict: Verdict) -> Iterator[tuple[str, Iterable[str]]]:
    places = verdict.placements
    if verdict.origin == "prometheus" and places:
        rows = [(printable(place.host), f"GPU {', '.join(map(str, place.indices))}") for place in places[:_MOST_LISTED]]
        yield "Hosts that can take it now", [table(rows, "<<", "  "), *_more(places, "hosts; --json lists them all")]
    if verdict.export:
        words = " ".join(f"{name}={shlex.quote(printable(value))}" for name, value in verdict.export.items())
        title = "To run it there" if verdict.fits else f"It would fit on GPU {', '.join(map(str, places[0].indices))}"
        yield title, [f"  export {words}"]


def _layers(layers: Sequence[Layer]) -> Iterator[str]:
    rows = [
        (
            clipped(layer.name, _LONGEST_NAME),
            clipped(layer.type, _LONGEST_NAME),
            "x".join(map(str, layer.shape)),
            f"{layer.parameters:,}",
            format_size(layer.output_bytes),
        )
        for layer in layers
    ]
    if rows:
        yield table([("name", "type", "shape", "parameters", "output"), *rows], "<<>>>", "  ")


def _more(items: Sequence[object], what: str) -> Iterator[str]:
    if len(items) > _MOST_LISTED:
        yield f"  and {len(items) - _MOST_LISTED} more {what}"
