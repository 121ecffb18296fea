"""`gpuprobe doctor`: what is wrong with a backend or a card, and the fix."""

from __future__ import annotations

import os

import click

from gpuprobe.cli.options import backends_option, json_option, timeout_option
from gpuprobe.cli.output import echo, print_json, wrap
from gpuprobe.errors import CannotTellError
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.diagnosis import Finding, diagnose
from gpuprobe.probe.host import probe_host

_COLOURS = {"ok": "green", "note": "yellow", "problem": "red"}
_INDENT = " " * 9


@click.command("doctor")
@backends_option
@timeout_option
@json_option
def command(backends: tuple[str, ...] | None, timeout: float, as_json: bool) -> int:
    """Say what is wrong with a backend or a card, and how to fix it.

    Exits with 3 when it finds a problem. Having no such hardware is not one.

    \b
    Example:
      gpuprobe doctor --backends nvml
    """
    snapshot = with_leases(probe_host(backends, timeout))
    findings = diagnose(snapshot, os.environ)
    if as_json:
        print_json({"schema": 1, "host": snapshot.host, "findings": findings})
    else:
        echo("\n".join(map(_finding_text, findings)))
        if all(device.type == "cpu" for device in snapshot.devices):
            echo("\n" + wrap("No GPU was found. `gpuprobe preflight JOB --gpu NAME` judges a job without one."))
    return CannotTellError.exit_status if any(finding.level == "problem" for finding in findings) else 0


def _finding_text(finding: Finding) -> str:
    level = click.style(finding.level.ljust(len(_INDENT)), fg=_COLOURS[finding.level], bold=True)
    text = level + wrap(f"{finding.subject}: {finding.message}", _INDENT).removeprefix(_INDENT)
    return f"{text}\n{wrap(finding.fix, _INDENT + 'fix: ')}" if finding.fix else text
