"""torchvision's detectors, whose sizes depend on their predictions. Each is taken at the limit that is set for it."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from .imports import after_import
from .session import Session

_ASSUMPTION = "the detector keeps as many boxes as its settings allow, and pads only to the images that it was given"
# Allowance: it resizes images itself, so the loader's largest batch need not be the widest that it will pad to.
_PADDING_ERROR = 0.20


def install(session: Session) -> None:
    after_import("torchvision.models.detection", partial(_fill_quotas, session))


def _positives(sampler: Any) -> int:
    return int(sampler.batch_size_per_image * sampler.positive_fraction)


def _between(like: Any, start: int, stop: int, dtype: Any) -> Any:
    """Known values, one for each of `like`'s: 1 from `start` to `stop`, and 0 elsewhere."""
    flags = torch.zeros_like(like, dtype=dtype)
    flags[start:stop] = 1
    return flags


def _sample(sampler: Any, labels: list[Any]) -> tuple[list[Any], list[Any]]:
    middle, end = _positives(sampler), sampler.batch_size_per_image
    positive = [_between(each, 0, middle, torch.uint8) for each in labels]
    return positive, [_between(each, middle, end, torch.uint8) for each in labels]


def _fill_quotas(session: Session, detection: Any) -> None:
    heads, transform = detection.roi_heads.RoIHeads, detection.transform.GeneralizedRCNNTransform
    assign, pad = heads.assign_targets_to_proposals, transform.batch_images

    def assign_positives(head: Any, *args: Any) -> Any:
        matches, labels = assign(head, *args)
        return matches, [_between(each, 0, _positives(head.fg_bg_sampler), each.dtype) for each in labels]

    def pad_with_doubt(*args: Any, **kwargs: Any) -> Any:
        session.assume(_ASSUMPTION, error=_PADDING_ERROR)
        return pad(*args, **kwargs)

    heads.assign_targets_to_proposals, transform.batch_images = assign_positives, pad_with_doubt
    detection._utils.BalancedPositiveNegativeSampler.__call__ = _sample
    # It changes a few matches in place. Taken at its largest, it would pair every box with every anchor.
    detection._utils.Matcher.set_low_quality_matches_ = lambda *_: None
    detection.roi_heads.paste_mask_in_image = lambda mask, _box, height, width: mask.new_zeros(height, width)
    detection.rpn.box_ops.batched_nms = lambda boxes, *_: torch.arange(len(boxes), device=boxes.device)
