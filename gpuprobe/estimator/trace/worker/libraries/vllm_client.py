"""TRL's client of a vLLM server. A real server is never reached, since the client would overwrite its weights.

The code that gathers, merges and packs the weights still runs, so its buffers count.
https://github.com/huggingface/trl/blob/v1.20.0/trl/generation/vllm_client.py
"""

from __future__ import annotations

import inspect
import io
import json
from functools import cache, partial
from types import SimpleNamespace
from typing import Any, NoReturn

import torch

from ..faults import Untraceable
from ..script.external.patching import replaces
from ..script.imports import after_import
from ..script.session import Session
from .completions import ASSUMPTION, LOGPROB, Completions
from .extensions import allocates_nothing

# This name never resolves: https://www.rfc-editor.org/rfc/rfc2606#section-2
_HOST = "vllm.invalid"
# One answer serves every request that only asks about the server, or tells it something.
_ANSWER = {
    "data": [{"id": "model"}],
    "success": True,
    "vllm_config": {"model_config": {"logprobs_mode": "processed_logprobs", "return_sampling_mask": True}},
}


def install(session: Session) -> None:
    server = _Server(session)
    after_import("trl.generation.vllm_client", server.patch_client)
    after_import("trl.generation.vllm_generation", server.take_tokenizer)
    after_import("trl.extras.vllm_client", lambda module: setattr(module.VLLMClient, "__init__", _refuse_old_client))


def _refuse_old_client(*_: Any, **__: Any) -> NoReturn:
    raise Untraceable("VLLMClient", "generation on a vLLM server is not carried for so old a release of TRL")


def _arguments(function: Any, *args: Any, **options: Any) -> dict[str, Any]:
    bound = inspect.signature(function).bind(*args, **options)
    bound.apply_defaults()
    return dict(bound.arguments)


@cache
def _answer_requests() -> None:
    import requests

    @replaces(requests.adapters.HTTPAdapter, "send")
    def _(send: Any, adapter: Any, request: Any, **options: Any) -> Any:
        if not request.url.startswith(f"http://{_HOST}:"):
            return send(adapter, request, **options)
        response = requests.Response()
        response.status_code, response.raw = 200, io.BytesIO(json.dumps(_ANSWER).encode())
        return response


class _Server:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._completions: Completions | None = None

    def take_tokenizer(self, module: Any) -> None:
        @replaces(module.VLLMGeneration, "_init_vllm")
        def _(initialize: Any, generation: Any) -> None:
            self._completions = Completions(generation.processing_class)
            initialize(generation)

    def patch_client(self, module: Any) -> None:
        client = module.VLLMClient
        replaces(client, "__init__")(self._connect)
        replaces(client, "init_communicator")(self._join)
        replaces(client, "generate")(partial(self._generate, "prompts", Completions.prompt_tokens))
        replaces(client, "chat")(partial(self._generate, "messages", Completions.chat_tokens))

    def _connect(self, initialize: Any, client: Any, *_: Any, **__: Any) -> None:
        self._session.assume("the vLLM server was not contacted or sized, and is taken to be on other GPUs")
        _answer_requests()
        initialize(client, host=_HOST)

    def _join(self, _: Any, client: Any, device: Any = 0) -> None:
        self._session.communicators.append(2)
        client.rank = 0
        client.communicator = SimpleNamespace(
            device=torch.device("cuda", torch.cuda.current_device()),
            broadcast=allocates_nothing,
            group=SimpleNamespace(barrier=allocates_nothing),
        )

    def _generate(self, key: str, tokens_of: Any, original: Any, *args: Any, **options: Any) -> dict[str, Any]:
        if self._completions is None:
            raise Untraceable("VLLMClient", "a vLLM server is carried only where one of TRL's trainers calls it")
        self._session.assume(ASSUMPTION)
        given = _arguments(original, *args, **options)
        given |= given["generation_kwargs"] or {}
        tokens, candidates = self._completions.of(given["max_tokens"], given["top_k"])
        count = len(given[key]) * given["n"]
        output = {
            "prompt_ids": [tokens_of(self._completions, prompt) for prompt in given[key]],
            "completion_ids": [list(tokens) for _ in range(count)],
            "logprobs": [[[LOGPROB]] * len(tokens)] * count,
            "logprob_token_ids": [[[token] for token in tokens]] * count,
        }
        return output | ({"sampling_mask": [candidates] * count} if given.get("return_sampling_mask") else {})
