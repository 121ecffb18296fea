"""One run of a loop, and the decision that its iterations have shown all that they will do to memory."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from .growth import Branch, Growth, Mark

if TYPE_CHECKING:
    from .loops import Loops

# The optimizer's state appears in the first step. The second holds everything, and the third shows what it kept,
# unless the second has left the memory as it found it.
_ITERATIONS = 3
_ITERATIONS_WHEN_REPEATED = 2
_MOST_ITERATIONS_FOR_BRANCHES = 24
# Budgets, in operations on tensors, of which a dry run does several thousand a second. Every loop gets the first.
# The second is for a loop whose iterations differ in a way that cannot be looked ahead at.
_FEW_OPERATIONS = 2_000
_MANY_OPERATIONS = 50_000
_SOME_OPERATIONS = 10_000
# The longest evaluation that is run whole, for a script that fails without all of its predictions.
_MOST_OPERATIONS_WHOLE = 400_000
# The longest gradient accumulation that is recognised, in a loop of its own and otherwise.
_LONGEST_MICRO_LOOP = 256
_MOST_MICRO_STEPS = 1024


class Loop:
    """One run of a loop. Whatever drives it calls `advance` between iterations, and `close` at its end."""

    def __init__(self, loops: Loops, place: str, length: int | None, may_train: bool) -> None:
        self._loops, self._activity, self._device = loops, loops.activity, loops.session.device
        self.place, self.length, self._may_train = place, length, may_train
        # Finished iterations, with those that were skipped.
        self.iterations = 0
        # Whether a data loader gives its items, and so has put its largest batch among the first.
        self.has_loader = False
        # Whether its items are numbers of steps or epochs, and whether they have been of different sizes.
        self.counts = True
        self.has_ragged_items = False
        # Called when it is cut, before its length is used.
        self.look_ahead: Callable[[], None] = lambda: None
        # The range that it runs over, if any, and the numbers in that at which its body does something else.
        self.numbers = range(0)
        self.milestones: set[int] = set()
        self.holds_training_loop = False
        # Each condition in its body that a full run would meet later -> the iteration in which it was last seen.
        self.waiting: dict[Any, int] = {}
        # The iteration in which one was first met.
        self.last_branch = -1
        # Whether it is about to be left, so that the script's own way out may be taken.
        self.has_exit = self.is_ending = False
        # The most iterations that a container in it holds, where the script trims one.
        self.capacity: int | None = None
        self.inner_growths: list[Growth] = []
        # The rare branches that keep tensors, and so are now taken in every iteration.
        self.keeping_branches: set[Branch] = set()
        # How many counters a `while` loop advances, and for each, how far it is about to leap.
        self.counters = 0
        self.leaps: list[int] = []
        self._iterations_left = 0
        self._is_nested, self._is_repeat = bool(loops.active), False
        self.is_cut = self._generates = self._runs_kernels = False
        self._first_tick = self._tick = self._activity.ticks
        self._marks = [self._mark()]

    def _mark(self) -> Mark:
        ledger, activity = self._device.ledger, self._activity
        counts = self._device.operations, len(activity.passes), activity.backwards, activity.steps
        return Mark(self.iterations, len(ledger.sizes), ledger.used_on_gpus, *counts)

    @property
    def is_working(self) -> bool:
        return self._activity.ticks != self._first_tick or self._runs_kernels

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

    def is_at(self, index: Any) -> bool:
        return type(index) is int and index in self.numbers[self.iterations : self.iterations + 1]

    def _stretches(self) -> list[Mark]:
        """The marks that can be compared: under gradient accumulation, those after a step."""
        marks = self._marks
        if not self.trains:
            return marks
        return [marks[0], *(mark for before, mark in zip(marks, marks[1:]) if mark.steps > before.steps)]  # noqa: B905, RUF007

    def advance(self) -> bool:
        """Ends an iteration. Returns whether another is needed."""
        self.iterations += 1
        if self._activity.ticks == self._tick and not self._runs_kernels:
            return not self.is_cut
        self._tick = self._activity.ticks
        self._loops.iterations += 1
        if self.is_cut:
            self._iterations_left -= 1
            return self._iterations_left > 0
        if len(self._marks) == 1:
            self._is_repeat = self.place in self._loops.shortened
        self._marks.append(self._mark())
        if self._hurries_generation():
            return True
        if self.length is not None and self.iterations > self.length:
            self.length = None
        if self.iterations == self.length or self.place in self._loops.kept_whole or not self._has_shown_all():
            return True
        self.is_cut = True
        self.look_ahead()
        if self.only_infers and self.length:
            each = (self._marks[-1].operations - self._marks[0].operations) / self.iterations
            self._loops.last_evaluation = self.place if each * self.length < _MOST_OPERATIONS_WHOLE else None
        self._loops.shortened[self.place] = None
        # With what the skipped iterations would have kept in place, one more iteration shows the peak.
        return self._account_for_growth() | (self._leaps_to_its_end() or self._lets_script_end_it())

    def while_idle(self, items: Iterator[Any]) -> Iterator[Any]:
        """Passes items on at little cost, as when a script prepares its data, until one of them brings work."""
        for item in items:
            yield item
            self.iterations += 1
            if self._activity.ticks != self._first_tick:
                return
            if not self.iterations % 64 and self.counts and self._has_run_many_kernels():
                self._runs_kernels = True
                self._marks = [self._mark()]
                return

    def _has_run_many_kernels(self) -> bool:
        """A loop can keep the GPU busy without a model. It is shortened only when running it whole is too slow."""
        ledger, start = self._device.ledger, self._marks[0]
        is_on_gpu = len(ledger.entries) > start.blocks and ledger.entries[-1].gpu is not None
        return is_on_gpu and self._device.operations - start.operations > _MANY_OPERATIONS

    def _hurries_generation(self) -> bool:
        """A loop that gives a model all of its tokens each time runs whole, with the model only in the last few."""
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
        if self.place in self._loops.level_samplers:
            return True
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
        since_branch = [mark for mark in stretches if not self.keeping_branches or mark.iterations > self.last_branch]
        if grows and not self._loops.keepers.has_enough(since_branch):
            return False
        if grows and self._device.ledger.phase == "generation" and marks[-1].used == marks[-2].used:
            # A diffusion sampler keeps its last few outputs, and no more.
            self._loops.level_samplers.add(self.place)
            grows = False
        return self.has_loader or self._can_stand_for_the_rest(spent, grows)

    def _can_stand_for_the_rest(self, spent: int, grows: bool) -> bool:
        # Code after such a loop may count on all of its results, as after the time steps of a recurrent network.
        decodes = self._activity.passes and self._activity.passes[-1].tokens
        if grows and not (self.trains or decodes or self._runs_kernels):
            return spent >= _MANY_OPERATIONS
        # Whole trainings that are not numbered epochs may be of different models, as in a grid of settings.
        differs = not self.counts if self.holds_training_loop else not self.has_ragged_items and self._inputs_differ()
        # An evaluation that comes round again has had its long look.
        is_spent = spent >= (_SOME_OPERATIONS if self._is_repeat and not self.trains else _MANY_OPERATIONS)
        if differs and is_spent:
            self._loops.admit_partial(self, self.iterations, "run")
        return not differs or is_spent

    def _awaits_a_step(self, spent: int) -> bool:
        activity = self._activity
        if activity.backwards == self._marks[0].backwards:
            # Reinforcement learning gathers experience before it starts to train.
            return self._may_train and activity.has_optimizer and not activity.steps and spent < _MANY_OPERATIONS
        # The step follows a loop over micro-batches. In any other loop, a library is counting them.
        is_micro_loop = self._is_nested and not self.has_loader and 0 < (self.length or 0) <= _LONGEST_MICRO_LOOP
        return not is_micro_loop and self.iterations < _MOST_MICRO_STEPS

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
        for branch in self.keeping_branches:
            self._loops.keepers.spread(growth, branch)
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

    def _leaps_to_its_end(self) -> bool:
        """A `while` loop's counters are moved on to its last iterations, since sizes may grow with them."""
        if not (self.counters and self.trains and self.length and not self._is_nested):
            return False
        self.leaps = [max(0, self.length - self.iterations - _ITERATIONS)] * self.counters
        self._iterations_left = _ITERATIONS + 1
        return True

    def _lets_script_end_it(self) -> bool:
        """The script's own way out of its main loop may evaluate and save first."""
        self.is_ending = self.trains and self.has_exit and not self._is_nested
        return self.is_ending

    def close(self) -> None:
        loops = self._loops
        if self._generates:
            self._activity.reused_outputs = None
        if not self.is_cut and self.trains:
            self.length = self.iterations
            self._account_for_growth()
        depth = loops.active.index(self)
        del loops.active[depth]
        if not self.trains:
            return
        outer = loops.active[depth - 1] if depth else None
        if outer:
            outer.holds_training_loop = True
            outer.inner_growths += self.inner_growths[:1] if not outer.inner_growths else []
        for growth in self.inner_growths if self.holds_training_loop else ():
            # What outlives the inner loop's later runs grows for the whole of this loop.
            if growth.oldest in self._device.ledger.alive and len(self._marks) > 2:
                growth.iterations = growth.iterations * self.length if growth.iterations and self.length else None
        if not outer:
            for growth in self.inner_growths:
                growth.iterations = min(filter(None, (growth.iterations, loops.step_limit)), default=None)
            loops.step_limit = None
