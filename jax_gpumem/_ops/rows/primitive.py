"""The primitives of kernels that stand in for some of the caller's steps.

Beside its formula's operands, each takes the same results as the caller's own steps compute them.
XLA drops those steps where the kernel runs. Everywhere else the primitive passes their values on,
so the program is then the caller's own, with its derivatives, its errors and its shardings.
"""

from collections.abc import Sequence, Sized
from typing import Any, Protocol

from jax.extend.core import Primitive
from jax.interpreters import ad, batching


class AnyFormula(Protocol):
    @property
    def operands(self) -> Sized: ...


def read_by_kernel[T](arguments: Sequence[T], formula: AnyFormula) -> list[T]:
    return list(arguments[: len(formula.operands)])


def plain_results[T](arguments: Sequence[T], formula: AnyFormula) -> list[T]:
    return list(arguments[len(formula.operands) :])


def _pass_on(arrays: Sequence[Any], beside: Sequence[Any], *, formula: AnyFormula, **_: Any) -> Any:
    """`beside` holds each array's tangent, or its mapped axis."""
    return plain_results(arrays, formula), plain_results(beside, formula)


def _transpose(cotangents: Sequence[Any], *arguments: Any, formula: AnyFormula, **_: Any) -> Any:
    pairs = zip(cotangents, plain_results(arguments, formula), strict=True)
    passed = (cotangent if ad.is_undefined_primal(x) else None for cotangent, x in pairs)
    return [*[None] * len(formula.operands), *passed]


def _stand_in(name: str) -> Primitive:
    """Its parameters are `formula` and `request`."""
    primitive = Primitive(name)
    primitive.multiple_results = True
    ad.primitive_jvps[primitive] = batching.primitive_batchers[primitive] = _pass_on
    ad.primitive_transposes[primitive] = _transpose
    return primitive


# Each array has just the axes of its role.
rows_p = _stand_in("gpumem_rows")
cache_update_p = _stand_in("gpumem_cache_update")
