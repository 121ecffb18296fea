"""vLLM inside a training process. It is not run: its settings, and when it is awake, are recorded for gpuprobe to size.

https://github.com/vllm-project/vllm/blob/v0.35.0/vllm/entrypoints/llm.py
https://github.com/huggingface/trl/blob/v1.20.0/trl/generation/vllm_generation.py
"""

from __future__ import annotations

import json
import os
import sys
from functools import cached_property
from types import SimpleNamespace
from typing import Any, NoReturn

from ..faults import Untraceable
from ..script.imports import after_import
from ..script.session import Session
from .completions import ASSUMPTION, LOGPROB, Completions
from .extensions import allocates_nothing, refuse


def install(session: Session) -> None:
    after_import("vllm.entrypoints.llm", lambda module: setattr(module, "LLM", type("LLM", (_LLM,), {"_run": session})))


def _flags(options: dict[str, Any]) -> list[str]:
    """`LLM` takes the settings of `vllm serve`, under the same names."""
    words = []
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            words.append(f"--{flag}" if value else f"--no-{flag}")
        elif value is not None:
            words += [f"--{flag}", json.dumps(value, default=str) if isinstance(value, dict) else str(value)]
    return words


class _LLM:
    _run: Session

    def __init__(self, model: str, **options: Any) -> None:
        session, ledger = self._run, self._run.device.ledger
        self._options = {"model": model, **options}
        if options.get("distributed_executor_backend") != "external_launcher" or session.engine:
            raise Untraceable(
                "vllm.LLM",
                "a dry run carries only one vLLM engine that shares a trainer's process; size this one with "
                "`gpuprobe preflight -- vllm serve MODEL` and the same settings",
            )
        session.engine = {
            "arguments": [os.path.abspath(model) if os.path.isdir(model) else model, *_flags(options)],
            "version": sys.modules["vllm"].__version__,
            "start_bytes": ledger.used_on_gpus,
        }
        self.wake_up()
        loader = SimpleNamespace(model=SimpleNamespace(load_weights=allocates_nothing))
        self.llm_engine = SimpleNamespace(
            model_executor=SimpleNamespace(driver_worker=SimpleNamespace(model_runner=loader)),
            model_config=SimpleNamespace(max_model_len=options.get("max_model_len") or sys.maxsize),
        )

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_"):
            raise AttributeError(name)
        refuse(f"vllm.LLM.{name}")

    reset_prefix_cache = collective_rpc = staticmethod(allocates_nothing)

    def wake_up(self, tags: Any = None) -> None:
        """All of it counts from here, even if only its weights are woken."""
        stretches = self._run.engine_awake
        if not stretches or stretches[-1].stop is not None:
            stretches.append(slice(len(self._run.device.ledger.events), None))

    def sleep(self, level: int = 1) -> None:
        stretches = self._run.engine_awake
        # Without `enable_sleep_mode`, its memory is not in the allocator that can give it back.
        if self._options.get("enable_sleep_mode") and stretches[-1].stop is None:
            stretches[-1] = slice(stretches[-1].start, len(self._run.device.ledger.events) + 1)

    @cached_property
    def _completions(self) -> Completions:
        from transformers import AutoTokenizer

        name = self._options.get("tokenizer") or self._options["model"]
        return Completions(
            AutoTokenizer.from_pretrained(name, trust_remote_code=self._options.get("trust_remote_code"))
        )

    def generate(self, prompts: Any, sampling_params: Any, **_: Any) -> list[Any]:
        prompts = [prompts] if isinstance(prompts, (str, dict)) else prompts
        return [self._output(self._completions.prompt_tokens(prompt), sampling_params) for prompt in prompts]

    def chat(self, messages: Any, sampling_params: Any, **_: Any) -> list[Any]:
        conversations = [messages] if isinstance(messages[0], dict) else messages
        return [self._output(self._completions.chat_tokens(each), sampling_params) for each in conversations]

    def _output(self, prompt: list[int], sampling: Any) -> Any:
        self._run.assume(ASSUMPTION)
        room = self.llm_engine.model_config.max_model_len - len(prompt)
        if room <= 0:
            raise ValueError(f"a prompt of {len(prompt)} tokens leaves no room within vLLM's max_model_len")
        tokens, candidates = self._completions.of(
            sampling.max_tokens and min(sampling.max_tokens, room), sampling.top_k
        )
        logprobs = [{token: SimpleNamespace(rank=1, logprob=LOGPROB)} for token in tokens]
        completion = SimpleNamespace(
            token_ids=tokens,
            text=self._completions.tokenizer.decode(tokens[:-1]),
            logprobs=None if sampling.logprobs is None else logprobs,
            sampling_mask=SimpleNamespace(token_ids=candidates),
        )
        return SimpleNamespace(prompt_token_ids=prompt, outputs=[completion] * sampling.n)
