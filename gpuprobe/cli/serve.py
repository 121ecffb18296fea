from __future__ import annotations

from collections.abc import Callable
from typing import Any

import click

from gpuprobe.cli.options import DURATION, Parsed, backends_option, timeout_option
from gpuprobe.serve.listener import parse_address

_Command = Callable[..., None]


def _option(flag: str, **settings: Any) -> Callable[[_Command], _Command]:
    variable = f"GPUPROBE_{flag.removeprefix('--').replace('-', '_').upper()}"
    return click.option(flag, envvar=variable, show_envvar=True, show_default=True, **settings)


@click.command("serve")
@_option(
    "--listen",
    type=Parsed("address", parse_address),
    default="127.0.0.1:9840",
    help="Where to listen; :9840 is every interface, and port 0 a free one.",
)
@_option("--interval", type=DURATION, default="1s", help="How often to poll.")
@timeout_option
@backends_option
@_option("--host-name", metavar="NAME", help="Report this name instead of the host's, as in a container.")
@_option("--compat", type=click.Choice(["dcgm"], case_sensitive=False), help="Also serve dcgm-exporter's metric names.")
@_option(
    "--process-series",
    type=click.IntRange(min=0),
    default=0,
    metavar="COUNT",
    help="Serve a series for each of the COUNT largest processes.",
)
@_option(
    "--web-config",
    type=click.Path(readable=False),
    metavar="FILE",
    help="TLS and passwords, in Prometheus's web configuration format.",
)
@_option(
    "--snapshot",
    type=click.Path(readable=False),
    metavar="FILE",
    help="Replay what `devices --json` printed, instead of probing.",
)
def command(**options: Any) -> None:
    """Serve this host's devices to Prometheus.

    Routes: /metrics, /healthz, /readyz, /api/v1/devices, POST /api/v1/preflight, and a status page at /.

    \b
    Example:
      gpuprobe serve &
      curl -s localhost:9840/metrics | grep memory_free
      curl -s localhost:9840/api/v1/preflight -d 'memory: 12GiB'
    """
    from gpuprobe.cli.serve_process import restart_as_daemon

    restart_as_daemon(options)
