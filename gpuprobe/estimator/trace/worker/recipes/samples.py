"""Synthetic samples that are as long as a config allows, and the choice between them and the real data."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable
from typing import Any, TypeVar

from ..script.session import Session
from . import tokenizer

T = TypeVar("T")

# Steps to train for where a config counts epochs. The optimizer's states exist from the second.
STEPS = 4
# Common words, of which every tokenizer makes at least one token each.
_WORDS = ("the", "of", "and", "to", "in", "is", "it", "on")
# How the tools word a dataset that is missing, where they raise no OSError.
_MISSING = r"(?i)not found|could not be loaded|cannot open|couldn't (?:reach|find)|offline|does not exist"


def words(count: int) -> str:
    """Text of at least `count` tokens."""
    return " ".join(itertools.islice(itertools.cycle(_WORDS), count))


def text_within(encoder: Any, tokens: int) -> str:
    """Text of nearly `tokens` tokens and no more, for a tool that drops a long sample and does not cut it."""
    ids = encoder(words(tokens), add_special_tokens=False)["input_ids"]
    return str(encoder.decode(ids[: max(1, tokens)]))


class Samples:
    def __init__(self, session: Session) -> None:
        self.session = session
        self.has_real_tokenizer = True

    def allow_missing_tokenizer(self) -> None:
        tokenizer.install(self._on_missing_tokenizer)

    def _on_missing_tokenizer(self) -> None:
        self.has_real_tokenizer = False
        self.session.assume(
            "the model's tokenizer is not at hand, so tokens that the config adds are taken to be in it"
        )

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
        return synthetic()

    def rows(self, batch: int, accumulation: int, *, length: int) -> int:
        """How many samples make one optimizer step on every rank. A second pass shows what accumulation keeps."""
        self.session.assume(f"the data is not at hand, so every sample is synthetic and {length} tokens long")
        return int(batch * min(accumulation, 2) * self.session.request["world_size"])

    def image(self, width: int, height: int) -> Any:
        from PIL import Image

        self.session.assume(f"each sample has one image, of {width}x{height}")
        return Image.new("RGB", (width, height))
