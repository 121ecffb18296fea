"""Following a shell script's variables, folders and branches, and listing the programs that it would start.

No program is run. Each is taken to succeed, and what it would print is unknown unless `utilities` knows it.
"""

from __future__ import annotations

import fnmatch
import os
import re
from dataclasses import dataclass, field
from itertools import takewhile

from gpuprobe.errors import InputError
from gpuprobe.job.command.context import Context
from gpuprobe.job.command.environments import activate_conda
from gpuprobe.job.command.flags import Words
from gpuprobe.job.command.shell import syntax, utilities
from gpuprobe.job.command.shell.expansion import LONGEST_VALUE, UNKNOWN, arithmetic, expand, expand_text
from gpuprobe.job.spec import Place
from gpuprobe.text import read_text
from gpuprobe.units import MIB

_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_DECLARATIONS = ("export", "declare", "typeset", "local", "readonly")
_MOST_COMMANDS = 5000
_MOST_ROUNDS = 64
_MOST_EXPANDED = 4 * MIB


@dataclass
class Call:
    """A program that the script starts."""

    words: Words
    context: Context
    # Whether its last words are the script's own arguments.
    forwards: bool


@dataclass
class _Totals:
    calls: list[Call] = field(default_factory=list)
    commands: int = 0
    expanded: int = 0


class _Jump(Exception):
    """`exit`, `return`, `break` or `continue`."""


class Shell:
    def __init__(self, context: Context, name: str, arguments: Words) -> None:
        self._context = context
        self._variables: dict[str, list[str]] = {"@": list(arguments), "0": [name], "BASH_SOURCE": [name]}
        self._functions: dict[str, syntax.Node] = {}
        self._folders: list[str] = []
        self._export_all = False
        self._printed = ""
        self._file: str | None = None
        self._line = 0
        self._totals = _Totals()

    def calls_in(self, text: str, file: str | None) -> list[Call]:
        try:
            self._run_text(text, file, until=("exit", "return", "break", "continue"))
        except (ValueError, RecursionError) as error:
            problem = "is nested too deeply" if isinstance(error, RecursionError) else str(error)
            raise InputError(problem, file=self._file, line=self._line, key=None if self._file else "command") from None
        return self._totals.calls

    @property
    def folder(self) -> str:
        return self._context.folder

    def values(self, name: str) -> list[str] | None:
        arguments = self._variables["@"]
        if name.isdigit() and name != "0":
            return arguments[int(name) - 1 : int(name)] or None
        special = {"#": str(len(arguments)), "?": "0", "$": "1", "!": "1", "RANDOM": "1", "PWD": self.folder}
        value = special.get(name, self._context.get(name))
        return self._variables.get(name, None if value is None else [value])

    def assign(self, name: str, values: list[str], *, export: bool = False) -> None:
        self._count(values)
        if (export or self._export_all or self._context.get(name) is not None) and len(values) == 1:
            self._variables.pop(name, None)
            self._context.environ[name] = values[0]
        else:
            self._variables[name] = values

    def output_of(self, script: str) -> str:
        if count := utilities.gpu_count(script, self._context):
            return count
        subshell, calls = self._subshell(), len(self._totals.calls)
        subshell._run_text(script, self._file, until=("exit",))
        del self._totals.calls[calls:]
        return subshell._printed

    def _subshell(self) -> Shell:
        subshell = Shell(self._context.fork(), "", ())
        subshell._variables, subshell._functions = dict(self._variables), dict(self._functions)
        subshell._file, subshell._totals = self._file, self._totals
        return subshell

    def _count(self, words: list[str]) -> None:
        size = sum(len(word) + 1 for word in words)
        self._totals.expanded += size
        if size > LONGEST_VALUE or self._totals.expanded > _MOST_EXPANDED:
            raise ValueError("the script expands to too much text to follow")

    def _run_text(self, text: str, file: str | None, *, until: Words) -> bool:
        outer, self._file = self._file, file
        succeeded = self._run_until(syntax.parse_script(text, file), until) != "exit"
        self._file = outer
        return succeeded

    def _run_until(self, node: syntax.Node, jumps: Words) -> str | None:
        """Run a command, and return which of these jumps ended it, if any."""
        try:
            self._run(node)
        except _Jump as jump:
            if str(jump) not in jumps:
                raise
            return str(jump)
        return None

    def _run(self, node: syntax.Node) -> bool:
        """Follow a command, and return whether it succeeds."""
        self._totals.commands += 1
        if self._totals.commands > _MOST_COMMANDS:
            raise ValueError(f"the script runs more than {_MOST_COMMANDS} commands, which is too many to follow")
        match node:
            case syntax.Simple(words, line):
                self._line = line
                return self._simple(words)
            case syntax.Chain():
                return self._chain(node)
            case syntax.Not(command):
                return not self._run(command)
            case syntax.Block(commands, subshell=True):
                return self._subshell()._run_until(syntax.Block(commands), ("exit",)) is None
            case syntax.Block(commands):
                return [True, *map(self._run, commands)][-1]
            case syntax.If(condition, then, otherwise):
                return self._run(then if self._run(condition) else otherwise)
            case syntax.For() | syntax.While():
                self._loop(node)
            case syntax.Case(word, branches):
                value = expand_text(word, self)
                for patterns, body in branches:
                    if any(fnmatch.fnmatchcase(value, expand_text(pattern, self)) for pattern in patterns):
                        return self._run(body)
            case syntax.Function(name, body):
                self._functions[name] = body
        return True

    def _chain(self, chain: syntax.Chain) -> bool:
        succeeded = self._run(chain.left)
        if chain.operator != "|":
            return self._run(chain.right) if succeeded == (chain.operator == "&&") else succeeded
        # Taking the first or last of one line changes nothing, which is how scripts pick the head node.
        printed, succeeded = self._printed, self._run(chain.right)
        if isinstance(chain.right, syntax.Simple) and chain.right.words[:1] in (["head"], ["tail"]):
            self._printed = UNKNOWN if "\n" in printed else printed
        return succeeded

    def _loop(self, loop: syntax.For | syntax.While) -> None:
        values = self._expanded(loop.words) if isinstance(loop, syntax.For) else [""] * _MOST_ROUNDS
        for value in values[:_MOST_ROUNDS]:
            before = dict(self._variables)
            if isinstance(loop, syntax.For):
                self.assign(loop.name, [value])
            elif not self._run(loop.condition):
                return
            if self._run_until(loop.body, ("break", "continue")) == "break":
                return
            if isinstance(loop, syntax.While) and before == self._variables:  # It waits or retries.
                return

    def _expanded(self, words: list[str]) -> list[str]:
        expanded: list[str] = []
        for word in words:
            self._count(fields := expand(word, self))
            expanded += fields
        return expanded

    def _assignment(self, word: str, *, export: bool = False) -> None:
        found = _ASSIGNMENT.fullmatch(word)
        if not found:
            if export and (values := self.values(word)):
                self.assign(word, values, export=True)
            return
        name, adds, value = found.groups()
        old = (self.values(name) or []) if adds else []
        if value.startswith("("):
            lines = syntax.parse_script(value[1:-1].replace("\n", "\n: ").join((": ", "")), self._file).commands
            items = [word for line in lines if isinstance(line, syntax.Simple) for word in line.words[1:]]
            self._variables[name] = [*old, *self._expanded(items)]
        else:
            self.assign(name, ["".join(old[:1]) + expand_text(value, self)], export=export)

    def _simple(self, raw: list[str]) -> bool:
        prefix = list(takewhile(_ASSIGNMENT.fullmatch, raw))
        raw = raw[len(prefix) :]
        if not raw or raw[0] in _DECLARATIONS:
            for word in (*prefix, *raw[1:]):
                self._assignment(word, export=raw[:1] == ["export"] or "-x" in raw)
            return True
        if raw[0].startswith("(("):
            return arithmetic(raw[0], self) not in ("0", UNKNOWN)
        if raw[0] == "[[":
            return utilities.test([expand_text(word, self) for word in raw[1:-1] if word != "\n"], self._context)
        words = self._expanded(raw)
        if words and words[0] in self._functions:
            return self._with_arguments(words[1:], self._functions[words[0]])
        if not words or (result := self._builtin(words[0], words[1:])) is not None:
            return not words or bool(result)
        self._printed = utilities.output(words, self._context)
        context = self._context.fork()
        context.environ |= {name: expand_text(value, self) for name, value in (word.split("=", 1) for word in prefix)}
        context.source = Place(self._file, self._line) if self._file else context.source
        self._totals.calls.append(Call(tuple(words), context, raw[-1].strip('"') in ("$@", "${@}", "$*", "${@:1}")))
        return True

    def _with_arguments(self, arguments: list[str], body: syntax.Node) -> bool:
        outer, self._variables["@"] = self._variables["@"], arguments
        self._run_until(body, ("return",))
        self._variables["@"] = outer
        return True

    def _builtin(self, name: str, arguments: list[str]) -> bool | None:
        """Follow a command that changes the shell itself. Returns None for any other."""
        operands = [word for word in arguments if not word.startswith("-")]
        if name in ("exit", "return", "break", "continue"):
            raise _Jump(name)
        if name in ("[", "test"):
            return utilities.test(arguments[: -1 if name == "[" else None], self._context)
        if name in ("cd", "pushd", "popd"):
            self._change_folder(name, arguments)
        elif name in ("source", ".") and arguments:
            self._source(arguments[0], arguments[1:])
        elif name in ("conda", "mamba", "micromamba") and arguments[:1] == ["activate"]:
            activate_conda([*operands, "base"][1], self._context)
        elif name == "module" and arguments[:1] in (["load"], ["add"]):
            self._context.notes.append(f"`module load {' '.join(operands[1:])}` was not run")
        elif name == "eval":
            return self._run_text(" ".join(arguments), self._file, until=())
        elif name in ("set", "shift", "unset"):
            self._change_variables(name, arguments)
        elif name not in ("true", ":", "trap", "wait", "ulimit", "umask", "shopt"):
            return False if name in ("false", "read", "getopts") else None
        return True

    def _change_variables(self, name: str, arguments: list[str]) -> None:
        if name == "shift":
            self._variables["@"] = self._variables["@"][int(arguments[0]) if arguments else 1 :]
        elif name == "unset":
            for variable in filter(str.isidentifier, arguments):
                self._variables.pop(variable, None)
                self._context.remove(variable)
        elif "--" in arguments:
            self._variables["@"] = arguments[arguments.index("--") + 1 :]
        elif arguments and re.fullmatch(r"[-+]\w*a\w*", arguments[0]):
            self._export_all = arguments[0][0] == "-"

    def _change_folder(self, name: str, arguments: list[str]) -> None:
        target = next((word for word in arguments if word == "-" or not word.startswith("-")), None)
        previous = self.folder
        if name == "popd" or target == "-":
            self._context.folder = self._folders.pop() if self._folders else previous
            return
        self._context.folder = self._context.absolute(self._context.get("HOME") or "." if target is None else target)
        self._folders.append(previous)

    def _source(self, name: str, arguments: list[str]) -> None:
        path, context = self._context.absolute(name), self._context
        if os.path.basename(name) == "activate":
            prefix = os.path.dirname(os.path.dirname(path))
            if arguments:
                context.environ.setdefault("CONDA_ROOT", prefix)
                activate_conda(arguments[0], context)
            elif os.path.isfile(path):
                context.activate(prefix, "VIRTUAL_ENV")
            else:
                context.notes.append(f"{path} does not exist, so the current environment was used")
        elif path.endswith("/etc/profile.d/conda.sh"):
            context.environ["CONDA_ROOT"] = path.removesuffix("/etc/profile.d/conda.sh")
        elif re.search(r"^/etc/|/\.(bash|zsh|profile)\w*$", path):
            pass  # Start-up files have already shaped the environment that gpuprobe was given.
        elif os.path.isfile(path):
            context.read.append(path)
            outer, self._variables["BASH_SOURCE"] = self._variables["BASH_SOURCE"], [name]
            self._run_text(read_text(path, MIB), path, until=("return",))
            self._variables["BASH_SOURCE"] = outer
        else:
            context.notes.append(f"the script reads {name}, which does not exist here")
