"""The timeline, and the model of PyTorch's caching allocator."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuprobe.estimator.core.allocator import CachingAllocator, block_size, replay, segment_share
from gpuprobe.estimator.core.peaks import measure
from gpuprobe.estimator.core.timeline import ACTIVATIONS, TEMPORARIES, WEIGHTS, Timeline
from gpuprobe.units import MIB

SIZES = st.one_of(st.integers(1, 2 * MIB), st.integers(1, 60 * MIB))


@pytest.mark.parametrize(
    ("size", "reserved"),
    [(1, 2 * MIB), (MIB, 2 * MIB), (MIB + 1, 20 * MIB), (10 * MIB, 10 * MIB), (10 * MIB + 1, 12 * MIB)],
)
def test_a_request_gets_a_segment_by_its_size(size, reserved):
    allocator = CachingAllocator()
    allocator.allocate(size)
    assert allocator.reserved == reserved


def test_the_smallest_cached_block_that_fits_is_split_and_merges_again():
    allocator = CachingAllocator()
    for block in [allocator.allocate(size * MIB) for size in (100, 40)]:
        allocator.free(block)
    pieces = [allocator.allocate(size * MIB) for size in (15, 25, 100)]
    for block in pieces:
        allocator.free(block)
    allocator.allocate(40 * MIB), allocator.allocate(100 * MIB)
    assert allocator.reserved == 140 * MIB


def test_segments_and_streams_share_nothing():
    allocator = CachingAllocator()
    for block in [allocator.allocate(30 * MIB), allocator.allocate(30 * MIB)]:
        allocator.free(block)
    allocator.allocate(60 * MIB)
    allocator.allocate(30 * MIB, stream=1)
    assert allocator.reserved == 150 * MIB


def growing(pin):
    timeline = Timeline()
    timeline.scratch(100 * MIB)
    if pin:
        timeline.allocate(2 * MIB, ACTIVATIONS)
    timeline.scratch(120 * MIB)
    return timeline


def test_pressure_releases_only_whole_segments():
    assert replay(growing(pin=False)) == 220 * MIB
    assert replay(growing(pin=False), limit=130 * MIB) == 120 * MIB
    assert replay(growing(pin=True), limit=130 * MIB) == 220 * MIB


def test_expandable_segments_grow_in_place():
    assert replay(growing(pin=True), expandable=True) == 140 * MIB


def test_a_replay_that_overruns_the_need_widens_the_likely_error():
    assert measure(growing(pin=False)).likely_error(0.05) == 0.05
    peaks = measure(growing(pin=True))
    need = sum(peaks.breakdown.values())
    assert need < 220 * MIB <= need * (1 + peaks.likely_error(0)) + 1


@given(st.lists(st.tuples(SIZES, st.integers(0, 20)), max_size=40), st.booleans())
def test_live_blocks_never_overlap_and_everything_comes_back(requests, expandable):
    allocator, live = CachingAllocator(expandable=expandable), []
    for size, victim in requests:
        live.append(allocator.allocate(size))
        assert block_size(size) <= live[-1][2] <= block_size(size) + MIB
        if victim < len(live):
            allocator.free(live.pop(victim))
        spans = sorted((address, address + length) for _, address, length in live)
        assert all(spans[index][1] <= spans[index + 1][0] for index in range(len(spans) - 1))
        assert sum(length for _, _, length in live) <= allocator.reserved
    for block in live:
        allocator.free(block)
    allocator.release()
    assert expandable or allocator.reserved == 0


@given(SIZES, SIZES)
def test_a_larger_block_never_takes_a_smaller_share(one, other):
    small, large = sorted((one, other))
    assert small <= segment_share(small) <= segment_share(large)


@given(st.integers(1, 30), SIZES, SIZES, SIZES)
def test_a_repeat_equals_its_rounds_written_out(times, weight, saved, scratch):
    def build(spans):
        timeline, kept = Timeline(), []
        for count in spans:
            timeline.repeat(count)
            timeline.allocate(weight, WEIGHTS)
            timeline.scratch(scratch)
            kept.append(timeline.allocate(saved, ACTIVATIONS))
        for count in spans:
            timeline.repeat(count)
            work = timeline.allocate(2 * scratch, TEMPORARIES)
            timeline.free(kept.pop())
            timeline.free(work)
        return timeline

    folded, written_out = build([times]), build([1] * times)
    assert folded.peak() == written_out.peak()
    assert folded.peak().size == times * (weight + saved) + 2 * scratch
    assert replay(folded) == replay(written_out)
