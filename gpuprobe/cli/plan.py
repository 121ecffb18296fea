"""gpuprobe plan"""

from __future__ import annotations

import gc
from collections.abc import Iterator
from typing import Any

import click

from gpuprobe import api
from gpuprobe.capacity import CapacityPlan, CardPlan
from gpuprobe.cli import options
from gpuprobe.cli.job_command import JobCommand, read_job
from gpuprobe.cli.output import bullets, echo, print_json, progress_line, sections, table, wrap
from gpuprobe.cli.render import title_of
from gpuprobe.job.spec import Job
from gpuprobe.text import printable
from gpuprobe.units import format_size

_LIMITS = {"max_batch_size": "largest batch", "max_seq_len": "longest sequence", "max_concurrency": "requests at once"}


@click.command("plan", cls=JobCommand, short_help="How many cards, what batch, how long a context.")
@options.set_option
@options.gpu_option(multiple=True)
@options.host_memory_option
@options.strict_option
@options.dry_run_options
@options.json_option
@options.backends_option
@options.timeout_option
def command(
    job_file: str | None, words: tuple[str, ...], overrides: tuple[str, ...], as_json: bool, **question: Any
) -> int:
    """Give the fewest GPUs, the largest batch and the longest sequence, for each kind of card.

    The cards are each --gpu, or this host's, or else some common ones. Exits 1 when nothing fits on any of them.

    \b
    Examples:
      gpuprobe plan job.yaml --gpu H100 --gpu "RTX 4090"
      gpuprobe plan -- vllm serve Qwen/Qwen3-32B
    """
    gc.disable()  # This process is brief, and makes many small objects that stay alive.
    job = read_job(job_file, words, overrides)
    with progress_line() as progress:
        plan = api.plan(job, progress=progress, **question)
    if as_json:
        print_json(plan)
    else:
        echo(plan_text(plan, job))
    return 0 if any(card.min_gpus or card.max_batch_size or card.max_seq_len for card in plan.cards) else 1


def plan_text(plan: CapacityPlan, job: Job) -> str:
    title = f"{title_of(job)}: each figure changes one setting. It fits, and the next step does not."
    return sections(
        ("", [wrap(title)]),
        ("", _table(plan.cards)),
        ("Warnings", bullets(plan.warnings)),
        ("Assumed", bullets(plan.assumptions)),
    )


def _table(cards: tuple[CardPlan, ...]) -> Iterator[str]:
    shown = [field for field in _LIMITS if any(_limit(card, field) != "-" for card in cards)]
    headings = ["card", "free", "fewest GPUs", *(_LIMITS[field] for field in shown)]
    rows = [
        [printable(card.name), format_size(card.free_bytes), _fewest(card), *(_limit(card, field) for field in shown)]
        for card in cards
    ]
    yield table([[click.style(heading, bold=True) for heading in headings], *rows], "<><" + ">" * len(shown))


def _fewest(card: CardPlan) -> str:
    if card.min_gpus is None:
        return "-"
    hosts = f" on {card.nodes} hosts" if (card.nodes or 1) > 1 else ""
    return f"{card.min_gpus}{hosts}" + (f", {card.sharding}" if card.sharding else "")


def _limit(card: CardPlan, field: str) -> str:
    """On the job's own GPU count, or where nothing fits there, on the fewest that hold the job."""
    if (value := getattr(card, field)) is not None:
        return f"{value:,}"
    value = getattr(card.on_min_gpus, field, None)
    return "-" if value is None else f"{value:,} on {card.min_gpus}"
