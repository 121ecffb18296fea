"""Tells gpuprobe of the script's whole-number options, so that advice can change one that the command leaves out."""

from __future__ import annotations

import argparse
from typing import Any

from ..session import Session
from .patching import replaces


def install(session: Session) -> None:
    @replaces(argparse.ArgumentParser, "parse_known_args")
    def _(parse: Any, parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsed = parse(parser, *args, **kwargs)
        values = ((action, getattr(parsed[0], action.dest, None)) for action in parser._actions)
        options = [
            (action.option_strings, action.dest, value)
            for action, value in values
            if action.option_strings and action.nargs != 0 and type(value) is int and 0 < value < 2**31
        ]
        if options:
            session.ask("options", options=options)
        return parsed
