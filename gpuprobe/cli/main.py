"""The entry point: finds the command, and turns every failure into a message and an exit status."""

from __future__ import annotations

import gc
import os
import sys
from contextlib import suppress
from importlib import import_module
from typing import NoReturn

import click

from gpuprobe import __version__
from gpuprobe.cli.output import discard, prepare_streams, print_json, warn
from gpuprobe.errors import GpuprobeError, InputError
from gpuprobe.text import did_you_mean

COMMANDS = ("preflight", "estimate", "plan", "run", "history", "explain", "devices", "serve", "doctor")
NOT_LAUNCHED = 125


class LazyGroup(click.Group):
    """Imports only the command that runs, since preflight stands in front of every launch."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in COMMANDS:
            command: click.Command = import_module(f"gpuprobe.cli.{cmd_name}").command
            return command
        if ctx.resilient_parsing:
            return None
        raise click.UsageError(f"no such command {cmd_name!r}{did_you_mean(cmd_name, COMMANDS)}")


@click.group("gpuprobe", cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gpuprobe")
def group() -> None:
    """Read NVIDIA, AMD and OpenCL devices, and tell whether a job fits before you launch it.

    \b
    Example:
      gpuprobe preflight -- python train.py --batch-size 64
    """


def main() -> NoReturn:
    prepare_streams()
    try:
        status = group.main(prog_name="gpuprobe", standalone_mode=False)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        status = error.exit_code
    except click.ClickException as error:
        status = _fail(InputError(error.format_message()))
    except click.Abort:
        status = 130
    except GpuprobeError as error:
        status = _fail(error)
    except Exception as error:
        if isinstance(error, OSError) and {"-h", "--help", "--version"} & {*sys.argv[1:3]}:  # click prints these.
            discard(sys.stdout)
            sys.exit(_fail(GpuprobeError(f"standard output cannot be written: {error.strerror}")))
        if os.environ.get("GPUPROBE_DEBUG"):
            raise
        status = _fail(GpuprobeError(f"internal error: {error!r}; GPUPROBE_DEBUG=1 shows where"))
    gc.freeze()  # Spares the collection at exit.
    sys.exit(status)


def _fail(error: GpuprobeError) -> int:
    arguments = sys.argv[1 : sys.argv.index("--")] if "--" in sys.argv else sys.argv[1:]
    warn(str(error), label="error")
    if "--json" in arguments:
        report: dict[str, object] = {"schema": 1, "error": str(error)}
        if isinstance(error, InputError):
            report |= {"file": error.file, "line": error.line, "key": error.key}
        with suppress(GpuprobeError):
            print_json(report)
    return NOT_LAUNCHED if arguments[:1] == ["run"] else error.exit_status
