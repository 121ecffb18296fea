"""Brings on the branches that a loop takes rarely or late, such as `if step % 500 == 0` and `if epoch >= 5`."""

from __future__ import annotations

import operator
from math import inf
from typing import Any

from .growth import Branch
from .loop import Loop
from .loops import Loops

_OPERATORS = {"Gt": operator.gt, "GtE": operator.ge, "Lt": operator.lt, "LtE": operator.le, "Eq": operator.eq}
# A second time lets a rarer branch inside this one be seen to count.
_MOST_TIMES = 2
_LONGEST_SCHEDULE = 100
_NOTABLE_BYTES = 2**24


class _Condition:
    """One condition on a counter, over all the times that it is evaluated."""

    def __init__(self) -> None:
        # How far the counter was from meeting it, and by how much that had fallen.
        self.gap: float | None = None
        self.pace: float | None = None
        self.value: Any = None
        self.tick = self.iteration = self.steps = self.backwards = -1
        self.is_met = False
        self.times_met = 0


class Branches:
    def __init__(self, loops: Loops) -> None:
        self._loops, self._activity = loops, loops.activity
        self._conditions: dict[str, _Condition] = {}

    def _look(self, place: str) -> tuple[_Condition, Loop] | None:
        if not self._activity.ticks or self._activity.is_busy:
            return None
        loop = self._loops.working or (self._loops.active[-1] if self._loops.active else None)
        return (self._conditions.setdefault(place, _Condition()), loop) if loop else None

    def _iterations_away(self, condition: _Condition, loop: Loop, gap: float, moved: float) -> float | None:
        """How many more iterations it takes to close `gap`. None unless the counter is seen to move evenly."""
        counts_iterations = moved == loop.iterations - condition.iteration
        is_even = moved > 0 and (counts_iterations or moved in (1, condition.pace))
        condition.pace, condition.tick, condition.iteration = moved, self._activity.ticks, loop.iterations
        return (gap if counts_iterations else gap / moved) if is_even else None

    def _is_reached(self, iterations_away: float) -> bool:
        """Whether the loops that are running have that many iterations left between them."""
        left = 0
        for loop in (loop for loop in self._loops.active if loop.is_working):
            if loop.length is None:
                return iterations_away <= (self._loops.step_limit or inf)
            left = left * loop.length + max(0, loop.length - loop.iterations - 1)
        return iterations_away <= min(left, self._loops.step_limit or inf)

    def remainder(self, place: str, counter: Any, period: Any, wanted: Any, may_step: bool, last_line: int) -> Any:
        """`counter % period`, in a condition that compares it with `wanted`.

        The branch that it guards ends at `last_line`, and `may_step` the optimizer.
        """
        result = counter % period
        if not type(counter) is type(period) is type(wanted) is int or not (found := self._look(place)):
            return result
        (condition, loop), activity = found, self._activity
        if counter == condition.value:
            return wanted if condition.is_met else result
        path, line, _ = place.rsplit(":", 2)
        if (
            condition.times_met
            and not may_step
            and self._keeps(Branch(path, range(int(line), last_line + 1), period), loop)
        ):
            return wanted
        moved = 0 if condition.value is None or condition.tick == activity.ticks else counter - condition.value
        is_first = condition.value is None
        away = self._iterations_away(condition, loop, (wanted - counter) % period, moved)
        # Two passes with no step between them are gradient accumulation, which this may be counting.
        accumulates = may_step and condition.steps == activity.steps and activity.backwards > condition.backwards
        is_due = away is not None and self._is_reached(away)
        is_wanted = condition.times_met < (_MOST_TIMES if self._has_new_conditions(loop, condition) else 1)
        brought_on = is_due and not condition.is_met and (accumulates or (is_wanted and loop.is_steady))
        condition.value, condition.steps, condition.backwards = counter, activity.steps, activity.backwards
        condition.is_met = result == wanted or brought_on
        self._record(condition, loop, is_pending=is_wanted and (is_due or is_first or (moved > 1 and away is None)))
        return wanted if brought_on else result

    def _keeps(self, branch: Branch, loop: Loop) -> bool:
        """Whether a branch keeps enough to matter. Taken in every iteration, it then shows whether that is for good."""
        if loop.trains and not loop.is_cut and branch not in loop.keeping_branches:
            times = inf if loop.length is None else loop.length / branch.period
            if (kept := self._loops.keepers.kept_by(branch)) and kept * times >= _NOTABLE_BYTES:
                loop.keeping_branches.add(branch)
                loop.last_branch = loop.iterations
        return branch in loop.keeping_branches and not loop.is_cut

    def _has_new_conditions(self, loop: Loop, condition: _Condition) -> bool:
        return any(each is not condition and not each.times_met and not each.pace for each in loop.waiting)

    def _record(self, condition: _Condition, loop: Loop, is_pending: bool) -> None:
        if condition.is_met and loop.is_steady:
            if not condition.times_met:
                loop.last_branch = loop.iterations
            condition.times_met += 1
            is_pending = False
        loop.waiting.pop(condition, None)
        if is_pending:
            loop.waiting[condition] = loop.iterations

    def compare(self, place: str, role: str, name: str, left: Any, right: Any, is_index: bool) -> Any:
        """A comparison with a counter, or a loop's index. Its role is "branch", "exit", "while" or "trim"."""
        if name == "In":
            is_schedule = (
                type(left) is int and isinstance(right, (list, tuple, set)) and len(right) <= _LONGEST_SCHEDULE
            )
            later = [each for each in right if type(each) is int and each >= left] if is_schedule else []
            if later:
                return self.compare(place, role, "Eq", left, min(later), is_index)
            return left in (self._loops.visit(left, right) if is_index else right)
        result = _OPERATORS[name](left, right)
        kinds = {type(left), type(right)}
        if int not in kinds or not kinds <= {int, float} or not (found := self._look(place)):
            return result
        (condition, loop), gap = found, abs(right - left)
        if gap == condition.gap and condition.tick == self._activity.ticks:
            return result or (condition.is_met and role != "while")
        moved = 0 if condition.gap is None or condition.tick == self._activity.ticks else condition.gap - gap
        condition.gap = gap
        away = self._iterations_away(condition, loop, gap, moved)
        if away is None or result != (role == "while"):
            condition.is_met = False
            loop.waiting.pop(condition, None)
            return result
        if role != "branch":
            self._note_limit(role, loop, round(away) + loop.iterations + (role != "while" or name.endswith("E")))
            return result or (role == "exit" and self._loops.active[0].is_ending)
        is_due = self._is_reached(away)
        if is_index and loop.length and loop.iterations in (left, right):
            # The index starts again with its loop, so the loops outside bring it no further.
            is_due = loop.iterations + away + (name in ("Gt", "Lt")) < loop.length
        condition.is_met = is_due and (name != "Eq" if condition.times_met else loop.is_steady)
        self._record(condition, loop, is_pending=is_due and not condition.times_met)
        return condition.is_met

    def before_evaluation(self, place: str, is_timed: bool, result: Any) -> Any:
        """A condition that guards an evaluation, and that no counter decides. One on the clock is met once."""
        if not (found := self._look(place)):
            return result
        taken = self._loops.evaluations
        is_met = bool(result) or (is_timed and found[1].is_steady and not taken.get(place))
        taken[place] = is_met or taken.get(place, False)
        if is_timed:
            found[0].is_met = is_met
            self._record(*found, is_pending=not taken[place])
        return is_met

    def _note_limit(self, role: str, loop: Loop, iterations: int) -> None:
        if role == "trim":
            loop.capacity = iterations
            return
        if role == "exit":
            loop.has_exit = True
            # An endless loop may have its only way out in the loop inside it.
            self._loops.active[0].has_exit |= self._loops.active[0].length is None
        if loop.trains and not loop.holds_training_loop:
            # A counter that has been moved on is nearer to its limit than the iterations that have run would make it.
            self._loops.step_limit = max(iterations, self._loops.step_limit or 0)
        if loop.is_cut:
            return
        if loop.length is None or (iterations < loop.length and not loop.holds_training_loop):
            loop.length = iterations
