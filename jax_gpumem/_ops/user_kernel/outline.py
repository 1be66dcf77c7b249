"""The few facts about a source that the compiler will not report, read from its text."""

import re
from collections.abc import Iterable

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(
    rf"\b__global__\b(?:\s*(?:__\w+__\s*{_PARENTHESES}|\w+\b))*?"
    rf"\s*\b(?!__\w+__)(?P<name>\w+)\s*(?P<parameters>{_PARENTHESES})"
)
_CONDITION = re.compile(r"^[ \t]*#[ \t]*(?:el)?if.*", re.M)
_DEFINITION = re.compile(r"^[ \t]*#[ \t]*define[ \t]+(\w+)(.*)", re.M)


class Outline:
    def __init__(self, texts: Iterable[str]) -> None:
        self._code = _COMMENT_OR_STRING.sub(" ", "\n".join(texts).replace("\\\n", ""))
        self._kernels = {m["name"]: m["parameters"][1:-1] for m in _KERNEL.finditer(self._code)}
        self._macros: dict[str, str] = {}
        for name, body in _DEFINITION.findall(self._code):
            self._macros[name] = f"{self._macros.get(name, '')} {body}"

    def has_kernel(self) -> bool:
        return bool(self._kernels)

    def only_kernel(self) -> str:
        if len(self._kernels) != 1:
            names = ", ".join(self._kernels)
            found = f"the kernels {names}" if names else "no __global__ function"
            raise ValueError(f"the source has {found}; say which kernel to run with name=")
        return next(iter(self._kernels))

    def tested_names(self) -> set[str]:
        """The names that a preprocessor condition can depend on."""
        return self._names_in(" ".join(_CONDITION.findall(self._code)))

    def grid_constants(self, kernel: str) -> tuple[bool, ...]:
        """Whether each parameter is `__grid_constant__`, which is not part of its type."""
        parameters = self._kernels[kernel].split(",") if kernel in self._kernels else []
        return tuple("__grid_constant__" in self._names_in(text) for text in parameters)

    def _names_in(self, text: str) -> set[str]:
        """The names in `text`, and those in every macro that it can expand."""
        names: set[str] = set()
        while new := set(re.findall(r"\w+", text)) - names:
            names |= new
            text = " ".join(self._macros.get(name, "") for name in new)
        return names
