"""Takes `transformers`' generation to its longest length without running every token.

The call runs twice: from the real prompt for a few tokens, and then from a prompt that is filled up to a few tokens
short of the end. What reading that long prompt takes and frees is struck from the record, and its cache stays.
"""

from __future__ import annotations

from functools import partial, wraps
from typing import Any

import torch

from .imports import after_import
from .session import Session

_TOKENS = 3
_BESIDE_TOKENS = ("attention_mask", "token_type_ids", "mm_token_type_ids")
_ASSUMPTION = "generation runs to the greatest length that it is allowed"


class _Run:
    """One call of `generate`, as its test for the greatest length sees it."""

    def __init__(self, first_block: int | None = None) -> None:
        self.tokens = self.prompt_length = self.skipped = 0
        self.first_block = first_block


def install(session: Session) -> None:
    after_import("transformers.generation.utils", partial(_shorten, session))


def _shorten(session: Session, module: Any) -> None:
    generate, is_done = module.GenerationMixin.generate, module.MaxLengthCriteria.__call__
    device = session.device
    runs: list[_Run] = []

    def is_done_early(criteria: Any, input_ids: Any, *args: Any, **kwargs: Any) -> Any:
        done = is_done(criteria, input_ids, *args, **kwargs)
        if not runs:
            return done
        run = runs[-1]
        run.tokens += 1
        run.prompt_length = run.prompt_length or input_ids.shape[-1] - 1
        if run.first_block is not None:
            if run.tokens == _TOKENS - 1:
                device.ledger.strike_temporaries(run.first_block)
        elif run.tokens >= _TOKENS and criteria.max_length - input_ids.shape[-1] > _TOKENS:
            run.skipped = criteria.max_length - run.prompt_length - _TOKENS
            return done | True
        return done

    def watched(run: _Run, model: Any, args: Any, kwargs: Any) -> Any:
        runs.append(run)
        try:
            return generate(model, *args, **kwargs)
        finally:
            runs.pop()

    @wraps(generate)
    def generate_briefly(model: Any, inputs: Any = None, *args: Any, **kwargs: Any) -> Any:
        if runs:
            return generate(model, inputs, *args, **kwargs)
        session.assume(_ASSUMPTION)
        first = _Run()
        output = watched(first, model, (inputs, *args), dict(kwargs))
        if first.skipped:
            inputs, kwargs = _filled(model, inputs, kwargs, _sequences(output), first)
            del output
            output = watched(_Run(len(device.ledger.sizes)), model, (inputs, *args), kwargs)
            _repeat_scores(device, output, first.skipped)
        # The tokens are made up, but their number is what matters, and code may go on to look for their end.
        with device.real():
            if block := device.ledger.find(_sequences(output)):
                block.known = True
                _end(_sequences(output), model, args, kwargs)
        return output

    module.GenerationMixin.generate, module.MaxLengthCriteria.__call__ = generate_briefly, is_done_early


def _sequences(output: Any) -> Any:
    return getattr(output, "sequences", output)


def _end(sequences: Any, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
    """Makes the last token the end mark, since a trainer may leave a sequence that was cut short out of its loss."""
    configs = (*args[:1], kwargs.get("generation_config"), getattr(model, "generation_config", None))
    given = (kwargs.get("eos_token_id"), *(getattr(config, "eos_token_id", None) for config in configs))
    # Each is a number, a list or a tensor.
    if marks := [mark for each in given if each is not None for mark in torch.as_tensor(each).view(-1).tolist()]:
        sequences[..., -1] = marks[0]


def _filled(model: Any, inputs: Any, kwargs: dict[str, Any], sequences: Any, run: _Run) -> tuple[Any, dict[str, Any]]:
    """The arguments of a call whose prompt holds the tokens that are skipped."""

    def longer(tensor: Any, value: Any) -> Any:
        return torch.cat([tensor, tensor.new_full((len(tensor), run.skipped, *tensor.shape[2:]), value)], dim=1)

    token = model.config.get_text_config().vocab_size // 2 if hasattr(model.config, "get_text_config") else 100
    kwargs = {**kwargs, "max_new_tokens": _TOKENS, "min_new_tokens": _TOKENS}
    for name in ("max_length", "min_length", "position_ids", "cache_position"):
        kwargs.pop(name, None)
    if model.config.is_encoder_decoder:
        source = inputs if inputs is not None else kwargs.get(model.main_input_name, kwargs.get("attention_mask"))
        start = kwargs.get("decoder_input_ids")
        if start is None:
            start = sequences[: None if source is None else len(source), : run.prompt_length]
        kwargs["decoder_input_ids"] = longer(start, token)
        kwargs.pop("decoder_attention_mask", None)
        return inputs, kwargs
    for name, value in (
        ("input_ids", token),
        ("inputs_embeds", 0),
        *((each, each == "attention_mask") for each in _BESIDE_TOKENS),
    ):
        if kwargs.get(name) is not None:
            kwargs[name] = longer(kwargs[name], value)
    if inputs is None and kwargs.get("input_ids") is None and kwargs.get("inputs_embeds") is None:
        inputs = sequences[:1, : run.prompt_length]
    return None if inputs is None else longer(inputs, token), kwargs


def _repeat_scores(device: Any, output: Any, skipped: int) -> None:
    """Where the caller asks for them, every token's scores are kept."""
    for name in ("scores", "logits"):
        if kept := getattr(output, name, None):
            output[name] = (kept[0],) * skipped + tuple(kept)
            with device.real():
                block = device.ledger.find(kept[0])
            if block and block.index is not None:
                device.ledger.extend(block.index, block.nbytes * skipped)
