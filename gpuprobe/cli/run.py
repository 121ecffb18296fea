"""gpuprobe run"""

from __future__ import annotations

import os
import shutil
import signal
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import click
from msgspec.structs import replace

from gpuprobe.admit.kernels import build_all
from gpuprobe.admit.placement import Policy, Question
from gpuprobe.admit.sizing import footprint_of
from gpuprobe.cli import options, run_text
from gpuprobe.errors import InputError
from gpuprobe.job.load import load_job
from gpuprobe.job.spec import Job
from gpuprobe.launch.admission import Attempt, admit
from gpuprobe.launch.learning import corrector
from gpuprobe.launch.run import Launch
from gpuprobe.launch.signals import die_like, shell_status
from gpuprobe.leases.queue import Place
from gpuprobe.probe.host import HostProbe
from gpuprobe.snapshot import Snapshot
from gpuprobe.units import parse_duration

NOT_LAUNCHED = 125
_FOREVER = "forever"
_PATIENCE = options.Parsed("duration", lambda text: float("inf") if text == _FOREVER else parse_duration(text))


class _RunCommand(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Only what follows `--` is the command, so that none of its flags can be taken for one of ours."""
        cut = args.index("--") if "--" in args else len(args)
        ctx.obj = tuple(args[cut + 1 :])
        if extra := super().parse_args(ctx, args[:cut]):
            raise click.UsageError(f"expected one job file, but {extra[0]!r} follows it; a command goes after --")
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


@click.command(
    "run",
    cls=_RunCommand,
    context_settings={"allow_extra_args": True},
    short_help="Lease a job's memory, launch it, and measure it.",
)
@options.job_argument
@click.option(
    "--wait",
    type=_PATIENCE,
    is_flag=False,
    flag_value=_FOREVER,
    metavar="[DURATION]",
    help="Queue until the job fits, for at most this long.",
)
@options.set_option
@options.strict_option
@click.option("--log", type=click.Path(readable=False), metavar="FILE", help="The job's own log, read if it fails.")
@click.option("--direct", is_flag=True, help="Give the job our terminal or pipes, and do not read them.")
@options.backends_option
@options.timeout_option
@click.pass_obj
def command(
    launched: tuple[str, ...],
    job_file: str,
    wait: float | None,
    overrides: tuple[str, ...],
    strict: bool,
    log: str | None,
    direct: bool,
    backends: tuple[str, ...] | None,
    timeout: float,
) -> int:
    """Launch a job on devices where it fits, and keep other jobs off the memory that it has yet to allocate.

    COMMAND, or else the job's `command`, runs with no shell. Its peak goes into the history, and a failure is
    explained. Exits with the command's status, or with 125 when it was not launched.

    \b
    Examples:
      gpuprobe run job.yaml -- python train.py
      gpuprobe run job.yaml --wait 30m --log train.log -- ./train.sh
    """
    place = Place()
    _occupy_standard_streams()
    job = _with_command(load_job(job_file, overrides), launched)
    with HostProbe(backends, timeout) as probe:
        read_host = partial(probe.snapshot, job.runtime)
        with run_text.live_line() as progress:
            footprint = footprint_of(job, progress=progress)
        built = build_all(job, read_host(), timeout) if job.kernels else {}
        policy = Policy(choose_any=True, strict=strict, environ=os.environ)
        question = Question(job, footprint, policy, corrector(job), built)
        attempt = _admit(question, read_host, place, wait)
        if not attempt.verdict.fits:
            run_text.refusal(question, attempt, wait)
            return NOT_LAUNCHED
        run_text.admitted(attempt)
        launch = Launch(question, attempt, probe, log=log, direct=direct)
        status = launch.wait()
        _conclude(launch, attempt, status)
    if status < 0:
        die_like(-status)
    return shell_status(status)


def _occupy_standard_streams() -> None:
    """If the caller closed one, a file of ours would take its number, and then the job's output."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    sys.stdout = sys.stdout or open(1, "w")  # noqa: SIM115
    sys.stderr = sys.stderr or open(2, "w")  # noqa: SIM115


def _with_command(job: Job, launched: tuple[str, ...]) -> Job:
    words = launched or job.command
    if not words:
        raise InputError("there is nothing to run; add `-- COMMAND...`, or give the job a `command`", file=job.file)
    # Found out now, and not after an hour in the queue.
    if shutil.which(words[0]) is None:
        problem = "is not executable" if os.sep in words[0] and os.path.exists(words[0]) else "was not found"
        hint = "; the command runs with no shell, so give its words apart" if " " in words[0] else ""
        raise InputError(f"the command {words[0]!r} {problem}{hint}")
    return replace(job, command=words)


def _admit(question: Question, read_host: Callable[[], Snapshot], place: Place, wait: float | None) -> Attempt:
    try:
        with run_text.waiting_line(time.monotonic(), wait) as waiting:
            return admit(question, read_host, place, wait, waiting)
    except KeyboardInterrupt:
        die_like(signal.SIGINT)  # So that a shell's loop over jobs ends too.
        raise


def _conclude(launch: Launch, attempt: Attempt, status: int) -> None:
    """The job has run, so nothing that happens here may change its exit status."""
    with suppress(KeyboardInterrupt):
        try:
            run_text.conclusion(launch.conclude(status), attempt.verdict, status)
        except Exception as error:
            if os.environ.get("GPUPROBE_DEBUG"):
                raise
            run_text.say(f"internal error after the job ended: {error!r}; GPUPROBE_DEBUG=1 shows where")
