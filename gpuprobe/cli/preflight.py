"""gpuprobe preflight"""

from __future__ import annotations

import gc
import os
from typing import Any

import click

from gpuprobe.cli import options
from gpuprobe.cli.job_command import JobCommand, read_job
from gpuprobe.cli.output import echo, print_json, progress_line
from gpuprobe.probe.access import Access
from gpuprobe.probe.host import DEFAULT_TIMEOUT, HostProbe

_FILE = click.Path(readable=False)


@click.command("preflight", cls=JobCommand, short_help="Tell whether a job fits, and what would.")
@options.set_option
@options.gpu_option()
@click.option("--free", type=options.SIZE, help="With --gpu: the free memory of each card.")
@options.host_memory_option
@click.option("--snapshot", type=_FILE, metavar="FILE", help="Judge what `devices --json` printed.")
@click.option("--server", metavar="URL", help="Judge the host of one daemon.")
@click.option("--prometheus", metavar="URL", help="Judge every host that this Prometheus scrapes.")
@click.option("--any", "choose_any", is_flag=True, help="Choose among all devices, and print the line to export.")
@options.strict_option
@options.layers_option
@options.dry_run_options
@options.json_option
@options.backends_option
@click.option(
    "--timeout",
    type=options.DURATION,
    envvar="GPUPROBE_TIMEOUT",
    help="How long to wait for an answer.  [default: 5s; 30s for --prometheus]",
)
@click.option("--ca-file", type=_FILE, metavar="FILE", envvar="GPUPROBE_CA_FILE", help="Trust this CA for a URL.")
@click.option("--cert-file", type=_FILE, metavar="FILE", envvar="GPUPROBE_CERT_FILE", help="A client certificate.")
@click.option("--key-file", type=_FILE, metavar="FILE", envvar="GPUPROBE_KEY_FILE", help="Its private key.")
def command(
    job_file: str | None,
    words: tuple[str, ...],
    overrides: tuple[str, ...],
    as_json: bool,
    ca_file: str | None,
    cert_file: str | None,
    key_file: str | None,
    **question: Any,
) -> int:
    """Tell whether a job fits the devices that it would get, and if not, what would.

    Exits 0 when it fits, 1 when it is rejected, 2 on a bad job, and 3 when it cannot tell. JOB is a job file or a
    model. With no JOB, COMMAND is sized: a training script by a dry run in a sandbox, a server from its flags. A
    URL's credentials come from the URL itself, from GPUPROBE_USER and GPUPROBE_PASSWORD, or from GPUPROBE_TOKEN.

    \b
    Examples:
      gpuprobe preflight -- python train.py --batch-size 64
      gpuprobe preflight -- vllm serve Qwen/Qwen3-8B
      gpuprobe preflight job.yaml --gpu "RTX 4090" --set batch_size=2
    """
    gc.disable()  # This process is brief, and collecting would take a good share of its time on a large fleet.
    secrets: dict[str, Any] = {key: os.environ.get(f"GPUPROBE_{key.upper()}") for key in ("user", "password", "token")}
    access = Access(ca_file=ca_file, cert_file=cert_file, key_file=key_file, **secrets)
    with HostProbe(question["backends"], question["timeout"] or DEFAULT_TIMEOUT) as probe, progress_line() as progress:
        if all(question[source] is None for source in ("gpu", "snapshot", "server", "prometheus")):
            probe.prefetch()  # The drivers start while the rest is imported and the job is sized.
        from gpuprobe import api

        job = read_job(job_file, words, overrides)
        verdict = api.preflight(job, access=access, progress=progress, probe=probe, **question)
    if as_json:
        print_json(verdict)
    else:
        from gpuprobe.cli.render import verdict_text

        echo(verdict_text(verdict, job))
    return verdict.exit_status
