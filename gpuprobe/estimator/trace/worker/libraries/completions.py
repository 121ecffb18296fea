"""What vLLM is taken to generate: for every prompt, completions of the greatest length allowed."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..faults import Untraceable

ASSUMPTION = "every completion from vLLM has the greatest length that it is allowed"
LOGPROB = -1.0


class Completion(NamedTuple):
    tokens: list[int]
    # For each token, those that it was sampled from.
    candidates: list[list[int]]


class Completions:
    def __init__(self, tokenizer: Any) -> None:
        # A processor holds its tokenizer.
        self.tokenizer = getattr(tokenizer, "tokenizer", tokenizer)

    def prompt_tokens(self, prompt: Any) -> list[int]:
        """`prompt` is text, tokens, or a dict that holds either."""
        if isinstance(prompt, dict):
            if "prompt_token_ids" not in prompt and prompt.get("multi_modal_data"):
                raise Untraceable(None, "vLLM was given text with images, and their tokens cannot be counted")
            prompt = prompt.get("prompt_token_ids") or prompt["prompt"]
        return list(self.tokenizer(prompt)["input_ids"] if isinstance(prompt, str) else prompt)

    def chat_tokens(self, conversation: Any) -> list[int]:
        text = self.tokenizer.apply_chat_template(conversation, tokenize=False, add_generation_prompt=True)
        return self.prompt_tokens(text)

    def of(self, length: int | None, top_k: int | None) -> Completion:
        if not length:
            raise Untraceable(None, "nothing limits the length of vLLM's completions")
        word, end = len(self.tokenizer) // 2, self.tokenizer.eos_token_id
        # It ends by itself, since a trainer may leave one that was cut short out of its loss.
        tokens = [word] * (length - 1) + [word if end is None else end]
        return Completion(tokens, [[token] * max(1, top_k or 1) for token in tokens])
