"""Reads a PTX module into functions, variables and statements. Operands are left as text."""

import dataclasses
import math
import re
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._simulator.dtypes import DTYPES, register_dtype

_COMMENT = re.compile(r"//[^\n]*|/\*.*?\*/", re.DOTALL)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(.*)"', re.MULTILINE)
_MODULE_ITEM = re.compile(
    r"""\s*(?: \.(?:version|target|address_size|file)\b[^\n]*
             | \.section\b[^}]*\}
             | (?P<header>(?:\.\w+\s+)*?\.(?:entry|func)\b[^;{]*) \{
             | (?P<declaration>[^;]+); )""",
    re.VERBOSE,
)
_BODY_ITEM = re.compile(
    r"""\s*(?: \.loc\s(?P<location>[^\n]*)
             | (?P<brace>[{}])
             | (?P<label>[\w$]+)\s*:(?!:)
             | (?P<directive>\.[^;]*);
             | (?P<instruction>[^;]*); )""",
    re.VERBOSE,
)
_HEADER = re.compile(
    r".*?\.(entry|func)\s*(?:\((.*?)\))?\s*([\w$]+)\s*(?:\((.*?)\))?(.*)", re.DOTALL
)
_VARIABLE = re.compile(
    r"((?:\.[\w:]+(?:\s+\d+|\(.*?\))?\s*)+)([\w$%]+)\s*((?:\[\d*\])*)\s*(?:=(.*))?", re.DOTALL
)
_SPACES = "global", "const", "shared", "local", "param"

Line = tuple[str, int]


@dataclasses.dataclass(eq=False, slots=True)
class Register:
    name: str
    dtype: np.dtype


@dataclasses.dataclass(eq=False)
class Variable:
    name: str
    space: str
    type: str
    size: int
    """In bytes. Dynamic shared memory has 0."""
    alignment: int
    initializer: str


class _Numbered(NamedTuple):
    """The registers that `%r<9>` declares."""

    dtype: np.dtype
    limit: int


class Scope:
    """The names within a pair of braces. Inline asm reuses them."""

    def __init__(self, outer: "Scope | None") -> None:
        self.outer = outer
        self.names: dict[str, Any] = {}
        """Registers, variables, functions, labels as indices, and lists of labels' names."""
        self.numbered: dict[str, _Numbered] = {}

    def find(self, name: str) -> Any:
        """None if it was never declared."""
        if name in self.names:
            return self.names[name]
        stem = name.rstrip("0123456789")
        family = self.numbered.get(stem)
        if family and stem != name and int(name[len(stem) :]) < family.limit:
            return self.names.setdefault(name, Register(name, family.dtype))
        return self.outer.find(name) if self.outer else None


class Statement(NamedTuple):
    text: str
    scope: Scope
    lines: tuple[Line, ...]
    """Where it is in the source: the outermost function first, then those inlined into it."""
    number: int
    """Its index among all the module's statements."""


@dataclasses.dataclass(eq=False)
class Function:
    name: str
    is_kernel: bool
    parameters: list[Variable]
    results: list[Variable]
    directives: dict[str, tuple[int, ...]]
    """Such as `maxntid`."""
    variables: list[Variable] = dataclasses.field(default_factory=list)
    statements: list[Statement] = dataclasses.field(default_factory=list)


class Module:
    def __init__(self, text: str) -> None:
        self.scope = Scope(None)
        self.functions: dict[str, Function] = {}
        self.variables: list[Variable] = []
        self.statements: list[Statement] = []
        self._files = dict(_FILE.findall(text))
        self._lines_at: dict[tuple[str, ...], tuple[Line, ...]] = {}
        text, position = _COMMENT.sub("", text), 0
        while item := _MODULE_ITEM.match(text, position):
            position = item.end()
            if item["header"]:
                position = self._read_function(item["header"], text, position)
            elif item["declaration"] and (variable := _variable(item["declaration"])):
                self.scope.names[variable.name] = variable
                self.variables.append(variable)

    def _read_function(self, header: str, text: str, position: int) -> int:
        """Returns the position after its closing brace."""
        function = _function(header)
        self.functions[function.name] = self.scope.names[function.name] = function
        scope = Scope(self.scope)
        scope.names |= {x.name: x for x in (*function.parameters, *function.results)}
        lines: tuple[Line, ...] = ()
        label = ""
        for item in _BODY_ITEM.finditer(text, position):
            kind = item.lastgroup or ""
            content = item[kind]
            if kind == "instruction" and content:
                self._append(function, content, scope, lines)
            elif kind == "location":
                lines = self._lines(content) or lines
            elif kind == "label":
                label = content
                scope.names[label] = len(function.statements)
            elif kind == "directive":
                _declare(content, label, scope, function)
            elif content == "{":
                scope = Scope(scope)
            elif content == "}":
                if scope.outer in (self.scope, None):
                    break
                scope = scope.outer
        self._append(function, "ret", scope, lines)  # A function may end without one.
        return item.end()

    def _append(self, function: Function, text: str, scope: Scope, lines: tuple[Line, ...]) -> None:
        self.statements.append(Statement(text, scope, lines, len(self.statements)))
        function.statements.append(self.statements[-1])

    def _lines(self, location: str) -> tuple[Line, ...]:
        """`inlined_at` refers to the latest `.loc` with that file, line and column."""
        place = tuple(location.partition(",")[0].split())
        caller = tuple(location.partition("inlined_at")[2].split())
        outer = self._lines_at.get(caller) or self._line(caller)
        self._lines_at[place] = lines = outer + self._line(place)
        return lines

    def _line(self, place: tuple[str, ...]) -> tuple[Line, ...]:
        """The compiler gives line 0 to code that it has merged from several."""
        return ((self._files[place[0]], int(place[1])),) if place and place[1] != "0" else ()


def _function(header: str) -> Function:
    match = _HEADER.match(header)
    assert match is not None, "the module's pattern has found `.entry` or `.func`"
    kind, results, name, parameters, rest = match.groups("")
    directives = {
        key: tuple(map(int, re.findall(r"\d+", values)))
        for key, values in re.findall(r"\.(\w+)([\s\d,]*)", rest)
    }
    return Function(name, kind == "entry", _variables(parameters), _variables(results), directives)


def _variables(declarations: str) -> list[Variable]:
    return list(filter(None, map(_variable, declarations.split(","))))


def _variable(declaration: str) -> Variable | None:
    """None if it declares something else, such as a function."""
    if (match := _VARIABLE.fullmatch(declaration.strip())) is None:
        return None
    qualifiers, name, dimensions, initializer = match.groups("")
    # What follows `.ptr` is about the memory that is pointed at.
    words = re.findall(r"\w+", qualifiers.partition(".ptr")[0])
    space = next((word for word in words if word in _SPACES), None)
    type_ = next((word for word in words if word in DTYPES), None)
    if space is None or type_ is None:
        return None
    element = DTYPES[type_].itemsize
    count = math.prod(int(side or 0) for side in re.findall(r"\[(\d*)\]", dimensions))
    alignment = int(words[words.index("align") + 1]) if "align" in words else element
    return Variable(name, space, type_, element * count, alignment, initializer)


def _declare(directive: str, label: str, scope: Scope, function: Function) -> None:
    if registers := re.match(r"\.reg\s*\.(\w+)\s+([^.]*)$", directive):
        dtype = register_dtype(registers[1])
        for name, count in re.findall(r"([\w$%]+)(?:<(\d+)>)?", registers[2]):
            if count:
                scope.numbered[name] = _Numbered(dtype, int(count))
            else:
                scope.names[name] = Register(name, dtype)
    elif directive.startswith(".branchtargets"):
        scope.names[label] = re.findall(r"[\w$]+", directive)[1:]
    elif variable := _variable(directive):
        scope.names[variable.name] = variable
        function.variables.append(variable)
