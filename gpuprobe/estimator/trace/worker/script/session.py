"""One dry run: its request, its line to gpuprobe, and what it has to say beside the ledger."""

from __future__ import annotations

import json
import os
import threading
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .device import ScriptDevice


class Stopped(BaseException):
    """Ends a script that has shown all that it can."""


class Session:
    # Set once torch is imported.
    device: ScriptDevice

    def __init__(self, request: dict[str, Any]) -> None:
        """`request` has the fields of `gpuprobe.estimator.trace.command.messages.Request`."""
        self.request = request
        self.stage = "start-up"
        # The GPUs in use on this host. A script that starts its own ranks raises it.
        self.gpus: int = request["gpus"]
        # The size of each process group that would have a communicator on the GPU.
        self.communicators: list[int] = []
        # The settings of a vLLM engine in this process, and the stretches of the ledger's events when it is awake.
        self.engine: dict[str, Any] | None = None
        self.engine_awake: list[slice] = []
        self.memory_fraction: float | None = None
        self.allocator_settings = ""
        self.assumptions: dict[str, None] = {}
        self.warnings: dict[str, None] = {}
        self.unmodelled: dict[str, bool] = {}
        self.doubts: dict[str, float] = {}
        self._reached: set[str] = set()
        self._lock = threading.RLock()

    def assume(self, text: str, *, error: float = 0.0) -> None:
        """States an assumption. `error` is the share of the need by which it widens the likely error."""
        self.assumptions[text] = None
        if error:
            self.doubts[text] = error

    def warn(self, text: str, *, error: float = 0.0) -> None:
        self.warnings[text] = None
        if error:
            self.doubts[text] = error

    def leave_out(self, text: str, *, only_adds: bool = False) -> None:
        """Names something that changes memory and is not sized, which rules out `fits`."""
        self.unmodelled[text] = only_adds

    def send(self, kind: str, **fields: Any) -> None:
        data = memoryview((json.dumps({"type": kind, **fields}) + "\n").encode())
        with self._lock:
            while data:
                data = data[os.write(self.request["reply_fd"], data) :]

    def enter(self, stage: str) -> None:
        """Reports progress, the first time that a stage is reached. A failure names the last stage."""
        self.stage = stage
        if stage not in self._reached:
            self._reached.add(stage)
            self.send("Stage", stage=stage)

    def ask(self, topic: str, **fields: Any) -> Any:
        """Sends gpuprobe a question, and returns its answer."""
        with self._lock:
            self.send("Question", topic=topic, fields=fields)
            line = b""
            while not line.endswith(b"\n") and (chunk := os.read(self.request["answer_fd"], 1 << 16)):
                line += chunk
        return json.loads(line)
