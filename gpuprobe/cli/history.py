"""gpuprobe history"""

from __future__ import annotations

import time

import click
from msgspec.structs import asdict

from gpuprobe.admit.sizing import resolved
from gpuprobe.cli import options
from gpuprobe.cli.job_command import JobCommand, read_job
from gpuprobe.cli.output import clipped, echo, print_json, table, warn, width, wrap
from gpuprobe.errors import CannotTellError, InputError
from gpuprobe.launch.history import Forget, Run, append, read_history
from gpuprobe.launch.history_file import history_path
from gpuprobe.launch.identity import job_digest
from gpuprobe.text import counted, printable
from gpuprobe.units import format_size

_HEADINGS = ("started", "job", "card", "estimate", "peak", "outcome")
_ALIGN = "<<<>><"
_LONGEST_CARD, _SHORTEST_NAME = 15, 8


@click.command("history", cls=JobCommand, short_help="List your measured runs.")
@options.set_option
@click.option("--last", type=click.IntRange(min=1), metavar="N", help="Only the latest N runs; without --json, 20.")
@click.option("--forget", is_flag=True, help="Make preflight disregard JOB's runs so far.")
@options.json_option
def command(
    job_file: str | None,
    words: tuple[str, ...],
    overrides: tuple[str, ...],
    last: int | None,
    forget: bool,
    as_json: bool,
) -> int:
    """List the runs that `gpuprobe run` has measured for you, or one job's, oldest first.

    Preflight learns from those that finished or ran out of memory.

    \b
    Examples:
      gpuprobe history
      gpuprobe history job.yaml --forget
    """
    named = job_file is not None or bool(words)
    if not named and (forget or overrides):
        raise InputError("needs a job file or a command", key="--forget" if forget else "--set")
    job = job_digest(resolved(read_job(job_file, words, overrides))) if named else None
    try:
        runs, skipped = read_history(job)
        if forget and job and runs:
            append(Forget(version=1, job=job))
    except OSError as error:
        raise CannotTellError(f"{history_path()}: {error.strerror}") from None
    if skipped:
        warn(f"{history_path()}: skipped {counted(skipped, 'line')}, damaged or from a newer gpuprobe")
    if as_json and forget:
        print_json({"schema": 1, "forgotten": len(runs)})
    elif as_json:
        listed = [asdict(run) for run in runs[-(last or len(runs)) :]]
        print_json({"schema": 1, "path": printable(history_path()), "runs": listed, "skipped_lines": skipped})
    elif forget:
        echo(f"Forgot {counted(len(runs), 'run')}.")
    else:
        echo(_listing(runs, last or 20))
    return 0


def _listing(runs: list[Run], last: int) -> str:
    if not runs:
        return wrap("No runs yet. `gpuprobe run JOB -- COMMAND` records each one.")
    headings = [click.style(heading, bold=True) for heading in _HEADINGS]
    narrowest = table([_HEADINGS, *(_row(run, len("job")) for run in runs[-last:])], _ALIGN)
    room = max(_SHORTEST_NAME, width() - max(map(len, narrowest.splitlines())) + len("job"))
    rows = [headings, *(_row(run, room) for run in runs[-last:])]
    earlier = f"\n{counted(len(runs) - last, 'earlier run')} left out; --last N shows more" if len(runs) > last else ""
    return table(rows, _ALIGN) + earlier


def _row(run: Run, name_room: int) -> list[str]:
    card = run.device.removeprefix("NVIDIA ").removeprefix("AMD ").removeprefix("GeForce ").removeprefix("Instinct ")
    return [
        time.strftime("%b %d %H:%M", time.localtime(run.time)),
        clipped(run.name or run.job, name_room),
        clipped(card, _LONGEST_CARD),
        format_size(run.estimated_bytes),
        format_size(run.peak_bytes),
        f"failed ({run.exit_status})" if run.outcome == "failed" else run.outcome.replace("_", " "),
    ]
