"""`make docs`: prints docs/commands.md from the commands' own definitions."""

import inspect
import re

import click

import gpuprobe
from gpuprobe.cli.main import COMMANDS, group

INTRODUCTION = """# Commands and Python functions

This page is generated from the code. `gpuprobe COMMAND --help` says more, and gives examples.
"""


def row(option: click.Option, context: click.Context) -> str:
    usage, text = option.get_help_record(context) or ("", "")
    return "| `{}` | {} |".format(usage.replace("|", "\\|"), " ".join(text.split()))


def page() -> str:
    """An option that several commands share is described under the first, and only named under the others."""
    parts, described = [INTRODUCTION], set()
    for name in COMMANDS:
        command = group.get_command(click.Context(group), name)
        context = click.Context(command, info_name=f"gpuprobe {name}")
        rows = {option.opts[0]: row(option, context) for option in command.params if isinstance(option, click.Option)}
        shared = [f"`{flag}`" for flag, line in rows.items() if line in described]
        own = [line for line in rows.values() if line not in described]
        described.update(own)
        usage = " ".join(piece for piece in command.collect_usage_pieces(context) if piece != "[OPTIONS]")
        parts.append(f"## {name} {usage}".strip() + "\n")
        parts.append(command.get_short_help_str(200) + f" It also takes {', '.join(shared)}." * bool(shared) + "\n")
        parts += ["\n".join(["| option | effect |", "|---|---|", *own]) + "\n"] * bool(own)
    return "\n".join([*parts, python_section()])


def python_section() -> str:
    """Each function's signature, and then each argument once, from the docstrings."""
    lines, arguments = ["## Python\n"], {}
    for function in (gpuprobe.devices, gpuprobe.preflight, gpuprobe.estimate, gpuprobe.plan):
        lines.append(f"- `gpuprobe.{function.__name__}({', '.join(inspect.signature(function).parameters)})`")
        for name, text in re.findall(r"(?m)^    (\w+): (.*)", inspect.getdoc(function) or ""):
            arguments.setdefault(name, text)
    rows = (f"| `{name}` | {text} |" for name, text in arguments.items())
    return "\n".join([*lines, "", "| argument | meaning |", "|---|---|", *rows, ""])


if __name__ == "__main__":
    print(page(), end="")
