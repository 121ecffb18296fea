"""One dry run: starting the worker in the sandbox, answering it, and keeping the time limit."""

from __future__ import annotations

import contextlib
import os
import re
import select
import sys
import time
from collections.abc import Callable

import msgspec
from msgspec.structs import replace

from gpuprobe.errors import CannotTellError
from gpuprobe.estimator.trace.cache import WORKER
from gpuprobe.estimator.trace.command.cache import Result
from gpuprobe.estimator.trace.command.hub import HubFetcher, hub_folder
from gpuprobe.estimator.trace.command.invocation import Invocation
from gpuprobe.estimator.trace.command.messages import Finished, Question, Reply
from gpuprobe.estimator.trace.command.sandbox.client import Sandbox
from gpuprobe.estimator.trace.command.settings import Option
from gpuprobe.estimator.trace.messages import OUT_OF_TIME, Failure, Stage
from gpuprobe.estimator.trace.process import GRACE_SECONDS, ending, last_line, time_limit
from gpuprobe.job.spec import Job
from gpuprobe.text import printable
from gpuprobe.units import KIB, MIB

OUTPUT_VARIABLE = "GPUPROBE_DRY_RUN_OUTPUT"
_OUTPUT_KEPT = 4 * KIB
_LONGEST_REPLY = 512 * MIB
_NETWORK_ERROR = re.compile(r"URLError|Connection\w*Error|gaierror|OfflineMode|unreachable|Error downloading")


def dry_run(job: Job, invocation: Invocation, progress: Callable[[str], None] | None) -> Result:
    """Raises CannotTellError when the script fails before it has used the GPU, or cannot be isolated."""
    limit = time_limit()
    with contextlib.ExitStack() as stack:
        (replies, reply_fd), (answer_fd, answers) = os.pipe(), os.pipe()
        request_fd = os.memfd_create("request")
        stack.callback(os.close, replies)
        stack.callback(os.close, answers)
        try:
            request = replace(invocation.request, seconds=limit, reply_fd=reply_fd, answer_fd=answer_fd)
            os.write(request_fd, msgspec.json.encode(request))
            sandbox = Sandbox(
                [*invocation.interpreter, os.path.join(WORKER, "__main__.py"), f"/proc/self/fd/{request_fd}"],
                folder=invocation.folder,
                environ=invocation.environ,
                network=job.allow_network,
                required=job.sandbox,
                used=invocation.folders,
                shared=list(filter(None, [hub_folder()])),
                pass_fds=(request_fd, reply_fd, answer_fd),
            )
        finally:
            for descriptor in (request_fd, reply_fd, answer_fd):
                os.close(descriptor)
        stack.callback(sandbox.close)
        worker = _Worker(invocation, sandbox, replies, answers, progress or (lambda _: None))
        outcome = worker.outcome(time.monotonic() + limit + GRACE_SECONDS)
        if isinstance(outcome, Finished):  # The CPU time of a worker that is killed would not be counted as ours.
            sandbox.wait(GRACE_SECONDS)
        status = sandbox.status()
    if isinstance(outcome, Finished):
        run = replace(outcome.run, failure=outcome.run.failure and _explained(outcome.run.failure, worker, job))
        return Result(run, outcome.dependencies, worker.options, sandbox.method)
    if outcome is None:
        outcome = Failure(f"{invocation.interpreter[0]} {ending(status or 0, last_line(worker.output))}", worker.stage)
    raise CannotTellError(f"the dry run stopped: {_explained(outcome, worker, job).account(limit)}")


def _explained(failure: Failure, worker: _Worker, job: Job) -> Failure:
    """The failure, with what the script printed as it exited, or with the reason that a download failed."""
    problem = failure.problem
    if problem.startswith("the script exited with status") and (said := last_line(worker.output)):
        problem = f"{problem}, saying: {said}"
    elif worker.hub_problem and problem.startswith("OSError"):
        problem = f"{worker.hub_problem} ({problem[:120]}...)"
    elif _NETWORK_ERROR.search(problem) and not job.allow_network:
        problem += "; a dry run has no network, so download the data first, or give --allow-network"
    return replace(failure, problem=problem)


class _Worker:
    def __init__(
        self, invocation: Invocation, sandbox: Sandbox, replies: int, answers: int, progress: Callable[[str], None]
    ) -> None:
        self.stage = "start-up"
        # The end of what the script printed.
        self.output = b""
        self.options: list[Option] = []
        # Why a hub file could not be had. Libraries replace that reason with one of their own.
        self.hub_problem: str | None = None
        self._title = f"dry run of {printable(invocation.name)}"
        self._output, self._replies, self._answers, self._progress = sandbox.output, replies, answers, progress
        self._hub = HubFetcher(invocation.user_environ, progress)

    def outcome(self, deadline: float) -> Finished | Failure | None:
        """The worker's last reply. None when it ends without one."""
        self._progress(self._title)
        pending, sources = bytearray(), [self._output, self._replies]
        while self._output in sources:  # The supervisor holds this open until everything has ended.
            ready = select.select(sources, [], [], max(0, deadline - time.monotonic()))[0]
            if time.monotonic() >= deadline:
                return Failure(OUT_OF_TIME, self.stage)
            # What the script printed comes first, since a failure is explained by it.
            if self._output in ready and not self._read_output():
                sources.remove(self._output)
            while self._replies in sources and select.select([self._replies], [], [], 0)[0]:
                if not (chunk := os.read(self._replies, MIB)):
                    sources.remove(self._replies)
                pending += chunk
                if b"\n" in chunk or len(pending) > _LONGEST_REPLY:
                    *lines, pending = pending.split(b"\n")
                    if not lines:
                        return Failure("its record of allocations is too long", self.stage)
                    if last := next(filter(None, map(self._handle, lines)), None):
                        return last
        return None

    def _read_output(self) -> bool:
        chunk = os.read(self._output, MIB)
        self.output = (self.output + chunk)[-_OUTPUT_KEPT:]
        if os.environ.get(OUTPUT_VARIABLE):
            sys.stderr.write(chunk.decode(errors="replace"))
        return bool(chunk)

    def _handle(self, line: bytearray) -> Finished | Failure | None:
        """Acts on one reply, and returns it if it is the last."""
        try:
            reply: Reply = msgspec.json.decode(line, type=Reply)
            if isinstance(reply, Question):
                self._answer(reply)
        except msgspec.MsgspecError as error:
            return Failure(f"the worker's reply could not be read: {error}", self.stage)
        if isinstance(reply, Stage):
            self.stage = reply.stage
            self._progress(f"{self._title}: {printable(reply.stage)}")
        if not isinstance(reply, Finished | Failure):
            return None
        if select.select([self._output], [], [], 0)[0]:
            self._read_output()
        return reply

    def _answer(self, question: Question) -> None:
        answer: object = None
        if question.topic == "options":
            self.options += msgspec.convert(question.fields.get("options"), list[Option])
        elif question.topic == "hint":
            self.hub_problem = msgspec.convert(question.fields.get("text"), str)
        else:
            answer = self._hub.answer(question.topic, question.fields)
        with contextlib.suppress(BrokenPipeError), open(self._answers, "wb", closefd=False) as pipe:
            pipe.write(msgspec.json.encode(answer) + b"\n")
