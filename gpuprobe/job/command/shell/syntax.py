"""Shell text, parsed into commands. Words keep their quotes, since expansion comes later."""

from __future__ import annotations

import re
from dataclasses import dataclass
from typing import NamedTuple

from gpuprobe.errors import InputError

_OPERATOR = re.compile(r";;&?|;&|&&|\|\||\|&|&>>?|\d*(?:<<<|<<-?|>>|[<>]&|<>|>\||[<>](?!\())|[;&|()\n]")
_BLANK = re.compile(r"(?:[ \t\xa0]|\\\n)*(?:#[^\n]*)?")
_CLOSERS = {"(": ")", "{": "}", '"': '"', "`": "`", "'": "'"}


@dataclass
class Simple:
    words: list[str]
    line: int


@dataclass
class Chain:
    """Two commands joined by `&&`, `||` or `|`."""

    left: Node
    operator: str
    right: Node


@dataclass
class Not:
    command: Node


@dataclass
class Block:
    commands: list[Node]
    subshell: bool = False


@dataclass
class If:
    condition: Node
    then: Node
    otherwise: Node


@dataclass
class For:
    name: str
    words: list[str]
    body: Node


@dataclass
class While:
    condition: Node
    body: Node


@dataclass
class Case:
    word: str
    branches: list[tuple[list[str], Node]]


@dataclass
class Function:
    name: str
    body: Node


Node = Simple | Chain | Not | Block | If | For | While | Case | Function


class _Token(NamedTuple):
    text: str
    line: int
    is_operator: bool = False


def end_of_quote(text: str, start: int) -> int:
    """The index after the quote or bracket that closes the one at `start`. Raises ValueError when none does."""
    opener, at = text[start], start + 1
    while at < len(text):
        char = text[at]
        if char == _CLOSERS[opener]:
            return at + 1
        if opener == "'":
            at += 1
        elif char == "\\":
            at += 2
        elif text.startswith(("$(", "${"), at):
            at = end_of_quote(text, at + 1)
        elif char == "`" or (opener in "({" and char in ("'", '"', opener)):
            at = end_of_quote(text, at)
        elif opener == "(" and char == "#" and text[at - 1].isspace():
            at = text.find("\n", at) % (len(text) + 1)
        else:
            at += 1
    raise ValueError(f"a {opener} is never closed")


def _end_of_word(text: str, at: int) -> int:
    start = at
    while at < len(text):
        char = text[at]
        if char == "\\":
            at += 2
        elif text.startswith(("$(", "${", "<(", ">("), at):
            at = end_of_quote(text, at + 1)
        elif char in "'\"`" or (char == "(" and (at == start or text[at - 1] == "=")):
            at = end_of_quote(text, at)
        elif char in " \t\xa0\n;&|()<>":
            break
        else:
            at += 1
    return at


def _tokens(text: str, file: str | None) -> list[_Token]:
    tokens: list[_Token] = []
    here_documents: list[str] = []
    at, line = 0, 1
    while True:
        start = blank.end() if (blank := _BLANK.match(text, at)) else at
        line += text.count("\n", at, start)
        if start >= len(text):
            return tokens
        operator = None if text.startswith("((", start) else _OPERATOR.match(text, start)
        try:
            at = operator.end() if operator else _end_of_word(text, start)
        except ValueError as error:
            raise InputError(str(error), file=file, line=line if file else None) from None
        if tokens and tokens[-1].is_operator and tokens[-1].text.lstrip("0123456789") in ("<<", "<<-"):
            here_documents.append(re.sub(r"['\"\\]", "", text[start:at]))
        tokens.append(_Token(text[start:at], line, bool(operator)))
        while here_documents and tokens[-1].text == "\n":
            end = re.compile(rf"(?m)^\t*{re.escape(here_documents.pop(0))}$").search(text, at)
            at = end.end() if end else len(text)
        line += text.count("\n", start, at)


def parse_script(text: str, file: str | None) -> Block:
    return _Parser(_tokens(text, file), file).block("")


class _Parser:
    def __init__(self, tokens: list[_Token], file: str | None) -> None:
        self._tokens = [*tokens, _Token("", tokens[-1].line if tokens else 1, True)]
        self._file = file
        self._at = 0

    @property
    def _next(self) -> _Token:
        return self._tokens[self._at]

    def _error(self) -> InputError:
        found = repr(self._next.text[:40]) if self._next.text else "end of the script"
        return InputError(f"not valid shell: unexpected {found}", file=self._file, line=self._next.line)

    def _take(self, *texts: str) -> str | None:
        """Pass the next token if it is one of these."""
        if (text := self._next.text) not in texts:
            return None
        self._at += 1
        return text

    def _expect(self, text: str) -> None:
        self._skip("\n", ";")
        if not self._take(text):
            raise self._error()

    def _skip(self, *texts: str) -> None:
        while self._take(*texts):
            pass

    def _word(self) -> str:
        if self._next.is_operator:
            raise self._error()
        self._at += 1
        return self._tokens[self._at - 1].text

    def block(self, *ends: str) -> Block:
        """Commands up to one of `ends`, which is not passed."""
        commands = []
        self._skip("\n", ";", "&")
        while self._next.text not in ends:
            command = self._pipeline()
            while operator := self._take("&&", "||"):
                self._skip("\n")
                command = Chain(command, operator, self._pipeline())
            commands.append(command)
            self._skip("\n", ";", "&")
        return Block(commands)

    def _until(self, end: str) -> Block:
        block = self.block(end)
        self._expect(end)
        return block

    def _pipeline(self) -> Node:
        if self._take("!"):
            return Not(self._pipeline())
        command = self._command()
        while self._take("|", "|&"):
            self._skip("\n")
            command = Chain(command, "|", self._command())
        return command

    def _redirection(self) -> bool:
        if not (self._next.is_operator and {"<", ">"} & set(self._next.text)):
            return False
        self._at += 1
        self._word()
        return True

    def _command(self) -> Node:
        keyword = self._take("if", "for", "while", "until", "case", "function", "{", "(")
        if not keyword:
            return self._simple()
        command = self._compound(keyword)
        while self._redirection():
            pass
        return command

    def _compound(self, keyword: str) -> Node:
        if keyword in ("{", "("):
            return Block(self._until("}" if keyword == "{" else ")").commands, subshell=keyword == "(")
        if keyword in ("while", "until"):
            condition = self._until("do")
            return While(condition if keyword == "while" else Not(condition), self._until("done"))
        if keyword == "function":
            return self._function(self._word())
        return {"if": self._if, "for": self._for, "case": self._case}[keyword]()

    def _function(self, name: str) -> Node:
        self._skip("(")
        self._skip(")", "\n")
        return Function(name, self._command())

    def _if(self) -> Node:
        condition, then = self._until("then"), self.block("elif", "else", "fi")
        if self._take("elif"):
            return If(condition, then, self._if())
        self._take("else")
        return If(condition, then, self._until("fi"))

    def _for(self) -> Node:
        name, words = self._word(), ['"$@"']
        if self._take("in"):
            words = []
            while not self._next.is_operator:
                words.append(self._word())
        elif counted := re.match(r"\(\(\s*(\w+)\s*=\s*([^;]+);", name):  # Only its first round is followed.
            name, words = counted[1], [f"$(({counted[2]}))"]
        self._expect("do")
        return For(name, words, self._until("done"))

    def _case(self) -> Node:
        case = Case(self._word(), [])
        self._expect("in")
        self._skip("\n")
        while not self._take("esac"):
            self._take("(")
            patterns = [self._word()]
            while self._take("|"):
                patterns.append(self._word())
            self._expect(")")
            case.branches.append((patterns, self.block(";;", ";&", ";;&", "esac")))
            self._skip(";;", ";&", ";;&", "\n")
        return case

    def _simple(self) -> Node:
        start, simple = self._at, Simple([], self._next.line)
        if self._next.text == "[[":  # Operators are plain words in here.
            while self._next.text and simple.words[-1:] != ["]]"]:
                simple.words.append(self._next.text)
                self._at += 1
        while not self._next.is_operator or self._redirection():
            if not self._next.is_operator:
                simple.words.append(self._word())
        if self._at == start:
            raise self._error()
        return self._function(simple.words[0]) if len(simple.words) == 1 and self._next.text == "(" else simple
