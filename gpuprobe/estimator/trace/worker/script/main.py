"""The worker's entry for a script: sets the hollow device up, runs the script as Python would, and reports."""

from __future__ import annotations

import json
import os
import runpy
import signal
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from .. import sources
from ..faults import Untraceable, describe
from ..startup import import_torch, limit_time
from .session import Session, Stopped

if TYPE_CHECKING:
    from .loops import Loops


def run(request_file: str) -> NoReturn:
    with open(request_file, encoding="utf-8") as file:
        session = Session(json.load(file))
    worker = os.getpid()
    try:
        limit_time(session.request["seconds"])
        session.enter("importing torch")
        torch = import_torch()
        build = {"torch": torch.__version__, "cuda": torch.version.cuda}
        from .setup import install

        loops = install(session)
    except BaseException as error:
        traceback.print_exc()
        session.send("Failure", **describe(error, session.stage))
        os._exit(0)
    failure = _run_script(session)
    signal.alarm(0)
    # A process that the script has forked ends here too.
    if os.getpid() == worker:
        _report(session, loops, build, failure)
    os._exit(0)


def _run_script(session: Session) -> dict[str, Any] | None:
    """Returns the fields of a `Failure` if the script does not end well."""
    session.enter("loading")
    try:
        _execute(session.request)
        # As Python does at its end, this waits for the script's threads.
        threading._shutdown()  # type: ignore[attr-defined]
    except Stopped:
        pass
    except SystemExit as ending:
        if ending.code == 1 and ending.__context__:
            # Hydra, among others, prints the script's error and then exits.
            return describe(ending.__context__, session.stage)
        if ending.code not in (None, 0):
            said = f"status {ending.code}" if isinstance(ending.code, int) else repr(str(ending.code)[:300])
            problem = Untraceable(None, f"the script exited with {said}").with_traceback(ending.__traceback__)
            return describe(problem, session.stage)
    except BaseException as error:
        traceback.print_exc()
        return describe(error, session.stage)
    # The script, or the end of a thread, has swallowed it, and what followed is not what a real run would do.
    return describe(Untraceable.latest, session.stage) if Untraceable.latest else None


def _execute(request: dict[str, Any]) -> None:
    from .rewrite import compile_script

    kind, target = request["kind"], request["target"]
    sys.argv[:] = ["-c" if kind == "code" else target, *request["arguments"]]
    main = sys.modules["__main__"] = ModuleType("__main__")
    if kind == "module":
        sys.path.insert(0, os.getcwd())
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif kind == "code":
        sys.path.insert(0, "")
        exec(compile_script(target, "<string>"), vars(main))
    elif os.path.isdir(target):
        sys.path.insert(0, target)
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        sys.path.insert(0, os.path.dirname(os.path.realpath(target)))
        main.__file__ = os.path.abspath(target)
        with open(target, "rb") as file:
            source = file.read()
        exec(compile_script(source, main.__file__), vars(main))


def _report(session: Session, loops: Loops, build: dict[str, Any], failure: dict[str, Any] | None) -> None:
    from .result import dry_run

    for stream in (sys.stdout, sys.stderr):
        with suppress(Exception):
            stream.flush()
    result = dry_run(session, loops, build, failure)
    if failure and not result["sizes"]:
        session.send("Failure", **failure)
    else:
        session.send("Finished", run=result, dependencies=sources.dependencies())
