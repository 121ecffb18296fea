"""Compiles a script's code so that its loops, its counters' conditions and its guesses pass through the dry run.

The files are not changed, and line numbers stay as they are.
"""

from __future__ import annotations

import ast
import builtins
import copy
import importlib.machinery
import re
import runpy
import sys
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any

from ..faults import is_own
from . import guesses
from .branches import Branches
from .loops import Loops
from .syntax import called_name, ends_loop, is_plain, limited_calls, within

if TYPE_CHECKING:
    from typing import TypeGuard

_HOOKS = "__gpuprobe__"
_BUILTINS = {"int", "float", "min", "max", "range"}
_CONSUMERS = {"sum", "list", "tuple", "mean", "fmean", "fsum"}
_SEE_THROUGH = {"enumerate", "tqdm", "zip", "track", "progress_bar"}
_TRAINS = re.compile(r"backward|train|optimi[sz]e|update|learn|^step$|^fit$")
_STEPS = re.compile(r"^_?step$|optimi[sz]|scaler|zero_grad|sync|backward")
_ACCUMULATES = re.compile(r"acc|grad|micro|update|gas", re.IGNORECASE)
_EVALUATES = re.compile(r"eval|valid|^test|generate")
_CLOCK = re.compile(r"time|elapsed|perf_counter|monotonic|^now$")
_TRIMS = {"pop", "popleft", "clear"}
_STEP_COUNTER = re.compile(r"[\w.]*(step|iter|update|batches)\w*")
_COUNTER = re.compile(r"step|iter|epoch|idx")
# A decorator of these names compiles the function's bytecode, and would not know the hooks.
_COMPILES = re.compile(r"jit|vectorize")
# An installed module is rewritten if it loops over epochs, a loader or a diffusion model's time steps.
_TRAINING_LOOP = re.compile(rb"\n +(?:for [\w, ()]+ in|while) [^\n]*(?:epoch|loader|timesteps)")
# These have no such loop, or have theirs shortened through their own callbacks.
_LEFT_ALONE = re.compile(
    r"(torch|torchvision|transformers|accelerate|datasets|deepspeed|lightning|pytorch_lightning|lightning_fabric"
    r"|numpy|scipy|sympy|pandas|sklearn|matplotlib|triton|jinja2|yaml|setuptools|pkg_resources|pip)(\.|$)"
)


def _hook(name: str, *arguments: Any) -> ast.Call:
    function = ast.Attribute(ast.Name(_HOOKS, ast.Load()), name, ast.Load())
    return ast.Call(function, [each if isinstance(each, ast.AST) else ast.Constant(each) for each in arguments], [])  # type: ignore[misc]


def _words(node: ast.AST) -> set[str]:
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in ast.walk(node)} - {""}


class _Rewriter(ast.NodeTransformer):
    def __init__(self, path: str, tree: ast.AST) -> None:
        self._path = path
        self._counters: set[str] = set()
        # Whether the `if` whose test is being rewritten may step an optimizer.
        self._may_step = False
        # Where that `if` ends.
        self._last_line = 0
        # A call -> the count and the limit that an `if` around it compares.
        self._limits: dict[ast.AST, tuple[ast.expr, ast.expr]] = {}
        # The names that `for` statements bind.
        self._indices: set[str] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.For):
                self._indices |= _words(node.target)
            if isinstance(node, (ast.For, ast.AugAssign)):
                self._counters |= _words(node.target) - {"self"}

    def _place(self, node: Any) -> str:
        return f"{self._path}:{node.lineno}"

    def _counts(self, node: ast.AST) -> bool:
        return is_plain(node) and any(word in self._counters or _COUNTER.search(word) for word in _words(node))

    def _is_index(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Name) and node.id in self._indices

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        if any(_COMPILES.search(word) for each in node.decorator_list for word in _words(each)):
            return node
        return self.generic_visit(node)

    def _loop_kind(self, body: Sequence[ast.AST]) -> bool | None:
        """Whether the loop may train, or None for one that must run whole: it calls nothing, or it yields."""
        inside = list(within(body))
        names = {name for name in map(called_name, inside) if name}
        if not names or any(isinstance(each, (ast.Yield, ast.YieldFrom, ast.Await)) for each in inside):
            return None
        return any(_TRAINS.search(name) for name in names - {"update"})

    def visit_For(self, node: ast.For) -> ast.AST:
        may_train = self._loop_kind(node.body)
        self.generic_visit(node)
        if may_train is not None:
            self._watch(node, may_train)
        for counter in filter(_is_increment, node.body if may_train else ()):
            name = ast.unparse(counter.target)
            if _STEP_COUNTER.fullmatch(name):
                value = copy.copy(counter.target)
                value.ctx = ast.Load()
                counter.value = ast.copy_location(_hook("catch_up", self._place(node.iter), name, value), counter)
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        self.generic_visit(node)
        self._watch_comprehension(node)
        return node

    def _watch_comprehension(self, node: ast.ListComp | ast.GeneratorExp) -> None:
        may_train = self._loop_kind([node.elt])
        if may_train is not None and not node.generators[0].is_async:
            self._watch(node.generators[0], may_train)

    def _watch(self, node: ast.For | ast.comprehension, may_train: bool) -> None:
        holder: Any = None
        inner: Any = node.iter
        while called_name(inner) in _SEE_THROUGH and inner.args and not isinstance(inner.args[0], ast.Starred):
            holder, inner = inner, inner.args[0]
        if holder:
            holder.args[0] = ast.copy_location(_hook("note_source", inner), inner)
        node.iter = ast.copy_location(
            _hook("over", node.iter, self._place(node.iter), may_train, bool(holder)), node.iter
        )

    def visit_While(self, node: ast.While) -> ast.AST:
        may_train = self._loop_kind(node.body)
        node.test = self._condition(node.test, "while")
        self.generic_visit(node)
        if may_train is None or node.orelse:
            return node
        counters = [each for each in node.body if _is_increment(each)]
        for counter in counters:
            counter.value = ast.copy_location(_hook("increment", self._place(node), len(counters)), counter)
        leave = ast.copy_location(ast.If(ast.UnaryOp(ast.Not(), node.test), [ast.Break()], []), node.test)
        iterations = _hook("repeat", self._place(node), may_train)
        return ast.copy_location(
            ast.For(ast.Name("__gpuprobe_iteration__", ast.Store()), iterations, [leave, *node.body], []), node
        )

    def visit_If(self, node: ast.If) -> ast.AST:
        self._limits.update(limited_calls(node))
        trims = any(called_name(each) in _TRIMS or isinstance(each, ast.Delete) for each in within(node.body))
        if "len" in _words(node.test) and (trims or any(isinstance(each, ast.Slice) for each in within(node.body))):
            role = "trim"
        else:
            role = "exit" if ends_loop(node.body) else "branch"
        self._may_step = any(_STEPS.search(called_name(each)) for each in within(node.body + node.orelse))
        self._last_line = node.body[-1].end_lineno or 0
        test, node.test = self.visit(self._condition(node.test, role)), ast.Constant(None)
        self._may_step, self._last_line = False, 0
        words = _words(test)
        decides = any(isinstance(each, (ast.Gt, ast.GtE, ast.Lt, ast.LtE, ast.Call)) for each in ast.walk(test))
        evaluates = any(_EVALUATES.search(called_name(each)) for each in within(node.body))
        if (
            evaluates
            and decides
            and role == "branch"
            and not words & {"compare", "remainder", "isinstance", "hasattr", "len"}
        ):
            is_timed = any(map(_CLOCK.search, words))
            test = ast.copy_location(_hook("before_evaluation", self._place(node), is_timed, test), test)
        self.generic_visit(node)
        node.test = test
        return node

    def _condition(self, test: Any, role: str) -> Any:
        if isinstance(test, ast.BoolOp):
            test.values = [self._condition(each, role) for each in test.values]
        elif isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            test.operand = self._remainder(test.operand, ast.Constant(0))
        elif isinstance(test, ast.Compare) and len(test.ops) == 1 and not _is_remainder(test.left):
            name = type(test.ops[0]).__name__
            if name in ("Gt", "GtE", "Lt", "LtE", "Eq", "In") and (self._counts(test) or role in ("trim", "while")):
                place = f"{self._place(test)}:{test.col_offset}"
                sides = test.left, test.comparators[0]
                is_index = any(map(self._is_index, sides))
                return ast.copy_location(_hook("compare", place, role, name, *sides, is_index), test)
        return self._remainder(test, ast.Constant(0))

    def _remainder(self, node: Any, wanted: ast.expr) -> Any:
        if not (_is_remainder(node) and self._counts(node.left) and is_plain(wanted)):
            return node
        place = f"{self._place(node)}:{node.col_offset}"
        may_step = self._may_step or any(map(_ACCUMULATES.search, _words(node.right)))
        return ast.copy_location(
            _hook("remainder", place, node.left, node.right, wanted, may_step, self._last_line), node
        )

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        self.generic_visit(node)
        if len(node.ops) == 1 and isinstance(node.ops[0], (ast.Eq, ast.NotEq)):
            node.left = self._remainder(node.left, node.comparators[0])
        elif isinstance(node.ops[0], (ast.In, ast.NotIn)) and self._is_index(node.left):
            node.comparators[0] = ast.copy_location(_hook("visit", node.left, node.comparators[0]), node)
        elif len(node.ops) == 2 and self._is_index(node.comparators[0]):
            node.left = ast.copy_location(_hook("visit", node.comparators[0], node.left), node)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.generic_visit(node)
        # Any other generator may be feeding a loop, which must not run dry.
        if called_name(node) in _CONSUMERS and node.args and isinstance(node.args[0], ast.GeneratorExp):
            self._watch_comprehension(node.args[0])
        if isinstance(node.func, ast.Name) and node.func.id in _BUILTINS:
            node.func, node.args = _hook("call_builtin").func, [node.func, *node.args]
        elif called_name(node) in ("append", "extend") and isinstance(node.func, ast.Attribute) and len(node.args) == 1:
            # Only a name or an attribute is evaluated a second time.
            is_name = all(isinstance(each, (ast.Name, ast.Attribute, ast.Load)) for each in ast.walk(node.func.value))
            if not isinstance(node.args[0], ast.Starred):
                kept = node.args[0], node.func.value if is_name else None, *self._limits.get(node, ())
                node.args = [ast.copy_location(_hook("keep", *kept), node)]
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.op, ast.Add) and not isinstance(node.value, ast.Constant):
            node.value = ast.copy_location(_hook("keep", node.value), node)
        return node

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.targets[0], ast.Subscript) and not isinstance(node.value, ast.Constant):
            node.value = ast.copy_location(_hook("keep", node.value), node)
        return node


def _is_increment(node: ast.AST) -> TypeGuard[ast.AugAssign]:
    return isinstance(node, ast.AugAssign) and isinstance(node.op, ast.Add) and getattr(node.value, "value", 0) == 1


def _is_remainder(node: ast.AST) -> bool:
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)


def compile_script(source: bytes | str, path: str) -> CodeType:
    tree = ast.parse(source, path)
    return compile(ast.fix_missing_locations(_Rewriter(path, tree).visit(tree)), path, "exec", dont_inherit=True)


def install(loops: Loops, main_module: str | None) -> None:
    """From here on, the job's own modules and those that hold training loops are rewritten as they are imported."""
    branches = Branches(loops)
    # A module is pickled by its name, so a rewritten function can still be hashed or sent to a forked process.
    hooks = sys.modules[_HOOKS] = ModuleType(_HOOKS)
    vars(hooks).update(
        over=loops.over,
        repeat=loops.repeat,
        increment=loops.increment,
        catch_up=loops.catch_up,
        note_source=loops.note_source,
        visit=loops.visit,
        keep=loops.keepers.note,
        remainder=branches.remainder,
        compare=branches.compare,
        before_evaluation=branches.before_evaluation,
        call_builtin=guesses.call_builtin,
    )
    setattr(builtins, _HOOKS, hooks)
    loader_class: Any = importlib.machinery.SourceFileLoader
    get_code, code_from_file = loader_class.get_code, runpy._get_code_from_file  # type: ignore[attr-defined]

    def get_rewritten(loader: Any, name: str) -> Any:
        path = loader.path
        is_main = name in (main_module, f"{main_module}.__main__")
        if is_main or (is_own(path) and not name.startswith("torch.")):
            return compile_script(loader.get_data(path), path)
        if (
            "-packages/" in path
            and not _LEFT_ALONE.match(name)
            and _TRAINING_LOOP.search(text := loader.get_data(path))
        ):
            return compile_script(text, path)
        return get_code(loader, name)

    def rewritten_from_file(*args: Any) -> Any:
        found = code_from_file(*args)
        path = args[-1]
        if not str(path).endswith(".py"):
            return found
        with open(path, "rb") as file:
            code = compile_script(file.read(), str(path))
        # Before Python 3.12, the path comes back too.
        return (code, *found[1:]) if isinstance(found, tuple) else code

    loader_class.get_code = get_rewritten
    runpy._get_code_from_file = rewritten_from_file  # type: ignore[attr-defined]
