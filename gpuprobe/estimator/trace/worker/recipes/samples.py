"""Synthetic samples that are as long as a config allows, and the choice between them and the real data."""

from __future__ import annotations

import functools
import itertools
import os
import re
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

from ..script.session import Session
from . import tokenizer

T = TypeVar("T")

# Steps to train for where a config counts epochs. The optimizer's states exist from the second.
STEPS = 3
# Common words, of which every tokenizer makes at least one token each.
_WORDS = ("the", "of", "and", "to", "in", "is", "it", "on")
# An allowance, since nothing limits a prompt any more. Releases that had `max_prompt_length` defaulted to this.
_PROMPT_TOKENS = 512
_PROMPT_ERROR = 0.15
# How the tools word a dataset that is missing, where they raise no OSError.
_MISSING = r"(?i)not found|could not be loaded|cannot open|couldn't (?:reach|find)|offline|does not exist"


def words(count: int) -> str:
    """Text of at least `count` tokens."""
    return " ".join(itertools.islice(itertools.cycle(_WORDS), count))


def text_within(encoder: Any, tokens: int) -> str:
    """Text of nearly `tokens` tokens and no more, for a tool that drops a long sample and does not cut it."""
    tokens = max(1, tokens)
    return str(encoder.decode(encoder(words(tokens), add_special_tokens=False)["input_ids"][:tokens]))


def constant_reward(reward: Any) -> Any:
    """A reward function would ask for columns of the real data. The name of a reward model stays as it is."""

    def score(completions: list[Any], **columns: Any) -> list[float]:
        return [float(index % 2) for index in range(len(completions))]

    score.__name__ = getattr(reward, "__name__", "reward")
    return reward if isinstance(reward, str) else score


@functools.cache
def _keep_datasets_in_this_process() -> None:
    """Each worker of a pool would import the tool again, which takes far longer than these few samples do."""
    from datasets import Dataset

    def alone(method: Any) -> Any:
        return functools.wraps(method)(lambda *args, **options: method(*args, **{**options, "num_proc": None}))

    for name in ("map", "filter", "save_to_disk"):
        setattr(Dataset, name, alone(getattr(Dataset, name)))


class Samples:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.has_real_tokenizer = True
        # Those that the config names.
        self.special_tokens: list[str] = []

    def allow_missing_tokenizer(self) -> None:
        tokenizer.install(self._on_missing_tokenizer)

    def _on_missing_tokenizer(self) -> list[str]:
        self.has_real_tokenizer = False
        self.session.assume(
            "the model's tokenizer is not at hand, so tokens that the config adds are taken to be in it"
        )
        return self.special_tokens

    def real_or(self, load: Callable[[], T], synthetic: Callable[[], T]) -> T:
        """What `load` gives, or `synthetic` when the data or its tokenizer is missing. Other faults are the job's."""
        if self.has_real_tokenizer:
            try:
                return load()
            except OSError:
                pass
            except ValueError as error:
                if not re.search(_MISSING, str(error)):
                    raise
        _keep_datasets_in_this_process()
        return synthetic()

    def rows(self, batch: int, accumulation: int, *, length: int) -> int:
        """How many samples make one optimizer step on every rank. A second pass shows what accumulation keeps."""
        self.session.assume(f"the data is not at hand, so every sample is synthetic and {length} tokens long")
        return int(batch * min(accumulation, 2) * self.session.request["world_size"])

    def prompt(self, encoder: Any, limit: int | None = None) -> str:
        """The text that a model is given to go on from."""
        tokens = limit or _PROMPT_TOKENS
        text = f"the data is not at hand, so every prompt is synthetic and {tokens} tokens long"
        self.session.assume(text, error=0 if limit else _PROMPT_ERROR)
        return text_within(encoder, tokens)

    def image(self, width: int, height: int) -> str:
        """The path of a blank image."""
        from PIL import Image

        self.session.assume(f"each sample has one image, of {width}x{height}")
        Image.new("RGB", (width, height)).save(path := os.path.join(tempfile.mkdtemp(), "image.png"))
        return path
