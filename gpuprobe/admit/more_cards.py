"""The change that spreads a job over enough cards to hold it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from msgspec.structs import replace

from gpuprobe.admit.catalogue import host_of, idle
from gpuprobe.admit.placement import Policy
from gpuprobe.admit.remedies import RECOMPUTE, Change
from gpuprobe.admit.scale_out import GPUS_PER_HOST, fewest_gpus
from gpuprobe.admit.search import Search, Variants
from gpuprobe.snapshot import Snapshot


class Spread(NamedTuple):
    change: Change
    # The search in which it fits, which may be on made-up hosts.
    search: Search


def more_cards(search: Search, host: Snapshot, base: Change) -> Spread | None:
    """The fewest cards of the judged kind that hold the job: the host's where they will do, or else idle ones."""
    device, made_up = search.device, host.origin == "what-if"
    # The slices of a card cannot be joined.
    if "gpus" not in search.variants.keys or device.parent_uuid or search.fits(base.settings):
        return None
    # A change that fits without more cards is advice of its own.
    ranks = list(takewhile(lambda change: not search.fits(change.settings), _smaller_ranks(search.variants, base)))
    here = sum(other.name == device.name for other in host.devices)
    anywhere = search.under(replace(search.question.policy, choose_any=True))
    if not made_up and (change := _spread(anywhere, ranks, here, at_most=here)):
        remark = "" if search.fits(change.settings) else "`run` or --any chooses the ones with room"
        return Spread(change | Change({}, remark), anywhere)
    card = device if made_up else idle(device)
    # The caller's choice of devices says nothing of made-up ones.
    policy = Policy(strict=search.question.policy.strict)
    elsewhere = search.under(policy, lambda job: [host_of(card, job.gpus or 1, host.host_memory)])
    if (change := _spread(elsewhere, ranks, max(GPUS_PER_HOST, here), at_most=math.inf)) is None:
        return None
    remark = "" if made_up else f"this host cannot offer that now, and each GPU is taken to be an idle {device.name}"
    return Spread(change | Change({}, remark), elsewhere)


def _spread(search: Search, ranks: Sequence[Change], per_host: int, *, at_most: float) -> Change | None:
    """Keeps each rank as it is unless that takes over twice the cards that the smallest ranks would."""
    fewest = partial(fewest_gpus, search, per_host, more_than=search.variants.job.world_size)
    *larger, smallest = ranks
    if (least := fewest(at_most=at_most, others=smallest.settings)) is None:
        return None
    for others in larger:
        if layout := fewest(at_most=min(at_most, 2 * least.total), others=others.settings):
            return Change(layout.settings, layout.summary) | Change({}, others.summary)
    return Change(least.settings, least.summary) | Change({}, smallest.summary)


def _smaller_ranks(variants: Variants, base: Change) -> Iterator[Change]:
    """More cards share out a model's states, but each still holds its own batch, so that may have to shrink too."""
    job = variants.job
    yield (change := base)
    if job.trains and not variants.slow:
        if "gradient_checkpointing" in variants.keys and not job.gradient_checkpointing:
            yield (change := change | RECOMPUTE)
        if "batch_size" in variants.keys and (variants.footprint.batch_size or job.batch_size or 1) > 1:
            yield change | Change({"batch_size": 1}, "batch size 1 on each")
