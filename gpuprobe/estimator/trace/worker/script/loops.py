"""Shortens a script's long loops, once their iterations have shown all that they will do to memory."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator, Sized
from contextlib import suppress
from itertools import islice
from typing import Any

from .activity import Activity
from .growth import Growth, Keepers, Mark
from .scanning import total_size
from .session import Session

# A list this short names different things to do, such as models or image sizes, and is run whole.
_LONGEST_LIST = 16
# The optimizer's state appears in the first step. The second holds everything, and the third shows what it kept,
# unless the second has left the memory as it found it.
_ITERATIONS = 3
_ITERATIONS_WHEN_REPEATED = 2
# Budgets, in operations on tensors, of which a dry run does about ten thousand a second. Every loop gets the first.
# The second is for a loop whose iterations differ in a way that cannot be looked ahead at.
_FEW_OPERATIONS = 2_000
_MANY_OPERATIONS = 50_000
_MOST_MICRO_STEPS = 1024
_MOST_ITERATIONS_FOR_BRANCHES = 24
_MOST_SKIPPED_ITEMS = 2_000_000
# Allowance for a larger input in the iterations that were not run.
_UNSEEN_INPUT_ERROR = 0.10


class Loop:
    """One run of a loop. Whatever drives it calls `advance` between iterations, and `close` at its end."""

    def __init__(self, loops: Loops, place: str, length: int | None, may_train: bool) -> None:
        self._loops, self._activity, self._device = loops, loops.activity, loops.session.device
        self.place, self.length, self._may_train = place, length, may_train
        # Finished iterations, with those that were skipped.
        self.iterations = 0
        # Whether a data loader gives its items, and so has put its largest batch among the first.
        self.has_loader = False
        self.holds_training_loop = False
        # The branches in its body that a full run would take later, and the iteration in which one was last brought on.
        self.waiting: dict[Any, int] = {}
        self.last_branch = -1
        # Whether it is about to be left, so that the script's own way out may be taken.
        self.is_ending = False
        # The most iterations that a container in it holds, where the script trims one.
        self.capacity: int | None = None
        self.inner_growths: list[Growth] = []
        self._is_repeat = False
        self._is_cut = self._generates = False
        self._first_tick = self._tick = self._activity.ticks
        self._marks = [self._mark()]

    def _mark(self) -> Mark:
        ledger, activity = self._device.ledger, self._activity
        counts = self._device.operations, len(activity.passes), activity.backwards, activity.steps
        return Mark(self.iterations, len(ledger.sizes), ledger.used_on_gpus, *counts)

    @property
    def is_working(self) -> bool:
        return self._activity.ticks != self._first_tick

    @property
    def trains(self) -> bool:
        return self._activity.steps > self._marks[0].steps

    @property
    def only_infers(self) -> bool:
        return not self._may_train and self._activity.backwards == self._marks[0].backwards

    @property
    def is_steady(self) -> bool:
        """Whether it has run long enough for its rare branches to be brought on."""
        return len(self._stretches()) > (1 if self.holds_training_loop or self._is_repeat else 2)

    @property
    def remaining(self) -> int | None:
        return None if self.length is None else max(0, self.length - self.iterations - 1)

    def _stretches(self) -> list[Mark]:
        """The marks that can be compared: under gradient accumulation, those after a step."""
        marks = self._marks
        if not self.trains:
            return marks
        return [marks[0], *(mark for before, mark in zip(marks, marks[1:]) if mark.steps > before.steps)]  # noqa: B905, RUF007

    def advance(self) -> bool:
        """Ends an iteration. Returns whether another is needed."""
        self.iterations += 1
        if self._activity.ticks == self._tick:
            return not self._is_cut
        self._tick = self._activity.ticks
        self._loops.iterations += 1
        if self._is_cut:
            return False
        if len(self._marks) == 1:
            self._is_repeat = self.place in self._loops.shortened
        self._marks.append(self._mark())
        if self._hurries_generation():
            return True
        if (self.length is not None and self.iterations >= self.length) or not self._has_shown_all():
            return True
        self._is_cut = True
        self._loops.shortened[self.place] = None
        # With what the skipped iterations would have kept in place, one more iteration shows the peak.
        return self._account_for_growth() or self._lets_script_end_it()

    def while_idle(self, items: Iterator[Any]) -> Iterator[Any]:
        """Passes items on at little cost, as when a script prepares its data, until one of them brings work."""
        for item in items:
            yield item
            self.iterations += 1
            if self._activity.ticks != self._first_tick:
                return

    def _hurries_generation(self) -> bool:
        """A loop that gives a model all of its tokens each time runs to its end, with the model in only the last few."""
        activity, marks = self._activity, self._marks[-_ITERATIONS - 1 :]
        if not self._generates:
            tokens = [each.tokens or 0 for each in activity.passes[marks[0].passes :]]
            lengthens = len(tokens) == len(marks) - 1 == _ITERATIONS and 0 < tokens[0] < tokens[1] < tokens[2]
            is_even = lengthens and tokens[2] - tokens[1] == tokens[1] - tokens[0]
            if not is_even or self.has_loader or self.length is None or self.trains:
                return False
            self._generates, activity.reused_outputs = True, []
        if self.iterations >= (self.length or 0) - _ITERATIONS:
            activity.reused_outputs = None
        return True

    def _has_shown_all(self) -> bool:
        marks, stretches = self._marks, self._stretches()
        spent = marks[-1].operations - marks[0].operations
        is_level = self.has_loader and len(stretches) > 2 and stretches[-1].used == stretches[-2].used
        quick = self.holds_training_loop or is_level or (self._is_repeat and self.trains)
        if len(stretches) <= (_ITERATIONS_WHEN_REPEATED if quick else _ITERATIONS) or stretches[-1] is not marks[-1]:
            return False
        if 0 < spent < _FEW_OPERATIONS and not self._is_repeat and len(marks) <= _MOST_ITERATIONS_FOR_BRANCHES:
            return False
        is_waiting = any(self.iterations - last_seen <= _ITERATIONS for last_seen in self.waiting.values())
        if (is_waiting or self.last_branch == self.iterations - 1) and len(stretches) < _MOST_ITERATIONS_FOR_BRANCHES:
            return False
        if not self.trains and self._awaits_a_step(spent):
            return False
        models = [self._models(start, stop) for start, stop in zip(stretches[-3:], stretches[-2:])]  # noqa: B905
        if not self.trains and models[0].isdisjoint(models[1]) and any(models):
            return False
        grows = not self.inner_growths and self._loops.keepers.suspects(stretches)
        if grows and not self._loops.keepers.has_enough(stretches):
            return False
        if self.has_loader or self.holds_training_loop:
            return True
        # Code after such a loop may count on all of its results, as after the time steps of a recurrent network.
        decodes = self._activity.passes and self._activity.passes[-1].tokens
        if (grows and not self.trains and not decodes) or self._inputs_differ():
            if spent < _MANY_OPERATIONS:
                return False
            self._loops.admit_partial(self, grows)
        return True

    def _awaits_a_step(self, spent: int) -> bool:
        activity = self._activity
        if activity.backwards == self._marks[0].backwards:
            # Reinforcement learning gathers experience before it starts to train.
            return self._may_train and activity.has_optimizer and not activity.steps and spent < _MANY_OPERATIONS
        # The step follows a loop over micro-batches. In any other loop, a library is counting them.
        is_micro_loop = not self.has_loader and self._loops.active[0] is not self and (self.length or 0) <= 256
        return not (is_micro_loop and self.length) and self.iterations < _MOST_MICRO_STEPS

    def _models(self, start: Mark, stop: Mark) -> set[int]:
        return {each.model for each in self._activity.passes[start.passes : stop.passes]}

    def _inputs_differ(self) -> bool:
        sizes = set()
        for start, stop in zip(self._marks, self._marks[1:]):  # noqa: B905
            passes = self._activity.passes[start.passes : stop.passes]
            counted = [each.size for each in passes if each.phase == "forward" or not self.trains]
            if counted and (stop.backwards > start.backwards or not self.trains):
                sizes.add(max(counted))
        return len(sizes) > 1

    def _account_for_growth(self) -> bool:
        """Returns whether it has put memory on record for iterations that will be skipped."""
        growth = None if self.inner_growths else self._loops.keepers.measure(self._stretches())
        if not growth:
            return False
        capacities = [each for each in (growth.capacity, self.capacity) if each is not None]
        if self.trains and not capacities:
            growth.iterations_seen, growth.iterations = self.iterations, self.length
            self.inner_growths.append(growth)
            self._loops.growths.append(growth)
            return False
        ends = [*capacities, *([] if self.length is None else [self.length - 1])]
        if not ends:
            self._loops.admit_endless(self, growth)
        elif min(ends) > self.iterations:
            self._loops.keepers.project(growth, min(ends) - self.iterations)
        return bool(ends)

    def _lets_script_end_it(self) -> bool:
        """The script's own way out of its main loop may evaluate and save first."""
        self.is_ending = self.trains and self._loops.active[0] is self and self in self._loops.with_exits
        return self.is_ending

    def close(self) -> None:
        loops = self._loops
        if self._generates:
            self._activity.reused_outputs = None
        if not self._is_cut and self.trains:
            self.length = self.iterations
            self._account_for_growth()
        loops.with_exits.discard(self)
        if self in loops.active:
            loops.active.remove(self)
        if not self.trains:
            return
        outer = loops.active[-1] if loops.active else None
        if outer:
            outer.holds_training_loop = True
            outer.inner_growths += self.inner_growths[:1] if not outer.inner_growths else []
        for growth in self.inner_growths if self.holds_training_loop else ():
            # What outlives the inner loop's later runs grows for the whole of this loop.
            if growth.oldest in self._device.ledger.alive and len(self._marks) > 2:
                growth.iterations = (
                    None if None in (growth.iterations, self.length) else growth.iterations * self.length
                )  # type: ignore[operator]


class Loops:
    def __init__(self, session: Session, activity: Activity) -> None:
        self.session, self.activity = session, activity
        self.keepers = Keepers(session.device.ledger)
        self.active: list[Loop] = []
        self.growths: list[Growth] = []
        self.shortened: dict[str, None] = {}
        # The place of a call to evaluate or generate -> whether its branch was taken.
        self.evaluations: dict[str, bool] = {}
        self.with_exits: set[Loop] = set()
        # Steps in a row that no loop here has been around.
        self.unwatched_steps = 0
        # The most steps that the script's own test for its end allows.
        self.step_limit: int | None = None
        # The loop that is asking for its next item.
        self.fetching: Loop | None = None
        # Iterations of all loops together.
        self.iterations = 0
        self._source: Any = None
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

    def repeat(self, place: str, may_train: bool) -> Iterable[None]:
        """The iterations of a `while` statement."""
        return self.over(iter(type(None), 0), place, may_train)  # type: ignore[no-any-return, call-overload]

    def _shortened(self, iterable: Any, source: Any, place: str, may_train: bool) -> Iterator[Any]:
        items = iter(iterable)
        loop = self.begin(place, None, may_train=may_train)
        try:
            while item := self._next(loop, items):
                # No name here may keep a batch alive.
                yield item.pop()
                if loop.length is None and loop.iterations < _ITERATIONS:
                    loop.length = _length(source) or _length(iterable)
                if not loop.advance():
                    break
                if loop.iterations > _LONGEST_LIST and not loop.is_working:
                    yield from loop.while_idle(items)
            else:
                return
            for position in _later_positions(source, loop):
                if isinstance(iterable, range):
                    item = [iterable[position]]
                else:
                    item = self._next(loop, islice(items, position - loop.iterations, None))
                if not item:
                    break
                loop.iterations = position
                yield item.pop()
                loop.advance()
        finally:
            loop.close()

    def _next(self, loop: Loop, items: Iterator[Any]) -> list[Any]:
        before, self.fetching = self.fetching, loop
        try:
            return [next(items)]
        except StopIteration:
            return []
        finally:
            self.fetching = before

    def admit_partial(self, loop: Loop, grows: bool) -> None:
        total = "its" if loop.length is None else f"its {loop.length:,}"
        text = f"the inputs of the loop at {loop.place} vary in size, and only {loop.iterations:,} of {total} iterations were run"
        if not grows:
            self.session.warn(text)
            self.session.doubts[text] = _UNSEEN_INPUT_ERROR

    def admit_endless(self, loop: Loop, growth: Growth) -> None:
        text = f"the loop at {loop.place}, which keeps {growth.bytes_per_iteration:,} bytes an iteration and has no known length"
        self.session.leave_out(text, only_adds=True)


def _length(iterable: Any) -> int | None:
    if isinstance(iterable, Sized):
        with suppress(TypeError, ValueError, NotImplementedError, OverflowError):
            return len(iterable)
    return None


def _later_positions(source: Any, loop: Loop) -> list[int]:
    """The iterations that are still worth running: the one with the largest item, and the last."""
    is_sequence = isinstance(source, (range, list, tuple)) or hasattr(source, "__array__")
    if not is_sequence or not loop.length or loop.length != _length(source):
        return []
    if loop.length > _MOST_SKIPPED_ITEMS and not isinstance(source, range):
        return []
    positions = {loop.length - 1}
    if isinstance(source, (list, tuple)):
        positions.add(max(range(len(source)), key=lambda position: total_size(source[position])))
    return sorted(position for position in positions if position >= loop.iterations)
