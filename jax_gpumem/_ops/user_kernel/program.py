"""A user's source with its constants and kernel name: all that is compiled, but the headers."""

import dataclasses
import math
import re
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jax_gpumem._cuda.type_names import TYPE_NAMES
from jax_gpumem._ops.user_kernel import signature
from jax_gpumem._ops.user_kernel.files import Source

_SUFFIXES = {"uint32": "U", "int64": "LL", "uint64": "ULL"}
# From this magnitude up, a number rounds to infinity in float32.
_FLOAT32_OVERFLOW = 2.0**128 - 2.0**103


class Constant(NamedTuple):
    name: str
    definition: str
    definition_if_tested: str
    """The definition to use if a preprocessor condition depends on the constant."""


@dataclasses.dataclass(frozen=True)
class UserProgram:
    source: Source
    include_dirs: tuple[Path, ...]
    entry: str | None
    """The kernel, as C++ names it, if the caller said which."""
    constants: tuple[Constant, ...]
    shared_bytes: str
    """A C++ expression. A plain number stays out, so that it can change with no compilation."""
    options: tuple[str, ...] = ()
    """The user's options for NVRTC."""

    def text(self, entry: str, tested: Collection[str]) -> str:
        definitions = (
            x.definition_if_tested if x.name in tested else x.definition for x in self.constants
        )
        probe = signature.probe(entry, self.shared_bytes)
        return "".join((signature.PRELUDE, *definitions, self.source.with_origin(), probe))


def check_entry(name: str | None) -> None:
    if name is not None and not (isinstance(name, str) and re.match(r"[\w:]", name)):
        raise TypeError(f"name must be the kernel's name, as C++ spells it; got {name!r}")


def plain_name(entry: str) -> str:
    """The kernel's name without its namespace and template arguments."""
    return re.sub(r"\W", "_", re.split(r"\s*<", entry)[0].split("::")[-1])


def constants_of(values: Mapping[str, Any]) -> tuple[Constant, ...]:
    return tuple(
        Constant(name, _definition(name, value, False), _definition(name, value, True))
        for name, value in values.items()
    )


def _definition(name: str, value: Any, is_tested: bool) -> str:
    """Defines a constant. A macro is the last resort, as it also replaces names in headers."""
    if not (isinstance(name, str) and name.isascii() and name.isidentifier()):
        raise ValueError(f"constants has the key {name!r}, which is not a C++ identifier")
    if isinstance(value, str):  # It may use names that the headers have yet to declare.
        text = f"#define {name} {' '.join(value.splitlines())}"
    elif isinstance(value, np.dtype | type):
        text = _type_alias(name, value) + f"\n#define {name} {name}" * is_tested
    elif is_tested:
        text = f"#define {name} ({_literal(name, value)})"
    else:
        text = f"constexpr auto {name} = {_literal(name, value)};"
    return f'#line 1 "<constant {name}>"\n{text}\n'


def _type_alias(name: str, value: np.dtype | type) -> str:
    try:
        dtype = np.dtype(value)
    except TypeError:
        raise TypeError(f"the constant {name} is {value}, which is not one dtype") from None
    if dtype.name not in TYPE_NAMES:
        raise TypeError(f"the constant {name} is {dtype}, which has no C++ type")
    type_name = TYPE_NAMES[dtype.name]
    # One of CUDA's types, whose header comes later.
    declaration = f"struct {type_name}; " if type_name.startswith("__") else ""
    return f"{declaration}using {name} = {type_name};"


def _literal(name: str, value: Any) -> str:
    if isinstance(value, bool | np.bool_):
        return str(value).lower()
    if isinstance(value, int | np.integer) and -(2**63) < value < 2**64:
        typed = isinstance(value, np.integer) or value >= 2**63
        return f"{value}{_SUFFIXES.get(np.array(value).dtype.name, '') if typed else ''}"
    if isinstance(value, float | np.floating):
        if not isinstance(value, np.float64) and _FLOAT32_OVERFLOW <= abs(float(value)) < math.inf:
            raise ValueError(
                f"the constant {name} is {value}, too large for a float; pass a numpy.float64"
            )
        number = value if isinstance(value, np.float64) else np.float32(value)
        bits = f"{int.from_bytes(number.tobytes(), 'little'):#x}"
        # Infinity and NaN have no literals.
        type_name, unsigned = TYPE_NAMES[number.dtype.name], TYPE_NAMES[f"uint{number.nbytes * 8}"]
        return f"__builtin_bit_cast({type_name}, ({unsigned}){bits})"
    raise TypeError(
        f"the constant {name} must be a number of at most 64 bits that is known while tracing, a"
        f" dtype, or a macro's text; got {value!r}"
    )
