"""Runs a script's `for` and `while` statements, and shortens the long ones."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from itertools import count, islice, repeat
from numbers import Integral
from typing import Any

from .activity import Activity
from .growth import Growth, Keepers
from .lookahead import length_of, rest_of, seems_endless
from .loop import Loop
from .scanning import UNSCANNED_ERROR, total_size
from .session import Session

# A list this short names different things to do, such as models or image sizes, and is run whole.
_LONGEST_LIST = 16
# A counter is left this far short of the script's own limit, so that some steps run there.
_LAST_STEPS = 8
_FOREVER = repeat(None)


class Loops:
    def __init__(self, session: Session, activity: Activity) -> None:
        self.session, self.activity = session, activity
        self.keepers = Keepers(session.device.ledger)
        self.active: list[Loop] = []
        self.growths: list[Growth] = []
        self.shortened: dict[str, None] = {}
        # The places of generating loops that were seen to keep nothing for good. When run again, they need one step.
        self.level_samplers: set[str] = set()
        # The place of the evaluation that was shortened last, and of those that this run may not shorten.
        self.last_evaluation: str | None = None
        self.kept_whole: list[str] = session.request["options"].get("whole_loops", [])
        # The place of a call to evaluate or generate -> whether its branch was taken.
        self.evaluations: dict[str, bool] = {}
        # Steps in a row that no loop here has been around.
        self.unwatched_steps = 0
        # The most steps that the script's own test for its end allows.
        self.step_limit: int | None = None
        # The loop that is asking for its next item.
        self.fetching: Loop | None = None
        # Iterations of all loops together.
        self.iterations = 0
        self._source: Any = None
        # A loop's place and a counter's name -> the loop around that, and the counter's first and latest values.
        self._counters: dict[tuple[str, str], tuple[Loop, int, int]] = {}
        activity.in_inference_loop = lambda: bool(self.active) and self.active[-1].only_infers

    def begin(self, place: str, length: int | None, *, may_train: bool = False) -> Loop:
        self.active.append(Loop(self, place, length, may_train))
        return self.active[-1]

    @property
    def working(self) -> Loop | None:
        """The innermost loop that has run a model or taken a batch."""
        return next((loop for loop in reversed(self.active) if loop.is_working), None)

    def note_source(self, iterable: Any) -> Any:
        """Returns what `enumerate` or a progress bar is about to hide from `over`."""
        self._source = iterable
        return iterable

    def over(self, iterable: Any, place: str, may_train: bool, has_source: bool = False) -> Any:
        """What a `for` statement runs over in the place of `iterable`."""
        source, self._source = self._source if has_source else iterable, None
        source = getattr(source, "iterable", source) if "tqdm" in type(source).__module__ else source
        is_short = isinstance(source, (list, tuple, dict, set)) and len(source) <= _LONGEST_LIST
        # Another thread may be feeding the loop that trains, which must not run dry.
        is_helper = not may_train and threading.current_thread() is not threading.main_thread()
        if is_short or is_helper or isinstance(source, str) or self.activity.is_busy:
            return iterable
        return self._shortened(iterable, source, place, may_train)

    def repeat(self, place: str, may_train: bool) -> Any:
        """The iterations of a `while` statement."""
        return self.over(_FOREVER, place, may_train)

    def increment(self, place: str, counters: int) -> int:
        """What the `while` loop at `place` adds to one of its counters, in the place of 1."""
        loop = self.active[-1] if self.active else None
        if not loop or loop.place != place:
            return 1
        loop.counters = counters
        return 1 + (loop.leaps.pop() if loop.leaps else 0)

    def catch_up(self, place: str, name: str, value: Any) -> int:
        """What the `for` loop at `place` adds to a counter of steps, in the place of 1.

        One that runs on from epoch to epoch is brought to where a full run would have it.
        """
        if len(self.active) < 2 or self.active[-1].place != place or type(value) is not int:
            return 1
        epochs, loop = self.active[-2:]
        owner, first, expected = self._counters.get((place, name), (None, value, None))
        if owner is not epochs:
            first, expected = value, None
        step = 1
        if not loop.iterations and value == expected and loop.length and epochs.holds_training_loop:
            true_value = first + epochs.iterations * loop.length
            step += max(
                0, min(true_value, first + self.step_limit - _LAST_STEPS if self.step_limit else true_value) - value
            )
        self._counters[place, name] = epochs, first, value + step
        return step

    def visit(self, index: Any, wanted: Any) -> Any:
        """Returns `wanted`. The loop that is at `index` will also run at the milestones in it, or just past it."""
        loop = next((each for each in reversed(self.active) if each.is_at(index)), None)
        if loop and type(wanted) is int:
            loop.milestones.add(wanted + 1)
        elif loop and isinstance(wanted, (list, tuple, set, dict, range)):
            loop.milestones.update(each for each in islice(wanted, _LONGEST_LIST) if type(each) is int)
        return wanted

    def _shortened(self, iterable: Any, source: Any, place: str, may_train: bool) -> Iterator[Any]:
        items = iter(iterable)
        loop = self.begin(place, None, may_train=may_train)
        loop.numbers = iterable if isinstance(iterable, range) else range(0)
        later: dict[int, Any] = {}
        sizes: set[int] = set()

        def look_ahead() -> None:
            if not (loop.has_loader or source is _FOREVER or isinstance(source, count)):
                rest = rest_of(iterable, items, loop.iterations, sizes)
                milestones = {loop.numbers.index(each): each for each in loop.milestones if each in loop.numbers}
                later.update(sorted(each for each in (milestones | rest.items).items() if each[0] >= loop.iterations))
                loop.length = loop.length or rest.length
                if rest.scanned:
                    self.admit_partial(loop, rest.scanned, "scanned for the largest")

        loop.look_ahead = look_ahead
        try:
            while item := self._next(loop, items):
                if not loop.iterations:
                    loop.counts = item[0] is None or isinstance(item[0], Integral)
                    loop.length = None if seems_endless(source) else length_of(source) or loop.length
                if not loop.has_loader and (loop.is_working or not loop.iterations):
                    sizes.add(total_size(item[0]))
                    loop.has_ragged_items = len(sizes) > 1
                # No name here may keep a batch alive.
                yield item.pop()
                if not loop.advance() or later:
                    break
                if loop.iterations > _LONGEST_LIST and not loop.is_working:
                    yield from loop.while_idle(items)
            for position in list(later):
                loop.iterations = position
                yield later.pop(position)
                loop.advance()
        finally:
            loop.look_ahead = lambda: None
            loop.close()

    def _next(self, loop: Loop, items: Iterator[Any]) -> list[Any]:
        before, self.fetching = self.fetching, loop
        try:
            return [next(items)]
        except StopIteration:
            return []
        finally:
            self.fetching = before

    def admit_partial(self, loop: Loop, done: int, how: str) -> None:
        part = f"{done:,}" + (f" of {loop.length:,}" if loop.length else "")
        text = f"the iterations of the loop at {loop.place} differ, and only {part} were {how}"
        self.session.warn(text, error=UNSCANNED_ERROR)

    def admit_endless(self, loop: Loop, growth: Growth) -> None:
        kept = f"keeps {growth.bytes_per_iteration:,} bytes an iteration"
        self.session.leave_out(f"the loop at {loop.place}, which {kept} and has no known length", only_adds=True)
