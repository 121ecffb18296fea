"""The error that an estimate states. It grows with what was assumed. Every figure here is an allowance."""

from __future__ import annotations

from math import hypot

from gpuprobe.estimator.core.peaks import LIKELY_ERROR, Peaks
from gpuprobe.estimator.core.plan import Plan

# Several ranks and offload are laid out from their libraries' code, with few measurements behind them.
_DISTRIBUTED = 0.05
# For each of these keys that took a default.
_KEYS_THAT_MATTER, _DEFAULTED = {"precision", "optimizer", "attention"}, 0.01
# The share by which a model's activations may differ under another release of its library.
DRIFT = 0.15


def likely_error(plan: Plan, peaks: Peaks) -> float:
    """The part of the error that is a share of the whole need."""
    distributed = _DISTRIBUTED if plan.job.world_size > 1 or plan.placement.offload else 0
    return peaks.likely_error(LIKELY_ERROR + distributed + _DEFAULTED * len(plan.notes.defaulted & _KEYS_THAT_MATTER))


def allowance_error(peaks: Peaks, outside_pool: dict[str, int], drift: float, *others: int) -> int:
    """The bytes that allowances add to the error: those in the need, `drift` of its activations, and `others`.

    They are independent of each other and of the usual error, so they add in quadrature.
    """
    usual = LIKELY_ERROR * peaks.need
    return round(hypot(usual, peaks.allowance, *outside_pool.values(), drift * peaks.changing, *others) - usual)
