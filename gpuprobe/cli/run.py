"""gpuprobe run"""

from __future__ import annotations

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import click
from msgspec.structs import replace

from gpuprobe.admit.kernels import build_all
from gpuprobe.admit.placement import Policy, Question, likely_device, with_all_gpus
from gpuprobe.admit.sizing import footprint_of, resolved, with_gpus_used
from gpuprobe.cli import options, run_text
from gpuprobe.cli.job_command import JobCommand, read_job
from gpuprobe.cli.main import NOT_LAUNCHED
from gpuprobe.cli.output import progress_line
from gpuprobe.errors import CannotTellError
from gpuprobe.footprint import Footprint
from gpuprobe.job.spec import Job
from gpuprobe.launch.admission import Attempt, admit
from gpuprobe.launch.command import check_startable, own_choice_of_devices
from gpuprobe.launch.learning import corrector
from gpuprobe.launch.run import Launch
from gpuprobe.launch.signals import die_like, shell_status
from gpuprobe.leases.queue import Place
from gpuprobe.probe.host import HostProbe
from gpuprobe.snapshot import Snapshot
from gpuprobe.units import parse_duration

_FOREVER = "forever"
_PATIENCE = options.Parsed("duration", lambda text: float("inf") if text == _FOREVER else parse_duration(text))


@click.command("run", cls=JobCommand, short_help="Lease a job's memory, launch it, and measure it.")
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
@options.dry_run_options
@options.backends_option
@options.timeout_option
def command(
    job_file: str | None,
    words: tuple[str, ...],
    wait: float | None,
    overrides: tuple[str, ...],
    strict: bool,
    log: str | None,
    direct: bool,
    allow_network: bool,
    sandbox: bool,
    backends: tuple[str, ...] | None,
    timeout: float,
) -> int:
    """Launch a job on devices where it fits, and keep other jobs off the memory that it has yet to allocate.

    COMMAND, or else the job's `command`, runs with no shell. Its peak goes into the history, and a failure is
    explained. Exits with the command's status, or with 125 when it was not launched.

    \b
    Examples:
      gpuprobe run -- torchrun --nproc-per-node 8 train.py
      gpuprobe run job.yaml --wait 30m --log train.log -- ./train.sh
    """
    place = Place()
    job = replace(read_job(job_file, words, overrides), allow_network=allow_network, sandbox=sandbox)
    check_startable(job)  # Found out now, and not after an hour in the queue.
    job = resolved(job)
    # A command that picks its own GPUs is judged, and gets its lease, on those.
    chosen = own_choice_of_devices(job.command or ())
    policy = Policy(choose_any=chosen is None, strict=strict, environ=os.environ if chosen is None else chosen)
    with HostProbe(backends, timeout) as probe:
        read_host = partial(probe.snapshot, job.runtime)
        job = with_all_gpus(job, lambda: [read_host()], policy)
        footprint = _footprint(job, read_host, policy)
        job = with_gpus_used(job, footprint)
        built = build_all(job, read_host(), timeout) if job.kernels else {}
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


def _footprint(job: Job, read_host: Callable[[], Snapshot], policy: Policy) -> Footprint:
    try:
        with progress_line(run_text.say) as progress:
            return footprint_of(job, card=lambda: likely_device(job, [read_host()], policy), progress=progress)
    except CannotTellError as error:
        raise CannotTellError(f"{error}\nTo launch it all the same, declare its need with --set memory=SIZE.") from None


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
