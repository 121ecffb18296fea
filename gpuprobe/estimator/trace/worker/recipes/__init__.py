"""Lets TRL's scripts, axolotl and LLaMA-Factory run when their data, or the model's tokenizer, is not at hand."""

from __future__ import annotations

from ..script.session import Session
from . import axolotl, llama_factory, trl
from .samples import Samples


def install(session: Session) -> None:
    samples = Samples(session)
    for tool in (trl, axolotl, llama_factory):
        tool.install(samples)
