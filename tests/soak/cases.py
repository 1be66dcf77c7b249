"""Numbers the random cases, and runs one."""

import dataclasses
import traceback

import jax
import numpy as np

import jax_gpumem as gm
from jax_gpumem._cases.selftest import difference
from jax_gpumem._core.op import modules_by_family
from tests.soak.drawing import Draw

# Cases in a row that differ only in sizes and data, and so mostly share their cubins.
GROUP = 8
_MODULES = modules_by_family("tests.soak.families.{}")
_KINDS = sorted((kind for module in _MODULES for kind in module.KINDS), key=lambda x: x.rank)
# The first groups hold one of each.
FAMILIES = [
    x.draw for turn in range(max(x.share for x in _KINDS)) for x in _KINDS if turn < x.share
]


@dataclasses.dataclass(frozen=True)
class Outcome:
    number: int
    verdict: str
    """"passed", "refused", "wrong", or "error", after which the process may be unusable."""
    detail: str = ""
    implementation: str = ""
    description: str = ""
    elements: int = 0
    guarded: int = 0


def family_of(number):
    return FAMILIES[number // GROUP % len(FAMILIES)]


def drawn(seed, number, scale=1):
    """The implementation, and the case."""
    draw = Draw(f"kernel {seed} {number // GROUP}", f"data {seed} {number}", scale)
    case = family_of(number)(draw)
    return draw.implementation, case


def run(number, implementation, case, guards):
    """With `guards`, a case in which no kernel was guarded fails."""
    arrays = (f"{x.dtype}{list(x.shape)}" for x in jax.tree.leaves(case.arguments))
    known = {"implementation": implementation, "description": " ".join([case.description, *arrays])}
    if guards:
        guards.checked, guards.faults = 0, []
    try:
        with gm.options(implementation=implementation):
            # A new function, so that JAX keeps no program after its case.
            results = jax.jit(lambda *arguments: case.function(*arguments))(*case.arguments)
        found = list(map(np.asarray, jax.tree.leaves(results)))
        faults = [_difference(*pair) for pair in zip(found, case.expected(), strict=True)]
    except gm.UnsupportedError as error:
        return Outcome(number, "refused", str(error), **known)
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        detail = f"{type(error).__name__} at {place.filename}:{place.lineno}: {error}"
        return Outcome(number, "error", detail[:600], **known)
    faults = [f"result {i}: {fault}" for i, fault in enumerate(faults) if fault]
    if guards:
        faults += guards.faults if guards.checked else ["no kernel ran between guards"]
        known["guarded"] = guards.checked
    verdict, elements = "wrong" if faults else "passed", sum(x.size for x in found)
    return Outcome(number, verdict, "; ".join(faults), elements=elements, **known)


def _difference(found, expected):
    if (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return f"it is {found.dtype}{found.shape}, not {expected.dtype}{expected.shape}"
    return difference(found, expected)
