"""Options and value types that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

from gpuprobe.backends.registry import BACKENDS
from gpuprobe.text import did_you_mean, fold
from gpuprobe.units import parse_duration, parse_size

_F = TypeVar("_F", bound=Callable[..., Any])


class Parsed(click.ParamType):  # type: ignore[type-arg]
    """A value read by a function that raises ValueError."""

    def __init__(self, name: str, parse: Callable[[str], object]) -> None:
        self.name = name
        self._parse = parse

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> object:
        try:
            return self._parse(value) if isinstance(value, str) else value
        except ValueError as error:
            self.fail(str(error), param, ctx)


def _parse_backends(text: str) -> tuple[str, ...]:
    names = text.lower().replace(",", " ").split()
    for name in names or [""]:
        if name not in BACKENDS:
            raise ValueError(f"{name!r} is not one of {', '.join(BACKENDS)}{did_you_mean(name, BACKENDS)}")
    return tuple(dict.fromkeys(names))


def _parse_positive_duration(text: str) -> float:
    if (seconds := parse_duration(text)) <= 0:
        raise ValueError("must be more than zero")
    return seconds


def _card_names(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from gpuprobe.admit.cards import CARDS

    return [card.name.replace(" ", "-") for card in CARDS if fold(card.name).startswith(fold(typed))]


def _job_keys(ctx: click.Context, param: click.Parameter, typed: str) -> list[str]:
    from gpuprobe.job.schema import KEYS

    return [f"{key}=" for key in KEYS if key.startswith(typed)]


def gpu_option(*, multiple: bool = False) -> Callable[[_F], _F]:
    text = "A what-if card: a catalogue name, or its usable memory." + " May be repeated." * multiple
    return click.option("--gpu", metavar="NAME|SIZE", multiple=multiple, shell_complete=_card_names, help=text)


def dry_run_options(callback: _F) -> _F:
    network = click.option("--allow-network", is_flag=True, help="Let a dry run reach the network.")
    unisolated = "Let a dry run go ahead where the kernel cannot isolate it."
    return network(click.option("--no-sandbox", "sandbox", flag_value=False, default=True, help=unisolated)(callback))


SIZE = Parsed("size", parse_size)
DURATION = Parsed("duration", _parse_positive_duration)

json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
set_option = click.option(
    "--set", "overrides", multiple=True, metavar="KEY=VALUE", shell_complete=_job_keys, help="Override a job key."
)
host_memory_option = click.option("--host-memory", type=SIZE, help="The RAM of a what-if host.")
layers_option = click.option("--layers", is_flag=True, help="Add a table of the layers.")
strict_option = click.option("--strict", is_flag=True, help="Reject a fit that is within the estimate's likely error.")
backends_option = click.option(
    "--backends",
    type=Parsed("names", _parse_backends),
    envvar="GPUPROBE_BACKENDS",
    show_envvar=True,
    help=f"Probe only these of {','.join(BACKENDS)}.",
)
timeout_option = click.option(
    "--timeout",
    type=DURATION,
    default="5s",
    show_default=True,
    envvar="GPUPROBE_TIMEOUT",
    show_envvar=True,
    help="How long to wait for an answer.",
)
