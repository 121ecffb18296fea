"""`gpuprobe devices`: this host's devices, limits and processes, and each backend's state."""

from __future__ import annotations

import os
import sys
import time
from contextlib import suppress

import click

from gpuprobe.cli.device_table import snapshot_text
from gpuprobe.cli.options import DURATION, backends_option, json_option, timeout_option
from gpuprobe.cli.output import echo, print_json
from gpuprobe.leases.records import with_leases
from gpuprobe.probe.host import probe_host
from gpuprobe.probe.saved import read_snapshot

_HOME_AND_CLEAR = "\x1b[H\x1b[J"
# A line that wrapped, as one with wide characters may, would push the top of the table off the screen.
_NO_WRAP, _WRAP = "\x1b[?7l", "\x1b[?7h"


@click.command("devices")
@json_option
@click.option("--watch", is_flag=True, help="Keep the table current, until Ctrl-C.")
@click.option("--interval", type=DURATION, default="1s", show_default=True, help="How often --watch redraws.")
@click.option("--snapshot", "saved", metavar="FILE", type=click.Path(readable=False), help="Replay a saved --json.")
@backends_option
@timeout_option
def command(
    as_json: bool, watch: bool, interval: float, saved: str | None, backends: tuple[str, ...] | None, timeout: float
) -> None:
    """Show this host's devices, their limits and who holds their memory.

    \b
    Examples:
      gpuprobe devices --watch
      gpuprobe devices --json > host.json
    """
    if watch and (as_json or saved):
        raise click.UsageError(f"--watch cannot be used with {'--json' if as_json else '--snapshot'}")
    if watch:
        with suppress(KeyboardInterrupt, BrokenPipeError):
            _watch(backends, interval, timeout)
        return
    snapshot = with_leases(probe_host(backends, timeout)) if saved is None else read_snapshot(saved)
    if as_json:
        print_json(snapshot)
    else:
        echo(snapshot_text(snapshot))


def _watch(backends: tuple[str, ...] | None, interval: float, timeout: float) -> None:
    from gpuprobe.probe.monitor import Monitor

    terminal, reader = sys.stdout.isatty(), os.fstat(sys.stdout.fileno())
    with Monitor(backends, interval, timeout) as monitor:
        snapshot = monitor.snapshot
        while not monitor.is_complete(snapshot):
            snapshot = monitor.wait(snapshot)
        # `echo` turns standard output to /dev/null when its reader has gone.
        while os.path.samestat(reader, os.fstat(sys.stdout.fileno())):
            text = snapshot_text(with_leases(monitor.snapshot))
            if terminal:
                sys.stdout.write(_HOME_AND_CLEAR + _NO_WRAP)
            try:
                echo(_one_screen(text, os.get_terminal_size().lines or 1000) if terminal else text + "\n")
            finally:
                print(_WRAP * terminal, end="", flush=True)
            time.sleep(interval)


def _one_screen(text: str, height: int) -> str:
    """The last row is the cursor's."""
    lines = text.split("\n")
    if len(lines) < height:
        return text
    shown = lines[: max(1, height - 2)]
    return "\n".join([*shown, f"({len(lines) - len(shown)} more lines; `gpuprobe devices` shows them all)"])
