"""Puts a user's files, constants and kernel name together into what is compiled."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from jax_gpumem._cuda.compiler import Program
from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._user_kernel import signature
from jax_gpumem._user_kernel.files import Files

_COMMENT_OR_STRING = re.compile(r'//[^\n]*|/\*.*?\*/|"(?:\\.|[^"\\\n])*"', re.S)
_PARENTHESES = r"\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)"
_KERNEL = re.compile(
    rf"\b__global__\b(?:\s*(?:__\w+__\s*{_PARENTHESES}|\w+\b))*?"
    rf"\s*\b(?!__\w+__)(?P<name>\w+)\s*(?P<parameters>{_PARENTHESES})"
)
_MAP_BY_VALUE = re.compile(r"\b(?:TensorMap|CUtensorMap)\b(?![^,]*[*&])")

# NVRTC has no standard library, but `printf` and `assert` are built in.
_INTEGERS = "#pragma once\n" + "".join(
    f"using {sign}int{bits}_t = {'unsigned' if sign else 'signed'} {name};\n"
    f"namespace std {{ using ::{sign}int{bits}_t; }}\n"
    for sign in ("", "u")
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)
_STANDARD_HEADERS = {
    "stdint.h": _INTEGERS + "using intptr_t = long;\nusing uintptr_t = unsigned long;\n",
    "cstdint": "#include <stdint.h>\n",
    **dict.fromkeys(("stdio.h", "cstdio", "assert.h", "cassert"), ""),
}


def assemble(
    files: Files, name: str | None, constants: Mapping[str, Any], shared_bytes: int | str
) -> Program:
    code = _COMMENT_OR_STRING.sub(" ", "".join((files.main, *files.headers.values())))
    kernels = {match["name"]: match["parameters"] for match in _KERNEL.finditer(code)}
    entry = _only_kernel(kernels) if name is None else name
    if not isinstance(entry, str) or not re.match(r"[\w:]", entry):
        raise TypeError(f"name must be the kernel's name, as C++ spells it; got {name!r}")
    plain_name = re.split(r"\s*<", entry)[0].split("::")[-1]
    _check_grid_constant(entry, kernels.get(plain_name, ""))

    # Conditions see only macros. Otherwise a macro would also replace the library's own names.
    tested = set(re.findall(r"\w+", " ".join(re.findall(r"^\s*#\s*(?:el)?if.*", code, re.M))))
    definitions = [_definition(key, value, key in tested) for key, value in constants.items()]
    # A number stays out of the source, so that it can change without a compilation.
    probe = signature.probe(entry, shared_bytes if isinstance(shared_bytes, str) else "0")
    source = "".join((signature.PRELUDE, *definitions, files.main, probe))
    return Program(
        name=re.sub(r"\W", "_", plain_name),
        source=source,
        entry=entry,
        headers=tuple((_STANDARD_HEADERS | files.headers).items()),
    )


def _only_kernel(kernels: Mapping[str, str]) -> str:
    if len(kernels) != 1:
        found = f"the kernels {', '.join(kernels)}" if kernels else "no __global__ function"
        raise ValueError(f"the source has {found}; say which kernel to run with name=")
    return next(iter(kernels))


def _check_grid_constant(kernel: str, parameters: str) -> None:
    """It is not part of the type. Without it, TMA is handed a copy in local memory, and faults."""
    for parameter in parameters[1:-1].split(","):
        if _MAP_BY_VALUE.search(parameter) and "__grid_constant__" not in parameter:
            raise ValueError(
                f"{kernel} declares `{' '.join(parameter.split())}`, but a tensor map parameter"
                " must be `const __grid_constant__`"
            )


def _definition(name: str, value: Any, as_macro: bool) -> str:
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"constants has the key {name!r}, which is not a C++ identifier")
    where = f'#line 1 "<constant {name}>"\n'
    if isinstance(value, np.dtype | type):
        dtype = np.dtype(value).name
        if dtype not in TYPE_NAMES:
            raise TypeError(f"the constant {name} is {dtype}, which has no C++ type")
        # A header's types have to be declared, not defined, for an alias of one.
        declaration = f"struct {TYPE_NAMES[dtype]};" if TYPE_NAMES[dtype][0] == "_" else ""
        return f"{where}{declaration} using {name} = {TYPE_NAMES[dtype]};\n"
    if isinstance(value, str):  # It may use names that the headers have yet to declare.
        return f"{where}#define {name} {' '.join(value.splitlines())}\n"
    text = _literal(name, value)
    return where + (
        f"#define {name} ({text})\n" if as_macro else f"constexpr auto {name} = {text};\n"
    )


def _literal(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | np.integer) and -(2**63) < value < 2**64:
        return f"{value}{'ULL' if value >= 2**63 else ''}"
    if isinstance(value, float | np.floating):
        number = value if isinstance(value, np.float64) else np.float32(value)
        bits = f"{int.from_bytes(number.tobytes(), 'little'):#x}"
        # Infinity and NaN have no literals.
        type_name, unsigned = TYPE_NAMES[number.dtype.name], TYPE_NAMES[f"uint{number.nbytes * 8}"]
        return f"__builtin_bit_cast({type_name}, ({unsigned}){bits})"
    raise TypeError(
        f"the constant {name} must be a number of at most 64 bits that is known while tracing, a"
        f" dtype, or a macro's text; got {value!r}"
    )
