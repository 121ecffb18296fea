"""gpuprobe estimate"""

from __future__ import annotations

from typing import Any

import click

from gpuprobe import api
from gpuprobe.cli import options
from gpuprobe.cli.job_command import JobCommand, read_job
from gpuprobe.cli.output import echo, print_json, progress_line
from gpuprobe.cli.render import estimate_text


@click.command("estimate", cls=JobCommand, short_help="Size a job, with no GPU.")
@options.set_option
@options.gpu_option()
@options.layers_option
@options.dry_run_options
@options.json_option
def command(
    job_file: str | None, words: tuple[str, ...], overrides: tuple[str, ...], as_json: bool, **question: Any
) -> int:
    """Size a job, and list the cards that would hold it. Needs no GPU.

    Exits 3 when the job has a setting that changes memory and is not modelled.

    \b
    Examples:
      gpuprobe estimate -- torchrun --nproc-per-node 8 train.py
      gpuprobe estimate job.yaml --set seq_len=4096 --layers
    """
    job = read_job(job_file, words, overrides)
    with progress_line() as progress:
        estimate = api.estimate(job, progress=progress, **question)
    if as_json:
        print_json(estimate)
    else:
        echo(estimate_text(estimate, job, question["gpu"]))
    return 3 if estimate.unmodelled else 0
