"""Which attention implementation a job runs."""

from __future__ import annotations

from typing import get_args

from gpuprobe.estimator.core.plan import Plan
from gpuprobe.job.spec import Attention


def choose_attention(plan: Plan, in_config: str, usual: Attention | None = None) -> Attention | None:
    """The job's choice, else the config's `attn_implementation`, else `usual`. None leaves it to the model's code."""
    notes, given = plan.notes, plan.job.attention
    stored: Attention | None = next((kind for kind in get_args(Attention) if kind in in_config), None)
    if in_config and not stored and not given:
        notes.unmodelled.append(f"attn_implementation {in_config[:40]}")
    if default := stored or usual:
        given = notes.default("attention", given, default, "as in the config" if stored else "this family's default")
    if given == "flash" and plan.width == "fp32":
        notes.assumptions.append("attention sdpa, since flash attention has no fp32 kernel")
        return "sdpa"
    return given
