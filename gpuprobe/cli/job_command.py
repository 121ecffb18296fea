"""The arguments that name a job: a job file or a model, a command after --, or both."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from gpuprobe.errors import InputError

if TYPE_CHECKING:
    from gpuprobe.job.spec import Job

_JOB_SUFFIXES = (".yaml", ".yml", ".json")
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".sbatch", ".slurm")


class JobCommand(click.Command):
    """Gives the callback `job_file`, and as `words`, all that follows `--`. No flag there is taken for one of ours."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.allow_extra_args = True
        self.params.insert(
            0, click.Argument(["job_file"], metavar="[JOB]", required=False, type=click.Path(readable=False))
        )

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        cut = args.index("--") if "--" in args else len(args)
        words = tuple(args[cut + 1 :])
        try:
            extra = super().parse_args(ctx, args[:cut])
        except click.NoSuchOption as error:
            if words or not any(word.endswith(_SCRIPT_SUFFIXES) or word == "serve" for word in args):
                raise
            raise click.UsageError(f"no such option {error.option_name}; a command goes after --") from None
        if extra and not ctx.resilient_parsing:
            raise click.UsageError(f"expected one job file, but {extra[0]!r} follows it; a command goes after --")
        if ctx.params.get("job_file") is None and words and _names_a_job_file(words[0]):
            ctx.params["job_file"], words = words[0], words[1:]
        ctx.params["words"] = words
        return []

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- COMMAND...]"]


def _names_a_job_file(word: str) -> bool:
    """`--` is also the usual way to end options, as in `preflight -- job.yaml`."""
    if "=" in word and not os.path.exists(word):
        return False
    if word.lower().endswith(_JOB_SUFFIXES):
        return True
    if word.endswith(_SCRIPT_SUFFIXES) or not os.path.exists(word) or os.path.isdir(word) or os.access(word, os.X_OK):
        return False
    if not os.path.isfile(word):  # A pipe can be read only once.
        return True
    try:
        with open(word, "rb") as file:
            return file.read(2) != b"#!"
    except OSError:
        return True


def read_job(job_file: str | None, words: Sequence[str], overrides: Sequence[str]) -> Job:
    from gpuprobe.job.load import job_from_command, load_job

    if job_file is not None:
        return load_job(job_file, overrides, words)
    if not words:
        raise InputError("give a job file, a model, or a command after --, as in `-- python train.py`")
    return job_from_command(words, overrides)
